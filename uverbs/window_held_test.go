package uverbs_test

import (
	"fmt"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// heldRig is two sides, of which b has a window and two regions to bind it to.
type heldRig struct {
	a, b          *side
	mw            *uverbs.MW
	first, second *uverbs.MR
}

func newHeldRig(t *testing.T, windowType uverbs.MWType, config uverbs.QPConfig) *heldRig {
	r := new(heldRig)
	r.a, r.b = pair(t, config, nil)
	r.mw = Must(r.b.pd.NewMW(windowType))
	r.first = Must(r.b.pd.Alloc(64, uverbs.MRConfig{Access: everyAccess}))
	r.second = Must(r.b.pd.Alloc(64, uverbs.MRConfig{Access: everyAccess}))
	return r
}

func (r *heldRig) binding(mr *uverbs.MR) work.Send {
	return work.Send{Op: work.Bind, Binding: Must(r.mw.Bind(mr, 0, 64, uverbs.RemoteWrite))}
}

func (r *heldRig) bind(mr *uverbs.MR) work.RKey {
	request := r.binding(mr)
	r.b.do(request, work.KindBind)
	return request.Binding.Remote.Key
}

func (r *heldRig) wantHeld(mr *uverbs.MR) {
	r.b.t.Helper()
	wantError(r.b.t, mr.Close(), uverbs.ErrInUse, r.mw.String())
}

func TestAWindowHoldsItsRegion(t *testing.T) {
	rdmatest.NeedRC(t)
	for name, test := range map[string]struct {
		windowType uverbs.MWType
		// release ends the binding of r.first, which has this key.
		release func(t *testing.T, r *heldRig, key work.RKey)
	}{
		"until it is closed": {uverbs.MWType1, func(t *testing.T, r *heldRig, _ work.RKey) { Check(t, r.mw.Close()) }},
		"until it is bound elsewhere": {uverbs.MWType1, func(_ *testing.T, r *heldRig, _ work.RKey) {
			r.bind(r.second)
			r.wantHeld(r.second)
		}},
		"until it is unbound by another QP": {uverbs.MWType1, func(t *testing.T, r *heldRig, _ work.RKey) {
			other := *r.b
			other.qp = Must(r.b.pd.NewQP(uverbs.QPConfig{SendCQ: r.b.cq}))
			meet(&other, &other, nil)
			other.do(work.Send{Op: work.Bind, Binding: Must(r.mw.Unbind())}, work.KindBind)
			Check(t, other.qp.Close())
		}},
		"until it is unbound with no completion": {uverbs.MWType1, func(t *testing.T, r *heldRig, _ work.RKey) {
			Check(t, r.b.post(work.Send{Op: work.Bind, Binding: Must(r.mw.Unbind()), Flags: work.Unsignaled}))
			exchange(r.b, r.a, 1, 1)
		}},
		"until it is revoked, though a later request fails": {uverbs.MWType2, func(t *testing.T, r *heldRig, key work.RKey) {
			r.b.do(work.Send{Op: work.LocalInvalidate, Invalidate: key}, work.KindLocalInvalidate)
			wantError(t, r.b.outcome(work.Send{Op: work.Write, SGL: r.b.sgl(0, 1)}), work.RemoteAccess)
			wantError(t, r.b.outcome(r.binding(r.second)), work.Flushed)
		}},
		"until the peer revokes it": {uverbs.MWType2, func(_ *testing.T, r *heldRig, key work.RKey) {
			r.b.recv(1, 0, 0)
			r.a.do(work.Send{Op: work.SendInvalidate, Invalidate: key}, work.KindSend)
			r.b.expect(1, work.KindRecv)
		}},
		"through a revocation that is flushed": {uverbs.MWType2, func(t *testing.T, r *heldRig, key work.RKey) {
			Check(t, r.b.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
			wantError(t, r.b.outcome(work.Send{Op: work.LocalInvalidate, Invalidate: key}), work.Flushed)
			r.wantHeld(r.first)
			Check(t, r.mw.Close())
		}},
		"through the end of its QP": {uverbs.MWType1, func(t *testing.T, r *heldRig, _ work.RKey) {
			Check(t, r.b.qp.Close())
			r.wantHeld(r.first)
			Check(t, r.mw.Close())
		}},
		"as its keys come round": {uverbs.MWType2, func(t *testing.T, r *heldRig, key work.RKey) {
			for range 260 {
				next := r.binding(r.first)
				Check(t, r.b.post(work.Send{Op: work.LocalInvalidate, Invalidate: key, Flags: work.Unsignaled}, next))
				r.b.expect(0, work.KindBind)
				key = next.Binding.Remote.Key
			}
			r.wantHeld(r.first)
			r.b.do(work.Send{Op: work.LocalInvalidate, Invalidate: key}, work.KindLocalInvalidate)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newHeldRig(t, test.windowType, uverbs.QPConfig{})
			key := r.bind(r.first)
			r.wantHeld(r.first)
			test.release(t, r, key)
			Check(t, r.first.Close())
		})
	}
}

// These are what the kernel would otherwise let through on an adapter.
func TestAnAdaptersWindowHoldsItsRegion(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	t.Run("against Reregister", func(t *testing.T) {
		r := newHeldRig(t, uverbs.MWType1, uverbs.QPConfig{})
		r.bind(r.first)
		wantError(t, r.first.Reregister(nil, make([]byte, 64), uverbs.MRConfig{Access: everyAccess}), uverbs.ErrInUse, r.mw.String())
		stale := r.binding(r.second)
		Check(t, r.second.Reregister(nil, make([]byte, 64), uverbs.MRConfig{Access: everyAccess}))
		wantError(t, r.b.post(stale), uverbs.ErrInvalid, "re-registered", "Bind again")
	})
	t.Run("after the peer has revoked an older binding", func(t *testing.T) {
		r := newHeldRig(t, uverbs.MWType2, uverbs.QPConfig{})
		r.b.recv(1, 0, 0)
		r.a.do(work.Send{Op: work.SendInvalidate, Invalidate: r.bind(r.first)}, work.KindSend)
		Check(t, r.b.post(r.binding(r.first)))
		r.b.expect(1, work.KindRecv)
		r.b.expect(0, work.KindBind)
		r.wantHeld(r.first)
	})
	t.Run("but not once the peer has revoked an unsignalled binding", func(t *testing.T) {
		r := newHeldRig(t, uverbs.MWType2, uverbs.QPConfig{})
		bind := r.binding(r.first)
		bind.Flags = work.Unsignaled
		r.b.recv(1, 0, 0)
		Check(t, r.b.post(bind))
		r.wantHeld(r.first)
		r.a.do(work.Send{Op: work.SendInvalidate, Invalidate: bind.Binding.Remote.Key}, work.KindSend)
		r.b.expect(1, work.KindRecv)
		Check(t, r.first.Close())
	})
	for _, windowType := range []uverbs.MWType{uverbs.MWType1, uverbs.MWType2} {
		t.Run(fmt.Sprint("when another QP overtakes a binding of type ", windowType), func(t *testing.T) {
			r := newHeldRig(t, windowType, uverbs.QPConfig{})
			other := *r.b
			other.qp = Must(r.b.pd.NewQP(uverbs.QPConfig{SendCQ: r.b.cq}))
			meet(&other, &other, nil)
			bind := r.binding(r.first)
			Check(t, r.b.post(work.Send{Flags: work.Unsignaled}, bind)) // The first waits for a receive.
			if windowType == uverbs.MWType1 {
				other.do(work.Send{Op: work.Bind, Binding: Must(r.mw.Unbind())}, work.KindBind)
			} else {
				other.do(work.Send{Op: work.LocalInvalidate, Invalidate: bind.Binding.Remote.Key}, work.KindLocalInvalidate)
			}
			r.wantHeld(r.first)
			r.a.recv(1, 0, 0)
			r.b.expect(0, work.KindBind)
			r.wantHeld(r.first)
			Check(t, r.mw.Close())
			Check(t, r.first.Close())
		})
	}
	t.Run("but not after SQE has flushed a change", func(t *testing.T) {
		r := newHeldRig(t, uverbs.MWType1, uverbs.QPConfig{Transport: uverbs.UC})
		bad := r.b.sgl(0, 1)
		bad[0].Key++
		Check(t, r.b.post(work.Send{SGL: bad}, r.binding(r.first)))
		Must(r.b.qp.Recover(t.Context()))
		for _, want := range []work.Status{work.LocalProtection, work.Flushed} {
			c := r.b.next()
			wantError(t, c.Err(), want)
		}
		r.b.do(work.Send{Op: work.Bind, Binding: Must(r.mw.Unbind())}, work.KindBind)
		Check(t, r.first.Close())
	})
	t.Run("when a reset hides what became of a binding", func(t *testing.T) {
		adapter := rdmatest.Control(t, end)
		r := newHeldRig(t, uverbs.MWType1, uverbs.QPConfig{})
		r.bind(r.first)
		adapter.Hold()
		Check(t, r.b.post(r.binding(r.second)))
		r.wantHeld(r.second)
		Check(t, r.b.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
		r.wantHeld(r.first)
		r.wantHeld(r.second)
		Check(t, r.mw.Close())
		Check(t, r.first.Close())
		Check(t, r.second.Close())
	})
}

func TestABindingDoesNotOutliveItsWindow(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	hold := holder(t)
	r := newHeldRig(t, uverbs.MWType1, uverbs.QPConfig{})
	release := hold(r.b.qp)
	Check(t, r.b.post(r.binding(r.first)))
	Check(t, r.mw.Close())
	release()
	if c := r.b.next(); c.Status == work.Success {
		t.Error("the closed window was bound")
	}
}
