package uverbs_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestFailedCompletions(t *testing.T) {
	rdmatest.NeedRC(t)
	badKey := byDevice(work.LocalOperation, work.LocalProtection, 0)
	outOfBounds := badKey
	if rdmatest.OnKernel("6.1") {
		outOfBounds = work.LocalProtection
	}
	tests := map[string]struct {
		options uverbs.ConnectConfig
		request func(a, b *side) work.Send
		status  work.Status
		says    string
	}{
		"bad local key": {request: func(a, b *side) work.Send {
			sge := a.mr.Slice(0, 8)
			sge.Key ^= 0x7700
			return work.Send{Op: work.Write, SGL: []work.SGE{sge}, Remote: b.mr.Remote(0)}
		}, status: badKey, says: "wrong key"},
		"local out of bounds": {request: func(a, b *side) work.Send {
			sge := a.mr.Slice(regionSize-8, 8)
			sge.Length++
			return work.Send{Op: work.Write, SGL: []work.SGE{sge}, Remote: b.mr.Remote(0)}
		}, status: outOfBounds, says: "outside its region"},
		"read into read-only memory": {request: func(a, b *side) work.Send {
			mr := Must(a.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.LocalRead}))
			return work.Send{Op: work.Read, SGL: []work.SGE{mr.Slice(0, 8)}, Remote: b.mr.Remote(0)}
		}, status: work.LocalProtection, says: "LocalWrite"},
		"bad remote key": {request: func(a, b *side) work.Send {
			remote := b.mr.Remote(0)
			remote.Key ^= 1
			return work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: remote}
		}, status: work.RemoteAccess, says: "key is wrong"},
		"remote out of bounds": {request: func(a, b *side) work.Send {
			return work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: b.mr.Remote(regionSize - 7)}
		}, status: work.RemoteAccess, says: "outside the peer's region"},
		"no remote access": {request: func(a, b *side) work.Send {
			mr := Must(b.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteRead}))
			return work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: mr.Remote(0)}
		}, status: work.RemoteAccess, says: "does not allow"},
		"no access through the QP": {request: func(a, b *side) work.Send {
			Check(b.t, b.qp.Modify(uverbs.QPAttr{Access: uverbs.RemoteWrite}, uverbs.AttrAccess))
			return work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0)}
		}, status: work.RemoteInvalidRequest, says: "QP does not allow"},
		"invalidate of a flushed binding": {request: func(a, _ *side) work.Send {
			failed := Must(a.pd.NewQP(uverbs.QPConfig{SendCQ: Must(a.pd.Device().NewCQ(uverbs.CQConfig{}))}))
			Check(a.t, failed.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
			binding := Must(Must(a.pd.NewMW(uverbs.MWType2)).Bind(a.mr, 0, 8, uverbs.RemoteRead))
			Must(failed.PostSend([]work.Send{{Op: work.Bind, Binding: binding}}))
			return work.Send{Op: work.LocalInvalidate, Invalidate: binding.Remote.Key}
		}, status: work.LocalOperation, says: "not bound"},
		"RNR retries": {options: uverbs.ConnectConfig{RNRRetries: 2}, request: func(a, _ *side) work.Send {
			return work.Send{SGL: a.sgl(0, 8)}
		}, status: work.RNRRetriesExceeded, says: "no receive posted"},
		"transport retries": {options: uverbs.ConnectConfig{Retries: 1, ACKTimeout: 10 * time.Millisecond}, request: func(a, b *side) work.Send {
			Check(b.t, b.qp.Close())
			return work.Send{SGL: a.sgl(0, 8)}
		}, status: work.RetriesExceeded, says: "did not answer"},
	}
	if onMLX5() { // There the request frees the key, whether or not it is bound.
		delete(tests, "invalidate of a flushed binding")
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, &test.options)
			request := test.request(a, b)
			request.ID, request.Flags = 41, work.Unsignaled
			err := a.outcome(request)
			wantError(t, err, test.status, "request 41", test.says)
			if failure, _ := errors.AsType[*work.Error](err); failure.QP != a.qp.Number() {
				t.Errorf("the error names QP %d, want %d", failure.QP, a.qp.Number())
			}
			// From now on everything is flushed, even a receive, which has no doorbell.
			wantError(t, a.outcome(work.Send{ID: 42}), work.Flushed, "request 42", "error state")
			for range 3 {
				a.recv(43, 0, 8)
				c := a.next()
				wantError(t, c.Err(), work.Flushed, "request 43")
			}
		})
	}
}

// A peer's bad write fails the QP. With nothing outstanding, the kernel gives no sign of that.
func TestAReceiveOnASilentlyFailedQPIsFlushed(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	wantDenied(a, work.Remote{Key: 1})
	eventually(t, "the QP has failed", func() bool { return Must(b.qp.Query()).State == uverbs.StateError })
	b.recv(1, 0, 8)
	c := b.next()
	wantError(t, c.Err(), work.Flushed)
}

