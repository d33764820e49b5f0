package uverbs

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// markerID is the ID of the requests that Drain posts behind all others. The CQ drops their completions.
var markerID = rand.Uint64()

// Drain moves the QP to the error state, and waits until the device has finished with all its
// requests. It returns the QP's completions that nobody has polled, most of them flushed. Other
// QPs' completions stay in the CQ, in order, and other goroutines may go on polling it.
//
// An SRQ keeps the receives that the QP had not begun to fill. If ctx ends first, every completion
// stays in the CQ, and Drain can be called again.
func (qp *QP) Drain(ctx context.Context) ([]work.Completion, error) {
	wasReset := false
	err := qp.obj.control("drain", func() error {
		if wasReset = qp.state == StateReset; wasReset {
			return nil
		}
		return qp.modify(&QPAttr{State: StateError}, AttrState)
	})
	if err == nil && !wasReset {
		err = qp.awaitQuiet(ctx)
	}
	if err != nil {
		return nil, err
	}
	return append(qp.granted.SendCQ.extract(qp), qp.granted.RecvCQ.extract(qp)...), nil
}

// awaitQuiet waits for empty queues, and then for a marker through each: a device may free a
// request's slot just before it writes the completion.
func (qp *QP) awaitQuiet(ctx context.Context) error {
	grace := qp.obj.dev.caps.LastWQEGrace
	var marked time.Time
	steps := []func() (bool, error){
		func() (bool, error) {
			marked = time.Now()
			return qp.postMarkers()
		},
		func() (bool, error) { return qp.markers.Load() <= 0, nil },
		func() (bool, error) {
			return qp.granted.SRQ == nil || qp.lastWQE.Load() || grace > 0 && time.Since(marked) >= grace, nil
		},
		func() (bool, error) { return true, nil }, // one more sweep
	}
	// The CQ's events belong to its waiters, so this polls, less and less often.
	for pause := 10 * time.Microsecond; len(steps) > 0; {
		done := false
		err := qp.obj.control("drain", func() (err error) {
			if qp.state != StateError {
				return explain(ErrState, "it was moved to %s meanwhile", qp.state)
			}
			if err = qp.sweepCQs(); err == nil {
				done, err = steps[0]()
			}
			return err
		})
		if err != nil {
			return err
		}
		if done {
			steps = steps[1:]
			continue
		}
		select {
		case <-time.After(pause):
			pause = min(2*pause, 10*time.Millisecond)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// postMarkers posts Drain's markers if the queues are empty, and reports whether they were.
func (qp *QP) postMarkers() (bool, error) {
	ownRecvs := qp.granted.SRQ == nil
	qp.lockPosts()
	defer qp.unlockPosts()
	if qp.provider.PendingSends() > 0 || ownRecvs && qp.provider.PendingRecvs() > 0 {
		return false, nil
	}
	// What was flushed since the last sweep is swept now, to leave the CQs room for the markers.
	if err := qp.sweepCQs(); err != nil {
		return false, err
	}
	if ownRecvs {
		qp.markers.Add(int32(providerPostRecv(qp.provider, []work.Recv{{ID: markerID}})))
		if err := qp.flushLate(); err != nil {
			return false, err
		}
	}
	n, err := providerPostSend(qp.provider, []work.Send{{ID: markerID}}, []provider.Ref{{}})
	qp.markers.Add(int32(n))
	qp.posted += uint64(n)
	return true, err
}

// sweepCQs moves what the QP's CQs hold to their backlogs, and fails if either is broken.
func (qp *QP) sweepCQs() (err error) {
	for _, cq := range [...]*CQ{qp.granted.SendCQ, qp.granted.RecvCQ} {
		cq.mu.Lock()
		cq.sweepLocked()
		err = firstError(err, cq.broken)
		cq.mu.Unlock()
	}
	return err
}

// extract takes a QP's completions out of the backlog.
func (cq *CQ) extract(qp *QP) (own []work.Completion) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.backlog = slices.DeleteFunc(cq.backlog, func(c work.Completion) bool {
		if c.QP != qp.number || c.Tag != qp.tag {
			return false
		}
		own = append(own, c)
		return true
	})
	cq.updateAttention()
	return own
}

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
