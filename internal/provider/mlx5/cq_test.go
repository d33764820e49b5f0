//go:build linux

package mlx5_test

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// finishSends completes all of a QP's sends, and returns the last.
func finishSends(qp *fakedev.QP) (last fakedev.Send) {
	for s, ok := qp.NextSend(); ok; s, ok = qp.NextSend() {
		qp.CompleteSend(s, fakedev.Result{})
		last = s
	}
	return last
}

func finishRecv(qp *fakedev.QP) fakedev.Recv {
	r, ok := qp.NextRecv()
	if !ok {
		panic("no receive is posted")
	}
	qp.CompleteRecv(r, fakedev.Result{})
	return r
}

func (r *rig) expectIDs(cq *uverbs.CQ, want ...uint64) {
	r.Helper()
	if got := ids(pollAll(cq)); !slices.Equal(got, want) {
		r.Fatalf("polled %v, want %v", got, want)
	}
}

func TestEntriesForNoPendingRequestAreSkipped(t *testing.T) {
	r := newManual(t, nil)
	a, other := r.newLoop(uverbs.QPConfig{}), r.newLoop(uverbs.QPConfig{})
	qp := a.adapter()
	a.recv(1)
	a.send(work.Send{ID: 2})
	recv, send := finishRecv(qp), finishSends(qp)
	r.expectIDs(a.cq, 1, 2)

	a.send(work.Send{ID: 3, Inline: make([]byte, 60)}) // two blocks
	pending, _ := qp.NextSend()
	qp.CompleteRecv(recv, fakedev.Result{})
	for _, counter := range []uint16{send.Counter, pending.Counter + 1, pending.Counter + 2, 0xffff} {
		qp.CompleteSend(fakedev.Send{Counter: counter, WQE: send.WQE}, fakedev.Result{})
	}
	for _, spoil := range []func(e []byte){
		func(e []byte) { e[35]++ },         // another QP's index
		func(e []byte) { e[33] = 0xff },    // no QP's
		func(e []byte) { e[59]++ },         // another QP's number
		func(e []byte) { e[63] |= 9 << 4 }, // no known kind
		func(e []byte) { e[63] |= abi.MLX5_CQE_RESIZE_CQ << 4 },
	} {
		qp.SendCQ.Written = spoil
		qp.CompleteSend(pending, fakedev.Result{})
	}
	qp.SendCQ.Written = nil
	astray := *qp
	astray.SendCQ = other.adapter().SendCQ
	astray.CompleteSend(pending, fakedev.Result{})
	r.expectIDs(other.cq)
	r.expectIDs(a.cq)

	qp.CompleteSend(pending, fakedev.Result{Status: 0x77, VendorError: 9})
	if c := a.expect(3, work.General); c.VendorError != 9 {
		t.Errorf("got %+v", c)
	}
}

func TestRandomEntriesCompleteNoRequestTwice(t *testing.T) {
	r := newManual(t, nil)
	srq, cq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 7})), r.newCQ(7)
	ends := []end{r.newLoop(uverbs.QPConfig{SendCQ: cq, SendDepth: 4, RecvDepth: 4}), r.newLoop(uverbs.QPConfig{SendCQ: cq, SendDepth: 4, SRQ: srq})}
	source := rand.NewChaCha8([32]byte{5})
	random, pending, next, completed := rand.New(source), map[uint64]bool{}, uint64(0), 0
	ends[0].adapter().SendCQ.Written = func(e []byte) {
		kept := [64]byte(e)
		Must(source.Read(e))
		if e[63] = e[63]&^1 | kept[63]&1; e[63]>>4 == abi.MLX5_CQE_INVALID {
			e[63] &= 0xf
		}
		if random.IntN(8) > 0 {
			copy(e[33:36], kept[33:])
			copy(e[57:60], kept[57:])
			binary.BigEndian.PutUint16(e[60:], uint16(random.IntN(1<<random.IntN(17))))
		}
	}
	post := func(n int, _ error) {
		pending[next] = n == 1
		next++
	}
	for range 20000 {
		e := ends[random.IntN(2)]
		post(e.PostSend([]work.Send{{ID: next}}))
		post(ends[0].PostRecv([]work.Recv{{ID: next}}))
		post(srq.PostRecv([]work.Recv{{ID: next}}))
		e.adapter().NextSend()
		e.adapter().CompleteRecv(fakedev.Recv{}, fakedev.Result{})
		for _, c := range pollAll(cq) {
			if !pending[c.ID] {
				t.Fatalf("%+v is not pending", c)
			}
			pending[c.ID] = false
			completed++
		}
	}
	if completed < 1000 {
		t.Errorf("only %d entries named a request", completed)
	}
}

