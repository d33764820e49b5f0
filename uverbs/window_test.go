package uverbs_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// windowRig has b bind a window onto 100 bytes of its region, and checks that a can write there.
func windowRig(t *testing.T, windowType uverbs.MWType) (a, b *side, mw *uverbs.MW, remote work.Remote) {
	t.Helper()
	a, b = pair(t, uverbs.QPConfig{}, nil)
	mw = Must(b.pd.NewMW(windowType))
	return a, b, mw, bindAndWrite(a, b, mw, 1000)
}

func bindAndWrite(a, b *side, mw *uverbs.MW, offset int) work.Remote {
	a.t.Helper()
	binding := Must(mw.Bind(b.mr, offset, 100, uverbs.RemoteWrite))
	b.do(work.Send{Op: work.Bind, Binding: binding}, work.KindBind)
	want := a.fill(uint64(offset), 0, 100)
	a.do(work.Send{Op: work.Write, SGL: a.sgl(0, 100), Remote: binding.Remote}, work.KindWrite)
	b.wantBytes(offset, want)
	return binding.Remote
}

func wantDenied(a *side, remote work.Remote) {
	a.t.Helper()
	wantError(a.t, a.outcome(work.Send{Op: work.Write, SGL: a.sgl(0, 1), Remote: remote}), work.RemoteAccess)
}

func TestWindowOfType1(t *testing.T) {
	rdmatest.NeedRC(t)
	t.Run("access", func(t *testing.T) {
		a, b, mw, _ := windowRig(t, uverbs.MWType1)
		readOnly := Must(mw.Bind(b.mr, 0, 100, uverbs.RemoteRead))
		b.do(work.Send{Op: work.Bind, Binding: readOnly}, work.KindBind)
		wantDenied(a, readOnly.Remote)
	})
	t.Run("rebind", func(t *testing.T) {
		a, b, mw, old := windowRig(t, uverbs.MWType1)
		bindAndWrite(a, b, mw, 1000)
		wantDenied(a, old)
	})
	t.Run("unbind", func(t *testing.T) {
		a, b, mw, remote := windowRig(t, uverbs.MWType1)
		wantError(t, b.mr.Close(), uverbs.ErrInUse, mw.String())
		b.do(work.Send{Op: work.Bind, Binding: Must(mw.Unbind())}, work.KindBind)
		wantDenied(a, remote)
		Check(t, b.mr.Close())
	})
}

func TestWindowOfType2(t *testing.T) {
	rdmatest.NeedRC(t)
	t.Run("local invalidate", func(t *testing.T) {
		a, b, mw, remote := windowRig(t, uverbs.MWType2)
		b.do(work.Send{Op: work.LocalInvalidate, Invalidate: remote.Key}, work.KindLocalInvalidate)
		remote = bindAndWrite(a, b, mw, 2000)
		b.do(work.Send{Op: work.LocalInvalidate, Invalidate: remote.Key}, work.KindLocalInvalidate)
		wantDenied(a, remote)
	})
	t.Run("send with invalidate", func(t *testing.T) {
		a, b, _, remote := windowRig(t, uverbs.MWType2)
		b.recv(1, 0, 10)
		a.do(work.Send{Op: work.SendInvalidate, Invalidate: remote.Key, Inline: []byte("done")}, work.KindSend)
		c := b.expect(1, work.KindRecv)
		if key, ok := c.Invalidated(); !ok || key != remote.Key {
			t.Errorf("received %+v, want key %#x revoked", c, remote.Key)
		}
		b.wantBytes(0, []byte("done"))
		wantDenied(a, remote)
	})
	t.Run("revoked twice", func(t *testing.T) {
		a, b, mw, remote := windowRig(t, uverbs.MWType2)
		revoke := work.Send{Op: work.LocalInvalidate, Invalidate: remote.Key}
		b.do(revoke, work.KindLocalInvalidate)
		if onMLX5() { // Only Soft-RoCE needs protecting from this.
			b.do(revoke, work.KindLocalInvalidate)
		} else {
			wantError(t, b.post(revoke), uverbs.ErrInvalid, mw.String(), "posted already", "close it")
			revoke.Invalidate = Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead)).Remote.Key
			wantError(t, b.post(revoke), uverbs.ErrInvalid, "never posted")
		}
		for range 300 { // The keys come round again.
			binding := Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead))
			b.do(work.Send{Op: work.Bind, Binding: binding}, work.KindBind)
			b.do(work.Send{Op: work.LocalInvalidate, Invalidate: binding.Remote.Key}, work.KindLocalInvalidate)
		}
		bindAndWrite(a, b, mw, 2000)
	})
	t.Run("a key that is not its Device's", func(t *testing.T) {
		a, b, _, remote := windowRig(t, uverbs.MWType2)
		other := newSide(t, openSubject(t), uverbs.QPConfig{})
		connect(t, other.qp, newSide(t, openSubject(t), uverbs.QPConfig{}).qp, nil)
		for _, key := range []work.RKey{remote.Key, other.mr.Remote(0).Key} {
			revoke := work.Send{Op: work.LocalInvalidate, Invalidate: key}
			if onMLX5() { // The adapter refuses it, and that fails the QP.
				wantError(t, other.outcome(revoke), work.BindFailed)
				break
			}
			wantError(t, other.post(revoke), uverbs.ErrInvalid, "no open window")
		}
		b.do(work.Send{Op: work.LocalInvalidate, Invalidate: remote.Key}, work.KindLocalInvalidate)
		wantDenied(a, remote)
	})
	t.Run("a revocation that does not fit can be posted later", func(t *testing.T) {
		a, b, _, remote := windowRig(t, uverbs.MWType2)
		depth := b.qp.Config().SendDepth
		for range depth { // The peer has no receive, so these stay in the queue.
			Check(t, b.post(work.Send{}))
		}
		revoke := work.Send{Op: work.LocalInvalidate, Invalidate: remote.Key}
		wantError(t, b.post(revoke), uverbs.ErrQueueFull)
		for range depth {
			a.recv(1, 0, 0)
			a.expect(1, work.KindRecv)
			b.expect(0, work.KindSend)
		}
		b.do(revoke, work.KindLocalInvalidate)
		wantDenied(a, remote)
	})
	t.Run("bound twice", func(t *testing.T) {
		_, b, mw, _ := windowRig(t, uverbs.MWType2)
		wantError(t, b.outcome(work.Send{Op: work.Bind, Binding: Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead))}), work.BindFailed, "still bound")
	})
	t.Run("close", func(t *testing.T) {
		a, b, mw, remote := windowRig(t, uverbs.MWType2)
		wantError(t, b.mr.Close(), uverbs.ErrInUse, mw.String())
		if err := b.qp.Close(); err == nil { // Only some kernels let a QP go while it holds a window.
			return
		} else {
			wantError(t, err, uverbs.ErrInUse, mw.String())
		}
		Check(t, mw.Close())
		wantDenied(a, remote)
		Check(t, b.qp.Close())
	})
}