func TestALocalFailureSurvivesALapOfTheRing(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // An adapter's ring cannot go round past a completion that nobody has polled.
	a, _ := pair(t, uverbs.QPConfig{SendDepth: 3}, nil)
	Check(t, a.post(work.Send{ID: 1, SGL: []work.SGE{{Length: 1, Key: 1}}}))
	for range 10 {
		eventually(t, "there is room", func() bool { return a.post(work.Send{ID: 2}) == nil })
	}
	c := a.next()
	wantError(t, c.Err(), work.LocalOperation, "request 1")
}

func TestReceiveTooShort(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	a.fill(1, 0, 101)
	b.recv(1, 0, 100)
	sent := a.outcome(work.Send{SGL: a.sgl(0, 101)})
	received := b.next()
	if onMLX5() && (!errors.Is(sent, work.RemoteInvalidRequest) || received.Status != work.LocalLength) {
		t.Fatalf("the sender got %v and the receiver %v", sent, received.Err())
	}
	// Soft-RoCE's kernels differ in the status, and each status's words cover the case.
	if !errors.Is(sent, work.RemoteInvalidRequest) && !errors.Is(sent, work.RemoteOperation) ||
		!slices.Contains([]work.Status{work.LocalLength, work.LocalOperation}, received.Status) {
		t.Fatalf("the sender got %v and the receiver %v", sent, received.Err())
	}
	t.Log(sent, received.Err())
	wantError(t, sent, nil, "receive was too short")
	wantError(t, received.Err(), nil, "the receive")
	b.wantBytes(100, []byte{0})
}

func TestDefaultsOutlastALateReceive(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	// An emulated adapter counts no NAKs, so there the time stands for them.
	start := time.Now()
	rnrs := func() uint64 { return uint64(time.Since(start) / (20 * time.Millisecond)) }
	if !onMLX5() {
		port := device(t, a.dev.Name()).Ports[0]
		rnrs = func() uint64 { return Must(port.Counters())["rcvd_rnr_err"] }
	}
	before := rnrs()
	want := a.fill(1, 0, 64)
	Check(t, a.post(work.Send{ID: 1, SGL: a.sgl(0, 64)}))
	eventually(t, "more than seven RNR NAKs have come", func() bool { return rnrs() > before+8 })
	b.recv(2, 0, 64)
	a.expect(1, work.KindSend)
	b.expect(2, work.KindRecv)
	b.wantBytes(0, want)
	if got := Must(b.qp.Query()); got.MinRNRTimer != 640*time.Microsecond || got.Retries != 6 || got.RNRRetries != 7 {
		t.Errorf("the defaults are %+v", got)
	}
}

func TestCQOverrun(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 3}))}), newSide(t, dev, uverbs.QPConfig{})
	connect(t, a.qp, b.qp, nil)
	depth := a.cq.Depth() + byDevice(0, 1, 0) // An mlx5's ring has one more place, kept for the marker of a resize.
	for i := range depth + 1 {
		Check(t, a.post(work.Send{ID: uint64(i), Op: work.Write, SGL: a.sgl(0, 1), Remote: b.mr.Remote(0)}))
	}
	if e := Must(dev.NextEvent(a.ctx)); e.Type != uverbs.EventCQError || e.CQ != a.cq {
		t.Fatalf("got the event %v", e)
	}
	for i := range depth {
		a.expect(uint64(i), work.KindWrite)
	}
	var c [1]work.Completion
	wantError(t, ErrOf(a.cq.Poll(c[:])), uverbs.ErrOverrun, a.cq.String(), "deeper CQ")
	wantError(t, ErrOf(a.cq.Wait(a.ctx, c[:])), uverbs.ErrOverrun)
	wantError(t, ErrOf(a.qp.Drain(a.ctx)), uverbs.ErrOverrun)
	Check(t, a.qp.Close())
	Check(t, a.cq.Close())
}

