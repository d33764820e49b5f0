package main

import (
	"context"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/timing"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ping times one round trip after another, until the count or the time is up.
func (s *side) ping(ctx context.Context) (*result, error) {
	h, q := new(timing.Histogram), &s.states[0]
	var end time.Duration
	for start := time.Now(); q.posted < q.limit && (s.duration == 0 || end < s.duration); {
		if err := s.awaitSends(ctx, s.txDepth-1); err != nil {
			return nil, err
		}
		begin := time.Since(start)
		err := s.postMessage()
		if err == nil && s.pingPong() {
			err = s.awaitMessage(ctx, q.posted)
		} else if err == nil {
			err = s.awaitSends(ctx, 0)
		}
		end = time.Since(start)
		if err != nil {
			return nil, err
		}
		h.Add(end - begin)
		s.done.Store(q.posted)
		if err := s.refill(q); err != nil {
			return nil, err
		}
	}
	if err := s.awaitSends(ctx, 0); err != nil {
		return nil, err
	}
	return &result{Iterations: q.posted, Seconds: end.Seconds(), Latency: &latency{s.pingPong(), h.Summary(s.pingPong())}}, nil
}

// pong answers messages until it has answered so many. If ctx ends, it can be called again.
func (s *side) pong(ctx context.Context, count int64) error {
	for q := &s.states[0]; q.posted < count; {
		if err := s.awaitSends(ctx, s.txDepth-1); err != nil {
			return err
		}
		if err := s.awaitMessage(ctx, q.posted+1); err != nil {
			return err
		}
		if q.usedRecvs == len(s.recvs) { // The answer must not bring a message that finds no receive.
			if err := s.refill(q); err != nil {
				return err
			}
		}
		if err := s.postMessage(); err != nil {
			return err
		}
		if err := s.refill(q); err != nil {
			return err
		}
	}
	return s.awaitSends(ctx, 0)
}

// stamp is the last byte of the nth write. It differs from the one before, and from fresh memory.
func stamp(n int64) byte { return byte(n%255) + 1 }

func (s *side) postMessage() error {
	if s.op == work.Write {
		s.source.Bytes()[s.size-1] = stamp(s.states[0].posted + 1)
	}
	return s.post(0, 1)
}

// awaitMessage waits for the peer's nth message.
func (s *side) awaitMessage(ctx context.Context, n int64) error {
	// The device changes this byte. The call to poll makes the compiler load it afresh each time.
	last, want := &s.target.Bytes()[s.size-1], stamp(n)
	for s.arrived < n {
		if s.op == work.Write && *last == want {
			s.arrived++
		} else if _, err := s.poll(ctx); err != nil {
			return err
		}
	}
	return nil
}

// awaitSends waits until no more than so many requests are in flight.
func (s *side) awaitSends(ctx context.Context, most int) error {
	for q := &s.states[0]; q.posted-q.completed > int64(most); {
		if _, err := s.poll(ctx); err != nil {
			return err
		}
	}
	return nil
}