func TestAClosedQPsCompletionsStayItsOwn(t *testing.T) {
	r := newManual(t, nil)
	srq, cq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 3})), r.newCQ(16)
	receives := []work.Recv{{ID: 1}, {ID: 2}, {ID: 3}}
	Must(srq.PostRecv(receives))
	old := r.newLoop(uverbs.QPConfig{SendCQ: cq, SRQ: srq, Tag: 7})
	gone := old.adapter()
	old.send(work.Send{ID: 4})
	var recv fakedev.Recv
	for range receives {
		recv = finishRecv(gone)
	}
	send := finishSends(gone)
	check(old.Close())
	Must(srq.PostRecv(receives)) // The slots are back, though nothing has been polled.

	heir := r.newLoop(uverbs.QPConfig{SendCQ: cq, SRQ: srq, Tag: 8}) // with the same index
	heir.send(work.Send{ID: 5})
	gone.CompleteSend(send, fakedev.Result{})
	gone.CompleteRecv(recv, fakedev.Result{})
	got := pollAll(cq)
	if !slices.Equal(ids(got), []uint64{1, 2, 3, 4}) || slices.ContainsFunc(got, func(c work.Completion) bool { return c.Tag != 7 }) {
		t.Errorf("polled %+v", got)
	}
	finishSends(heir.adapter())
	heir.expect(5, work.Success)
}

func TestAQPThatEndsWithinAMessageGivesItsSRQSlotBack(t *testing.T) {
	r := newManual(t, nil)
	srq, cq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 3})), r.newCQ(16)
	Must(srq.PostRecv([]work.Recv{{ID: 0}, {ID: 1}, {ID: 2}}))
	for id := range uint64(8) {
		a := r.newLoop(uverbs.QPConfig{SendCQ: cq, SRQ: srq})
		a.send(work.Send{ID: 100})
		begun, _ := a.adapter().NextRecv()
		r.kernel.Modified = func(qp *fakedev.QP, _ uint8) {
			if qp.Attr.QPState == abi.IB_QPS_ERR {
				flushed := fakedev.Result{Status: abi.MLX5_CQE_SYNDROME_WR_FLUSH_ERR}
				send, _ := qp.NextSend()
				qp.CompleteSend(send, flushed)
				qp.CompleteRecv(begun, flushed)
			}
		}
		if id%2 == 0 {
			check(a.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
		}
		check(a.Close())
		if got := pollAll(cq); len(got) != 1 || got[0].ID != id || got[0].Status != work.Flushed {
			t.Fatalf("polled %+v, and want only receive %d, flushed", got, id)
		}
		Must(srq.PostRecv([]work.Recv{{ID: id + 3}}))
	}
}

// Close gives up on the last WQE after a second, which a slow machine may take once but not every time.
func TestAFailureEventDoesNotHoldUpTheCloseOfAQPWithAnSRQ(t *testing.T) {
	r := newManual(t, nil)
	srq := Must(r.pd.NewSRQ(uverbs.SRQConfig{}))
	r.kernel.Modified = func(qp *fakedev.QP, _ uint8) {
		if qp.Attr.QPState == abi.IB_QPS_ERR {
			r.kernel.Raise(abi.IB_EVENT_QP_ACCESS_ERR, qp.UserHandle)
		}
	}
	for range 5 {
		a, began := r.newLoop(uverbs.QPConfig{SRQ: srq}), time.Now()
		if check(a.Close()); time.Since(began) < time.Second {
			return
		}
	}
	t.Error("Close never saw the event of the last WQE")
}

