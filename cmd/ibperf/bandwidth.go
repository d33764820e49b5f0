package main

import (
	"context"
	"time"
)

// stream keeps every lane's queue full, until the count or the time is up.
func (s *side) stream(ctx context.Context) (*result, error) {
	var m meter
	total := s.iters * int64(s.qps) // zero until the time is up
	start := time.Now()
	if err := s.topUpAll(); err != nil {
		return nil, err
	}
	for total == 0 || s.finished < total {
		batch, err := s.reap(ctx)
		if err != nil {
			return nil, err
		}
		if len(batch) == 0 {
			continue
		}
		m.mark(time.Since(start), s.finished)
		s.done.Store(s.finished)
		if total == 0 && m.elapsed >= s.duration {
			// One more request on each lane brings the completion for those that asked for none.
			for i := range s.lanes {
				s.lanes[i].limit = s.lanes[i].posted + 1
				total += s.lanes[i].limit
			}
			if err := s.topUpAll(); err != nil {
				return nil, err
			}
		}
		for i := range batch {
			if err := s.topUp(int(batch[i].Tag)); err != nil {
				return nil, err
			}
		}
	}
	b := m.summary(s.size)
	b.TxDepth, b.PostList, b.CQMod, b.Completions = s.txDepth, s.postList, s.signalEvery, s.signals
	return &result{Iterations: s.finished, Seconds: m.elapsed.Seconds(), Bandwidth: b}, nil
}

func (s *side) topUpAll() error {
	for i := range s.lanes {
		if err := s.topUp(i); err != nil {
			return err
		}
	}
	return nil
}

// topUp posts as many whole lists as a lane has room for. Only the last may be short, unless credits cut it.
func (s *side) topUp(index int) error {
	for l := &s.lanes[index]; ; {
		n := min(int64(s.postList), l.limit-l.posted)
		if s.creditStep > 0 {
			n = min(n, int64(l.credits), int64(s.txDepth)-(l.posted-l.completed))
			l.credits -= int(n)
		}
		if n == 0 || l.posted-l.completed+n > int64(s.txDepth) {
			return nil
		}
		if err := s.post(index, int(n)); err != nil {
			return err
		}
	}
}

// sink takes sends until so many have arrived.
func (s *side) sink(ctx context.Context, count int64) error {
	for s.arrived < count {
		batch, err := s.reap(ctx)
		if err != nil {
			return err
		}
		for i := range batch {
			if err := s.refill(&s.lanes[batch[i].Tag]); err != nil {
				return err
			}
		}
	}
	return nil
}