func TestRefusedBindings(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 1}, &uverbs.ConnectConfig{MinRNRTimer: 10 * time.Millisecond})
	mw := Must(b.pd.NewMW(uverbs.MWType1))
	wantError(t, ErrOf(b.pd.NewMW(3)), uverbs.ErrInvalid, "MWType1")
	wantError(t, ErrOf(mw.Bind(nil, 0, 1, uverbs.RemoteRead)), uverbs.ErrInvalid, "nil")
	wantError(t, ErrOf(mw.Bind(a.mr, 0, 1, uverbs.RemoteRead)), uverbs.ErrInvalid, "another PD")
	wantError(t, ErrOf(mw.Bind(b.mr, regionSize, 1, uverbs.RemoteRead)), uverbs.ErrInvalid, "not a part")
	wantError(t, ErrOf(mw.Bind(b.mr, 0, 1, uverbs.BindWindows)), uverbs.ErrInvalid, "BindWindows")
	wantError(t, ErrOf(mw.Bind(Must(b.pd.Alloc(8, uverbs.MRConfig{})), 0, 1, uverbs.RemoteRead)), uverbs.ErrInvalid, "without BindWindows")
	wantError(t, ErrOf(Must(b.pd.NewMW(uverbs.MWType2)).Unbind()), uverbs.ErrInvalid, "LocalInvalidate")

	older := work.Send{Op: work.Bind, Binding: Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead))}
	newer := work.Send{Op: work.Bind, Binding: Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead))}
	wantError(t, b.post(older), uverbs.ErrInvalid, "newer one")
	wantError(t, a.post(newer), uverbs.ErrInvalid, "another PD")
	// A binding that does not fit in the queue can be posted later.
	Check(t, b.post(work.Send{ID: 1}))
	wantError(t, b.post(newer), uverbs.ErrQueueFull)
	a.recv(1, 0, 0)
	b.expect(1, work.KindSend)
	b.do(newer, work.KindBind)
	wantError(t, b.post(newer), uverbs.ErrInvalid, "posted already")

	last := work.Send{Op: work.Bind, Binding: Must(mw.Unbind())}
	Check(t, mw.Close())
	wantError(t, b.post(last), uverbs.ErrInvalid, "closed")
	wantError(t, ErrOf(mw.Unbind()), uverbs.ErrClosed)
}

