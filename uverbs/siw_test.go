//go:build linux

package uverbs_test

import (
	"errors"
	"net/netip"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// TestSoftIWARP runs those of the other devices' tests that apply, and then its own.
func TestSoftIWARP(t *testing.T) {
	rdmatest.NeedSIW(t)
	rdmatest.Slow(t)
	t.Run("Send", TestSend)
	t.Run("Write", TestWrite)
	t.Run("ScatterGather", TestScatterGather)
	t.Run("Read", TestRead)
	t.Run("Fence", TestFenceHoldsASendUntilAReadHasLanded)
	t.Run("UnsignaledSends", TestUnsignaledSends)
	t.Run("RingsWrapWithBatches", TestRingsWrapWithBatches)
	t.Run("InlineLimit", TestInlineLimit)
	t.Run("RegisterOwnMemory", TestRegisterOwnMemory)
	t.Run("SRQ", TestSRQ)
	t.Run("DrainInEachState", TestDrainInEachStateAndTransport)
	t.Run("DrainOverrunsNoCQ", TestDrainOverrunsNoCQ)
	t.Run("DrainBesideAWaiter", TestDrainBesideAWaiter)
	t.Run("APollerCannotStrandAWaiter", TestAPollerCannotStrandAWaiter)
	t.Run("WaitObeysItsContext", TestWaitObeysItsContext)
	t.Run("EachCompletionGoesToOneWaiter", TestEachCompletionGoesToOneWaiter)
	t.Run("CQOverrun", TestCQOverrun)
	t.Run("DefaultCQ", TestADefaultCQLosesNothing)
	t.Run("DefaultCQWithoutPolling", TestADefaultCQLosesNothingThatIsPostedWithoutPolling)
	t.Run("DefaultCQRefuses", TestADefaultCQRefusesAQPThatItCannotHold)

	t.Run("Refusals", testSIWRefusals)
	t.Run("Failures", testSIWFailures)
	t.Run("LateRequestsWakeAWaiter", testSIWLateRequests)
	t.Run("FlagsThatTheKernelMishandles", testSIWFlags)
	t.Run("Backlog", testSIWBacklog)
	t.Run("DrainWithAnSRQ", testSIWDrainWithAnSRQ)
}

func testSIWRefusals(t *testing.T) {
	a, b := pair(t, uverbs.QPConfig{}, nil)
	idle := newSide(t, a.dev, uverbs.QPConfig{RecvDepth: 3})
	moveTo := func(s *side, state uverbs.QPState) error {
		return s.qp.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState)
	}
	for _, refusal := range []struct {
		err  error
		says string
	}{
		{ErrOf(idle.qp.Endpoint()), "rdmacm"},
		{idle.qp.Connect(uverbs.Endpoint{}, nil), "rdmacm"},
		{moveTo(idle, uverbs.StateRTR), "rdmacm"},
		{moveTo(idle, uverbs.StateRTS), "rdmacm"},
		{moveTo(a, uverbs.StateReset), "new QP"},
		{moveTo(a, uverbs.StateSQD), "new QP"},
		{ErrOf(a.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: a.cq})), "RC"},
		{ErrOf(a.pd.Alloc(8, uverbs.MRConfig{IOVA: uverbs.ZeroIOVA})), "IOVA"},
		{ErrOf(a.pd.NewMW(uverbs.MWType2)), "windows"},
		{a.mr.Reregister(nil, nil, uverbs.MRConfig{}), "re-register"},
		{a.cq.Resize(1000), "resize"},
		{a.post(work.Send{Op: work.SendImm}), "immediate"},
		{a.post(work.Send{Op: work.SendInvalidate}), "invalidate"},
		{a.post(work.Send{Op: work.FetchAdd}), "fetch-and-add"},
	} {
		wantError(t, refusal.err, errors.ErrUnsupported, refusal.says)
	}
	wantError(t, ErrOf(a.pd.NewAH(uverbs.Address{GID: netip.MustParseAddr("198.18.0.1")})), nil)
	wantError(t, idle.qp.Modify(uverbs.QPAttr{}, uverbs.AttrRetries), uverbs.ErrInvalid, "iWARP", "Retries")
	wantError(t, idle.post(work.Send{}), uverbs.ErrState, "connect it first")
	wantLimit(t, ErrOf(a.pd.NewQP(uverbs.QPConfig{SendCQ: a.cq, MaxSendSGE: 7})), "MaxSendSGE", 7, 6)
	wantLimit(t, ErrOf(idle.qp.PostRecv([]work.Recv{{SGL: make([]work.SGE, 2)}})), "SGEs", 2, 1)
	wantError(t, ErrOf(idle.qp.PostRecv([]work.Recv{{SGL: idle.sgl(regionSize, 1)}})), uverbs.ErrInvalid, "outside its region")
	n, err := idle.qp.PostRecv(make([]work.Recv, 9))
	if wantError(t, err, uverbs.ErrQueueFull, "RecvDepth"); n != 3 || idle.qp.Config().RecvDepth != 3 {
		t.Errorf("posted %d receives on a QP with %+v", n, idle.qp.Config())
	}
	exchange(a, b, 1, 100) // None of that has harmed the QP.
}

