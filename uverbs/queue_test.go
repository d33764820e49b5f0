package uverbs_test

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// server has one SRQ and one CQ, and a tagged QP for each client.
type server struct {
	*side
	srq *uverbs.SRQ
}

const slotSize = 80

func newServer(t *testing.T, slots int) *server {
	s := &server{side: newSide(t, openSubject(t), uverbs.QPConfig{})}
	s.srq = Must(s.pd.NewSRQ(uverbs.SRQConfig{Depth: slots}))
	for i := range slots {
		Check(t, ErrOf(s.srq.PostRecv([]work.Recv{{ID: uint64(i), SGL: s.sgl(i*slotSize, slotSize)}})))
	}
	return s
}

func (s *server) accept(tag uint64) (client *side, qp *uverbs.QP) {
	client = newSide(s.t, s.dev, uverbs.QPConfig{MaxInline: slotSize, InitiatorDepth: 1})
	qp = Must(s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq, SRQ: s.srq, Tag: tag}))
	connect(s.t, client.qp, qp, nil)
	return client, qp
}

func TestSRQ(t *testing.T) {
	rdmatest.NeedRC(t)
	s := newServer(t, 8)
	Check(t, s.srq.SetLimit(4))
	if got := Must(s.srq.Limit()); got != 4 {
		t.Errorf("the limit is %d, want 4", got)
	}
	for i := range uint64(6) {
		client, qp := s.accept(100 + i)
		client.do(work.Send{Inline: pattern(i, slotSize)}, work.KindSend)
		if onSIW(t) { // There a send completes once TCP has it, but a read is answered after it has landed.
			client.do(work.Send{Op: work.Read, SGL: client.sgl(0, 1), Remote: s.mr.Remote(0)}, work.KindRead)
		}
		wantError(t, ErrOf(qp.PostRecv([]work.Recv{{}})), uverbs.ErrInvalid, "SRQ")
		wantError(t, s.srq.Close(), uverbs.ErrInUse, qp.String())
		if i%2 == 0 { // Its completion keeps its tag, although the QP's number is now free.
			Check(t, qp.Close())
		}
	}
	for i := range uint64(6) {
		if c := s.expect(i, work.KindRecv); c.Tag != 100+i {
			t.Errorf("message %d has tag %d", i, c.Tag)
		}
		s.wantBytes(int(i)*slotSize, pattern(i, slotSize))
	}
	if e := Must(s.dev.NextEvent(s.ctx)); e.Type != uverbs.EventSRQLimit || e.SRQ != s.srq {
		t.Errorf("got the event %v", e)
	}
	if got := Must(s.srq.Limit()); (got == 0) == onSIW(t) { // Soft-iWARP disarms the limit, but still reports it.
		t.Errorf("after its event the limit is %d", got)
	}
	depth := s.srq.Config().Depth
	n, err := s.srq.PostRecv(make([]work.Recv, 100))
	if wantError(t, err, uverbs.ErrQueueFull, s.srq.String()); n != depth-2 {
		t.Errorf("%d more receives fitted in an SRQ of %d that held 2", n, depth)
	}
	wantLimit(t, s.srq.SetLimit(depth+1), "limit", depth+1, depth)
	wantError(t, ErrOf(s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq, SRQ: s.srq, RecvDepth: 4})), uverbs.ErrInvalid, "RecvDepth")
}

