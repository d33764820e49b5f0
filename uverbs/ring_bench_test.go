//go:build linux

package uverbs

import (
	"testing"

	"github.com/goverbs/goverbs/internal/provider/rxe/rxetest"
	"github.com/goverbs/goverbs/uverbs/work"
)

// BenchmarkRings times the data path on this machine's own processor, moving the kernel's ring
// indices itself. integration/bench/peers/rings.c does the same for libibverbs.
func BenchmarkRings(b *testing.B) {
	const batch = 16
	k := new(rxetest.Kernel)
	r, err := newFakeRig(k)
	if err != nil {
		b.Fatal(err)
	}
	defer r.dev.Close()
	cq, qp, mr, cqRing, recvRing := r.cq, r.qp, r.mr, k.Rings[0], k.Rings[2]
	// Each lap handles fakeDepth requests.
	run := func(name string, lap func() bool) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if !lap() {
					b.Fatal("a call failed")
				}
				recvRing.ConsumerIndex = recvRing.ProducerIndex
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N)/fakeDepth, "ns/each")
		})
	}
	poll := func(calls, want int) bool {
		var completions [batch]work.Completion
		for range calls {
			if n, err := cq.Poll(completions[:]); n != want || err != nil {
				return false
			}
		}
		return true
	}
	run("poll-empty", func() bool { return poll(fakeDepth, 0) })
	run("poll", func() bool {
		cqRing.ProducerIndex = (cqRing.ProducerIndex + fakeDepth) & cqRing.IndexMask
		return poll(fakeDepth/batch, batch)
	})
	run("post-recv", func() bool {
		for i := range uint64(fakeDepth) {
			if _, err := qp.PostRecv([]work.Recv{{ID: i, SGL: []work.SGE{mr.Slice(0, 64)}}}); err != nil {
				return false
			}
		}
		return true
	})
	run("post-recv-batch", func() bool {
		var sges [batch]work.SGE
		var recvs [batch]work.Recv
		for range fakeDepth / batch {
			for i := range recvs {
				sges[i] = mr.Slice(0, 64)
				recvs[i] = work.Recv{ID: uint64(i), SGL: sges[i : i+1]}
			}
			if _, err := qp.PostRecv(recvs[:]); err != nil {
				return false
			}
		}
		return true
	})
}
