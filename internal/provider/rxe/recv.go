package rxe

import (
	"cmp"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	recvHeadSize = unsafe.Sizeof(abi.RxeRecvWQE{})
	sgeSize      = unsafe.Sizeof(abi.SGE{})
)

// recvQueue is the ring of a QP's receives, or of an SRQ.
type recvQueue struct {
	ring
	maxSGE int
	// failed is set while the QP is thought to be in the error state. scheduled is set while the QP is in
	// its device's toCheck, and always for an SRQ, which has no qp.
	failed, scheduled atomic.Bool
	qp                *QP
}

func (q *recvQueue) init(dev *sys.Device, info abi.RxeMmapInfo, depth, maxSGE int, makeRoom func()) (err error) {
	q.ring, err = mapRing(dev, info, uint32(depth), recvHeadSize+uintptr(max(maxSGE, 1))*sgeSize)
	q.maxSGE, q.gate.MakeRoom = maxSGE, makeRoom
	return err
}

// RecvOne implements provider.DirectRecv.
func (q *recvQueue) RecvOne(id uint64, sge work.SGE) bool {
	index := q.head.ProducerIndex
	if !q.gate.Admits(1) || q.pending() >= q.depth {
		return false
	}
	slot := q.slot(index)
	*(*work.SGE)(unsafe.Add(slot, recvHeadSize)) = sge
	putRecv(slot, id, sge.Length, 1)
	if q.publish(index + 1); q.mayNeedFlush(index) {
		q.qp.scheduleFlushCheck()
	}
	return true
}

// PostRecv posts as many receives as fit. The kernel finds them with no doorbell.
func (q *recvQueue) PostRecv(requests []work.Recv) (n int) {
	if !q.gate.Admits(len(requests)) {
		requests = requests[:q.renew(len(requests))]
	}
	first := q.head.ProducerIndex
	for requests = requests[:q.room(len(requests))]; n < len(requests); n++ {
		request, slot := &requests[n], q.slot(first+uint32(n))
		if sgl := request.SGL; len(sgl) == 1 && sgl[0].Length <= provider.MaxLength {
			putRecv(slot, request.ID, sgl[0].Length, 1)
			*(*work.SGE)(unsafe.Add(slot, recvHeadSize)) = sgl[0]
		} else if len(sgl) <= q.maxSGE && provider.Length(sgl) <= provider.MaxLength {
			putRecv(slot, request.ID, uint32(putSGL(slot, recvHeadSize, sgl)), uint32(len(sgl)))
		} else {
			break
		}
	}
	if q.publish(first + uint32(n)); q.mayNeedFlush(first) {
		q.qp.scheduleFlushCheck()
	}
	return n
}

// mayNeedFlush reports whether a post that began at this index found the QP failed, or the queue empty.
// It follows publish, because the queue may run dry until then.
func (q *recvQueue) mayNeedFlush(first uint32) bool {
	return q.failed.Load() || !q.scheduled.Load() && atomic.LoadUint32(&q.head.ConsumerIndex) == first
}

func putRecv(slot unsafe.Pointer, id uint64, length, sges uint32) {
	wqe := (*abi.RxeRecvWQE)(slot)
	dma := &wqe.DMA
	wqe.WRID, dma.Length, dma.Resid, dma.CurSGE, dma.NumSGE, dma.SGEOffset = id, length, length, 0, sges, 0
}

// putSGL copies an SGL into a slot, from offset on, and returns its total size.
func putSGL(slot unsafe.Pointer, offset uintptr, sgl []work.SGE) (length uint64) {
	if len(sgl) == 1 {
		*(*work.SGE)(unsafe.Add(slot, offset)) = sgl[0]
		return uint64(sgl[0].Length)
	}
	for i := range sgl {
		*(*work.SGE)(unsafe.Add(slot, offset+uintptr(i)*sgeSize)) = sgl[i]
		length += uint64(sgl[i].Length)
	}
	return length
}

// SRQ is a shared receive queue.
type SRQ struct {
	recvQueue
	command.SRQ
}

func (d *device) NewSRQ(spec command.SRQSpec, makeRoom func()) (provider.SRQ, error) {
	var resp abi.RxeCreateSRQResp
	core, err := command.NewSRQ(d.Dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	srq := &SRQ{SRQ: core}
	depth, maxSGE := core.Cap()
	srq.scheduled.Store(true)
	err = srq.init(d.Dev, resp.MI, depth, maxSGE, makeRoom)
	err = cmp.Or(err, provider.CheckGranted("the SRQ's depth", depth, spec.Depth), provider.CheckGranted("the SRQ's MaxSGE", maxSGE, spec.MaxSGE))
	if err != nil {
		return nil, provider.Abandon(srq, err)
	}
	return srq, nil
}

// SetLimit arms the limit event.
func (srq *SRQ) SetLimit(limit uint32) error {
	var unused abi.RxeModifySRQCmd // Only a resize reads it, but rxe_modify_srq insists on it.
	return srq.SetLimitWith(limit, command.Driver{In: abi.Bytes(&unused)})
}

// Release unmaps the ring.
func (srq *SRQ) Release() { sys.UnmapBoth(srq.mapping, nil) }
