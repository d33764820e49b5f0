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
	for i := range s.states {
		q := &s.states[i]
		q.posted, q.completed, q.unsignaled, q.limit = 0, 0, 0, limit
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

// post posts n requests on a QP: as one list with -l, and otherwise one at a time.
func (s *side) post(index, n int) (err error) {
	q, r := &s.states[index], &s.sends[0]
	if s.postList > 1 || s.atomic() {
		for ; n > 0 && err == nil; n -= s.postList {
			err = s.postBatch(index, min(n, s.postList))
		}
		return err
	}
	for to := q.qp.To(q.to); n > 0 && err == nil; n-- {
		switch id, flags := q.next(s.signalEvery); {
		case r.Inline == nil && r.Op == work.Write:
			err = to.WriteOne(id, r.SGL[0], r.Remote, flags)
		case r.Inline == nil && r.Op == work.Read:
			err = to.ReadOne(id, r.SGL[0], r.Remote, flags)
		case r.Inline == nil:
			err = to.SendOne(id, r.SGL[0], flags)
		case r.Op == work.Write:
			err = q.qp.WriteInline(id, r.Inline, r.Remote, flags)
		default:
			err = to.SendInline(id, r.Inline, flags)
		}
	}
	return err
}

// postBatch posts n requests with one doorbell.
func (s *side) postBatch(index, n int) error {
	q := &s.states[index]
	for i := range s.sends[:n] {
		r := &s.sends[i]
		if s.atomic() {
			r.Remote = s.remote.Add(index * wordStride)
		}
		if s.op == work.CompareSwap {
			// A QP's atomics are carried out in order, so each finds what the last one left.
			r.Compare, r.Value = uint64(q.posted), uint64(q.posted+1)
		}
		r.To = q.to
		r.ID, r.Flags = q.next(s.signalEvery)
	}
	_, err := q.qp.PostSend(s.sends[:n])
	return err
}

// next counts a request, and returns its ID and flags. The ID is how many requests its completion stands for.
func (q *qpState) next(signalEvery int) (uint64, work.Flags) {
	q.posted++
	q.unsignaled++
	id := uint64(q.unsignaled)
	if q.unsignaled != signalEvery && q.posted != q.limit {
		return id, work.Unsignaled
	}
	q.unsignaled = 0
	return id, 0
}

// refill replaces the receives that a QP has used.
func (s *side) refill(q *qpState) (err error) {
	n := q.usedRecvs
	switch q.usedRecvs = 0; n {
	case 0:
		return nil
	case 1:
		err = q.qp.RecvOne(0, s.recvs[0].SGL[0])
	default:
		_, err = q.qp.PostRecv(s.recvs[:n])
	}
	if err == nil && s.creditStep > 0 {
		return s.grant(q, n)
	}
	return err
}

// poll counts and returns the next completions. It waits for some with -e, and otherwise polls once.
func (s *side) poll(ctx context.Context) (batch []work.Completion, err error) {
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
		q := &s.states[c.Tag]
		switch {
		case c.Status != work.Success:
			return nil, c.Err()
		case c.Kind != work.KindRecv:
			s.finished += int64(c.ID)
			q.completed += int64(c.ID)
			s.signals++
		case s.creditStep > 0 && s.isClient():
			q.credits += s.creditStep
			if err := q.awaitCredits(1); err != nil {
				return nil, err
			}
		case int(c.Length) != s.size:
			return nil, fmt.Errorf("the peer sent a message of %d bytes, not %d", c.Length, s.size)
		default:
			q.usedRecvs++
			s.arrived++
		}
	}
	return s.completions[:n], err
}
