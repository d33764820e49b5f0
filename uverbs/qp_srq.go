package uverbs

import (
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// An adapter takes one of an SRQ's receives as a message begins, and only a completion gives the slot
// back. A QP that is destroyed or reset in between writes none, so it goes to the error state first.

// lastWQETimeout bounds the wait for the last-WQE event, which cannot come while the device is ending.
const lastWQETimeout = time.Second

// mayHoldSRQSlot reports whether leaveSRQ has anything to do. The caller holds ctl.
func (qp *QP) mayHoldSRQSlot() bool {
	return qp.granted.SRQ != nil && qp.obj.dev.caps.ExtraCompletions == nil && qp.state != StateReset && qp.state != StateInit && !qp.lastWQE.Load()
}

// leaveSRQ has the adapter flush any receive that the QP has begun to fill. Its sends get no
// completions, as if it had not been flushed. The caller holds ctl, and goes on to destroy or reset it.
func (qp *QP) leaveSRQ() {
	if qp.state != StateError {
		_ = qp.sweepCQs() // What has been flushed already is kept. A broken CQ is its poller's concern.
		qp.discarding.Store(true)
		if qp.modify(&QPAttr{State: StateError}, AttrState) != nil { // The device has gone.
			return
		}
	}
	deadline := time.Now().Add(lastWQETimeout)
	for pause := 10 * time.Microsecond; !qp.lastWQE.Load() && time.Now().Before(deadline); pause = min(2*pause, time.Millisecond) {
		time.Sleep(pause)
	}
}

// discards reports whether a completion is that of a send which only leaveSRQ has flushed.
func (qp *QP) discards(c *work.Completion) bool {
	return c.Status == work.Flushed && c.Kind < work.KindRecv && qp.discarding.Load()
}