func TestAResetKeepsLateCompletionsAndStartsAfresh(t *testing.T) {
	r := newManual(t, nil)
	a := r.newLoop(uverbs.QPConfig{SendDepth: 4, RecvDepth: 4})
	qp, config := a.adapter(), a.Config()
	for range 3 {
		for id := range uint64(config.SendDepth) {
			a.send(work.Send{ID: id})
		}
		for id := range uint64(config.RecvDepth) {
			a.recv(10 + id)
		}
		var stale fakedev.Send
		r.kernel.Fail = func(string) error { // The adapter goes on until the kernel stops it.
			first, _ := qp.NextSend()
			qp.CompleteSend(first, fakedev.Result{})
			finishRecv(qp)
			stale, _ = qp.NextSend()
			r.kernel.Fail = nil
			return nil
		}
		check(a.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
		if record := binary.BigEndian.Uint64(qp.Record); record != 0 {
			t.Errorf("the record is %#x", record)
		}
		check(a.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrAccess))
		qp.CompleteSend(stale, fakedev.Result{})
		r.expectIDs(a.cq, 0, 10)
		connect(a, a)
	}
}

func TestAnSRQReusesSlotsInAnyOrder(t *testing.T) {
	r := newManual(t, nil)
	srq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 7, MaxSGE: 3}))
	a, random := r.newLoop(uverbs.QPConfig{SRQ: srq}), rand.New(rand.NewPCG(6, 7))
	var taken []fakedev.Recv
	for id := uint64(1); id < 5000; {
		// An empty piece is left out, since the adapter would take it for 2 GiB.
		if n, _ := srq.PostRecv([]work.Recv{{ID: id, SGL: sgl(r.mr.Slice(0, 0), r.mr.Slice(0, int(id)))}}); n == 1 {
			recv, _ := a.adapter().NextRecv()
			taken = append(taken, recv)
			id++
			continue
		}
		if len(taken) != 7 {
			t.Fatalf("it is full with %d", len(taken))
		}
		random.Shuffle(len(taken), func(i, j int) { taken[i], taken[j] = taken[j], taken[i] })
		for range 1 + random.IntN(7) {
			a.adapter().CompleteRecv(taken[0], fakedev.Result{})
			a.expect(uint64(taken[0].SGL[0].Length), work.Success)
			taken = taken[1:]
		}
	}
}

func TestResizeKeepsWhatArrivesMeanwhile(t *testing.T) {
	r := newManual(t, nil)
	a, random := r.newLoop(uverbs.QPConfig{}), rand.New(rand.NewPCG(8, 9))
	var want []uint64
	next := uint64(0)
	post := func(most int) {
		for range random.IntN(most + 1) {
			a.send(work.Send{ID: next})
			want = append(want, next)
			next++
		}
	}
	for range 200 {
		old, depth := a.cq.Depth(), 1+random.IntN(40)
		post(min(old, 40))
		finishSends(a.adapter())
		before := len(want)
		post(min(old, depth, 20))
		r.kernel.Fail = func(string) error {
			finishSends(a.adapter())
			return nil
		}
		check(a.cq.Resize(depth))
		r.kernel.Fail = nil
		if a.cq.Depth() < depth {
			t.Fatalf("asked for %d and got %d", depth, a.cq.Depth())
		}
		post(min(a.cq.Depth()-(len(want)-before), 20))
		finishSends(a.adapter())
		r.expectIDs(a.cq, want...)
		want = nil
	}
}

func TestAResizeThatIsNotMarkedBreaksTheCQ(t *testing.T) {
	r := newManual(t, nil)
	a := r.newLoop(uverbs.QPConfig{})
	a.adapter().SendCQ.Written = func(e []byte) { e[63] = abi.MLX5_CQE_INVALID << 4 }
	resizeErr := a.cq.Resize(1)
	_, pollErr := a.cq.Poll(make([]work.Completion, 1))
	for _, err := range []error{resizeErr, pollErr} {
		if err == nil || !strings.Contains(err.Error(), "did not mark") {
			t.Errorf("got %v", err)
		}
	}
}

func TestEveryWaitIsWoken(t *testing.T) {
	r := newManual(t, nil)
	a := r.newLoop(uverbs.QPConfig{})
	qp := a.adapter()
	r.kernel.Store = func(s fakedev.Store) {
		if s.At == abi.MLX5_CQ_DOORBELL { // Nothing completes until the CQ is armed.
			go func() {
				r.kernel.Lock()
				defer r.kernel.Unlock()
				finishSends(qp)
			}()
		}
	}
	for id := range uint64(20) { // The sequence number goes round.
		a.send(work.Send{ID: id})
		a.expect(id, work.Success)
	}
}

