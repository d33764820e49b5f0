//go:build linux

package efa_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The counters pass 65,535, every ring laps many times, and batches pass the most that one doorbell may announce.
func TestALongRunLosesNothingThoughOutOfOrder(t *testing.T) {
	const total, depth, slot = 70000, 64, 8
	r := newRig(t, efatest.Full)
	cq := Must(r.dev.NewCQ(uverbs.CQConfig{Depth: 4 * depth}))
	config := uverbs.QPConfig{SendCQ: cq, SendDepth: depth, RecvDepth: 21, MaxRecvSGE: 3, MaxInline: slot}
	from, to := r.qp(uverbs.SRD, config), r.qp(uverbs.SRD, config)
	random := rand.New(rand.NewPCG(2, 2))
	offer := func(id uint64) {
		at := bufSize/2 + int(id)*slot
		r.recv(to, id, [][]int{{at, 8}, {at, 1, at + 1, 7}, {at, 2, at + 2, 2, at + 4, 4}}[random.IntN(3)]...)
	}
	for id := range to.Config().RecvDepth {
		offer(uint64(id))
	}
	var sent, arrived [total]int
	completions := make([]work.Completion, 4*depth)
	posted, finished, reordered, last := 0, 0, 0, uint64(0)
	for finished < 2*total {
		batch := make([]work.Send, min(random.IntN(depth+8), total-posted))
		for i := range batch {
			id := posted + i
			batch[i] = work.Send{ID: uint64(id), Op: work.SendImm, Imm: uint32(id), To: r.to(to)}
			if id%2 == 0 {
				batch[i].Inline = r.buf[id:][:slot]
			} else {
				batch[i].SGL = r.sgl(id, slot)
			}
		}
		n, err := from.PostSend(batch)
		if posted += n; n < len(batch) {
			refused(t, err, uverbs.ErrQueueFull, "with 64 requests")
		}
		n = Must(cq.Poll(completions[:1+random.IntN(len(completions))]))
		if finished += n; n == 0 && (posted == total || len(batch) > 0) {
			t.Fatalf("stuck after %d sends and %d completions", posted, finished)
		}
		for _, c := range completions[:n] {
			if r.ok(c.Err()); c.Kind == work.KindSend {
				if sent[c.ID]++; c.ID < last {
					reordered++
				}
				last = c.ID
				continue
			}
			if arrived[c.Imm]++; !bytes.Equal(r.buf[bufSize/2+c.ID*slot:][:slot], r.buf[c.Imm:][:slot]) {
				t.Fatalf("message %d is not in receive %d", c.Imm, c.ID)
			}
			offer(c.ID)
		}
	}
	for id := range total {
		if sent[id] != 1 || arrived[id] != 1 {
			t.Fatalf("message %d completed %d times and arrived %d times", id, sent[id], arrived[id])
		}
	}
	if reordered < total/4 {
		t.Errorf("only %d sends completed out of order", reordered)
	}
}

func TestAnEmptyReceiveNamesARegionOfItsPD(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp := r.srd()
	r.recv(qp, 1)
	r.adapter.Do(func(k *fakedev.Kernel) {
		target := k.QPs[uint32(qp.Number())]
		recv, _ := target.NextRecv()
		if len(recv.SGL) != 1 {
			t.Fatalf("it has the pieces %+v", recv.SGL)
		}
		piece := recv.SGL[0]
		if region := k.Regions[piece.LKey]; piece.Length != 0 || region == nil || region.PD != target.PD || region.IOVA != piece.Addr {
			t.Errorf("%+v names %+v", piece, region)
		}
	})
}

func TestAResetEmptiesBothQueues(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp, peer := r.qp(uverbs.UD, uverbs.QPConfig{SendDepth: 32, RecvDepth: 4}), r.qp(uverbs.UD, uverbs.QPConfig{})
	fill := func(first uint64) {
		for id := range uint64(32) {
			r.send(qp, work.Send{ID: first + id, To: r.to(peer)})
		}
		for id := range uint64(4) {
			r.recv(qp, first+32+id, 0, 64)
		}
		refused(t, ErrOf(qp.PostSend([]work.Send{{To: r.to(peer)}})), uverbs.ErrQueueFull, "SendDepth")
		refused(t, ErrOf(qp.PostRecv(make([]work.Recv, 1))), uverbs.ErrQueueFull, "RecvDepth")
	}
	r.adapter.Hold(true)
	fill(0)
	r.adapter.Step(9)
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	r.expect(work.Completion{ID: 9, QP: qp.Number()})
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1, QKey: qkey}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrQKey))
	r.ok(qp.Activate())
	fill(100)
	r.adapter.Hold(false)
	r.send(peer, work.Send{ID: 200, To: r.to(qp)})
	got := r.poll(34)
	for id := uint64(100); id <= 132; id++ {
		if c, ok := got[id]; !ok || c.Status != work.Success {
			t.Errorf("request %d gave %+v", id, c)
		}
	}
}

