package uverbs

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/sys"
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
	if peek := cq.peek.Load(); peek == nil {
		return 0, errNotCreated
	} else if peek.Empty() {
		return 0, nil
	}
	return cq.pollLocking(dst)
}

func (cq *CQ) pollLocking(dst []work.Completion) (n int, err error) {
	cq.mu.Lock()
	if cq.slowPath {
		n, err = cq.takeBacklog(dst)
	} else {
		var failed bool
		if n, failed = providerPoll(cq.provider, dst); failed || cq.tagged > 0 {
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
			qp.noteFailedRequest(c)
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
	cq.updateSlowPath()
	cq.channel.Interrupt()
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
		n, failed := providerPoll(cq.provider, room)
		cq.backlog = cq.backlog[:len(cq.backlog)+cq.complete(room[:n], failed)]
	}
	cq.updateSlowPath()
}

// Wait is Poll, but parks the goroutine until there is at least one completion. It returns the
// context's error if that ends first. Several goroutines may wait, and each completion goes to one.
// It allocates only the first time that it parks under a new cancellable context. On a device with no
// completion events, as some EFA adapters are, it sleeps between polls for up to a millisecond.
func (cq *CQ) Wait(ctx context.Context, dst []work.Completion) (int, error) {
	if !cq.ok() {
		return 0, errNotCreated
	}
	if len(dst) == 0 {
		return 0, fail("wait on", cq, errs.Invalid("there is no room for a completion"))
	}
	for spin, nap := cq.config.Spin, shortestNap; ; spin = 0 {
		if n, err := cq.Poll(dst); n > 0 || err != nil {
			return n, err
		}
		if spin > 0 && cq.spin(ctx, spin) {
			continue
		}
		if !cq.obj.dev.caps.NoEvents {
			if err := cq.park(ctx); err != nil {
				return 0, err
			}
		} else if err := ctx.Err(); err != nil {
			return 0, err
		} else {
			time.Sleep(nap)
			nap = min(2*nap, longestNap)
		}
	}
}

const (
	shortestNap = 10 * time.Microsecond
	longestNap  = time.Millisecond
)

// idle reports whether there is nothing to poll. The caller holds the lock.
func (cq *CQ) idle() bool { return !cq.slowPath && cq.provider.Empty() }

// spin reports whether the CQ had something to poll within the limit.
func (cq *CQ) spin(ctx context.Context, limit time.Duration) bool {
	const pollsPerClockRead = 32
	for start := time.Now(); time.Since(start) < limit && ctx.Err() == nil; {
		for range pollsPerClockRead {
			if peek := cq.peek.Load(); !peek.Empty() && (peek != neverEmpty || !cq.idleLocking()) {
				return true
			}
		}
	}
	return false
}

// idleLocking is how a spin looks at a CQ that has no Peek.
func (cq *CQ) idleLocking() bool {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.idle()
}

// park returns nil when it is worth polling again.
func (cq *CQ) park(ctx context.Context) error {
	select {
	case cq.turn <- struct{}{}:
	default:
		select {
		case cq.turn <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	err := cq.channel.Wait(ctx, cq.ready)
	<-cq.turn
	if err == nil {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.channelFailed(err)
	return nil
}

// channelFailed breaks the CQ, unless Close is the cause. Otherwise the kernel has taken the device away.
func (cq *CQ) channelFailed(err error) {
	if cq.broken == nil {
		cq.breakLocked(fmt.Errorf("%w (%w)", ErrRemoved, err))
	}
}

// checkOrArm reports whether there is something to poll. If not, the channel will become readable when there is.
func (cq *CQ) checkOrArm(fd uintptr) bool {
	cq.mu.Lock()
	if err := cq.rearm(fd); err != nil {
		cq.channelFailed(err)
	}
	// This is decided under the lock: if the CQ was left unarmed for a completion that another
	// poller then took, nothing would wake this waiter.
	ready := !cq.idle()
	cq.mu.Unlock()
	return ready
}

func (cq *CQ) rearm(fd uintptr) error {
	if cq.broken != nil {
		return nil
	}
	if cq.armed {
		var event abi.CompEventDesc
		if fired, err := sys.ReadEvent(fd, abi.Bytes(&event)); !fired {
			return err
		}
		cq.armed = false
		cq.provider.Event()
	}
	if !cq.idle() {
		return nil
	}
	cq.armed = true
	return cq.provider.Arm(cq.config.SolicitedOnly)
}
