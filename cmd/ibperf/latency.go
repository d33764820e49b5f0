package main

import (
	"context"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/timing"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ping times one round trip after another, until the count or the time is up.
func (s *side) ping(ctx context.Context) (*result, error) {
	h, l := new(timing.Histogram), &s.lanes[0]
	var end time.Duration
	for start := time.Now(); l.posted < l.limit && (s.duration == 0 || end < s.duration); {
		if err := s.settle(ctx, s.txDepth-1); err != nil {
			return nil, err
		}
		begin := time.Since(start)
		err := s.postOne()
		if err == nil && s.pingPong() {
			err = s.awaitMessage(ctx, l.posted)
		} else if err == nil {
			err = s.settle(ctx, 0)
		}
		end = time.Since(start)
		if err != nil {
			return nil, err
		}
		h.Add(end - begin)
		s.done.Store(l.posted)
		if err := s.refill(l); err != nil {
			return nil, err
		}
	}
	if err := s.settle(ctx, 0); err != nil {
		return nil, err
	}
	return &result{Iterations: l.posted, Seconds: end.Seconds(), Latency: &latency{s.pingPong(), h.Summary(s.pingPong())}}, nil
}

// pong answers messages until it has answered so many. If ctx ends, it can be called again.
func (s *side) pong(ctx context.Context, count int64) error {
	for l := &s.lanes[0]; l.posted < count; {
		if err := s.settle(ctx, s.txDepth-1); err != nil {
			return err
		}
		if err := s.awaitMessage(ctx, l.posted+1); err != nil {
			return err
		}
		if l.owed == len(s.recvs) { // The answer must not bring a message that finds no receive.
			if err := s.refill(l); err != nil {
				return err
			}
		}
		if err := s.postOne(); err != nil {
			return err
		}
		if err := s.refill(l); err != nil {
			return err
		}
	}
	return s.settle(ctx, 0)
}

// stamp is the last byte of the nth write. It differs from the one before, and from fresh memory.
func stamp(n int64) byte { return byte(n%255) + 1 }

func (s *side) postOne() error {
	if s.op == work.Write {
		s.source.Bytes()[s.size-1] = stamp(s.lanes[0].posted + 1)
	}
	return s.post(0, 1)
}

// awaitMessage waits for the peer's nth message.
func (s *side) awaitMessage(ctx context.Context, n int64) error {
	// The device changes this byte. The call to reap makes the compiler load it afresh each time.
	last, want := &s.target.Bytes()[s.size-1], stamp(n)
	for s.arrived < n {
		if s.op == work.Write && *last == want {
			s.arrived++
		} else if _, err := s.reap(ctx); err != nil {
			return err
		}
	}
	return nil
}

// settle waits until no more than so many requests are in flight.
func (s *side) settle(ctx context.Context, most int) error {
	for l := &s.lanes[0]; l.posted-l.completed > int64(most); {
		if _, err := s.reap(ctx); err != nil {
			return err
		}
	}
	return nil
}
