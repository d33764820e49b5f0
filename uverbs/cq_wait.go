package uverbs

import (
	"context"
	"fmt"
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
			if !cq.peek.Load().Empty() {
				return true
			}
		}
	}
	return false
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
