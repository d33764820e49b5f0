package main

import (
	"context"
	"time"
)

// stream keeps every QP's queue full, until the count or the time is up.
func (s *side) stream(ctx context.Context) (*result, error) {
	var m meter
	total := s.iters * int64(s.qps) // zero until the time is up
	start := time.Now()
	if err := s.fillQueues(); err != nil {
		return nil, err
	}
	for total == 0 || s.finished < total {
		batch, err := s.poll(ctx)
		if err != nil {
			return nil, err
		}
		if len(batch) == 0 {
			continue
		}
		m.mark(time.Since(start), s.finished)
		s.done.Store(s.finished)
		if total == 0 && m.elapsed >= s.duration {
			// One more request on each QP brings the completion for those that asked for none.
			for i := range s.states {
				s.states[i].limit = s.states[i].posted + 1
				total += s.states[i].limit
			}
			if err := s.fillQueues(); err != nil {
				return nil, err
			}
		}
		for i := range batch {
			if err := s.fillQueue(int(batch[i].Tag)); err != nil {
				return nil, err
			}
		}
	}
	b := m.summary(s.size)
	b.TxDepth, b.PostList, b.CQMod, b.Completions = s.txDepth, s.postList, s.signalEvery, s.signals
	return &result{Iterations: s.finished, Seconds: m.elapsed.Seconds(), Bandwidth: b}, nil
}

func (s *side) fillQueues() (err error) {
	for i := 0; i < s.qps && err == nil; i++ {
		err = s.fillQueue(i)
	}
	return err
}

// fillQueue posts as many whole lists as a QP has room for. Only the last may be short, unless credits cut it.
func (s *side) fillQueue(index int) error {
	for q := &s.states[index]; ; {
		n, room := q.limit-q.posted, int64(s.txDepth)-(q.posted-q.completed)
		if s.postList > 1 {
			n = min(n, int64(s.postList))
		} else {
			n = min(n, room)
		}
		if s.creditStep > 0 {
			n = min(n, int64(q.credits), room)
			q.credits -= int(n)
		}
		if n == 0 || n > room {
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
		batch, err := s.poll(ctx)
		if err != nil {
			return err
		}
		for i := range batch {
			if err := s.refill(&s.states[batch[i].Tag]); err != nil {
				return err
			}
		}
	}
	return nil
}
