package rxe

import (
	"cmp"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	sendHeadSize = unsafe.Sizeof(abi.RxeSendWQE{})
	atomicSize   = 8
	// briefBytes is the most that a doorbell may transmit without telling Go's scheduler. On 6.1
	// the kernel transmits in the caller.
	briefBytes = 16 << 10
	// requestCost is what each request counts towards briefBytes beyond its data.
	requestCost = 256
)

// QP is a queue pair.
type QP struct {
	recvQueue // unmapped if the QP has an SRQ
	sq        ring
	command.QP
	failure atomic.Pointer[work.Completion]
	audit   audit
}

func (d *device) NewQP(spec provider.QPSpec) (provider.QP, error) {
	var resp abi.RxeCreateQPResp
	const mostForEach = 2 << 10 // the largest slot, in a ring of twice the depth
	brief := uint64(spec.Command.Cap.MaxSendWR)+uint64(spec.Command.Cap.MaxRecvWR) <= briefMemory/mostForEach
	core, err := command.NewQP(d.dev, spec.Command, command.Driver{Out: abi.Bytes(&resp), Brief: brief})
	if err != nil {
		return nil, err
	}
	qp := &QP{QP: core}
	granted := core.Granted
	payload := max(uintptr(granted.MaxSendSGE)*sgeSize, uintptr(granted.MaxInlineData), atomicSize)
	qp.sq, err = mapRing(d.dev, resp.SQMI, granted.MaxSendWR, sendHeadSize+payload)
	if err == nil && spec.SRQ == nil {
		qp.recvQueue, err = mapRecvQueue(d.dev, resp.RQMI, int(granted.MaxRecvWR), int(granted.MaxRecvSGE))
	}
	if err = cmp.Or(err, provider.CheckQPNumber(qp.Number())); err != nil {
		return nil, provider.Abandon(qp, err)
	}
	return qp, nil
}

// Release unmaps the rings.
func (qp *QP) Release() {
	sys.UnmapBoth(qp.sq.mapping, qp.mapping)
	qp.sq, qp.ring = ring{}, ring{}
}

// Gates implements provider.Gated.
func (qp *QP) Gates() (send, recv *provider.Gate) { return &qp.sq.gate, &qp.gate }

// PendingSends counts the sends that the kernel has not finished with.
func (qp *QP) PendingSends() int { return int(qp.sq.pending()) }

// PendingRecvs counts the receives that the kernel has not finished with.
func (qp *QP) PendingRecvs() int { return int(qp.pending()) }

// HiddenFailure looks for a send that failed before it left. Linux 6.12 records the cause in the
// ring, but then flushes that send with the rest.
func (qp *QP) HiddenFailure() (id uint64, status work.Status) {
	for index := range qp.sq.mask + 1 {
		qp.keepFailure((*abi.RxeSendWQE)(qp.sq.slot(index)))
	}
	if c := qp.failure.Load(); c != nil {
		return c.ID, c.Status
	}
	return 0, work.Success
}

// keepFailure remembers a slot's hidden failure, if it has one.
func (qp *QP) keepFailure(wqe *abi.RxeSendWQE) {
	switch status := work.Status(wqe.Status); status {
	case work.LocalProtection, work.LocalOperation, work.LocalLength, work.BindFailed:
		qp.failure.CompareAndSwap(nil, &work.Completion{ID: wqe.WRID, Status: status})
	}
}

// Modify changes the QP's attributes. A reset wipes the rings, and any failure with them.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	if cmd.AttrMask&abi.IB_QP_STATE == 0 {
		return qp.QP.Modify(cmd)
	}
	if cmd.QPState == abi.IB_QPS_SQD {
		// Linux 6.12 reads the progress that it left in the next free slot on the last lap, and would never stop draining.
		(*abi.RxeSendWQE)(qp.sq.slot(qp.sq.head.ProducerIndex)).State = 0
	}
	err := qp.QP.Modify(cmd)
	switch {
	case err != nil:
	case cmd.QPState == abi.IB_QPS_RESET:
		qp.failure.Store(nil)
	case cmd.QPState == abi.IB_QPS_RTS && qp.sq.pending() > 0: // The kernel does not look again at sends that waited in SQD.
		_ = qp.Device.Doorbell(qp.Handle(), false) // If it fails, the QP has failed or gone, and their waiter is told.
	}
	return err
}

// PostSend posts as many sends as fit, and rings the doorbell.
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (int, error) {
	if !qp.sq.gate.Admits(len(requests)) {
		requests = requests[:qp.sq.renew(len(requests))]
	}
	n := qp.sq.room(len(requests))
	if n == 0 {
		return 0, nil
	}
	if qp.audit.on {
		qp.audit.catchUp(&qp.sq) // This must follow the count of free slots.
	}
	index := qp.sq.head.ProducerIndex
	cost := uint64(0)
	for i := range requests[:n] {
		slot := qp.sq.slot(index)
		if old := (*abi.RxeSendWQE)(slot); old.Status != abi.IB_WC_SUCCESS {
			qp.keepFailure(old)
		}
		cost += requestCost + putSend(slot, &requests[i])
		if i < len(refs) {
			putRef(slot, &requests[i], &refs[i])
		}
		index++
	}
	qp.sq.publish(index)
	return n, qp.Device.Doorbell(qp.Handle(), cost <= briefBytes)
}

