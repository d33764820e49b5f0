package uverbs

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/uverbs/work"
)

// This file tells a connection that its QP has stopped. A device reports a failure by an event, or by a
// completion that the program may never poll, or with NoQPEvents perhaps not at all. So the
// device is also asked, now and then, about the QPs that could have failed unnoticed.

func init() {
	qpwatch.Start = func(qp any, stopped func()) qpwatch.Watch { return qp.(*QP).watch(stopped) }
}

var (
	errQPClosed = errs.Explain(ErrClosed, "this side closed its QP")
	errQPMoved  = errs.Explain(ErrClosed, "this side drained, halted or reset its QP")
	// errRequest stands for stopState.request, so that a poll need not allocate that one's error.
	errRequest  = errors.New("a request failed")
	errNoReason = errs.Explain(work.Flushed, "the device gave no reason: the peer may have sent a request that is not allowed, or the link gone down")
)

const (
	// reasonWait is how long a flush waits for the event or the completion that explains it.
	reasonWait = 100 * time.Millisecond
	// maxChecks is how many QPs a device is asked about at a time. On an adapter each takes a firmware command.
	maxChecks = 64
)

// stopState is why an RC QP has stopped since it was last reset, and who is to be told.
type stopState struct {
	mu      sync.Mutex
	cause   error
	request work.Completion
	watch   *qpWatch
}

type qpWatch struct {
	qp      *QP
	stopped func()
	// cause outlasts a reset. The QP's stopState guards it.
	cause error
	// unpolled is where each CQ's oldest completion was at the last look. Only the device's watcher uses it.
	unpolled [2]provider.Mark
}

func (qp *QP) watch(stopped func()) *qpWatch {
	w, s := &qpWatch{qp: qp, stopped: stopped}, &qp.stop
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watch = w; s.cause != nil {
		w.notify(s.cause)
	} else if !qp.obj.dev.caps.IWARP { // There a failure ends the connection by itself.
		qp.obj.dev.watches.Store(w, nil)
	}
	return w
}

// notify records the cause and calls w.stopped. The caller holds qp.stop.mu.
func (w *qpWatch) notify(cause error) {
	if w.cause = cause; cause == errRequest { //nolint:errorlint // It is never wrapped.
		w.cause = w.qp.stop.request.Err()
	}
	w.qp.obj.dev.watches.Delete(w)
	if cause == errNoReason { //nolint:errorlint // It is never wrapped here.
		time.AfterFunc(reasonWait, w.stopped)
	} else {
		go w.stopped()
	}
}

// noteStop records why an RC QP has stopped, and the request if that is errRequest. The first cause stays,
// but one that the device gave replaces errNoReason.
func (qp *QP) noteStop(cause error, request *work.Completion) {
	if qp.granted.Transport != RC {
		return
	}
	s := &qp.stop
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cause != nil && (s.cause != errNoReason || cause == errNoReason || errors.Is(cause, ErrClosed)) { //nolint:errorlint // It is never wrapped here.
		return
	}
	if request != nil {
		s.request = *request
	}
	if s.cause = cause; s.watch != nil {
		s.watch.notify(cause)
	}
}

func (qp *QP) noteFailureEvent(event EventType) {
	if qp.granted.Transport != RC || qp.obj.lock() != nil {
		return
	}
	defer qp.obj.unlock()
	if !qp.obj.dev.caps.IWARP { // The event may be from before a reset, which iWARP does not have.
		if state, err := qp.kernelState(); err != nil || state != StateError {
			return
		}
	}
	_ = qp.sweepCQs() // A completion says more. A broken CQ is its poller's concern.
	qp.noteStop(fmt.Errorf("the device reported: %s", event), nil)
}

// noteEnd records that the QP has been destroyed.
func (qp *QP) noteEnd(cause error) {
	if errors.Is(cause, ErrClosed) {
		cause = errQPClosed
	}
	qp.noteStop(cause, nil)
}

// forgetStop ends the watch of a QP that has been reset, and forgets why the QP stopped.
func (qp *QP) forgetStop() {
	qp.noteStop(errQPMoved, nil)
	s := &qp.stop
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cause, s.watch = nil, nil
}

func (w *qpWatch) Err() error {
	w.qp.stop.mu.Lock()
	defer w.qp.stop.mu.Unlock()
	return w.cause
}

func (w *qpWatch) Check() error {
	qp, known := w.qp, w.Err()
	mayHaveFailed := known == nil && (qp.obj.dev.caps.NoQPEvents || w.marks() != [2]provider.Mark{})
	if !mayHaveFailed && !errors.Is(known, errNoReason) || qp.obj.lock() != nil {
		return known
	}
	defer qp.obj.unlock()
	// A sweep finds the request that failed. A broken CQ is its poller's concern.
	if qp.obj.dev.caps.IWARP { // The state changes only after the connection has ended.
		_ = qp.sweepCQs()
	} else if state, err := qp.kernelState(); err == nil && state == StateError {
		_ = qp.sweepCQs()
		qp.noteStop(errNoReason, nil)
	}
	return w.Err()
}

func (w *qpWatch) Halt() {
	qp, s := w.qp, &w.qp.stop
	qp.obj.dev.watches.Delete(w)
	if qp.obj.lock() != nil {
		return
	}
	defer qp.obj.unlock()
	s.mu.Lock()
	current := s.watch == w
	if current {
		s.watch = nil
	}
	s.mu.Unlock()
	if current && qp.state != StateError {
		_ = qp.modify(&QPAttr{State: StateError}, AttrState) // This fails only on a dead device.
	}
}

func (w *qpWatch) marks() [2]provider.Mark {
	return [...]provider.Mark{w.qp.granted.SendCQ.peek.Load().Mark(), w.qp.granted.RecvCQ.peek.Load().Mark()}
}

// unpolledSinceLastCheck reports whether a completion has lain in one of the QP's CQs since the last call.
func (w *qpWatch) unpolledSinceLastCheck() bool {
	before, none := w.unpolled, provider.Mark{}
	w.unpolled = w.marks()
	return before[0] != none && before[0] == w.unpolled[0] || before[1] != none && before[1] == w.unpolled[1]
}

// checkWatches asks about the QPs that may have failed unnoticed. If there are many, they take turns.
// It does not allocate, since it runs beside the data path.
func (d *Device) checkWatches() {
	if len(d.unchecked) == 0 {
		for key := range d.watches.Range {
			if w := key.(*qpWatch); d.caps.NoQPEvents || w.unpolledSinceLastCheck() {
				d.unchecked = append(d.unchecked, w)
			}
		}
	}
	rest := max(len(d.unchecked)-maxChecks, 0)
	for _, w := range d.unchecked[rest:] {
		if _, watched := d.watches.Load(w); watched {
			_ = w.Check() // A failure has been passed on.
		}
	}
	clear(d.unchecked[rest:])
	d.unchecked = d.unchecked[:rest]
}
