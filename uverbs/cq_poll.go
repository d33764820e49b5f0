package uverbs

import (
	"slices"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Poll moves completions into dst and returns how many. It does not wait for any, and unless
// something has failed it neither allocates nor enters the kernel. A failed request is a completion,
// not an error: see [work.Completion.Err]. An error means that the CQ is closed, or has overrun and
// given up all that it held.
func (cq *CQ) Poll(dst []work.Completion) (int, error) {
	if cq == nil {
		return 0, errNotCreated
	}
	peek := cq.peek.Load()
	if peek == nil {
		return 0, errNotCreated
	}
	if peek.RingEmpty() {
		if peek.Next == nil { // The usual CQ, with one ring, is spared the loop.
			return 0, nil
		} else if peek.Next.Empty() {
			return 0, nil
		}
	}
	return cq.pollLocking(dst)
}

func (cq *CQ) pollLocking(dst []work.Completion) (n int, err error) {
	cq.mu.Lock()
	if cq.slowPath {
		n, err = cq.takeBacklog(dst)
	} else {
		var failed bool
		if n, failed = cq.provider.Poll(provider.Borrow(dst)); failed || cq.tagged > 0 {
			n = cq.complete(dst[:n], failed)
		}
	}
	cq.mu.Unlock()
	return n, err
}

// complete adds what the provider does not know to its completions, and returns how many remain.
func (cq *CQ) complete(dst []work.Completion, failed bool) int {
	n := len(dst)
	if failed {
		n = cq.noteFailures(dst)
	}
	if cq.tagged > 0 {
		for i := range dst[:n] {
			if qp := cq.owner(dst[i].QP); qp != nil {
				dst[i].Tag = qp.tag
			}
		}
	}
	return n
}

func (cq *CQ) owner(number work.QPN) *QP {
	if cq.lastQP == nil || cq.lastQP.number != number {
		cq.lastQP = cq.qps[number]
	}
	return cq.lastQP
}

// noteFailures tells QPs of their failed requests, removes Drain's markers, and returns how many completions remain.
func (cq *CQ) noteFailures(completions []work.Completion) (n int) {
	for i := range completions {
		c := &completions[i]
		if qp := cq.owner(c.QP); c.Status != work.Success && qp != nil {
			if c.ID == markerID {
				qp.markers.Add(-1)
				continue
			}
			if cq == qp.granted.SendCQ && (c.Kind == work.KindBind || c.Kind == work.KindLocalInvalidate) {
				qp.failedChanges++
			}
			if qp.discards(c) {
				continue
			}
			if c.Status == work.Flushed {
				qp.noteStop(errNoReason, nil)
			} else {
				qp.noteStop(errRequest, c)
			}
		}
		completions[n] = *c
		n++
	}
	return n
}

func (cq *CQ) takeBacklog(dst []work.Completion) (int, error) {
	if len(cq.backlog) == 0 {
		return 0, fail("poll", cq, cq.broken)
	}
	n := copy(dst, cq.backlog)
	if cq.backlog = cq.backlog[n:]; len(cq.backlog) == 0 {
		cq.backlog = nil
		cq.updateSlowPath()
	}
	return n, nil
}

// sweepLocked moves all that the device has written to the backlog, where any poller will still find it.
func (cq *CQ) sweepLocked() {
	const batch = 64
	if cq.released || cq.provider.Empty() {
		return
	}
	cq.holdPeek()
	// The bound keeps a device that fills the ring as fast as it is emptied from holding the lock for ever.
	for left := cq.provider.Capacity(); left > 0 && !cq.provider.Empty(); left -= batch {
		cq.backlog = slices.Grow(cq.backlog, batch)
		room := cq.backlog[len(cq.backlog):][:batch]
		n, failed := cq.provider.Poll(provider.Borrow(room))
		cq.backlog = cq.backlog[:len(cq.backlog)+cq.complete(room[:n], failed)]
	}
	cq.updateSlowPath()
}
