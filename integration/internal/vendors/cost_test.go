//go:build linux

package vendors

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// No post or poll allocates: of any operation, alone or in a batch, on a full queue, or of a failure.
func TestPostingAndPollingAllocateNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	for _, model := range []fakedev.Model{
		fakedev.MLX5{}, fakedev.MLX5{RoCE: true, NoBlueFlame: true}, fakedev.EFA{Read: true, Write: true, Events: true}, fakedev.EFA{},
	} {
		for _, transport := range newBareGenerator(model).transports() {
			t.Run(fmt.Sprintf("%T%+[1]v/%s", model, transport), func(t *testing.T) { allocateNothing(t, model, transport) })
		}
	}
}

func allocateNothing(t *testing.T, model fakedev.Model, transport uverbs.Transport) {
	// The generator sets up our own side here, and only an unwatched kernel allocates nothing itself.
	g, v := newBareGenerator(model), &ourVerbs{kernel: fakedev.New(model), unwatched: true}
	g.t, g.Rand, g.reference = t, rand.New(rand.NewPCG(*seed, 0)), newSide(v, v.kernel, false)
	g.open()
	defer v.dev.Close()
	const runs = 15 // AllocsPerRun makes one more call, which may size scratch space.
	spec := qpSpec{transport: transport, sendCQ: g.newCQ(uverbs.CQConfig{Depth: 4096, Timestamps: g.mlx5 != nil}), srq: noSRQ, size: abi.QPCap{
		MaxSendWR: 512, MaxRecvWR: 64, MaxSendSGE: 2, MaxRecvSGE: 2, MaxInlineData: 32,
	}}
	if g.mlx5 != nil && transport == uverbs.UD {
		spec.srq = g.newSRQ(uverbs.SRQConfig{Depth: 64, MaxSGE: 2})
	}
	q := g.newQP(spec)
	qp, cq, adapter := v.qps[0], v.cqs[0], g.reference.qps[0]
	postRecv := qp.PostRecv
	if spec.srq != noSRQ {
		postRecv = v.srqs[0].PostRecv
	}
	var sends []work.Send
	for _, op := range q.ops {
		_, most := piecesOf(q, op)
		shapes := []send{g.request(q, op, most, 0)}
		if canInline(q, op) {
			shapes = append(shapes, g.request(q, op, 0, 32))
		}
		for _, s := range shapes {
			if q.datagram() {
				s.To = v.ahs[s.ah].Dest(s.To.QP, s.To.QKey)
			}
			sends = append(sends, s.Send)
		}
	}
	recvs := g.anyReceives(q, 2)

	var moved, failed int
	measure := func(what string, want int, f func() (int, error)) {
		t.Helper()
		moved = 0
		allocs := testing.AllocsPerRun(runs, func() {
			n, err := f()
			if moved += n; err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
				t.Fatalf("%s: %v", what, err)
			}
		})
		if allocs != 0 || moved != want*(runs+1) {
			t.Errorf("%s: %v allocations a call, and %d requests in all; want none and %d", what, allocs, moved, want*(runs+1))
		}
	}
	postSends := func(batch []work.Send) (_ int, err error) {
		for i := range batch {
			if batch[i].Op == work.Bind {
				if batch[i].Binding, err = v.windows[0].Bind(v.regions[0], 0, 1, uverbs.RemoteWrite); err != nil {
					return 0, err
				}
			}
		}
		return qp.PostSend(batch)
	}
	completions := make([]work.Completion, len(sends))
	poll := func(what string, each int, status uint8) {
		t.Helper()
		adapter.Ring()
		g.reference.fetchSends(adapter.QP)
		g.reference.look()
		for len(adapter.sends) > 0 {
			g.reference.completeSend(0, 0, fakedev.Result{Status: status})
		}
		for len(*adapter.recvs) > 0 {
			g.reference.completeRecv(0, 0, fakedev.Result{Status: status, Arrival: pick(g, g.arrivals(q)...)})
		}
		measure("poll "+what, each, func() (int, error) {
			n, err := cq.Poll(completions[:each])
			for _, c := range completions[:n] {
				failed += int(flag(c.Status != work.Success))
			}
			return n, err
		})
	}
	for i, s := range sends {
		measure(s.Op.String(), 1, func() (int, error) { return postSends(sends[i : i+1]) })
		poll(s.Op.String(), 1, 0)
	}
	measure("a batch of sends", len(sends), func() (int, error) { return postSends(sends) })
	poll("a batch of sends", len(sends), 0)
	for _, status := range []uint8{0, g.statuses()[0]} {
		measure("receives", len(recvs), func() (int, error) { return postRecv(recvs) })
		poll("receives", len(recvs), status)
	}
	if want := len(recvs) * (runs + 1); failed != want {
		t.Errorf("%d completions were failures, want %d", failed, want)
	}
	measure("an empty poll", 0, func() (int, error) { return cq.Poll(completions) })
	for n := 1; n > 0; {
		sent, _ := qp.PostSend(sends[:1])
		received, _ := postRecv(recvs)
		n = sent + received
	}
	measure("a full send queue", 0, func() (int, error) { return qp.PostSend(sends[:1]) })
	measure("a full receive queue", 0, func() (int, error) { return postRecv(recvs) })
	if err := v.kernel.Faults(); err != nil {
		t.Error(err)
	}
}

// The benchmark's two adapters give each library all the completions that it waits for.
func TestTimings(t *testing.T) {
	rdmatest.Slow(t)
	l := installed(t)
	for _, model := range []fakedev.Model{fakedev.MLX5{}, fakedev.EFA{Read: true, Events: true}} {
		// Debian 12's libefa has neither writes nor thread domains.
		_, efa := model.(fakedev.EFA)
		rows := slices.DeleteFunc(Rows(model), func(r Row) bool { return efa && r.op == opWrite })
		results, err := Timing{Model: model, Library: l, Layouts: 2, Passes: 1, SingleThreaded: !efa}.Run(t.Context(), rows)
		if err != nil {
			t.Fatal(err)
		}
		for i, r := range results {
			if len(r.Ours) != 2 || slices.Min(r.Ours) <= 0 || slices.Min(r.C) <= 0 || !efa && slices.Min(r.SingleThreaded) <= 0 {
				t.Errorf("%T, %s: %+v", model, rows[i].Name, r)
			}
		}
	}
}
