package rsocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/rdmacm"
)

// isShortage reports whether an error is for want of something that others may give back. EAGAIN is
// a cgroup's quota, or an adapter's firmware that has run out.
func isShortage(err error) bool { return sys.IsShortage(err) || errors.Is(err, syscall.EAGAIN) }

// mayFit reports whether the limit on locked memory has room for one connection.
func (c *Config) mayFit() bool {
	limit, limited := sys.MemlockLimit()
	least := cmp.Or(c.sizes(), smallSizes)
	return !limited || uint64(least.sendBuffer+least.recvBuffer) < limit
}

// A backoff is a pause that doubles each time.
type backoff struct{ last time.Duration }

func (b *backoff) pause(ctx context.Context, longest time.Duration) error {
	b.last = min(max(2*b.last, time.Millisecond), longest)
	select {
	case <-time.After(b.last):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// shortagePoll is how late the end of a shortage may be noticed. Nothing tells of it, since what is
// lacking may be held by any part of the program, or by another.
const shortagePoll = 50 * time.Millisecond

// A waitlist has connections wait out a shortage in order. Only the first keeps trying.
type waitlist struct {
	first chan struct{}
	cause atomic.Pointer[error]
}

func newWaitlist() *waitlist { return &waitlist{first: make(chan struct{}, 1)} }

// starved counts the connections in all waitlists.
var starved atomic.Int64

// newQueues is the function, but waits while its error is one that passes. If ctx ends first, the
// error matches both.
func (w *waitlist) newQueues(ctx context.Context, link *rdmacm.Link, config *Config, passes func(error) bool) (*queues, error) {
	var (
		q   *queues
		err error
	)
	settled := func() bool {
		if q, err = newQueues(ctx, link, config); err == nil || !passes(err) {
			return true
		}
		w.cause.Store(new(err))
		return false
	}
	if (len(w.first) == 0 || !config.mayFit()) && settled() {
		return q, err
	}
	starved.Add(1)
	defer starved.Add(-1)
	select {
	case w.first <- struct{}{}:
		defer func() { <-w.first }()
		for b := new(backoff); !settled() && b.pause(ctx, shortagePoll) == nil; {
		}
		if err == nil || ctx.Err() == nil {
			return q, err
		}
	case <-ctx.Done():
	}
	return nil, w.explain(ctx.Err())
}

// explain adds the latest shortage, if there has been one, to the reason why a wait has ended.
func (w *waitlist) explain(err error) error {
	if cause := w.cause.Load(); cause != nil {
		return fmt.Errorf("%w, for want of room: %w", err, *cause)
	}
	return err
}