// Soft-RoCE looks for bound windows before it stops a QP. One that is bound just after that keeps
// hold of the QP, whose destruction then stalls and makes the kernel warn.
func TestCloseOvertakesABinding(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	pd, cq := Must(dev.NewPD()), Must(dev.NewCQ(uverbs.CQConfig{}))
	mr := Must(pd.Alloc(64, uverbs.MRConfig{Access: uverbs.BindWindows}))
	for range rounds(300) {
		mw, qp := Must(pd.NewMW(uverbs.MWType2)), Must(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))
		Check(t, qp.Connect(Must(qp.Endpoint()), nil))
		Must(qp.PostSend([]work.Send{{Op: work.Bind, Binding: Must(mw.Bind(mr, 0, 64, uverbs.RemoteRead))}}))
		if err := qp.Close(); err != nil {
			wantError(t, err, uverbs.ErrInUse, mw.String())
		}
		Check(t, errors.Join(mw.Close(), qp.Close()))
		Must(cq.Poll(make([]work.Completion, 1)))
	}
}

// The same goes for a binding's region.
func TestARegionIsInUseUntilItsBindingCompletes(t *testing.T) {
	rdmatest.NeedRC(t)
	hold := holder(t)
	_, b := pair(t, uverbs.QPConfig{SendDepth: 3}, nil)
	hold(b.qp)
	bind := func(want error) (*uverbs.MR, *uverbs.MW) {
		mr, mw := Must(b.pd.Alloc(64, uverbs.MRConfig{Access: uverbs.BindWindows})), Must(b.pd.NewMW(uverbs.MWType1))
		if err := b.post(work.Send{Op: work.Bind, Binding: Must(mw.Bind(mr, 0, 64, uverbs.RemoteRead))}); !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
		return mr, mw
	}
	first, firstWindow := bind(nil)
	second, secondWindow := bind(nil)
	for range b.qp.Config().SendDepth - 2 {
		bind(nil)
	}
	unposted, _ := bind(uverbs.ErrQueueFull)
	Check(t, unposted.Close())
	wantError(t, first.Close(), uverbs.ErrInUse, firstWindow.String(), "yet to complete")
	Check(t, firstWindow.Close())
	Check(t, first.Close())
	wantError(t, second.Close(), uverbs.ErrInUse, secondWindow.String())
	// A Close that was refused bars no later binding, which here finds the queue full.
	wantError(t, b.post(work.Send{Op: work.Bind, Binding: Must(secondWindow.Bind(second, 0, 1, uverbs.RemoteRead))}), uverbs.ErrQueueFull)
	Check(t, b.qp.Close())
	if onMLX5() { // Nothing tells whether the adapter carried the binding out.
		wantError(t, second.Close(), uverbs.ErrInUse, secondWindow.String())
		Check(t, secondWindow.Close())
	}
	Check(t, second.Close())
}

// Of a Close and a binding of one region that race, exactly one succeeds.
func TestCloseOfARegionRacesItsBinding(t *testing.T) {
	rdmatest.NeedRC(t)
	_, b := pair(t, uverbs.QPConfig{}, nil)
	for round := range rounds(400) {
		mr, mw := Must(b.pd.Alloc(64, uverbs.MRConfig{Access: uverbs.BindWindows})), Must(b.pd.NewMW(uverbs.MWType1))
		bind := work.Send{Op: work.Bind, Binding: Must(mw.Bind(mr, 0, 64, uverbs.RemoteRead))}
		closed := make(chan error)
		go func() { closed <- mr.Close() }()
		for start := time.Now(); time.Since(start) < 400*time.Microsecond*time.Duration(round)/time.Duration(rounds(400)); {
			runtime.Gosched()
		}
		if posted, err := b.post(bind), <-closed; posted == nil {
			wantError(t, err, uverbs.ErrInUse, mw.String())
			b.expect(0, work.KindBind)
		} else {
			wantError(t, posted, uverbs.ErrClosed)
			Check(t, err)
		}
		Check(t, errors.Join(mw.Close(), mr.Close()))
	}
}

func TestARefusedCloseDisturbsNoBinding(t *testing.T) {
	rdmatest.NeedRC(t)
	_, b, mw, _ := windowRig(t, uverbs.MWType1)
	pin := Must(b.pd.NewMW(uverbs.MWType1)) // This one is never let go, so every Close is refused.
	b.do(work.Send{Op: work.Bind, Binding: Must(pin.Bind(b.mr, 0, 1, uverbs.RemoteRead))}, work.KindBind)
	var closer sync.WaitGroup
	defer closer.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	closer.Go(func() {
		for ctx.Err() == nil {
			if err := b.mr.Close(); !errors.Is(err, uverbs.ErrInUse) {
				t.Errorf("got %v, want ErrInUse", err)
				return
			}
			time.Sleep(time.Millisecond)
		}
	})
	for range rounds(300) {
		b.do(work.Send{Op: work.Bind, Binding: Must(mw.Bind(b.mr, 0, 1, uverbs.RemoteRead))}, work.KindBind)
	}
}
