package selftest

import (
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// checkWraparound posts batches that fill the queues, until each ring has come round to its start twice.
func checkWraparound(r *rig) {
	r.pair(plan{cq: uverbs.CQConfig{Depth: 4 * queueDepth}})
	sends, receives := r.a.qp.Config().SendDepth, r.b.qp.Config().RecvDepth
	batch, sent := min(sends, receives, r.a.cq.Depth()), 0
	// The short batch makes those after it cross the rings' ends.
	for n := 3; sent <= 2*max(sends, receives, r.a.cq.Depth())+batch; n = batch {
		r.startStep("a batch of %d, after %d messages", n, sent)
		r.exchange(r.batch(n)...)
		sent += n
	}
	r.notef("%d messages, in batches of %d", sent, batch)
}

func checkSRQ(r *rig) {
	srq := must(r.domain().NewSRQ(uverbs.SRQConfig{Depth: queueDepth, MaxSGE: min(3, r.attr.MaxSRQSGE)}))
	const pairs = 2
	var a, b [pairs]*endpoint
	for i := range pairs {
		r.pair(plan{srq: srq})
		a[i], b[i] = r.a, r.b
	}
	c := srq.Config()
	for round := range 2*c.Depth/queueDepth + pairs {
		r.startStep("batch %d, to QP %d of %d", round+1, round%pairs+1, pairs)
		r.a, r.b = a[round%pairs], b[round%pairs]
		r.exchange(r.batch(queueDepth)...)
	}
	r.startStep("a receive of %d pieces", c.MaxSGE)
	r.exchange(r.gathered([]span{{3, 200}}, pieces(c.MaxSGE, r.header()+200)))
	r.notef("%d QPs", pairs)
}

func checkSRQLimit(r *rig) {
	const limit = queueDepth / 2
	srq := must(r.domain().NewSRQ(uverbs.SRQConfig{Depth: queueDepth}))
	r.pair(plan{srq: srq})
	r.startStep("using up %d receives, with a limit of %d", queueDepth, limit)
	messages := r.batch(queueDepth)
	receives := r.b.receive(work.KindRecv, buffersOf(messages)...)
	offered(srq.SetLimit(limit))
	r.a.do(requestsOf(messages)...)
	r.checkReceived(messages, r.b.await(receives...))
	ctx, cancel := r.withTimeout()
	defer cancel()
	for {
		event, err := r.dev.NextEvent(ctx)
		if errors.Is(err, context.DeadlineExceeded) {
			stallf("no event in %v", r.timeout)
		}
		if ok(err); event.Type == uverbs.EventSRQLimit && event.SRQ == srq {
			return
		}
	}
}

// checkEvents has a message wake a waiter, more often than an adapter's count of armings takes to wrap.
func checkEvents(r *rig, flags work.Flags) {
	r.pair(plan{cq: uverbs.CQConfig{SolicitedOnly: flags == work.Solicited}})
	const rounds = 5
	for round := 1; round <= rounds; round++ {
		r.startStep("wake-up %d", round)
		m := r.message(100)
		m.Flags = flags
		r.wake(m)
	}
	r.notef("%d wake-ups", rounds)
}

func (r *rig) wake(m message) {
	// A goroutine gives no sign of having parked. If it has not by then, it finds the completion without an event.
	const timeToPark = 5 * time.Millisecond
	ctx, cancel := r.withTimeout()
	defer cancel()
	got, woken := make([]work.Completion, 1), make(chan error, 1)
	go func() {
		_, err := r.b.cq.Wait(ctx, got)
		woken <- err
	}()
	time.Sleep(timeToPark)
	receive := r.b.receive(work.KindRecv, m.into)[0]
	sends := r.a.post(m.Send)
	err := <-woken
	r.a.await(sends...)
	if errors.Is(err, context.DeadlineExceeded) {
		r.b.await(receive)
		stallf("the completion came, but no event woke its waiter in %v", r.timeout)
	}
	if ok(err); got[0].Status != work.Success || got[0].ID != receive.id {
		failf("waiting for request %d, the %s found: %s", receive.id, r.b.name, describe(&got[0]))
	}
	r.checkReceived([]message{m}, got)
}

func checkTimestamps(r *rig) {
	r.pair(plan{cq: uverbs.CQConfig{Timestamps: true}})
	mask := r.attr.ClockMask
	var stamps []uint64
	var times []time.Time
	for i := range 3 {
		r.startStep("message %d", i+1)
		stamps, times = append(stamps, r.exchange(r.message(100))[0].Timestamp), append(times, time.Now())
		if i > 0 {
			if cycles := (stamps[i] - stamps[i-1]) & mask; cycles == 0 || cycles > mask/2 {
				failf("the clock went from %#x to %#x, with a mask of %#x", stamps[i-1], stamps[i], mask)
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
	rate := float64((stamps[2]-stamps[0])&mask) / times[2].Sub(times[0]).Seconds()
	r.notef("the clock claims %.4g MHz, and ran at about %.2g MHz", float64(r.attr.ClockHz)/1e6, rate/1e6)
}

func checkResize(r *rig) {
	r.pair(plan{cq: uverbs.CQConfig{Depth: queueDepth}})
	for _, depth := range []int{32 * queueDepth, queueDepth} {
		r.startStep("to a depth of %d, with completions in it", depth)
		messages := r.batch(queueDepth / 2)
		sends, receives := r.postMessages(messages)
		r.a.await(sends...)
		offered(r.b.cq.Resize(depth))
		if got := r.b.cq.Depth(); got < depth {
			failf("the depth is %d", got)
		}
		r.checkReceived(messages, r.b.await(receives...))
		r.startStep("a batch at a depth of %d", depth)
		r.exchange(r.batch(queueDepth)...)
	}
}

func checkDrain(r *rig) {
	r.pair(plan{})
	r.startStep("a send")
	r.exchange(r.message(100))
	r.startStep("draining %d receives", queueDepth)
	receives := r.b.receive(work.KindRecv, buffersOf(r.batch(queueDepth))...)
	ctx, cancel := r.withTimeout()
	defer cancel()
	flushed, err := r.b.qp.Drain(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		stallf("they had not been flushed after %v", r.timeout)
	}
	if offered(err); len(flushed) != len(receives) {
		failf("%d came back", len(flushed))
	}
	for i := range flushed {
		if c := &flushed[i]; c.ID != receives[i].id || c.Status != work.Flushed {
			failf("request %d should be flushed, but: %s", receives[i].id, describe(c))
		}
	}
	r.verify()
}
