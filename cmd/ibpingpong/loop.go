package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/cmd/internal/timing"
	"github.com/goverbs/goverbs/uverbs/work"
)

type role string

const (
	clientRole role = "client" // sends first
	serverRole role = "server" // echoes
)

// A pingLoop is one side's part in the exchanges. It allocates nothing, and reads the clock only
// for --json.
type pingLoop struct {
	*side
	echoes bool
	// unacknowledged counts the signalled sends that have not completed.
	unacknowledged int
	signalAll      bool
	// window is how many of them a QP may have.
	window    int
	progress  atomic.Int64
	watch     *stopwatch
	intervals *intervals
	elapsed   time.Duration
}

// run makes every exchange, and prints the result once the peer is known to have all that this side sent.
func (s *side) run(ctx context.Context, as role, out *printer) error {
	out.remote(s)
	// With several QPs, any send may turn out to be its QP's last, whose completion is needed.
	attr := s.Dev.Attr()
	r := &pingLoop{side: s, echoes: as == serverRole, signalAll: len(s.states) > 1 || s.lockstep || !attr.Unsignaled}
	switch {
	case s.lockstep:
		r.window = 1
	case r.signalAll:
		r.window = sendDepth
	default:
		r.window = sendDepth / signalEvery
	}
	if s.stamps {
		r.intervals = &intervals{ClockHz: attr.ClockHz, mask: attr.ClockMask}
	}
	if s.json {
		r.watch = newStopwatch(len(s.states))
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if s.timeout > 0 {
		go r.cancelIfStalled(ctx, cancel)
	}
	if err := peer.Watch(ctx, s.Dev, s.GID, r.loop); err != nil {
		switch stalled := errors.Is(context.Cause(ctx), errStalled); {
		case r.received >= s.iters && (stalled || errors.Is(err, work.RetriesExceeded)):
			err = errors.New("the peer did not acknowledge the last echo; the C tools leave at once, so it may have had it all the same")
		case stalled:
			err = fmt.Errorf("%w for %v; check that the peer is running with the same -n, -s, -m and transport, and can reach %s",
				errStalled, s.timeout, s.GID)
		}
		return fmt.Errorf("after %d of %d exchanges: %w", min(r.received, s.iters), s.iters, s.Dev.Diagnose(s.GID, err))
	}
	return out.result(r, as)
}

var errStalled = errors.New("no progress")

// cancelIfStalled runs beside the loop, which then needs no timer of its own.
func (r *pingLoop) cancelIfStalled(ctx context.Context, cancel context.CancelCauseFunc) {
	const checks = 8
	for seen, idle := int64(0), 0; idle < checks && ctx.Err() == nil; {
		timing.Sleep(ctx, max(r.timeout/checks, time.Microsecond))
		idle++
		if now := r.progress.Load(); now != seen {
			seen, idle = now, 0
		}
	}
	cancel(errStalled)
}

func (r *pingLoop) loop(ctx context.Context) error {
	completions := make([]work.Completion, 2*len(r.states))
	runtime.Gosched() // The goroutines that watch the loop start before the clock does.
	start := time.Now()
	if !r.echoes {
		if err := r.startRound(); err != nil {
			return err
		}
	}
	// A client does not wait for its sends to complete: the echoes prove that they arrived, and a C server
	// exits without repeating a lost acknowledgement.
	for r.received < r.iters || r.echoes && r.unacknowledged > 0 {
		n, err := r.next(ctx, completions)
		if err != nil {
			return err
		}
		for i := range completions[:n] {
			switch c := &completions[i]; {
			case c.Status != work.Success:
				err = c.Err()
			case c.Kind == work.KindSend:
				err = r.acknowledge(int(c.Tag))
			default:
				err = r.receive(c)
			}
			if err != nil {
				return err
			}
		}
		// Wait checks the context only when the CQ is empty.
		if r.progress.Add(1)%1024 == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
	}
	r.elapsed = time.Since(start)
	return nil
}

// next returns at least one completion.
func (s *side) next(ctx context.Context, dst []work.Completion) (int, error) {
	if s.events {
		return s.cq.Wait(ctx, dst)
	}
	for ctx.Err() == nil {
		for range 256 {
			if n, err := s.cq.Poll(dst); n > 0 || err != nil {
				return n, err
			}
		}
		if s.loopback {
			runtime.Gosched() // The other end may be waiting for this CPU.
		}
	}
	return 0, ctx.Err()
}

// acknowledge counts a send's completion, and posts the message that was held back for it.
func (r *pingLoop) acknowledge(index int) error {
	q := &r.states[index]
	r.unacknowledged--
	q.unacknowledged--
	message := q.held
	if q.held = nil; message == nil {
		return nil
	}
	return r.post(index, message, q.heldAt)
}

func (r *pingLoop) receive(c *work.Completion) error {
	index := int(c.Tag)
	if r.watch != nil {
		r.watch.stop(index)
	}
	offset, length, err := r.inbox.take(c)
	if err != nil {
		return err
	}
	// ibv_srq_pingpong sends a few more messages than it was asked to, and with -R a server sends an empty one at the end.
	if r.received >= r.iters {
		r.received++
		return nil
	}
	if r.intervals != nil {
		r.intervals.add(c.Timestamp)
	}
	message := r.inbox.mr.Bytes()[offset:][:length]
	if r.check {
		if err := r.verify(message); err != nil {
			return err
		}
	}
	r.received++
	switch {
	case r.echoes:
		return r.send(index, message, r.inbox.mr.Slice(offset, length))
	case r.sent == r.iters:
		return nil
	case !r.check:
		return r.sendOutbox(index)
	case r.received == r.sent:
		return r.startRound()
	}
	return nil
}

func (r *pingLoop) verify(message []byte) error {
	if len(message) != r.size {
		return fmt.Errorf("a message has %d bytes, not %d; give both ends the same -s", len(message), r.size)
	}
	if r.echoes {
		return checkPages(message)
	}
	err := compareEcho(message, r.outbox.Bytes())
	markPages(message, 0xff) // Every pattern has these zeros, so the next echo must bring its own.
	return err
}

// startRound sends on every QP. With -c the QPs keep in step and share a pattern, because
// ibv_srq_pingpong echoes them all from one buffer. The pattern may change although the last
// round's sends have not completed: their echoes show that they arrived.
func (r *pingLoop) startRound() error {
	if r.check {
		fillPattern(r.outbox.Bytes(), r.sent)
	}
	for index := range min(len(r.states), r.iters-r.sent) {
		if err := r.sendOutbox(index); err != nil {
			return err
		}
	}
	return nil
}

func (r *pingLoop) sendOutbox(index int) error {
	return r.send(index, r.outbox.Bytes(), r.outbox.Slice(0, r.size))
}

// send posts a message, which lies at sge, on a QP. If the QP's window is full, as when the
// peer's message has overtaken acknowledgements, that waits for the next of them.
func (r *pingLoop) send(index int, message []byte, sge work.SGE) error {
	r.sent++
	if q := &r.states[index]; q.unacknowledged == r.window {
		q.held, q.heldAt = message, sge
		return nil
	}
	return r.post(index, message, sge)
}

func (r *pingLoop) post(index int, message []byte, sge work.SGE) error {
	if r.watch != nil {
		r.watch.start(index)
	}
	q, flags := &r.states[index], work.Unsignaled
	if r.signalAll || r.sent%signalEvery == 0 || r.sent == r.iters {
		flags = 0
		r.unacknowledged++
		q.unacknowledged++
	}
	if len(message) <= r.maxInline {
		return q.SendInline(uint64(r.sent), message, flags)
	}
	return q.SendOne(uint64(r.sent), sge, flags)
}
