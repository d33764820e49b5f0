package main

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs/work"
)

// traffic is the state of the measuring loops, which allocate nothing.
type traffic struct {
	sends       []work.Send
	recvs       []work.Recv
	completions []work.Completion

	size, signalEvery int
	// creditStep is what one grant is worth, or zero if the test needs no credits.
	creditStep int
	// finished counts this end's requests that have completed, and signals the completions that said so.
	finished, signals int64
	// arrived counts the peer's messages.
	arrived int64
	// done is the client's count of iterations, for its watchdog.
	done atomic.Int64
}

// prepare starts the counts afresh, for messages of another size.
func (s *side) prepare(size int) {
	s.size, s.signalEvery = size, s.moderation(size)
	if s.signalAll {
		s.signalEvery = 1
	}
	s.finished, s.signals, s.arrived = 0, 0, 0
	s.done.Store(0)
	limit := s.iters
	if limit == 0 {
		limit = math.MaxInt64
	}
	for i := range s.lanes {
		l := &s.lanes[i]
		l.posted, l.completed, l.unsignaled, l.limit = 0, 0, 0, limit
	}
	if !s.posts() {
		return
	}
	request := work.Send{Op: s.op, Remote: s.remote, Value: 1}
	if size <= s.maxInline {
		request.Inline = s.source.Bytes()[:size]
	} else {
		request.SGL = []work.SGE{s.source.Slice(0, size)}
	}
	for i := range s.sends {
		s.sends[i] = request
	}
}

// post posts n requests on a lane, with one doorbell. A request's ID is how many its completion stands for.
func (s *side) post(index, n int) error {
	l := &s.lanes[index]
	for i := range s.sends[:n] {
		r := &s.sends[i]
		if s.atomic() {
			r.Remote = s.remote.Add(index * wordStride)
		}
		if s.op == work.CompareSwap {
			// A QP's atomics are carried out in order, so each finds what the last one left.
			r.Compare, r.Value = uint64(l.posted), uint64(l.posted+1)
		}
		l.posted++
		l.unsignaled++
		r.ID, r.To, r.Flags = uint64(l.unsignaled), l.to, work.Unsignaled
		if l.unsignaled == s.signalEvery || l.posted == l.limit {
			r.Flags, l.unsignaled = 0, 0
		}
	}
	_, err := l.qp.PostSend(s.sends[:n])
	return err
}

// refill replaces the receives that a lane has used.
func (s *side) refill(l *lane) error {
	if l.owed == 0 {
		return nil
	}
	n, err := l.qp.PostRecv(s.recvs[:l.owed])
	if l.owed = 0; err == nil && s.creditStep > 0 {
		return s.grant(l, n)
	}
	return err
}

// reap counts and returns the next completions. It waits for some with -e, and otherwise polls once.
func (s *side) reap(ctx context.Context) (batch []work.Completion, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	var n int
	if s.events {
		n, err = s.cq.Wait(ctx, s.completions)
	} else {
		n, err = s.cq.Poll(s.completions)
	}
	for i := range s.completions[:n] {
		c := &s.completions[i]
		l := &s.lanes[c.Tag]
		switch {
		case c.Status != work.Success:
			return nil, c.Err()
		case c.Kind != work.KindRecv:
			s.finished += int64(c.ID)
			l.completed += int64(c.ID)
			s.signals++
		case s.creditStep > 0 && s.isClient():
			l.credits += s.creditStep
			if err := l.awaitCredits(1); err != nil {
				return nil, err
			}
		case int(c.Length) != s.size:
			return nil, fmt.Errorf("the peer sent a message of %d bytes, not %d", c.Length, s.size)
		default:
			l.owed++
			s.arrived++
		}
	}
	return s.completions[:n], err
}