// A message may arrive after the last poll before a reset, and its sender is told that it has.
func TestAResetKeepsLateCompletions(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp := r.qp(uverbs.SRD, uverbs.QPConfig{RecvDepth: 2})
	r.recv(qp, 1, 0, 64)
	r.recv(qp, 2, 64, 64)
	r.adapter.Do(func(k *fakedev.Kernel) {
		k.Fail = func(string) error {
			target := k.QPs[uint32(qp.Number())]
			recv, _ := target.NextRecv()
			target.CompleteRecv(recv, fakedev.Result{Length: 7})
			k.Fail = nil
			return nil
		}
	})
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	r.expect(work.Completion{ID: 1, Kind: work.KindRecv, Length: 7, QP: qp.Number()})
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1, QKey: qkey}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrQKey))
	r.recv(qp, 3, 0, 64)
	r.recv(qp, 4, 64, 64)
}

func TestAResetLetsGoOfClosedAHs(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp, ah := r.srd(), r.newAH()
	r.adapter.Hold(true)
	r.send(qp, work.Send{To: ah.Dest(qp.Number(), qkey)})
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	r.ok(ah.Close())
	r.adapter.Do(func(k *fakedev.Kernel) {
		if len(k.AHs) != 1 {
			t.Errorf("the adapter has %d address handles, want only the rig's", len(k.AHs))
		}
	})
}

func TestAClosedAHOutlivesTheSendsBeforeIt(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp, ah := r.srd(), r.newAH()
	handles := func() (n int) {
		r.ok(r.newAH().Close()) // This is when closed handles are looked at again.
		r.adapter.Do(func(k *fakedev.Kernel) { n = len(k.AHs) })
		return n
	}
	write := func(id uint64, ah *uverbs.AH) work.Send {
		return work.Send{ID: id, Op: work.Write, SGL: r.sgl(0, 1), Remote: r.mr.Remote(1), To: ah.Dest(qp.Number(), qkey)}
	}
	r.adapter.Hold(true)
	r.send(qp, write(0, ah), write(1, r.ah))
	r.ok(ah.Close())
	for id := uint64(1); id < 200; id++ { // Later sends lap the ring while the first still waits.
		r.adapter.Step(1)
		r.expect(work.Completion{ID: id, Kind: work.KindWrite, QP: qp.Number()})
		r.send(qp, write(id+1, r.ah))
		handles()
	}
	r.adapter.Hold(false)
	r.expect(work.Completion{Kind: work.KindWrite, QP: qp.Number()}, work.Completion{ID: 200, Kind: work.KindWrite, QP: qp.Number()})
	if n := handles(); n != 1 {
		t.Errorf("%d handles remain once every send has completed; want 1", n)
	}
}

// A CQ holds its depth in each of its rings.
func TestCloseKeepsWhatEveryRingHolds(t *testing.T) {
	const depth = 64
	r := newRig(t, efatest.Full)
	r.cq = Must(r.dev.NewCQ(uverbs.CQConfig{Depth: depth}))
	// The adapter gives successive QPs' send queues to its two rings in turn.
	config := uverbs.QPConfig{SendDepth: depth}
	qps := []*uverbs.QP{r.qp(uverbs.SRD, config), r.qp(uverbs.SRD, config)}
	var want []work.Completion
	for _, qp := range qps {
		for range depth {
			id := uint64(len(want))
			r.send(qp, work.Send{ID: id, Op: work.Write, SGL: r.sgl(0, 1), Remote: r.mr.Remote(1), To: r.to(qp)})
			want = append(want, work.Completion{ID: id, Kind: work.KindWrite, QP: qp.Number()})
		}
	}
	r.ok(qps[0].Close())
	r.expect(want...)
}

