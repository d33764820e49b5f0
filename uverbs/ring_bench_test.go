//go:build linux

package uverbs

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/fakedev/rxetest"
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

// BenchmarkBusyPolling shows how long Go's runtime takes a polling loop off its processor, alone and
// beside a goroutine that keeps the collector busy. Run it with GODEBUG=asyncpreemptoff=1 too.
func BenchmarkBusyPolling(b *testing.B) {
	r, err := newFakeRig(new(rxetest.Kernel))
	if err != nil {
		b.Fatal(err)
	}
	defer r.dev.Close()
	poll := func(b *testing.B) {
		const long = 20 * time.Microsecond
		var completions [16]work.Completion
		var worst, lost, last time.Duration
		for start := time.Now(); b.Loop(); {
			for range 100 {
				if _, err := r.cq.Poll(completions[:]); err != nil {
					b.Fatal(err)
				}
			}
			now := time.Since(start)
			if gap := now - last; gap > long {
				worst, lost = max(worst, gap), lost+gap
			}
			last = now
		}
		b.ReportMetric(float64(worst.Microseconds()), "worst-gap-µs")
		b.ReportMetric(100*float64(lost)/float64(last), "%-in-long-gaps")
	}
	b.Run("alone", poll)
	b.Run("collector", func(b *testing.B) {
		ctx := b.Context()
		go func() {
			live := make([]*[64]*byte, 1<<16)
			for i := 0; ctx.Err() == nil; i++ {
				live[i%len(live)] = new([64]*byte)
			}
		}()
		poll(b)
	})
}
