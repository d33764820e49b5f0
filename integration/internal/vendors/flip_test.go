//go:build linux

package vendors

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// One wrong bit in a WQE, wherever it is, makes the comparison fail. Each run flips one in our own
// ring, after the provider has written it and before the adapter reads it.
func TestOneWrongBitIsFound(t *testing.T) {
	rdmatest.Slow(t)
	l := installed(t)
	// With BlueFlame, the adapter would find a wrong ring by itself, and the comparison go untested.
	connectX, fabric := fakedev.MLX5{RoCE: true, NoBlueFlame: true}, fakedev.EFA{Read: true}
	const receive, sharedReceive = work.Op(0xfe), work.Op(0xff)
	for _, sample := range []struct {
		model          fakedev.Model
		transport      uverbs.Transport
		op             work.Op
		pieces, inline int
	}{
		{connectX, uverbs.RC, work.WriteImm, 2, 0},
		{connectX, uverbs.RC, work.SendInvalidate, 0, 21},
		{connectX, uverbs.RC, work.CompareSwap, 1, 0},
		{connectX, uverbs.UC, work.Bind, 0, 0},
		{connectX, uverbs.UD, work.SendImm, 1, 0},
		{connectX, uverbs.RC, receive, 1, 0},
		{connectX, uverbs.RC, sharedReceive, 2, 0},
		{fabric, uverbs.SRD, work.SendImm, 2, 0},
		{fabric, uverbs.SRD, work.Read, 1, 0},
		{fabric, uverbs.UD, receive, 2, 0},
	} {
		name := map[work.Op]string{receive: "receive", sharedReceive: "SRQ receive"}[sample.op]
		if name == "" {
			name = sample.op.String()
		}
		t.Run(fmt.Sprintf("%T %s %s", sample.model, sample.transport, name), func(t *testing.T) {
			var post int
			r := runInC(t, l, sample.model, scenario{generate: func(g *generator) {
				spec := qpSpec{transport: sample.transport, sendCQ: g.newCQ(uverbs.CQConfig{Depth: 4}), srq: noSRQ, size: abi.QPCap{
					MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 2, MaxRecvSGE: 2, MaxInlineData: 32,
				}}
				if sample.op == sharedReceive {
					spec.srq = g.newSRQ(uverbs.SRQConfig{Depth: 1, MaxSGE: 3})
				}
				q := g.newQP(spec)
				if post = len(g.steps); sample.op >= receive {
					g.postRecvs(q, []work.Recv{g.receive(sample.pieces)})
				} else {
					g.postSends(q, []send{g.request(q, sample.op, sample.pieces, sample.inline)}, 0)
				}
			}})
			if err := r.replay(map[string]int{}); err != nil {
				t.Fatalf("with no wrong bit: %v", err)
			}
			theirs := r.steps[post].theirs
			wqe := theirs[slices.IndexFunc(theirs, func(e event) bool { return e.class == sendWQE || e.class == recvWQE })]
			stride := 1
			if runtime.GOARCH != "amd64" { // It is probably emulated.
				stride = 37
			}
			for bit := 0; bit < 8*len(wqe.data); bit += stride {
				if !r.findsFlip(t, post, wqe.class, bit) {
					t.Errorf("bit %d of byte %d may be wrong unnoticed, in %s", bit%8, bit/8, wqe)
				}
			}
			t.Logf("%d bits", 8*len(wqe.data)/stride)
		})
	}
}

// findsFlip runs as far as a step that posts the first QP's first request, with one bit of that flipped.
func (r *recording) findsFlip(t *testing.T, post int, of class, bit int) bool {
	s, end := r.ourSide()
	defer end()
	used := map[string]int{}
	if err := r.follow(s, r.steps[:post], used); err != nil {
		t.Fatal(err)
	}
	q := s.qps[0]
	ring := q.SendRing
	if q.SRQ != nil {
		ring = q.SRQ.Ring[srqLink:]
	} else if of == recvWQE {
		ring = q.RecvRing
	}
	s.meddle = func() { ring[bit/8] ^= 1 << (bit % 8) }
	ours, _ := s.take(r.steps[post]) // What the adapter makes of it is not the point.
	return r.compare(r.steps[post], ours, used) != nil
}