var opcodes = [256]uint8{
	work.SendMessage:     abi.IB_UVERBS_WR_SEND,
	work.SendImm:         abi.IB_UVERBS_WR_SEND_WITH_IMM,
	work.SendInvalidate:  abi.IB_UVERBS_WR_SEND_WITH_INV,
	work.Write:           abi.IB_UVERBS_WR_RDMA_WRITE,
	work.WriteImm:        abi.IB_UVERBS_WR_RDMA_WRITE_WITH_IMM,
	work.Read:            abi.IB_UVERBS_WR_RDMA_READ,
	work.CompareSwap:     abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP,
	work.FetchAdd:        abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD,
	work.AtomicWrite:     abi.IB_UVERBS_WR_ATOMIC_WRITE,
	work.Flush:           abi.IB_UVERBS_WR_FLUSH,
	work.FlushPersistent: abi.IB_UVERBS_WR_FLUSH,
	work.Bind:            abi.IB_UVERBS_WR_BIND_MW,
	work.LocalInvalidate: abi.IB_UVERBS_WR_LOCAL_INV,
}

// sendFlags has the kernel's flags for each combination of ours.
var sendFlags = [256]uint8{
	0:                                abi.IB_SEND_SIGNALED,
	work.Fence:                       abi.IB_SEND_SIGNALED | abi.IB_SEND_FENCE,
	work.Solicited:                   abi.IB_SEND_SIGNALED | abi.IB_SEND_SOLICITED,
	work.Fence | work.Solicited:      abi.IB_SEND_SIGNALED | abi.IB_SEND_FENCE | abi.IB_SEND_SOLICITED,
	work.Unsignaled | work.Fence:     abi.IB_SEND_FENCE,
	work.Unsignaled | work.Solicited: abi.IB_SEND_SOLICITED,
	work.Unsignaled | work.Fence | work.Solicited: abi.IB_SEND_FENCE | abi.IB_SEND_SOLICITED,
}

// putSend writes a request into a slot, and returns how many bytes it moves.
func putSend(slot unsafe.Pointer, s *work.Send) (length uint64) {
	wqe := (*abi.RxeSendWQE)(slot)
	*wqe = abi.RxeSendWQE{} // The kernel left its progress here on the last lap.
	wqe.WRID, wqe.Opcode, wqe.SendFlags = s.ID, uint32(opcodes[s.Op]), uint32(sendFlags[s.Flags])
	if len(s.Inline) > 0 {
		wqe.SendFlags |= abi.IB_SEND_INLINE
		length = uint64(copy(unsafe.Slice((*byte)(unsafe.Add(slot, sendHeadSize)), len(s.Inline)), s.Inline))
	} else {
		wqe.DMA.NumSGE = uint32(len(s.SGL))
		length = putSGL(slot, sendHeadSize, s.SGL)
	}
	switch s.Op {
	case work.SendMessage, work.Bind:
	case work.SendImm:
		wqe.Ex = bits.ReverseBytes32(s.Imm)
	case work.SendInvalidate, work.LocalInvalidate:
		wqe.Ex = uint32(s.Invalidate)
	case work.WriteImm:
		wqe.Ex = bits.ReverseBytes32(s.Imm)
		putRemote(slot, s.Remote)
	case work.Write, work.Read:
		putRemote(slot, s.Remote)
	case work.AtomicWrite:
		putRemote(slot, s.Remote)
		*(*uint64)(unsafe.Add(slot, sendHeadSize)) = s.Value
		length = atomicSize
	case work.CompareSwap, work.FetchAdd:
		putAtomic(slot, s)
	case work.Flush, work.FlushPersistent:
		putFlush(slot, s)
		length = uint64(s.FlushLength)
	}
	wqe.DMA.Length, wqe.DMA.Resid = uint32(length), uint32(length)
	return length
}

func putRemote(slot unsafe.Pointer, remote work.Remote) {
	wr := (*abi.RxeRDMAWR)(slot)
	wr.RemoteAddr, wr.RKey = remote.Addr, uint32(remote.Key)
	(*abi.RxeSendWQE)(slot).IOVA = remote.Addr
}

func putAtomic(slot unsafe.Pointer, s *work.Send) {
	wr := (*abi.RxeAtomicWR)(slot)
	wr.RemoteAddr, wr.RKey, wr.CompareAdd = s.Remote.Addr, uint32(s.Remote.Key), s.Value
	if s.Op == work.CompareSwap {
		wr.CompareAdd, wr.Swap = s.Compare, s.Value
	}
	(*abi.RxeSendWQE)(slot).IOVA = s.Remote.Addr
}

func putFlush(slot unsafe.Pointer, s *work.Send) {
	wr := (*abi.RxeFlushWR)(slot)
	wr.RemoteAddr, wr.RKey, wr.Length = s.Remote.Addr, uint32(s.Remote.Key), s.FlushLength
	wr.Type, wr.Level = abi.IB_FLUSH_GLOBAL, abi.IB_FLUSH_RANGE
	if s.Op == work.FlushPersistent {
		wr.Type = abi.IB_FLUSH_PERSISTENT
	}
	if s.FlushLength == 0 {
		wr.Level = abi.IB_FLUSH_MR
	}
	(*abi.RxeSendWQE)(slot).IOVA = s.Remote.Addr
}

func putRef(slot unsafe.Pointer, s *work.Send, ref *provider.Ref) {
	if ah, ok := ref.AH.(*addressHandle); ok {
		wr := (*abi.RxeDatagramWR)(slot)
		wr.RemoteQPN, wr.RemoteQKey, wr.AHNum = uint32(s.To.QP), uint32(s.To.QKey), ah.number
	}
	if s.Op == work.Bind {
		wr, b := (*abi.RxeBindWR)(slot), &ref.Bind
		wr.Addr, wr.Length, wr.Access = b.Addr, b.Length, b.Access
		wr.MRLKey, wr.MWRKey, wr.RKey = uint32(b.RegionKey), uint32(b.CurrentKey), uint32(b.NewKey)
	}
}
