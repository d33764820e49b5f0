package uverbs

import "github.com/goverbs/goverbs/uverbs/work"

// A software device has no doorbell for receives, so one that is posted after its QP has failed is
// flushed only when the QP is moved to the error state again. This file sees to that.

// noteFailure is called on any sign that the QP has entered the error state by itself. A receive
// may have been posted between then and now.
func (qp *QP) noteFailure() {
	if qp.obj.dev.caps.LazyFlush && qp.granted.SRQ == nil && !qp.failed.Swap(true) {
		go qp.reflush()
	}
}

// reflush makes the device flush receives that were posted in the error state.
func (qp *QP) reflush() {
	if qp.obj.lock() != nil {
		return
	}
	defer qp.obj.unlock()
	// The sign of failure may be from before a reset. It is cleared first, so that a new one is not lost.
	qp.failed.Store(false)
	if state, err := qp.kernelState(); err != nil || state != StateError {
		return
	}
	qp.failed.Store(true)
	qp.lockPosts()
	defer qp.unlockPosts()
	_ = qp.flushLate() // This fails only when the device is going, which its waiters are told.
}

// flushLate is reflush for a caller that holds every lock, and knows the QP's state.
func (qp *QP) flushLate() error {
	if !qp.obj.dev.caps.LazyFlush || qp.provider.PendingRecvs() == 0 {
		return nil
	}
	return qp.provider.Modify((&QPAttr{State: StateError}).command(AttrState))
}

// suspect has the device look at the QP soon. One that fails with no request outstanding gives no
// sign, so a receive posted into an empty queue may be waiting on a failed QP. The caller holds recvMu.
func (qp *QP) suspect() {
	if qp.state == StateInit {
		return
	}
	qp.suspected = true
	for list := &qp.obj.dev.suspects; ; {
		if qp.nextSuspect = list.Load(); list.CompareAndSwap(qp.nextSuspect, qp) {
			return
		}
	}
}

func (d *Device) checkSuspects() {
	for next := d.suspects.Swap(nil); next != nil; {
		qp := next
		qp.recvMu.Lock()
		next, qp.nextSuspect, qp.suspected = qp.nextSuspect, nil, false
		waiting := !qp.released && qp.provider.PendingRecvs() > 0
		qp.recvMu.Unlock()
		if waiting {
			qp.reflush()
		}
	}
}

// flushed completes a request that the device never will, behind all that it has completed. The
// caller holds the lock of the request's queue.
func (qp *QP) flushed(id uint64, send bool) {
	cq, c := qp.granted.RecvCQ, work.Completion{ID: id, Status: work.Flushed, Kind: work.KindRecv, QP: qp.number}
	if send {
		cq, c.Kind = qp.granted.SendCQ, work.KindSend
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.broken != nil {
		return
	}
	cq.sweepLocked()
	held := len(cq.backlog)
	cq.backlog = append(cq.backlog, c)
	cq.backlog = cq.backlog[:held+cq.complete(cq.backlog[held:], true)]
	cq.updateAttention()
	cq.channel.Interrupt()
}
