package rxe

import (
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
}

func mapRecvQueue(dev *sys.Device, info abi.RxeMmapInfo, depth, maxSGE int) (recvQueue, error) {
	r, err := mapRing(dev, info, uint32(depth), recvHeadSize+uintptr(maxSGE)*sgeSize)
	return recvQueue{r, maxSGE}, err
}

// PostRecv posts as many receives as fit. The kernel finds them with no doorbell.
func (q *recvQueue) PostRecv(requests []work.Recv) (n int, wasEmpty bool) {
	pending := q.pending()
	if room := int(q.depth) - int(pending); len(requests) > room {
		requests = requests[:max(room, 0)]
	}
	index := q.head.ProducerIndex
	for ; n < len(requests); n++ {
		request := &requests[n]
		sgl := request.SGL
		if len(sgl) > q.maxSGE {
			break
		}
		slot := q.slot(index)
		length := putSGL(slot, recvHeadSize, sgl)
		if length > provider.MaxLength {
			break
		}
		wqe := (*abi.RxeRecvWQE)(slot)
		wqe.WRID = request.ID
		dma := &wqe.DMA
		dma.Length, dma.Resid, dma.CurSGE, dma.NumSGE, dma.SGEOffset = uint32(length), uint32(length), 0, uint32(len(sgl)), 0
		index++
	}
	q.publish(index)
	return n, pending == 0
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

func (d *device) NewSRQ(spec command.SRQSpec) (provider.SRQ, error) {
	var resp abi.RxeCreateSRQResp
	core, err := command.NewSRQ(d.dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	srq := &SRQ{SRQ: core}
	depth, maxSGE := core.Cap()
	if srq.recvQueue, err = mapRecvQueue(d.dev, resp.MI, depth, maxSGE); err != nil {
		return nil, abandon(srq, err)
	}
	return srq, nil
}

// SetLimit arms the limit event.
func (srq *SRQ) SetLimit(limit uint32) error {
	var unused abi.RxeModifySRQCmd // Only a resize reads it, but the kernel insists on it.
	return srq.SetLimitWith(limit, command.Driver{In: abi.Bytes(&unused)})
}

// Release unmaps the ring.
func (srq *SRQ) Release() { srq.unmap() }