func TestDrainWithAnSRQAndASharedCQ(t *testing.T) {
	rdmatest.NeedRC(t)
	s := newServer(t, 8)
	leaving, drained := s.accept(1)
	staying, _ := s.accept(2)
	for i, client := range []*side{staying, leaving, staying} {
		client.do(work.Send{Inline: pattern(uint64(i), slotSize)}, work.KindSend)
	}
	// The client has no receives, so these stay outstanding.
	Check(t, ErrOf(drained.PostSend([]work.Send{{ID: 50}, {ID: 51, Flags: work.Unsignaled}})))

	got := Must(drained.Drain(s.ctx))
	if len(got) != 3 || got[0].ID != 1 || got[0].Err() != nil || got[0].Tag != 1 ||
		got[1].ID != 50 || got[1].Status != work.Flushed || got[2].ID != 51 || got[2].Status != work.Flushed {
		t.Fatalf("drained %+v", got)
	}
	if again := Must(drained.Drain(s.ctx)); len(again) != 0 {
		t.Errorf("a second drain found %+v", again)
	}
	Check(t, drained.Close())
	staying.do(work.Send{Inline: pattern(3, slotSize)}, work.KindSend)
	for _, id := range []uint64{0, 2, 3} {
		if c := s.expect(id, work.KindRecv); c.Tag != 2 {
			t.Errorf("message %d has tag %d", id, c.Tag)
		}
		s.wantBytes(int(id)*slotSize, pattern(id, slotSize))
	}
	s.wantEmpty()
}

func TestDrainWithAHalfFilledSRQReceive(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // The emulated fabric moves whole messages.
	s := newServer(t, 1)
	client, qp := s.accept(1)
	client.do(work.Send{}, work.KindSend)
	s.expect(0, work.KindRecv)
	Check(t, ErrOf(s.srq.PostRecv([]work.Recv{{ID: 1, SGL: s.sgl(0, 8192)}})))
	// The message runs off its region after the first packet.
	sge := client.mr.Slice(regionSize-4096, 4096)
	sge.Length *= 2
	want := client.fill(1, regionSize-4096, 4096)
	wantError(t, client.outcome(work.Send{SGL: []work.SGE{sge}}), nil)
	eventually(t, "the first packet has landed", func() bool { return bytes.Equal(s.mr.Bytes()[:4096], want) })
	got := Must(qp.Drain(s.ctx))
	if rdmatest.OnKernel("6.12") {
		if len(got) != 0 {
			t.Errorf("the kernel no longer drops the receive, so Drain's comment is out of date: %+v", got)
		}
	} else if len(got) != 1 || got[0].ID != 1 || got[0].Status != work.Flushed {
		t.Errorf("drained %+v", got)
	}
}

func TestDrainInEachStateAndTransport(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	for _, transport := range dev.Transports() {
		for _, ready := range []bool{false, true} {
			s := newSide(t, dev, uverbs.QPConfig{Transport: transport, RecvCQ: Must(dev.NewCQ(uverbs.CQConfig{}))})
			for i := range 5 {
				s.recv(uint64(i), 0, 1)
			}
			if ready && transport == uverbs.UD {
				Check(t, s.qp.Activate())
			} else if ready && onSIW(t) {
				connect(t, s.qp, newSide(t, dev, uverbs.QPConfig{}).qp, nil)
			} else if ready {
				Check(t, s.qp.Connect(Must(s.qp.Endpoint()), nil))
			}
			got := Must(s.qp.Drain(s.ctx))
			for i, c := range got {
				if c.ID != uint64(i) || c.Status != work.Flushed {
					t.Errorf("%s: completion %d is %+v", transport, i, c)
				}
			}
			if len(got) != 5 {
				t.Errorf("%s: drained %d receives, want 5", transport, len(got))
			}
			s.wantEmpty()
		}
	}
}

func TestDrainOverrunsNoCQ(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	s := newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 1}))})
	s.recv(1, 0, 1)
	if got := Must(s.qp.Drain(s.ctx)); len(got) != 1 {
		t.Errorf("drained %+v", got)
	}
	s.wantEmpty()
}

