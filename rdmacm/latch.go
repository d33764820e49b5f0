package rdmacm

import (
	"sync"
	"sync/atomic"
)

// A latch records the first reason for which something ended. The zero latch is not set.
type latch struct {
	once  sync.Once
	begun atomic.Bool
	cause error

	mu       sync.Mutex
	finished bool
	ch       chan struct{} // made when it is first needed
}

// set calls cleanup, which may be nil, and records cause, the first time. Every call returns only once that is done.
func (l *latch) set(cause error, cleanup func()) {
	l.once.Do(func() {
		l.cause = cause
		if l.begun.Store(true); cleanup != nil {
			cleanup()
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.finished = true; l.ch != nil {
			close(l.ch)
		}
	})
}

// doneForNil is the Done of a nil or zero object.
func doneForNil() <-chan struct{} { return (&latch{finished: true}).done() }

func (l *latch) done() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ch == nil {
		if l.ch = make(chan struct{}); l.finished {
			close(l.ch)
		}
	}
	return l.ch
}

// err waits for a cleanup that is under way, so whoever has seen its effects gets the cause.
func (l *latch) err() error {
	if !l.begun.Load() {
		return nil
	}
	<-l.done()
	return l.cause
}
