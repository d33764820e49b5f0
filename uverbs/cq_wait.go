package uverbs

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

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
	for spin, sleep := cq.config.Spin, shortestSleep; ; spin = 0 {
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
			time.Sleep(sleep)
			sleep = min(2*sleep, longestSleep)
		}
	}
}

const (
	shortestSleep = 10 * time.Microsecond
	longestSleep  = time.Millisecond
)

// idle reports whether there is nothing to poll. The caller holds the lock.
func (cq *CQ) idle() bool { return !cq.slowPath && cq.provider.Empty() }

// spin reports whether the CQ had something to poll within the limit.
func (cq *CQ) spin(ctx context.Context, limit time.Duration) bool {
	const pollsPerClockRead = 32
	for start := time.Now(); time.Since(start) < limit && ctx.Err() == nil; {
		for range pollsPerClockRead {
			if !cq.peek.Load().Empty() {
				return true
			}
		}
	}
	return false
}

// park returns nil when it is worth polling again.
func (cq *CQ) park(ctx context.Context) error {
	if err := cq.turn.take(ctx); err != nil {
		return err
	}
	err := cq.channel.Wait(ctx, cq.ready)
	cq.turn.release()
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

// checkOrArm reports whether there is something to poll. If not, the channel will become readable
// when there is. A waiter that an event has woken finds its completion at once, and the event is left
// for the next wait to read, which keeps that system call out of the completion's latency.
func (cq *CQ) checkOrArm(fd uintptr) bool {
	cq.mu.Lock()
	// This is decided under the lock: if the CQ was left unarmed for a completion that another
	// poller then took, nothing would wake this waiter.
	ready := !cq.idle()
	if !ready {
		if err := cq.rearm(fd); err != nil {
			cq.channelFailed(err)
		}
		ready = !cq.idle()
	}
	cq.mu.Unlock()
	return ready
}

// rearm arms the CQ, unless it is armed and its event has yet to come.
func (cq *CQ) rearm(fd uintptr) error {
	if cq.armed {
		var event abi.CompEventDesc
		if fired, err := sys.ReadEvent(fd, abi.Bytes(&event)); !fired {
			return err
		}
		cq.provider.Event()
	}
	cq.armed = true
	return cq.provider.Arm(cq.config.SolicitedOnly)
}

// waitLock is a mutex for which a wait can be cancelled. It is cheaper than a channel when free.
type waitLock struct {
	held   atomic.Bool
	queued atomic.Int32
	freed  chan struct{} // has room for one
}

func (l *waitLock) take(ctx context.Context) error {
	if l.held.CompareAndSwap(false, true) {
		return nil
	}
	l.queued.Add(1)
	defer l.queued.Add(-1)
	for !l.held.CompareAndSwap(false, true) {
		select {
		case <-l.freed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (l *waitLock) release() {
	if l.held.Store(false); l.queued.Load() > 0 {
		select {
		case l.freed <- struct{}{}:
		default:
		}
	}
}