// A fault ends the TCP connection. Only the side that found it can say what it was.
func testSIWFailures(t *testing.T) {
	for name, test := range map[string]struct {
		request func(a, b *side) work.Send
		sender  work.Status
		// receiver is the status of the peer's oldest receive.
		receiver work.Status
	}{
		"bad local key": {func(a, _ *side) work.Send {
			sge := a.mr.Slice(0, 8)
			sge.Key ^= 0x7700
			return work.Send{SGL: []work.SGE{sge}}
		}, work.LocalOperation, work.Flushed},
		"write out of bounds": {func(a, b *side) work.Send {
			return work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: b.mr.Remote(regionSize - 7)}
		}, work.Success, work.Flushed},
		"read with no access": {func(a, b *side) work.Send {
			return work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: Must(b.pd.Alloc(8, uverbs.MRConfig{})).Remote(0)}
		}, work.Flushed, work.Flushed},
		"receive too short": {func(a, _ *side) work.Send { return work.Send{SGL: a.sgl(0, 9)} }, work.Success, work.LocalLength},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
			b.recv(1, 0, 8)
			Check(t, a.post(test.request(a, b)))
			if sent, received := a.next(), b.next(); sent.Status != test.sender || received.Status != test.receiver {
				t.Errorf("the sender got %q and the receiver %q", sent.Status, received.Status)
			}
			for _, s := range []*side{a, b} {
				s.recv(2, 0, 8)
				c := s.next()
				wantError(t, c.Err(), work.Flushed, "request 2")
				wantError(t, s.outcome(work.Send{ID: 3, Flags: work.Unsignaled}), work.Flushed, "request 3")
				s.wantEmpty()
			}
		})
	}
}

// The kernel flushes only once, and sends no event for what the provider flushes.
func testSIWLateRequests(t *testing.T) {
	a, _ := pair(t, uverbs.QPConfig{Tag: 9}, nil)
	a.recv(1, 0, 8)
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	a.recv(2, 0, 8)
	for id := uint64(1); id <= 2; id++ {
		if c := a.next(); c.ID != id || c.Status != work.Flushed || c.Tag != 9 || c.QP != a.qp.Number() {
			t.Errorf("completion %d is %+v", id, c)
		}
	}
	first, second := park(a), make(chan error, 1)
	go func() { second <- ErrOf(a.cq.Wait(a.ctx, make([]work.Completion, 1))) }()
	Check(t, a.post(work.Send{}, work.Send{}))
	Check(t, errors.Join(<-first, <-second))
	a.wantEmpty()
}

func testSIWFlags(t *testing.T) {
	dev := openSubject(t)
	a := newSide(t, dev, uverbs.QPConfig{InitiatorDepth: 2})
	b := newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{SolicitedOnly: true}))})
	connect(t, a.qp, b.qp, nil)
	b.recv(1, 0, 0)
	woken := park(b)
	a.do(work.Send{Flags: work.Solicited}, work.KindSend)
	Check(t, <-woken)

	want := b.fill(1, 0, 100)
	a.do(work.Send{Op: work.Read, Flags: work.Fence, SGL: a.sgl(0, 100), Remote: b.mr.Remote(0)}, work.KindRead)
	a.wantBytes(0, want)
}

// Reads beyond the depth wait in the ring, where later posts need no doorbell. None may be left behind.
func testSIWBacklog(t *testing.T) {
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1, SendDepth: 8}, nil)
	const total, size = 400, 500
	want := b.fill(1, 0, total*size)
	read := func(i int) work.Send {
		return work.Send{ID: uint64(i), Op: work.Read, SGL: a.sgl(i*size, size), Remote: b.mr.Remote(i * size)}
	}
	for posted, done := 0, 0; done < total; done++ {
		var batch []work.Send
		for i := posted; i < min(posted+1+done%11, done+100, total); i++ {
			batch = append(batch, read(i))
		}
		n, err := a.qp.PostSend(batch)
		if posted += n; n < len(batch) {
			wantError(t, err, uverbs.ErrQueueFull, "SendDepth")
		}
		a.expect(uint64(done), work.KindRead)
	}
	a.wantBytes(0, want)
}

func testSIWDrainWithAnSRQ(t *testing.T) {
	s := newServer(t, 4)
	leaving, drained := s.accept(1)
	staying, _ := s.accept(2)
	leaving.do(work.Send{}, work.KindSend)
	s.expect(0, work.KindRecv)
	if got := Must(drained.Drain(s.ctx)); len(got) != 0 {
		t.Errorf("drained %+v", got)
	}
	staying.do(work.Send{}, work.KindSend)
	if c := s.expect(1, work.KindRecv); c.Tag != 2 {
		t.Errorf("the message has tag %d", c.Tag)
	}
}

func TestSoftIWARPAllocatesNothing(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedNoCover(t)
	rdmatest.NeedSIW(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1, Tag: 7}, nil)
	if !a.dev.Attr().IWARP {
		t.Fatalf("the test opened %s", a.dev)
	}
	srq := Must(a.pd.NewSRQ(uverbs.SRQConfig{}))
	wantNoAllocations(t, "post, poll and wait", func() {
		var onStack [8]byte
		var c [4]work.Completion
		Must(b.qp.PostRecv([]work.Recv{{SGL: []work.SGE{b.mr.Slice(0, 64)}}, {SGL: []work.SGE{b.mr.Slice(64, 64)}}}))
		Must(a.qp.PostSend([]work.Send{
			{Flags: work.Unsignaled, SGL: []work.SGE{a.mr.Slice(0, 64)}},
			{Flags: work.Unsignaled, Inline: onStack[:]},
			{Op: work.Read, SGL: []work.SGE{a.mr.Slice(0, 64)}, Remote: b.mr.Remote(0)},
		}))
		if Must(a.cq.Wait(a.ctx, c[:])) != 1 || c[0].Err() != nil || Must(b.cq.Poll(c[:])) != 2 || Must(b.cq.Poll(c[:])) != 0 {
			panic("the receives did not come before the read's end")
		}
		_, _ = srq.PostRecv([]work.Recv{{SGL: []work.SGE{a.mr.Slice(0, 1)}}, {}})
	})
}
