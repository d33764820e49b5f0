//go:build linux

package efa_test

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/efa"
	"github.com/goverbs/goverbs/internal/sys"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Two goroutines post on each QP while two wait on the CQ, and each QP is closed under its posters,
// which frees its number for another's next QP.
func TestPostsRacePollsAndCloses(t *testing.T) {
	const owners, rounds, each = 3, 20, 100
	r := newRig(t, efatest.Full)
	ctx := deadline(t)
	var ids, posted, polled atomic.Uint64
	var seen sync.Map
	var pollers, workers sync.WaitGroup
	for range 2 {
		pollers.Go(func() {
			var got [5]work.Completion
			for {
				n, err := r.cq.Wait(ctx, got[:])
				if err != nil {
					refused(t, err, uverbs.ErrClosed, "")
					return
				}
				for _, c := range got[:n] {
					if _, again := seen.LoadOrStore(c.ID, true); again || c.Status != work.Success || c.ID>>32 != c.Tag {
						t.Errorf("%+v is repeated, has failed, or is another QP's", c)
					}
				}
				polled.Add(uint64(n))
			}
		})
	}
	post := func(qp *uverbs.QP, tag uint64, count *atomic.Int32) {
		for ctx.Err() == nil {
			id := tag<<32 | ids.Add(2)&(1<<32-1)
			write := work.Send{ID: id, Op: work.Write, SGL: r.sgl(0, 1), Remote: r.mr.Remote(1), To: r.to(qp)}
			batch := []work.Send{write, write}
			batch[1].ID++
			n, err := qp.PostSend(batch)
			posted.Add(uint64(n))
			count.Add(int32(n))
			if err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
				refused(t, err, uverbs.ErrClosed, "")
				return
			}
			runtime.Gosched()
		}
	}
	for owner := range uint64(owners) {
		workers.Go(func() {
			for round := range uint64(rounds) {
				tag := 1 + owner*rounds + round
				qp := r.qp(uverbs.SRD, uverbs.QPConfig{Tag: tag, SendDepth: 32})
				var count atomic.Int32
				workers.Go(func() { post(qp, tag, &count) })
				workers.Go(func() { post(qp, tag, &count) })
				for count.Load() < each && ctx.Err() == nil {
					runtime.Gosched()
				}
				if err := errors.Join(r.newAH().Close(), qp.Close()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	workers.Wait()
	for polled.Load() < posted.Load() && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	r.ok(r.dev.Close())
	if pollers.Wait(); polled.Load() != posted.Load() || posted.Load() < owners*rounds*each {
		t.Errorf("%d were posted and %d completed", posted.Load(), polled.Load())
	}
}

// Only the provider's own interface can stop between a QP's Destroy and its Release.
func TestAReusedNumberWaitsForItsLastOwner(t *testing.T) {
	dev := sys.NewDevice(Must(install(t, efatest.Full).Open()), abi.RDMA_DRIVER_EFA)
	defer dev.Close()
	device := Must(efa.Driver.Open(dev))
	pd, cq := Must(device.NewPD()), Must(device.NewCQ(command.CQSpec{Depth: 1}))
	spec := provider.QPSpec{PD: pd, SendCQ: cq, RecvCQ: cq, Command: command.QPSpec{
		Type: abi.IB_UVERBS_QPT_UD, PD: pd.Handle(), SendCQ: cq.Handle(), RecvCQ: cq.Handle(),
	}}
	old := Must(device.NewQP(spec))
	if err := old.Destroy(); err != nil {
		t.Fatal(err)
	}
	var released atomic.Bool
	time.AfterFunc(20*time.Millisecond, func() {
		released.Store(true)
		old.Release()
	})
	next := Must(device.NewQP(spec))
	if next.Number() != old.Number() || !released.Load() {
		t.Errorf("QP %d followed QP %d, which was released: %t", next.Number(), old.Number(), released.Load())
	}
	for _, o := range []provider.Object{next, cq, pd} {
		if err := o.Destroy(); err != nil {
			t.Error(err)
		}
		o.Release()
	}
}
