//go:build linux

package uverbs_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// collectConstantly runs one collection after another, with a pause between, until the test ends.
func collectConstantly(t *testing.T, pause func()) {
	var collector sync.WaitGroup
	collector.Go(func() {
		n := 0
		for ; t.Context().Err() == nil; n++ {
			runtime.GC()
			pause()
		}
		t.Logf("%d collections", n)
	})
	t.Cleanup(collector.Wait)
}

func TestCloseRacesWithEverything(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRace(t)
	rdmatest.NeedRC(t)
	collectConstantly(t, func() {})
	random := rand.New(rand.NewPCG(1, 2))
	for round := range rounds(60) {
		dev := openSubject(t)
		s := newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 8000})), Tag: 1})
		Check(t, s.qp.Connect(Must(s.qp.Endpoint()), nil))
		srq, ud := Must(s.pd.NewSRQ(uverbs.SRQConfig{})), Must(s.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: s.cq}))
		Check(t, ud.Activate())
		sgl, address := s.sgl(0, 100), s.address()
		uses := []func(c []work.Completion) error{
			func([]work.Completion) error { return s.post(work.Send{SGL: sgl}) },
			func([]work.Completion) error { return ErrOf(s.qp.PostRecv([]work.Recv{{SGL: sgl}})) },
			func([]work.Completion) error { return ErrOf(srq.PostRecv([]work.Recv{{SGL: sgl}})) },
			func(c []work.Completion) error { return ErrOf(s.cq.Poll(c)) },
			func(c []work.Completion) error { return ErrOf(s.cq.Wait(s.ctx, c)) },
			func(c []work.Completion) error { return ErrOf(s.cq.Wait(s.ctx, c)) },
			func([]work.Completion) error {
				ah, err := s.pd.NewAH(address)
				if err != nil {
					return err
				}
				return errors.Join(ErrOf(ud.PostSend([]work.Send{{To: ah.Dest(ud.Number(), 0)}})), ah.Close())
			},
			[]func([]work.Completion) error{
				func([]work.Completion) error { return ErrOf(s.qp.Query()) },
				func([]work.Completion) error { return ErrOf(s.qp.Drain(s.ctx)) },
				func([]work.Completion) error { return s.cq.Resize(8000) },
			}[round%3],
		}
		var started, users sync.WaitGroup
		for _, use := range uses {
			started.Add(1)
			users.Go(func() {
				completions := make([]work.Completion, 64)
				started.Done()
				for {
					if err := use(completions); ended(err) {
						return
					} else if err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
						t.Errorf("round %d: %v", round, err)
						return
					}
					runtime.Gosched()
				}
			})
		}
		started.Wait()
		time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
		if round%2 == 0 {
			for _, closer := range []io.Closer{s.qp, ud, srq, s.mr, s.cq} {
				var twice sync.WaitGroup
				for range 2 {
					twice.Go(func() {
						if err := closer.Close(); err != nil {
							t.Error(err)
						}
					})
				}
				twice.Wait()
			}
		}
		Check(t, dev.Close())
		users.Wait()
	}
}

func TestManyRoundsLeaveNothing(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRace(t)
	rdmatest.NeedDevice(t)
	// Under emulation a collection costs as much as several rounds, and far more across two processors.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	// A pause measured in time would leave a busy machine doing little but collect.
	const roundsInPause = 9
	ended := make(chan struct{})
	collectConstantly(t, func() {
		for range roundsInPause {
			select {
			case <-ended:
			case <-t.Context().Done():
			}
		}
	})
	noLeaks(t)
	dev := openSubject(t)
	address := newSide(t, dev, uverbs.QPConfig{}).address()
	address.Source = Must(dev.SelectGID(uverbs.GIDQuery{}))
	whileOpen := rdmatest.Held(t)
	buf := make([]byte, 64)
	count := byDevice(1500, 200, 200)
	if rdmatest.Soaking() {
		count = byDevice(10000, 1000, 1000)
	}
	for round := range count {
		pd, cq := Must(dev.NewPD()), Must(dev.NewCQ(uverbs.CQConfig{Depth: 1}))
		closers := []io.Closer{Must(pd.NewQP(uverbs.QPConfig{Transport: reliable(dev), SendCQ: cq, SendDepth: 1, RecvDepth: 1})), Must(pd.Register(buf, uverbs.MRConfig{}))}
		switch kind := round % 10; {
		case kind == 0 && !onEFA():
			closers = append(closers, Must(pd.NewSRQ(uverbs.SRQConfig{Depth: 1})))
		case kind == 1 && !onEFA():
			closers = append(closers, Must(pd.NewMW(uverbs.MWType1)))
		case kind == 2:
			closers = append(closers, Must(pd.NewAH(address)))
		}
		if round%100 == 3 {
			closers = append(closers, Must(uverbs.Open(dev.Name())))
		}
		for _, closer := range append(closers, cq, pd) {
			Check(t, closer.Close())
		}
		select {
		case ended <- struct{}{}:
			runtime.Gosched()
		default: // A collection is under way.
		}
	}
	whileOpen.WantRestored(t)
}
