//go:build linux

package uverbs_test

import (
	"context"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// wantNoAllocations counts over all the runs, so that one allocation in a hundred runs is not averaged away.
func wantNoAllocations(t *testing.T, what string, f func()) {
	t.Helper()
	if n := testing.AllocsPerRun(1, func() {
		for range 100 {
			f()
		}
	}); n != 0 {
		t.Errorf("%s: %v allocations in 100 runs", what, n)
	}
}

func TestDataPathAllocatesNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{MaxInline: 64, InitiatorDepth: 1, Tag: 7}, nil)
	await := func(ctx context.Context, cq *uverbs.CQ) {
		var c [1]work.Completion
		if Must(cq.Wait(ctx, c[:])) != 1 || c[0].Err() != nil {
			panic(c[0].Err())
		}
	}
	wantNoAllocations(t, "post, poll and wait", func() {
		var onStack [8]byte
		var c [4]work.Completion
		Must(b.qp.PostRecv([]work.Recv{{ID: 1, SGL: []work.SGE{b.mr.Slice(0, 64)}}, {ID: 2, SGL: []work.SGE{b.mr.Slice(64, 64)}}}))
		Must(a.qp.PostSend([]work.Send{
			{ID: 3, Flags: work.Unsignaled, SGL: []work.SGE{a.mr.Slice(0, 64)}},
			{ID: 4, Flags: work.Unsignaled, Inline: onStack[:]},
			{ID: 5, Op: work.Read, SGL: []work.SGE{a.mr.Slice(0, 64)}, Remote: b.mr.Remote(0)},
		}))
		await(a.ctx, a.cq)
		if Must(b.cq.Poll(c[:])) != 2 || Must(b.cq.Poll(c[:])) != 0 {
			panic("the receives did not come before the read's end")
		}
	})

	// The receive is posted only once the waiter has given up the one processor, so every wait parks.
	wake := make(chan struct{})
	defer close(wake)
	go func() {
		for range wake {
			time.Sleep(100 * time.Microsecond)
			Must(b.qp.PostRecv([]work.Recv{{}}))
			Must(a.qp.PostSend([]work.Send{{}}))
			await(a.ctx, a.cq)
		}
	}()
	for _, ctx := range []context.Context{b.ctx, context.Background()} {
		wantNoAllocations(t, "a wait that parks", func() {
			wake <- struct{}{}
			await(ctx, b.cq)
		})
	}

	ud := datagramSide(t, a.dev)
	ah := Must(ud.pd.NewAH(ud.address()))
	wantNoAllocations(t, "a datagram", func() {
		Must(ud.qp.PostSend([]work.Send{{Inline: []byte("probe"), To: ah.Dest(ud.qp.Number(), qkey)}}))
		await(ud.ctx, ud.cq)
	})
	srq := Must(a.pd.NewSRQ(uverbs.SRQConfig{Depth: 150}))
	wantNoAllocations(t, "an SRQ, until it is full and beyond", func() {
		_, _ = srq.PostRecv([]work.Recv{{SGL: []work.SGE{a.mr.Slice(0, 1)}}, {}})
	})
}

func TestSRDAllocatesNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	rdmatest.NeedDevice(t, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{MaxInline: 32, Tag: 7}, nil)
	wantNoAllocations(t, "post and wait", func() {
		var onStack [8]byte
		var c [1]work.Completion
		Must(b.qp.PostRecv([]work.Recv{{SGL: []work.SGE{b.mr.Slice(0, 64)}}}))
		Must(a.qp.PostSend([]work.Send{
			{Inline: onStack[:], To: a.to},
			{Op: work.Write, SGL: []work.SGE{a.mr.Slice(0, 64)}, Remote: b.mr.Remote(64), To: a.to},
			{Op: work.Read, SGL: []work.SGE{a.mr.Slice(64, 64)}, Remote: b.mr.Remote(128), To: a.to},
		}))
		for _, s := range [...]*side{a, a, a, b} {
			if Must(s.cq.Wait(s.ctx, c[:])) != 1 || c[0].Err() != nil {
				panic(c[0].Err())
			}
		}
	})
}

