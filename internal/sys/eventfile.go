package sys

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"
)

// EventFile is an fd that becomes readable when the kernel has an event. Waiting on it parks a
// goroutine on the runtime's poller. Only one goroutine may wait at a time.
type EventFile struct {
	file *os.File
	conn syscall.RawConn

	// Registering with a context allocates, so the last registration is kept for the next wait.
	watched <-chan struct{}
	mu      sync.Mutex
	unwatch func() bool
	closed  bool
}

// NewEventFile takes ownership of fd, even if it fails.
func NewEventFile(fd int, name string) (*EventFile, error) {
	nonblockErr := setNonblock(fd)
	file := os.NewFile(uintptr(fd), name)
	conn, connErr := file.SyscallConn()
	// os.NewFile hides a failure to join the poller, and setting a deadline reveals it.
	if err := errors.Join(nonblockErr, connErr, file.SetReadDeadline(time.Time{})); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("add %s to the poller: %w", name, err)
	}
	return &EventFile{file: file, conn: conn}, nil
}

// Wait calls ready, and again whenever the fd becomes readable, until it returns true. It also
// returns nil after Interrupt, so the caller must loop. It returns the
// context's error if that has ended, and some other error if the file is closed or dead.
func (e *EventFile) Wait(ctx context.Context, ready func(fd uintptr) bool) error {
	if done := ctx.Done(); done != nil {
		if err := ctx.Err(); err != nil {
			return err
		}
		if done != e.watched {
			e.watch(ctx)
		}
	}
	err := e.conn.Read(ready)
	if err != nil && errors.Is(err, os.ErrDeadlineExceeded) {
		// The deadline is cleared before the context is checked, so that no cancellation is lost.
		if err := e.file.SetReadDeadline(time.Time{}); err != nil {
			return err
		}
		return ctx.Err()
	}
	return err
}

func (e *EventFile) watch(ctx context.Context) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return
	}
	if e.unwatch != nil {
		e.unwatch()
	}
	e.watched, e.unwatch = ctx.Done(), context.AfterFunc(ctx, e.Interrupt)
}

// Interrupt makes the current Wait return, or else the next.
func (e *EventFile) Interrupt() {
	_ = e.file.SetReadDeadline(time.Unix(1, 0)) // It fails only once the file is closed, when nobody waits.
}

// Close wakes the waiter and returns once its ready function is no longer running.
func (e *EventFile) Close() error {
	e.stopTicks()
	e.mu.Lock()
	e.closed = true
	if e.unwatch != nil {
		e.unwatch()
	}
	e.mu.Unlock()
	return e.file.Close()
}

// ReadEvent reads one event from the fd that a ready function was given, and reports whether there was one.
func ReadEvent(fd uintptr, event []byte) (bool, error) {
	n, errno := readNow(fd, event)
	switch {
	case errno == syscall.EAGAIN:
		return false, nil
	case errno != 0:
		return false, errno
	case n != len(event):
		return false, fmt.Errorf("the kernel sent an event of %d bytes, not %d", n, len(event))
	}
	return true, nil
}
