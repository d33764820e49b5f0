package ucma

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// fuse is a context that is cancelled once it has been looked at a number of times.
type fuse struct {
	context.Context
	cancel context.CancelFunc
	left   int
}

func (f *fuse) Err() error {
	if f.left--; f.left < 0 {
		f.cancel()
	}
	return f.Context.Err()
}

func TestCancelledWaiterLeavesTheEventToAnother(t *testing.T) {
	for looks := range 6 {
		synctest.Test(t, func(t *testing.T) {
			id := (&channel{ids: map[uint64]*ID{}, ended: errs.ErrClosed}).add(false)
			first := &fuse{left: looks}
			first.Context, first.cancel = context.WithCancel(t.Context())
			defer first.cancel()
			taken := make(chan Event, 2)
			for _, ctx := range []context.Context{first, t.Context()} {
				go func() {
					if e, err := id.Next(ctx, 0); err == nil {
						taken <- e
					}
				}()
				synctest.Wait()
			}
			id.push(Event{Type: abi.RDMA_CM_EVENT_ESTABLISHED})
			if synctest.Wait(); len(taken) != 1 {
				t.Errorf("with the first waiter cancelled after %d looks, the event went to %d waiters", looks, len(taken))
			}
		})
	}
}

func TestWatchGivesEveryEventInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		id := (&channel{ids: map[uint64]*ID{}, ended: errs.ErrClosed}).add(false)
		var (
			seen   []int32
			causes []error
		)
		proceed := make(chan struct{})
		id.push(Event{Status: 1}) // before there is a handler
		id.Watch(func(e Event, err error) {
			if <-proceed; err != nil {
				causes = append(causes, err)
			} else {
				seen = append(seen, e.Status)
			}
		})
		synctest.Wait()
		id.push(Event{Status: 2}) // while it is busy
		close(proceed)
		synctest.Wait()
		id.push(Event{Status: 3}) // while it is idle
		synctest.Wait()
		id.push(Event{Type: abi.RDMA_CM_EVENT_DEVICE_REMOVAL, Status: 4})
		id.end(errs.ErrClosed)
		synctest.Wait()
		if !slices.Equal(seen, []int32{1, 2, 3, 4}) || len(causes) != 1 || !errors.Is(causes[0], errs.ErrRemoved) {
			t.Errorf("the handler got %v, and then %v", seen, causes)
		}
	})
}

func TestEveryWaiterHearsOfTheEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		id := (&channel{ids: map[uint64]*ID{}, ended: errs.ErrClosed}).add(false)
		if _, err := id.Next(t.Context(), time.Second); !errors.Is(err, ErrNoEvent) {
			t.Errorf("with no event, got %v", err)
		}
		results := make(chan error, 5)
		for range cap(results) {
			go func() {
				_, err := id.Next(t.Context(), 0)
				results <- err
			}()
		}
		synctest.Wait()
		id.DeviceRemoved(errs.ErrRemoved)
		got := map[error]int{}
		for range cap(results) {
			got[<-results]++
		}
		if got[nil] != 1 || got[errs.ErrRemoved] != cap(results)-1 {
			t.Errorf("the waiters got %v", got)
		}
	})
}

// After a change of credentials one thread runs every command, and an iWARP connect can hold it for minutes.
func TestAWaiterDoesNotQueueBehindABlockedCommand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocked := make(thread)
		id := (&channel{ids: map[uint64]*ID{}, thread: blocked, file: &file{thread: blocked}}).add(false)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := id.Next(ctx, 0); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}
