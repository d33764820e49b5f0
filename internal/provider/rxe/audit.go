package rxe

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The driver can give a send's completion the wrong status in two ways. This file reads the truth from
// the send ring.
//
// In Linux 6.1 and 6.12, when packets are lost or late, check_psn and check_ack can take a plain
// acknowledgement for the answer to a read or an atomic, which then succeeds without its result. The
// request's slot still counts the missing bytes. Completions come in the order of the slots, so counting
// the signalled slots tells which completion is false. That becomes the failure that an adapter
// would report: BadResponse, with the QP in the error state.
//
// In Linux 6.12, rxe_requester records a local error in the request's slot, and flush_send_wqe then
// reports that request as flushed, like the rest.

// audit is what a QP's polls, posts and resets share of its send ring.
type audit struct {
	mu sync.Mutex
	auditState
	// resetting is set while the kernel may wipe the ring, so that no result can be checked.
	resetting atomic.Bool
	// failed is set once a false success has been found.
	failed atomic.Bool
}

type auditState struct {
	// on is set while the QP may issue reads. It changes only while nothing is being posted.
	on bool
	// next is the first slot that has not been read.
	next uint32
	// valid counts the completions still to come from the slots before a short one.
	valid int
	// short is set once a slot lacks its result, as one that has been flushed does too.
	short bool

	// localError is the status of the send with localID, if that failed before it left.
	localError work.Status
	localID    uint64
	// searched is set once the whole ring has been searched for such a send.
	searched bool
}

// inspect corrects the statuses of completions, and reports whether any shows that its QP has failed.
func (cq *CQ) inspect(completions []work.Completion) (failed bool) {
	for i := range completions {
		c := &completions[i]
		if c.Status == work.Success && c.Kind >= work.KindRecv {
			continue
		}
		switch qp := cq.findQP(c.QP); {
		case c.Status != work.Success:
			if failed = true; qp != nil {
				qp.noteFailure()
				qp.restoreLocalError(cq, c)
			}
		case qp != nil:
			failed = qp.checkSuccess(c) || failed
		}
	}
	return failed
}

func (cq *CQ) findQP(number work.QPN) *QP {
	if qp := cq.lastQP; qp == nil || qp.Number() != uint32(number) || qp.destroyed.Load() {
		cq.dev.mu.RLock()
		cq.lastQP = cq.dev.qps[number]
		cq.dev.mu.RUnlock()
	}
	return cq.lastQP
}

// restartAudit forgets all that is known of the ring, and turns the check of results on or off.
func (qp *QP) restartAudit(on bool) {
	a, audited := &qp.audit, &qp.sendCQ.audited
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.failed.Store(false); a.on {
		audited.Add(-1)
	}
	if a.auditState = (auditState{on: on}); on {
		a.next = atomic.LoadUint32(&qp.sq.head.ConsumerIndex)
		audited.Add(1)
	}
}

// checkSuccess takes each of the QP's successful completions of sends, in order. It reports whether
// the QP has failed the check.
func (qp *QP) checkSuccess(c *work.Completion) (failed bool) {
	a := &qp.audit
	a.mu.Lock()
	switch {
	case !a.on:
	case a.failed.Load():
		c.Status = work.Flushed
	case !a.resultsValid(&qp.sq):
		c.Status = work.BadResponse
		a.failed.Store(true)
		go qp.failAfterAudit()
	case a.resetting.Load():
		c.Status = work.Flushed
	}
	a.mu.Unlock()
	return a.failed.Load()
}

// resultsValid reports whether the next request to succeed, and all before it, have their results.
// The caller holds a.mu.
func (a *audit) resultsValid(sq *ring) bool {
	if a.valid == 0 {
		a.read(sq)
	}
	if a.valid == 0 {
		return !a.short
	}
	a.valid--
	return true
}

// catchUp reads the slots that the kernel has finished with, before a post reuses them.
func (a *audit) catchUp(sq *ring) {
	a.mu.Lock()
	a.read(sq)
	a.mu.Unlock()
}

func (a *audit) read(sq *ring) {
	for end := atomic.LoadUint32(&sq.head.ConsumerIndex); !a.short && (end-a.next)&sq.mask != 0; a.next++ {
		wqe := (*abi.RxeSendWQE)(sq.slot(a.next))
		switch wqe.Opcode {
		case abi.IB_UVERBS_WR_RDMA_READ, abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP, abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD:
			a.short = wqe.DMA.Resid != 0
		}
		if !a.short && wqe.SendFlags&abi.IB_SEND_SIGNALED != 0 {
			a.valid++
		}
	}
}

// failAfterAudit moves the QP to the error state, unless it has been reset or destroyed meanwhile.
func (qp *QP) failAfterAudit() {
	qp.ctl.Lock()
	defer qp.ctl.Unlock()
	if qp.audit.failed.Load() && !qp.destroyed.Load() {
		_ = qp.QP.Modify(toError) // This fails only when the device is going.
		qp.noteFailure()
	}
}

// saveLocalError remembers the first slot that has a local error. The caller holds a.mu.
func (a *audit) saveLocalError(wqe *abi.RxeSendWQE) {
	switch status := work.Status(wqe.Status); status {
	case work.LocalProtection, work.LocalOperation, work.LocalLength, work.BindFailed:
		if !a.searched && a.localError == work.Success {
			a.localError, a.localID = status, wqe.WRID
		}
	}
}

// restoreLocalError gives a local error's status to the first failed completion with that send's ID,
// which is another request's only if the two have one ID.
func (qp *QP) restoreLocalError(cq *CQ, c *work.Completion) {
	a := &qp.audit
	a.mu.Lock()
	defer a.mu.Unlock()
	if cq != qp.sendCQ || qp.sq.head == nil {
		return
	}
	for index := uint32(0); !a.searched && index <= qp.sq.mask; index++ {
		a.saveLocalError((*abi.RxeSendWQE)(qp.sq.slot(index)))
	}
	if a.searched = true; a.localError != work.Success && c.ID == a.localID {
		if c.Status == work.Flushed {
			c.Status = a.localError
		}
		a.localError = work.Success
	}
}