func TestRefusedPosts(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	closed := Must(a.pd.Alloc(8, uverbs.MRConfig{}))
	Check(t, closed.Close())
	remote := b.mr.Remote(0)
	for says, request := range map[string]work.Send{
		"outside its region":  {SGL: a.sgl(regionSize-1, 2)},
		"sliced outside":      {SGL: a.sgl(-1, 1)},
		"SGE 0 was":           {SGL: a.sgl(1, -1)},
		"from a closed one":   {SGL: []work.SGE{closed.Slice(0, 8)}},
		"both SGL and Inline": {SGL: a.sgl(0, 1), Inline: []byte{1}},
		"only a send or":      {Op: work.Read, Inline: []byte{1}, Remote: remote},
		"multiple of 8":       {Op: work.FetchAdd, SGL: a.sgl(0, 8), Remote: remote.Add(4)},
		"one piece of 8":      {Op: work.CompareSwap, SGL: a.sgl(0, 4), Remote: remote},
		"takes no SGL":        {Op: work.LocalInvalidate, SGL: a.sgl(0, 4)},
		"unknown bits":        {Flags: 0x80},
		"connected peer":      {To: work.Dest{AH: 1}},
		"Remote is set":       {Remote: remote},
		"Binding is set":      {Binding: work.Binding{Window: 1}},
		"Imm is set":          {Op: work.Write, Imm: 7, Remote: remote},
		"Invalidate is set":   {Invalidate: 7},
		"Binding is not set":  {Op: work.Bind},
	} {
		request.ID = 77
		n, err := a.qp.PostSend([]work.Send{{ID: 1, Op: work.Write, SGL: a.sgl(0, 1), Remote: remote}, request, {ID: 2}})
		wantError(t, err, uverbs.ErrInvalid, says, " 77 on "+a.qp.String())
		if n != 1 {
			t.Fatalf("%s: posted %d, want only the request before the bad one", says, n)
		}
		a.expect(1, work.KindWrite)
	}
	wantError(t, a.post(work.Send{Op: 200}), errors.ErrUnsupported, "operation 200")
	two := []work.SGE{a.mr.Slice(0, 1), a.mr.Slice(1, 1)}
	wantLimit(t, a.post(work.Send{SGL: two}), "SGEs", 2, 1)
	n, err := a.qp.PostRecv([]work.Recv{{}, {SGL: two}})
	if wantLimit(t, err, "SGEs", 2, 1); n != 1 {
		t.Errorf("posted %d receives, want 1", n)
	}
	wantError(t, ErrOf(a.qp.PostRecv([]work.Recv{{SGL: a.sgl(regionSize, 1)}})), uverbs.ErrInvalid, "outside its region")
	wantError(t, ErrOf(a.cq.Wait(a.ctx, nil)), uverbs.ErrInvalid, "no room")
	exchange(a, b, 1, 100) // None of that has harmed the QP.

	idle := newSide(t, a.dev, uverbs.QPConfig{})
	wantError(t, idle.post(work.Send{}), uverbs.ErrState, "connect it first")
	Check(t, idle.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	wantError(t, ErrOf(idle.qp.PostRecv([]work.Recv{{}})), uverbs.ErrState, "RESET")
}

func TestFullQueues(t *testing.T) {
	rdmatest.NeedRC(t)
	// The peer has no receives, so no send completes.
	a, _ := pair(t, uverbs.QPConfig{SendDepth: 8, RecvDepth: 8}, &uverbs.ConnectConfig{MinRNRTimer: 100 * time.Millisecond})
	c := a.qp.Config()
	for _, batch := range []struct{ offered, sends, recvs int }{{1, 1, 1}, {100, c.SendDepth - 1, c.RecvDepth - 1}, {1, 0, 0}} {
		sends, sendErr := a.qp.PostSend(make([]work.Send, batch.offered))
		recvs, recvErr := a.qp.PostRecv(make([]work.Recv, batch.offered))
		if sends != batch.sends || recvs != batch.recvs {
			t.Fatalf("posted %d sends and %d receives, want %+v", sends, recvs, batch)
		}
		if sends < batch.offered {
			wantError(t, sendErr, uverbs.ErrQueueFull, "SendDepth")
			wantError(t, recvErr, uverbs.ErrQueueFull, "RecvDepth")
		}
	}
	if got := len(Must(a.qp.Drain(a.ctx))); got != c.SendDepth+c.RecvDepth {
		t.Errorf("drained %d requests, want %d", got, c.SendDepth+c.RecvDepth)
	}
}

func TestLeavingSQDTooSoon(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // Only it has SQD, here and below.
	x, y := rdmatest.Wire(t)
	gate := rdmatest.NewGate(t, y.Link)
	a, b := newSide(t, open(t, x.Device), uverbs.QPConfig{}), newSide(t, open(t, y.Device), uverbs.QPConfig{})
	connect(t, a.qp, b.qp, &uverbs.ConnectConfig{ACKTimeout: uverbs.None})
	// The send arrives but is never acknowledged, so it stays in progress.
	gate.Shut()
	b.recv(1, 0, 8)
	Check(t, a.post(work.Send{SGL: a.sgl(0, 8)}))
	b.expect(1, work.KindRecv)
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState))
	if !Must(a.qp.Query()).Draining {
		t.Error("the QP is not draining")
	}
	for _, to := range []uverbs.QPState{uverbs.StateRTS, uverbs.StateReset} {
		wantError(t, a.qp.Modify(uverbs.QPAttr{State: to}, uverbs.AttrState), uverbs.ErrState, "Draining")
	}
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
}

func TestAnIdleQPDrainsAfterALapOfItsRing(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 3}, nil)
	for i := range uint64(20) {
		exchange(a, b, i, 8)
		Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState))
		eventually(t, "it has drained", func() bool { return !Must(a.qp.Query()).Draining })
		Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
	}
}

func TestASendPostedInSQDGoesOnceItIsLeft(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState))
	eventually(t, "it has drained", func() bool { return !Must(a.qp.Query()).Draining })
	want := a.fill(1, 0, 8)
	b.recv(1, 0, 8)
	Check(t, a.post(work.Send{ID: 2, SGL: a.sgl(0, 8)}))
	time.Sleep(50 * time.Millisecond) // The driver answers the doorbell, and finds nothing that it may send.
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
	b.expect(1, work.KindRecv)
	b.wantBytes(0, want)
	a.expect(2, work.KindSend)
}
