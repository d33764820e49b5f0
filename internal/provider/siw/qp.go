package siw

import (
	"errors"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// QP is a queue pair.
//
// In Linux 6.1 and 6.12, siw_sq_flush and siw_rq_flush run as a QP fails, and never again. Package rdmacm
// moves the QP to the error state however its connection ends, and from then on this provider does the flushing.
type QP struct {
	sq ring
	rq recvQueue // unmapped if the QP has an SRQ
	command.QP
	aliases aliases
	senders *senders // those of the send CQ
	failed  bool
	owner   provider.Owner
}

// spareEntries keeps a QP's rings from filling. In Linux 6.1 and 6.12, siw_sq_flush and siw_rq_flush
// clear an entry's flags, wake the CQ's waiter and clear the flags again, which would wipe out a request
// posted there in between. They have finished with an entry once they have cleared the next.
const spareEntries = 1

func (d *device) NewQP(spec provider.QPSpec) (provider.QP, error) {
	spec.Command.Cap.MaxSendWR += spareEntries
	if spec.SRQ == nil {
		spec.Command.Cap.MaxRecvWR += spareEntries
	}
	var resp abi.SIWCreateQPResp
	core, err := command.NewQP(d.Dev, spec.Command, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	qp, want := &QP{QP: core, owner: spec.Owner}, spec.Command.Cap
	qp.senders = &spec.SendCQ.(*CQ).senders
	qp.sq, err = mapRing(d.Dev, resp.SQKey, resp.NumSQE, want.MaxSendWR, maxSendDepth, unsafe.Sizeof(abi.SIWSendWQE{}), 0)
	qp.sq.spare, qp.sq.gate.MakeRoom = spareEntries, spec.MakeSendRoom
	if err == nil && spec.SRQ == nil {
		qp.rq, err = mapRecvQueue(d.Dev, resp.RQKey, resp.NumRQE, want.MaxRecvWR, want.MaxRecvSGE)
		qp.rq.spare, qp.rq.gate.MakeRoom = spareEntries, spec.MakeRecvRoom
	}
	if err != nil {
		return nil, provider.Abandon(qp, err)
	}
	qp.aliases = aliases{work.QPN(qp.Number()), make([]atomic.Uint64, aliasLaps*qp.sq.size)}
	qp.senders.add(&qp.aliases)
	qp.Granted = want
	qp.Granted.MaxSendWR, qp.Granted.MaxRecvWR, qp.Granted.MaxInlineData = qp.sq.depth(), qp.rq.depth(), abi.SIW_MAX_INLINE
	return qp, nil
}

// Release unmaps the rings.
func (qp *QP) Release() {
	qp.senders.remove(&qp.aliases)
	sys.UnmapBoth(qp.sq.mapping, qp.rq.mapping)
	qp.sq, qp.rq.ring = ring{}, ring{}
}

// PendingSends counts the sends that the kernel has not taken.
func (qp *QP) PendingSends() int { return int(qp.sq.pending()) }

// PendingRecvs counts the receives that the kernel has not taken.
func (qp *QP) PendingRecvs() int { return int(qp.rq.pending()) }

// Modify changes the QP's attributes. If the QP had failed by itself, the error state takes back
// what was posted since.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	moves := cmd.AttrMask&abi.IB_QP_STATE != 0
	// The driver has made this move itself. In Linux 6.1 and 6.12, siw_qp_llp_data_ready overlooks data
	// that arrives while siw_verbs_modify_qp holds the QP's lock, so the driver must not be told.
	if moves && cmd.QPState == abi.IB_QPS_RTS {
		return nil
	}
	err := qp.QP.Modify(cmd)
	if err == nil && moves && cmd.QPState == abi.IB_QPS_ERR {
		qp.failed = true
		qp.sq.reclaim(func(id uint64) { qp.owner.Flushed(qp.senders.reveal(qp.aliases.qp, id), true) })
		qp.rq.reclaim(func(id uint64) { qp.owner.Flushed(id, false) })
		if qp.rq.base == nil { // The QP has let go of its SRQ, though the driver has no event to say so.
			qp.owner.LastWQE()
		}
	}
	return err
}

// Query swaps the two read depths back. In Linux 6.1 and 6.12, siw_query_qp gives each under the other's name.
func (qp *QP) Query(mask uint32) (abi.QueryQPResp, error) {
	resp, err := qp.QP.Query(mask)
	resp.MaxRdAtomic, resp.MaxDestRdAtomic = resp.MaxDestRdAtomic, resp.MaxRdAtomic
	// The driver has no RESET of its own, but in Linux 6.1 siw_query_qp leaves the state out.
	if err == nil && resp.QPState == abi.IB_QPS_RESET {
		resp.QPState, err = qp.inferState()
	}
	return resp, err
}

// inferState rings the doorbell, which is refused until the QP has been connected. A QP that has
// failed by itself passes for RTS.
func (qp *QP) inferState() (uint8, error) {
	if qp.failed {
		return abi.IB_QPS_ERR, nil
	}
	err := qp.Device.Doorbell(qp.Handle(), false)
	if errors.Is(err, syscall.ENOTCONN) {
		return abi.IB_QPS_INIT, nil
	}
	return abi.IB_QPS_RTS, err
}

// PostRecv posts as many receives as fit.
func (qp *QP) PostRecv(requests []work.Recv) (n int) {
	if !qp.failed {
		return qp.rq.PostRecv(requests)
	}
	for ; n < len(requests) && qp.rq.admits(&requests[n]); n++ {
		qp.owner.Flushed(requests[n].ID, false)
	}
	return n
}

// PostSend posts as many sends as fit, and rings the doorbell unless the kernel is sure to find them.
func (qp *QP) PostSend(requests []work.Send, _ []provider.Ref) (n int, err error) {
	if qp.failed {
		for i := range requests {
			qp.owner.Flushed(requests[i].ID, true)
		}
		return len(requests), nil
	}
	sq := &qp.sq
	before := sq.at(sq.next - 1)
	for requests = requests[:sq.admit(len(requests))]; n < len(requests) && !sq.full(); n++ {
		h := sq.at(sq.next)
		word := putSend((*abi.SIWSendWQE)(unsafe.Pointer(h)), &requests[n])
		if needsAlias(&requests[n]) {
			h.id, word = qp.aliases.hide(sq.next, h.id), word|abi.SIW_WQE_SIGNALLED
		}
		sq.publish(h, word)
	}
	// The kernel goes on until it meets an empty entry, so if it has yet to take the one before
	// these, it will take these too. After a whole lap, that entry is one of these.
	if n == 0 || n < int(sq.size) && before.posted() {
		return n, nil
	}
	// The kernel transmits in the caller, and may wait for the socket.
	if err = qp.Device.Doorbell(qp.Handle(), false); errors.Is(err, syscall.ENOTCONN) {
		err = nil // The connection is ending, and these will be flushed.
	}
	return n, err
}

// putSend fills in an entry, but for the word that hands it over, which it returns.
func putSend(wqe *abi.SIWSendWQE, s *work.Send) uint32 {
	wqe.ID, wqe.RKey, wqe.RAddr = s.ID, uint32(s.Remote.Key), s.Remote.Addr
	flags, opcode := uint32(abi.SIW_WQE_VALID), uint8(abi.SIW_OP_SEND)
	switch {
	case s.Op == work.Write:
		opcode = abi.SIW_OP_WRITE
	case s.Op == work.Read:
		opcode = abi.SIW_OP_READ
	case s.Flags&work.Solicited != 0:
		flags |= abi.SIW_WQE_SOLICITED
	}
	if s.Flags&work.Unsignaled == 0 {
		flags |= abi.SIW_WQE_SIGNALLED
	}
	// In Linux 6.1 and 6.12, siw_activate_tx_from_sq stops the queue for good at a fenced read. A read
	// needs no fence, since reads are answered in order.
	if s.Flags&work.Fence != 0 && s.Op != work.Read {
		flags |= abi.SIW_WQE_READ_FENCE
	}
	if n := putSGL(&wqe.SGE, s.SGL); n > 0 {
		return requestWord(flags, n, opcode)
	}
	wqe.SGE[0] = abi.SGE{Length: uint32(len(s.Inline))}
	if len(s.Inline) > 0 {
		flags |= abi.SIW_WQE_INLINE
		copy((*[abi.SIW_MAX_INLINE]byte)(unsafe.Pointer(&wqe.SGE[1]))[:], s.Inline)
	}
	return requestWord(flags, 1, opcode)
}