func TestSeparateQueuesShareNoLock(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	other := Must(a.pd.NewQP(uverbs.QPConfig{Transport: reliable(a.dev), SendCQ: Must(a.dev.NewCQ(uverbs.CQConfig{}))}))
	release := other.HoldAllLocks()
	giveUp := time.AfterFunc(hangTimeout, release)
	for round := range uint64(20) {
		exchange(a, b, round, 100)
	}
	if !giveUp.Stop() {
		t.Fatal("the data path waited for another queue's lock, or the device's")
	}
	release()
}

func TestWaitersAndQPsTakeNoThreads(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.Slow(t)
	s := newSide(t, openSubject(t), uverbs.QPConfig{})
	before := len(Must(os.ReadDir("/proc/self/task")))
	var waiters sync.WaitGroup
	count := byDevice(500, 40, 40)
	for range count {
		cq := Must(s.dev.NewCQ(uverbs.CQConfig{Depth: 2}))
		qp := Must(s.pd.NewQP(uverbs.QPConfig{Transport: reliable(s.dev), SendCQ: cq, SendDepth: 1, RecvDepth: 1}))
		if !onEFA() {
			Check(t, qp.Connect(Must(qp.Endpoint()), nil))
		}
		waiters.Go(func() { _, _ = cq.Wait(s.ctx, make([]work.Completion, 1)) })
	}
	last := park(s)
	// The runtime may add a few as it hands its processors around.
	if now := len(Must(os.ReadDir("/proc/self/task"))); now > before+4 {
		t.Errorf("%d waiters took the threads from %d to %d", count, before, now)
	}
	Check(t, s.dev.Close())
	waiters.Wait()
	wantError(t, <-last, uverbs.ErrClosed)
}

// TestSystemCalls has strace show what each step of the data path asks of the kernel.
func TestSystemCalls(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedNoCover(t)
	rdmatest.NeedDevice(t)
	trace := filepath.Join(t.TempDir(), "trace")
	if inChild(t, rdmatest.NeedProgram(t, "strace"), "-ff", "-y", "-o", trace) {
		traceDataPath(t)
		return
	}
	got := map[string][]string{}
	for _, file := range Must(filepath.Glob(trace + ".*")) {
		step := ""
		for line := range strings.Lines(string(Must(os.ReadFile(file)))) {
			if _, mark, ok := strings.Cut(line, `"/step/`); ok {
				step, _, _ = strings.Cut(mark, `"`)
				got[step] = []string{}
			} else if call, args, _ := strings.Cut(line, "("); strings.Contains(args, "infiniband") {
				got[step] = append(got[step], call) // The Go scheduler's calls name no RDMA file.
			}
		}
	}
	for step, want := range map[string][]string{
		"first empty recv": byDevice(nil, nil, []string{"write"}), // EFA needs a key, so the PD registers a page, once.
		"recv":             {}, "send": byDevice([]string{"write"}, nil, nil), "poll": {},
	} {
		if calls, ok := got[step]; !ok || !slices.Equal(calls, want) {
			t.Errorf("step %s made the calls %v, want %v", step, calls, want)
		}
	}
}

func traceDataPath(t *testing.T) {
	a, b := pair(t, uverbs.QPConfig{}, nil)
	recvs, sends, completions := make([]work.Recv, 16), make([]work.Send, 16), make([]work.Completion, 16)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	step := func(name string) { _ = syscall.Access("/step/"+name, 0) }
	step("first empty recv")
	Must(b.qp.PostRecv(recvs[:1]))
	step("recv")
	Must(b.qp.PostRecv(recvs[1:]))
	step("send")
	Check(t, a.post(sends...))
	step("poll")
	for n := 0; n < len(recvs); {
		n += Must(b.cq.Poll(completions))
	}
	step("end")
}