func TestWait(t *testing.T) {
	for name, model := range map[string]fakedev.EFA{"events": {Events: true}, "no events": {}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, model)
			qp, ctx := r.qp(uverbs.UD, uverbs.QPConfig{}), deadline(t)
			var got [1]work.Completion
			brief, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
			defer cancel()
			refused(t, ErrOf(r.cq.Wait(brief, got[:])), context.DeadlineExceeded, "")
			woken := make(chan error)
			wait := func() { woken <- ErrOf(r.cq.Wait(ctx, got[:])) }
			for id := range uint64(10) { // The count of events has two bits.
				go wait()
				for armed := !model.Events; !armed && ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
					r.adapter.Do(func(k *fakedev.Kernel) { armed = k.QPs[uint32(qp.Number())].SendCQ.Armed() })
				}
				r.send(qp, work.Send{ID: id, To: r.to(qp)})
				if r.ok(<-woken); got[0].ID != id {
					t.Fatalf("got %+v; want ID %d", got[0], id)
				}
			}
			go wait()
			r.ok(r.dev.Close())
			refused(t, <-woken, uverbs.ErrClosed, "")
		})
	}
}

func TestASpinningWaitDoesNotArm(t *testing.T) {
	r := newRig(t, efatest.Full)
	cq := Must(r.dev.NewCQ(uverbs.CQConfig{Spin: time.Hour}))
	qp, ctx := r.qp(uverbs.UD, uverbs.QPConfig{SendCQ: cq}), deadline(t)
	woken := make(chan error)
	go func() { woken <- ErrOf(cq.Wait(ctx, make([]work.Completion, 1))) }()
	time.Sleep(20 * time.Millisecond) // If that is too short the test proves less, but passes.
	r.adapter.Do(func(k *fakedev.Kernel) {
		if k.QPs[uint32(qp.Number())].SendCQ.Armed() {
			t.Error("the CQ was armed")
		}
	})
	r.send(qp, work.Send{To: r.to(qp)})
	r.ok(<-woken)
}

func TestPostingAndPollingAllocateNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	const runs, batch = 15, 8
	k := fakedev.New(efatest.Full)
	defer k.InstallUnwatched(t.Name())()
	r := openRig(t, nil)
	const depth = (runs + 1) * batch // AllocsPerRun makes one more call than it counts.
	qp := r.qp(uverbs.SRD, uverbs.QPConfig{SendDepth: depth, RecvDepth: depth, MaxInline: 32})
	sends := slices.Repeat([]work.Send{{Inline: r.buf[:9], To: r.to(qp)}, {Op: work.Read, SGL: r.sgl(0, 8), Remote: r.mr.Remote(8), To: r.to(qp)}}, batch/2)
	recvs := slices.Repeat([]work.Recv{{SGL: r.sgl(0, 64)}, {}}, batch/2)
	var got [2 * batch]work.Completion
	moved := 0
	posting := testing.AllocsPerRun(runs, func() { moved += Must(qp.PostSend(sends)) + Must(qp.PostRecv(recvs)) })
	device := k.QPs[uint32(qp.Number())]
	device.Ring()
	for s, ok := device.NextSend(); ok; s, ok = device.NextSend() {
		recv, _ := device.NextRecv()
		device.CompleteSend(s, fakedev.Result{})
		device.CompleteRecv(recv, fakedev.Result{})
	}
	polling := testing.AllocsPerRun(runs, func() { moved += Must(r.cq.Poll(got[:])) })
	if posting != 0 || polling != 0 || moved != 4*depth || k.Faults() != nil {
		t.Errorf("%v allocations a post and %v a poll, for %d requests and completions; faults: %v", posting, polling, moved, k.Faults())
	}
}

// A QP remembers the address handle that it last used.
func TestAnAHIsRefusedOnceClosedThoughItWasUsedLast(t *testing.T) {
	r := newRig(t, fakedev.EFA{})
	from, to, piece := r.srd(), r.srd(), r.mr.Slice(0, 8)
	for name, post := range map[string]func(work.Dest) error{
		"SendOne": func(dest work.Dest) error { return from.To(dest).SendOne(1, piece, 0) },
		"a batch": func(dest work.Dest) error {
			return ErrOf(from.PostSend(slices.Repeat([]work.Send{{SGL: []work.SGE{piece}, To: dest}}, 2)))
		},
	} {
		ah := r.newAH()
		dest := ah.Dest(to.Number(), qkey)
		r.ok(post(dest))
		r.ok(ah.Close())
		if err := post(dest); !errors.Is(err, uverbs.ErrInvalid) {
			t.Errorf("%s through a closed address handle gave %v", name, err)
		}
	}
}
