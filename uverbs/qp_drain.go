package uverbs

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// markerID is the ID of the requests that Drain posts behind all others. The CQ drops their completions.
var markerID = rand.Uint64()

var errMoved = errs.Explain(ErrState, "it was moved to another state meanwhile")

// Drain moves the QP to the error state, and waits until the device has finished with all its
// requests. It returns the QP's completions that nobody has polled, most of them flushed. Other
// QPs' completions stay in the CQ, in order, and other goroutines may go on polling it.
//
// An SRQ keeps the receives that the QP had not begun to fill. One that it had half filled comes
// back flushed, except that Soft-RoCE on Linux 6.12 drops it without a completion. If ctx ends first,
// every completion stays in the CQ, and Drain can be called again. An EFA adapter does not flush, so
// there Drain gives errors.ErrUnsupported. On iWARP, Drain also ends the connection.
func (qp *QP) Drain(ctx context.Context) ([]work.Completion, error) {
	wasReset := false
	err := qp.control("drain", func() error {
		if qp.obj.dev.caps.NoFlush {
			return errs.Unsupported("this device does not flush requests; wait for the sends' completions, and then close the QP")
		}
		if wasReset = qp.state == StateReset; wasReset {
			return nil
		}
		return qp.modify(&QPAttr{State: StateError}, AttrState)
	})
	if err == nil && !wasReset {
		err = qp.awaitFlush(ctx, "drain")
	}
	if err != nil {
		return nil, err
	}
	return append(qp.granted.SendCQ.extract(qp), qp.granted.RecvCQ.extract(qp)...), nil
}

// awaitFlush waits for empty queues, and then for a marker through each: a device may free a
// request's slot just before it writes the completion.
func (qp *QP) awaitFlush(ctx context.Context, op string) error {
	// The markers go one at a time into CQs that have just been swept, so that they overrun none.
	markerSeen := func() (bool, error) { return qp.markers.Load() <= 0, nil }
	steps := []func() (bool, error){
		func() (bool, error) { return qp.postMarker(true) },
		markerSeen,
		func() (bool, error) { return qp.postMarker(false) },
		markerSeen,
		func() (bool, error) { return qp.granted.SRQ == nil || qp.lastWQE.Load(), nil },
		func() (bool, error) { return true, nil }, // one more sweep
	}
	// The CQ's events belong to its waiters, so this polls, less and less often.
	for pause := 10 * time.Microsecond; len(steps) > 0; {
		done := false
		err := qp.control(op, func() (err error) {
			if qp.state != StateError {
				return errs.Explain(errMoved, "it was moved to %s meanwhile", qp.state)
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

// postMarker posts a send or a receive if the device has flushed all that it will by itself, and reports whether it has.
func (qp *QP) postMarker(send bool) (flushed bool, err error) {
	qp.lockPosts()
	defer qp.unlockPosts()
	// An adapter keeps the slots of unsignalled sends until a later completion, such as the marker's.
	if qp.provider.PendingSends() > qp.unsignaled || qp.granted.SRQ == nil && qp.provider.PendingRecvs() > 0 {
		return false, nil
	}
	if err := qp.sweepCQs(); err != nil {
		return false, err
	}
	n := 0
	if send {
		n, err = qp.provider.PostSend([]work.Send{{ID: markerID}}, []provider.Ref{{}})
		qp.posted, qp.unsignaled = qp.posted+uint64(n), 0
	} else if qp.granted.SRQ == nil {
		n = qp.provider.PostRecv([]work.Recv{{ID: markerID}})
	}
	qp.markers.Add(int32(n))
	return true, err
}

// sweepCQs moves what the QP's CQs hold to their backlogs, and fails if either is broken.
func (qp *QP) sweepCQs() (err error) {
	for _, cq := range [...]*CQ{qp.granted.SendCQ, qp.granted.RecvCQ} {
		cq.mu.Lock()
		cq.sweepLocked()
		err = cmp.Or(err, cq.broken)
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
	cq.updateSlowPath()
	return own
}