// A waiter that found a completion, only for a poller to take it, must still be woken by the next.
func TestAPollerCannotStrandAWaiter(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	var taken atomic.Int32
	go func() {
		for c := make([]work.Completion, 1); ErrOf(a.cq.Wait(a.ctx, c)) == nil; {
			taken.Add(1)
		}
	}()
	write, c := work.Send{Op: work.Write, Remote: b.mr.Remote(0)}, make([]work.Completion, 1)
	for sent := int32(1); sent <= int32(rounds(3000)); sent++ {
		Check(t, a.post(write))
		for taken.Load() < sent {
			Check(t, a.ctx.Err())
			if sent%4 != 0 { // Every fourth is left to the waiter.
				taken.Add(int32(Must(a.cq.Poll(c))))
			} else {
				runtime.Gosched()
			}
		}
	}
}

// Each request comes back exactly once, to Drain or to the goroutine that serves the CQ.
func TestDrainBesideAWaiter(t *testing.T) {
	rdmatest.NeedRC(t)
	s := newSide(t, openSubject(t), uverbs.QPConfig{})
	const each = 20
	laps := max(rounds(50), 10)
	seen := make([]atomic.Int32, laps*each)
	var total atomic.Int32
	note := func(completions []work.Completion) {
		for _, c := range completions {
			seen[c.ID].Add(1)
			total.Add(1)
		}
	}
	var waiter sync.WaitGroup
	waiter.Go(func() {
		var batch [3]work.Completion
		for {
			n, err := s.cq.Wait(s.ctx, batch[:])
			if err != nil {
				return
			}
			note(batch[:n])
		}
	})
	for round := range uint64(laps) {
		qp := Must(s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq}))
		if onSIW(t) { // The peer has no receives, so the connection fails while requests are being posted.
			connect(t, qp, Must(s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq})), nil)
		} else {
			Check(t, qp.Connect(Must(qp.Endpoint()), nil))
		}
		for i := uint64(0); i < each; i += 2 {
			Check(t, ErrOf(qp.PostRecv([]work.Recv{{ID: round*each + i, SGL: s.sgl(0, 20000)}})))
			Check(t, ErrOf(qp.PostSend([]work.Send{{ID: round*each + i + 1, SGL: s.sgl(0, 20000)}})))
		}
		note(Must(qp.Drain(s.ctx)))
		Check(t, qp.Close())
	}
	eventually(t, "every request is back", func() bool { return int(total.Load()) >= len(seen) })
	Check(t, s.dev.Close())
	waiter.Wait()
	for id := range seen {
		if n := seen[id].Load(); n != 1 {
			t.Errorf("request %d came back %d times", id, n)
		}
	}
}

func TestResizeKeepsCompletions(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 4}))})
	connect(t, a.qp, b.qp, nil)
	sent := uint64(0)
	send := func(n int) {
		for range n {
			b.recv(sent, 0, 0)
			a.do(work.Send{}, work.KindSend)
			sent++
		}
	}
	send(3)
	Check(t, b.cq.Resize(100))
	if b.cq.Depth() < 100 {
		t.Fatalf("the depth is %d", b.cq.Depth())
	}
	send(50)
	Check(t, b.cq.Resize(2))
	send(2)
	for id := range sent {
		b.expect(id, work.KindRecv)
	}
	// A parked waiter follows the CQ to its new ring.
	woken := park(b)
	Check(t, b.cq.Resize(30))
	send(1)
	Check(t, <-woken)
	wantLimit(t, b.cq.Resize(1<<30), "Depth", 1<<30, dev.Attr().MaxCQDepth)
}

func TestSolicitedOnly(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{SolicitedOnly: true}))})
	connect(t, a.qp, b.qp, nil)
	b.recv(1, 0, 0)
	b.recv(2, 0, 0)
	woken := park(b)
	a.do(work.Send{}, work.KindSend)
	select {
	case err := <-woken:
		t.Fatalf("an unsolicited message woke the waiter: %v", err)
	case <-time.After(100 * time.Millisecond):
	}
	a.do(work.Send{Flags: work.Solicited}, work.KindSend)
	Check(t, <-woken)
	b.expect(2, work.KindRecv)
}

