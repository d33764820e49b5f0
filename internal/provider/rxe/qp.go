package rxe

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	sendHeadSize = unsafe.Sizeof(abi.RxeSendWQE{})
	atomicSize   = 8
	// briefBytes is the most that a doorbell may transmit without telling Go's scheduler. In Linux 6.1,
	// rxe_post_send transmits in the caller.
	briefBytes = 16 << 10
	// requestCost is what each request counts towards briefBytes beyond its data.
	requestCost = 256
)

// QP is a queue pair.
type QP struct {
	recvQueue // unmapped if the QP has an SRQ
	sq        ring
	command.QP
	audit  audit
	dev    *device
	sendCQ *CQ
	spec   provider.QPSpec

	// ctl is held for each command that changes the QP, since the workarounds send some of their own.
	ctl sync.Mutex
	// state is where Modify last moved the QP. It changes only while nothing is being posted.
	state       uint8
	destroyed   atomic.Bool
	nextToCheck *QP
}

func (d *device) NewQP(spec provider.QPSpec) (provider.QP, error) {
	var resp abi.RxeCreateQPResp
	const maxBytesPerRequest = 2 << 10 // the largest slot, in a ring of twice the depth
	brief := uint64(spec.Command.Cap.MaxSendWR)+uint64(spec.Command.Cap.MaxRecvWR) <= briefMemory/maxBytesPerRequest
	core, err := command.NewQP(d.Dev, spec.Command, command.Driver{Out: abi.Bytes(&resp), Brief: brief})
	if err != nil {
		return nil, err
	}
	qp := &QP{QP: core, dev: d, sendCQ: spec.SendCQ.(*CQ), spec: spec}
	granted := core.Granted
	payload := max(uintptr(granted.MaxSendSGE)*sgeSize, uintptr(granted.MaxInlineData), atomicSize)
	qp.sq, err = mapRing(d.Dev, resp.SQMI, granted.MaxSendWR, sendHeadSize+payload)
	qp.sq.gate.MakeRoom, qp.qp = spec.MakeSendRoom, qp
	if err == nil && spec.SRQ == nil {
		err = qp.init(d.Dev, resp.RQMI, int(granted.MaxRecvWR), int(granted.MaxRecvSGE), spec.MakeRecvRoom)
	}
	if err != nil {
		return nil, provider.Abandon(qp, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[work.QPN(qp.Number())] = qp
	return qp, nil
}

// Destroy destroys the kernel's QP.
func (qp *QP) Destroy() error {
	qp.flushPendingBinds()
	qp.ctl.Lock()
	defer qp.ctl.Unlock()
	err := qp.QP.Destroy()
	qp.destroyed.Store(err == nil)
	return err
}

// Release unmaps the rings.
func (qp *QP) Release() {
	qp.dev.mu.Lock()
	if number := work.QPN(qp.Number()); qp.dev.qps[number] == qp { // A newer QP may have the number.
		delete(qp.dev.qps, number)
	}
	qp.dev.mu.Unlock()
	qp.restartAudit(false)
	qp.ctl.Lock()
	defer qp.ctl.Unlock()
	qp.audit.mu.Lock()
	defer qp.audit.mu.Unlock()
	qp.destroyed.Store(true)
	sys.UnmapBoth(qp.sq.mapping, qp.mapping)
	qp.sq, qp.ring = ring{}, ring{}
}

// PendingSends counts the sends that the kernel has not finished with.
func (qp *QP) PendingSends() int { return int(qp.sq.pending()) }

// PendingRecvs counts the receives that the kernel has not finished with.
func (qp *QP) PendingRecvs() int { return int(qp.pending()) }

// Modify changes the QP's attributes.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	qp.ctl.Lock()
	defer qp.ctl.Unlock()
	moves := cmd.AttrMask&abi.IB_QP_STATE != 0
	switch {
	case moves && cmd.QPState == abi.IB_QPS_SQD:
		// In Linux 6.12, req_check_sq_drain_done reads the state that the last lap left in the next free
		// slot, and would never end the draining.
		(*abi.RxeSendWQE)(qp.sq.slot(qp.sq.head.ProducerIndex)).State = 0
	case cmd.AttrMask == abi.IB_QP_STATE && cmd.QPState == abi.IB_QPS_RESET: // The kernel refuses a reset with more.
		qp.audit.resetting.Store(true)
		defer qp.audit.resetting.Store(false)
	}
	if err := qp.QP.Modify(cmd); err != nil {
		return err
	}
	if cmd.AttrMask&abi.IB_QP_MAX_QP_RD_ATOMIC != 0 && cmd.MaxRdAtomic > 0 && !qp.audit.on {
		if qp.state == abi.IB_QPS_SQD {
			qp.spec.Owner.Sweep() // The audit knows nothing of earlier sends.
		}
		qp.restartAudit(true)
	}
	if !moves {
		return nil
	}
	switch qp.state = cmd.QPState; {
	case qp.state == abi.IB_QPS_RESET:
		qp.spec.Owner.Sweep()
		qp.restartAudit(false)
	case qp.state == abi.IB_QPS_RTS && qp.sq.pending() > 0:
		// In Linux 6.1 and 6.12, rxe_qp_from_attr does not restart the sends that waited in SQD.
		_ = qp.Device.Doorbell(qp.Handle(), false) // If it fails, the QP has failed or gone, and their waiter is told.
	case qp.state == abi.IB_QPS_ERR && qp.spec.SRQ != nil:
		qp.reportLastWQE()
	}
	qp.failed.Store(qp.state == abi.IB_QPS_ERR)
	return nil
}

// multicastMu has this process's QPs join and leave groups in turn. In Linux 6.1 and 6.12, rxe_attach_mcast
// can attach a QP to a group that rxe_detach_mcg has just destroyed, and that QP can never be closed.
var multicastMu sync.Mutex

// SetMulticast attaches the QP to a group, or detaches it.
func (qp *QP) SetMulticast(gid [16]byte, lid uint16, attached bool) error {
	multicastMu.Lock()
	defer multicastMu.Unlock()
	return qp.QP.SetMulticast(gid, lid, attached)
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
	var refused error
	for i := range requests[:n] {
		s, slot := &requests[i], qp.sq.slot(index)
		if s.Op == work.Bind || s.Op == work.LocalInvalidate {
			if refused = qp.dev.trackWindow(s); refused != nil {
				n, refused = i, errs.Match(refused, provider.ErrRefused)
				break
			}
		}
		if old := (*abi.RxeSendWQE)(slot); old.Status != abi.IB_WC_SUCCESS {
			qp.audit.mu.Lock()
			qp.audit.saveLocalError(old)
			qp.audit.mu.Unlock()
		}
		cost += requestCost + putSend(slot, s)
		if i < len(refs) {
			putRef(slot, s, &refs[i])
		}
		index++
	}
	qp.sq.publish(index)
	if err := qp.Device.Doorbell(qp.Handle(), cost <= briefBytes); err != nil {
		return n, err
	}
	return n, refused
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
	case work.Write, work.WriteImm, work.Read:
		wqe.Ex = bits.ReverseBytes32(s.Imm) // It is zero but for WriteImm.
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
	wqe.IOVA, wqe.DMA.Length, wqe.DMA.Resid = s.Remote.Addr, uint32(length), uint32(length)
	return length
}

func putRemote(slot unsafe.Pointer, remote work.Remote) {
	wr := (*abi.RxeRDMAWR)(slot)
	wr.RemoteAddr, wr.RKey = remote.Addr, uint32(remote.Key)
}

func putAtomic(slot unsafe.Pointer, s *work.Send) {
	wr := (*abi.RxeAtomicWR)(slot)
	wr.RemoteAddr, wr.RKey, wr.CompareAdd = s.Remote.Addr, uint32(s.Remote.Key), s.Value
	if s.Op == work.CompareSwap {
		wr.CompareAdd, wr.Swap = s.Compare, s.Value
	}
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
