package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"

	"github.com/goverbs/goverbs/uverbs/work"
)

// runClient is the client's part for one size: it measures, and has the server confirm the count.
func (s *side) runClient(ctx context.Context, c *control, stderr io.Writer) (*result, error) {
	watched, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	watching.Go(func() { cancel(watch(watched, s.options, s.size, &s.done, stderr)) })
	r, err := s.measure(watched)
	err = causeOf(watched, err)
	cancel(nil)
	watching.Wait()
	if err != nil {
		return nil, err
	}
	r.Size, r.Inline = s.size, s.size <= s.maxInline
	var t serverCount
	if err := c.swap(ctx, r, &t); err != nil {
		return nil, err
	}
	return r, s.confirm(r, t.Count)
}

func (s *side) measure(ctx context.Context) (*result, error) {
	if s.latency {
		return s.ping(ctx)
	}
	return s.stream(ctx)
}

// runServer is the server's part for one size: it serves until the client's result comes.
func (s *side) runServer(ctx context.Context, c *control) (*result, error) {
	var r result
	var resultErr error
	var waiting sync.WaitGroup
	serving, stop := context.WithCancel(ctx)
	waiting.Go(func() {
		resultErr = c.await(serving, &r)
		stop()
	})
	err := s.serve(serving, math.MaxInt64)
	if err != nil {
		stop()
	}
	waiting.Wait()
	switch {
	case err != nil && !errors.Is(err, context.Canceled):
		return nil, err
	case resultErr != nil:
		return nil, resultErr
	}
	if err := r.check(s.options, s.size); err != nil {
		return nil, err
	}
	// The client's last completion may come before the server's.
	if err := c.step(ctx, "the last messages", func(ctx context.Context) error { return s.serve(ctx, r.Iterations) }); err != nil {
		return nil, err
	}
	count := s.count()
	if err := s.confirm(&r, count); err != nil {
		return nil, err
	}
	return &r, c.send(&serverCount{count})
}

// serve handles so many messages, unless the device does that unaided.
func (s *side) serve(ctx context.Context, count int64) error {
	switch {
	case s.pingPong():
		return s.pong(ctx, count)
	case s.op == work.SendMessage:
		return s.sink(ctx, count)
	}
	return nil
}

// count returns how many messages the server has seen. Each atomic has added one to its QP's word.
func (s *side) count() (n int64) {
	if !s.atomic() {
		return s.arrived
	}
	for i := range s.states {
		n += int64(binary.NativeEndian.Uint64(s.target.Bytes()[i*wordStride:]))
	}
	return n
}

// confirm checks the server's count against the client's, where the test leaves a trace to count.
func (t test) confirm(r *result, count int64) error {
	r.ServerCount = 0
	if t.op == work.Read || t.op == work.Write && !t.latency {
		return nil
	}
	if count != r.Iterations {
		return fmt.Errorf("the client completed %d messages, but the server counted %d", r.Iterations, count)
	}
	r.ServerCount = count
	return nil
}
