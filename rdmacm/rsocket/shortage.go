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

// isShortage reports whether an error is a shortage of something that others may free. EAGAIN is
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

// shortagePoll is how late the end of a shortage may be noticed. No event reports it, since the resource
// may be held by any part of the program, or by another.
const shortagePoll = 50 * time.Millisecond

// A waitlist is the connections that are waiting for a shortage to end, in order. Only the first retries.
type waitlist struct {
	first chan struct{}
	cause atomic.Pointer[error]
}

func newWaitlist() *waitlist { return &waitlist{first: make(chan struct{}, 1)} }

// waitlisted counts the connections in all waitlists.
var waitlisted atomic.Int64

// newQueues retries the function of that name while its error is temporary. If ctx ends first, the error
// matches both ctx's error and the shortage.
func (w *waitlist) newQueues(ctx context.Context, link *rdmacm.Link, config *Config, temporary func(error) bool) (*queues, error) {
	var (
		q   *queues
		err error
	)
	try := func() bool {
		if q, err = newQueues(ctx, link, config); err == nil || !temporary(err) {
			return true
		}
		w.cause.Store(new(err))
		return false
	}
	if (len(w.first) == 0 || !config.mayFit()) && try() {
		return q, err
	}
	waitlisted.Add(1)
	defer waitlisted.Add(-1)
	select {
	case w.first <- struct{}{}:
		defer func() { <-w.first }()
		for b := new(backoff); !try() && b.pause(ctx, shortagePoll) == nil; {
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