// newTimed returns a rig whose kernel sees no doorbell.
func newTimed(t testing.TB) *rig {
	k := fakedev.New(fakedev.MLX5{})
	t.Cleanup(k.InstallUnwatched(t.Name()))
	r := openRig(t)
	r.kernel = k
	return r
}

func TestPostsAndPollsAllocateNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	const runs = 100
	r := newTimed(t)
	srq, cq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 2 * runs, MaxSGE: 2})), Must(r.dev.NewCQ(uverbs.CQConfig{Depth: 4096, Timestamps: true}))
	rc := r.newLoop(uverbs.QPConfig{SendCQ: cq, SendDepth: 8 * runs, RecvDepth: 2 * runs, MaxSendSGE: 2})
	ud := r.newEnd(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: cq, SendDepth: 2 * runs, SRQ: srq})
	check(ud.Activate())
	to, piece := Must(r.pd.NewAH(uverbs.Address{LID: 1})).Dest(1, 1), r.mr.Slice(0, 8)
	posts := testing.AllocsPerRun(runs, func() {
		rc.send(work.Send{Inline: []byte("small")})
		rc.send(work.Send{Op: work.Read, SGL: sgl(piece, piece)}, work.Send{Op: work.FetchAdd, SGL: sgl(piece)}, work.Send{Op: work.LocalInvalidate})
		ud.send(work.Send{SGL: sgl(piece), To: to})
		rc.recv(0, piece)
		Must(srq.PostRecv([]work.Recv{{SGL: sgl(piece, piece)}}))
	})
	for _, qp := range []*fakedev.QP{rc.adapter(), ud.adapter()} {
		qp.Ring()
		finishSends(qp)
		for range runs + 1 {
			finishRecv(qp)
		}
	}
	polled := 0
	polls := testing.AllocsPerRun(runs, func() {
		var batch [7]work.Completion
		polled += Must(cq.Poll(batch[:]))
	})
	if posts != 0 || polls != 0 || polled != 7*(runs+1) {
		t.Errorf("posts allocate %v times and polls %v, for %d completions", posts, polls, polled)
	}
}

func TestABadReceiveStopsTheBatchAndTakesNoSlot(t *testing.T) {
	r := newManual(t, nil)
	srq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 3, MaxSGE: 3}))
	own, shared := r.newLoop(uverbs.QPConfig{RecvDepth: 2, MaxRecvSGE: 2}), r.newLoop(uverbs.QPConfig{SRQ: srq})
	good, huge := r.mr.Slice(0, 1), work.SGE{Length: 1 << 31}
	for e, post := range map[end]func([]work.Recv) (int, error){own: own.PostRecv, shared: srq.PostRecv} {
		for _, bad := range [][]work.SGE{{good, good, good, good}, {good, huge}, {r.mr.Slice(regionSize, 1)}} {
			if n, err := post([]work.Recv{{ID: 1, SGL: sgl(good)}, {ID: 2, SGL: bad}, {ID: 3}}); n != 1 || err == nil || errors.Is(err, uverbs.ErrQueueFull) {
				t.Errorf("%v: posted %d, and got %v", bad, n, err)
			}
			finishRecv(e.adapter())
			if _, more := e.adapter().NextRecv(); more {
				t.Errorf("%v reached the adapter", bad)
			}
			r.expectIDs(e.cq, 1)
		}
	}
}

func TestALongPollTakesAllThatThereIs(t *testing.T) {
	r := newManual(t, nil)
	a := r.newLoop(uverbs.QPConfig{RecvDepth: 256})
	for _, n := range []int{63, 64, 65, 128, 200} {
		for id := range uint64(n) {
			a.recv(id)
			finishRecv(a.adapter())
		}
		got := make([]work.Completion, 256)
		if got = got[:Must(a.cq.Poll(got[:max(n, 130)]))]; len(got) != n || !slices.IsSorted(ids(got)) {
			t.Errorf("of %d completions, a poll gave %v", n, ids(got))
		}
	}
}
