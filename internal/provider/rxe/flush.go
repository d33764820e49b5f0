package rxe

import (
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Receives have no doorbell, so the driver flushes them only as rxe_qp_error runs (Linux 6.1 and 6.12).
// A receive that is posted after its QP has failed waits until the QP is moved to the error state
// again. This file makes that move.

// scheduleFlushCheck follows a post to a QP that has failed, or to an empty queue. A QP that fails with
// no request outstanding gives no sign, so the next Tick must ask the driver about the second kind.
func (qp *QP) scheduleFlushCheck() {
	if qp.failed.Load() {
		qp.flushIfFailed()
	} else if qp.state != abi.IB_QPS_INIT && !qp.scheduled.Swap(true) {
		for done := false; !done; done = qp.dev.toCheck.CompareAndSwap(qp.nextToCheck, qp) {
			qp.nextToCheck = qp.dev.toCheck.Load()
		}
	}
}

// Tick checks the QPs that scheduleFlushCheck has listed. It runs beside the data path, and does not allocate.
func (d *device) Tick() {
	for next := d.toCheck.Swap(nil); next != nil; {
		qp := next
		next, qp.nextToCheck = qp.nextToCheck, nil
		qp.scheduled.Store(false)
		qp.flushIfFailed()
	}
}

// noteFailure follows a failed completion. A receive may have been posted since the QP failed.
func (qp *QP) noteFailure() {
	if qp.spec.SRQ == nil && !qp.failed.Swap(true) {
		go qp.flushIfFailed()
	}
}

// flushIfFailed has the driver flush the QP's receives, if it is in the error state. Its commands
// fail only when the device is going, which the QP's waiters are told.
func (qp *QP) flushIfFailed() {
	qp.ctl.Lock()
	defer qp.ctl.Unlock()
	if qp.destroyed.Load() || qp.pending() == 0 {
		return
	}
	// The sign of failure may be from before a reset. It is cleared first, so that a new one is not lost.
	qp.failed.Store(false)
	if resp, err := qp.Query(abi.IB_QP_STATE); err == nil && resp.QPState == abi.IB_QPS_ERR {
		qp.failed.Store(true)
		_ = qp.QP.Modify(toError)
	}
}

var toError = abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}

// reportLastWQE stands in for the event that a failed QP has let go of its SRQ. flush_recv_queue raises
// that in Linux 6.12, and nothing does in 6.1, so there the driver is given 20 ms to finish.
func (qp *QP) reportLastWQE() {
	if sys.KernelAtLeast(6, 12) {
		return
	}
	time.AfterFunc(20*time.Millisecond, func() {
		qp.ctl.Lock()
		defer qp.ctl.Unlock()
		if qp.state == abi.IB_QPS_ERR {
			qp.spec.Owner.LastWQE()
		}
	})
}