func TestWaitObeysItsContext(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	spinning := Must(a.dev.NewCQ(uverbs.CQConfig{Spin: time.Hour}))
	var c [1]work.Completion
	for round := range uint64(20) {
		for _, cq := range []*uverbs.CQ{b.cq, spinning} {
			ctx, cancel := context.WithTimeout(b.ctx, time.Duration(round)*200*time.Microsecond)
			for range 2 {
				if _, err := cq.Wait(ctx, c[:]); !errors.Is(err, context.DeadlineExceeded) {
					t.Fatalf("Wait returned %v", err)
				}
			}
			cancel()
		}
		exchange(a, b, round, 10) // An old context's end does not disturb a later wait.
	}
	// A second waiter leaves without the first.
	first := park(b)
	ctx, cancel := context.WithTimeout(b.ctx, 10*time.Millisecond)
	defer cancel()
	wantError(t, ErrOf(b.cq.Wait(ctx, c[:])), context.DeadlineExceeded)
	wantError(t, ErrOf(a.dev.NextEvent(ctx)), context.DeadlineExceeded)
	b.recv(1, 0, 0)
	a.do(work.Send{}, work.KindSend)
	Check(t, <-first)
}

func TestEachCompletionGoesToOneWaiter(t *testing.T) {
	rdmatest.NeedDevice(t)
	const waiters, each = 5, 40
	a, b := pair(t, uverbs.QPConfig{RecvDepth: waiters * each}, nil) // On an adapter a receive keeps its slot until it is polled.
	ids := make(chan uint64, waiters*each)
	var group sync.WaitGroup
	for range waiters {
		group.Go(func() {
			var c [1]work.Completion
			for range each {
				if _, err := b.cq.Wait(b.ctx, c[:]); err != nil {
					t.Error(err)
					return
				}
				ids <- c[0].ID
			}
		})
	}
	for id := range uint64(waiters * each) {
		b.recv(id, 0, 0)
		a.do(work.Send{}, work.KindSend)
	}
	group.Wait()
	close(ids)
	seen := map[uint64]bool{}
	for id := range ids {
		seen[id] = true
	}
	if len(seen) != waiters*each {
		t.Errorf("the waiters saw %d different completions, want %d", len(seen), waiters*each)
	}
}

func TestPortEvents(t *testing.T) {
	end := rdmatest.NeedRC(t)
	down := func() { rdmatest.Run(t, "ip", "link", "set", "flappy", "down") }
	up := func() { rdmatest.Run(t, "ip", "link", "set", "flappy", "up") }
	if onMLX5() {
		adapter := rdmatest.Control(t, end)
		down, up = adapter.Down, adapter.Up
	} else {
		end.Device = "flappy"
		addDevice(t, end.Device, "1500", "203.0.113.1/24")
	}
	dev, ctx := open(t, end.Device), deadline(t)
	for _, step := range []struct {
		change func()
		want   uverbs.EventType
	}{{down, uverbs.EventPortDown}, {up, uverbs.EventPortActive}} {
		step.change()
		e := Must(dev.NextEvent(ctx))
		for e.Type != step.want {
			e = Must(dev.NextEvent(ctx))
		}
		if e.Port != 1 {
			t.Errorf("got the event %v", e)
		}
	}
}

// 6.12 fails every QP when the link goes down, even one that is being made. 6.1 leaves them be.
func TestALinkGoesDownUnderANewQP(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	addDevice(t, "sinking", "1500", "203.0.113.1/24")
	old := newSide(t, open(t, "sinking"), uverbs.QPConfig{})
	_, err := old.pd.NewQPAround(func() { rdmatest.Run(t, "ip", "link", "set", "sinking", "down") }, uverbs.QPConfig{SendCQ: old.cq})
	if Must(old.qp.Query()).State == uverbs.StateError {
		wantError(t, err, uverbs.ErrPortDown, "bring its network interface up")
	} else {
		Check(t, err)
	}
}
