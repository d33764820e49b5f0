package uverbs_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func (s *side) wantState(want uverbs.QPState) {
	s.t.Helper()
	if got := Must(s.qp.Query()).State; got != want {
		s.t.Fatalf("%s is in %s, want %s", s.qp, got, want)
	}
}

func (s *side) wantRecovered(want uverbs.QPState) {
	s.t.Helper()
	got, err := s.qp.Recover(s.ctx)
	if err != nil || got != want {
		s.t.Fatalf("Recover gave %s and %v, want %s", got, err, want)
	}
	s.wantState(want)
}

func (s *side) wantFlushed(ids ...uint64) {
	s.t.Helper()
	for _, id := range ids {
		if c := s.next(); c.ID != id || c.Status != work.Flushed {
			s.t.Fatalf("got %+v, want request %d flushed", c, id)
		}
	}
	s.wantEmpty()
}

// failSend posts a send whose key is no region's.
func (s *side) failSend() {
	s.t.Helper()
	sgl := s.sgl(0, 8)
	sgl[0].Key ^= 0x5500
	if err := s.outcome(work.Send{ID: 99, SGL: sgl}); err == nil {
		s.t.Fatal("a send with a wrong key succeeded")
	}
}

// ping sends a message on any transport.
func ping(from, to *side) {
	from.t.Helper()
	to.recv(7, 0, 100)
	from.do(work.Send{ID: 8, SGL: from.sgl(0, 8)}, work.KindSend)
	to.expect(7, work.KindRecv)
}

func TestRecoverFromSQE(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE) // Only mlx5 uses that state.
	for _, transport := range []uverbs.Transport{uverbs.UD, uverbs.UC} {
		t.Run(transport.String(), func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{Transport: transport}, nil)
			a.recv(1, 0, 100)
			a.failSend()
			wantError(t, a.outcome(work.Send{}), work.Flushed, "SQE", "Recover")
			if transport == uverbs.UD {
				wantError(t, a.qp.Activate(), uverbs.ErrState, "it is in SQE", "Recover")
			}
			a.wantRecovered(uverbs.StateRTS)
			ping(a, b)
			b.do(work.Send{}, work.KindSend)
			a.expect(1, work.KindRecv) // That receive was kept.

			a.failSend() // The raw verb works too, though nothing has told the driver of the state.
			Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
			ping(a, b)
		})
	}
}

func TestRecoverADatagramQP(t *testing.T) {
	rdmatest.NeedDevice(t)
	transports := []uverbs.Transport{uverbs.UD}
	if onEFA() {
		transports = append(transports, uverbs.SRD)
	}
	for _, transport := range transports {
		t.Run(transport.String(), func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{Transport: transport, QKey: 0x1234, Tag: 5}, nil)
			a.failSend()
			a.wantRecovered(uverbs.StateRTS)
			ping(a, b)

			for id := range uint64(3) {
				a.recv(id, 0, 100)
			}
			a.wantRecovered(uverbs.StateRTS) // It has not failed, and loses nothing.
			a.wantEmpty()
			Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
			wantError(t, a.qp.Activate(), uverbs.ErrState, "it is in ERR", "Recover")
			var callers sync.WaitGroup
			for range 3 {
				callers.Go(func() {
					if state, err := a.qp.Recover(a.ctx); state != uverbs.StateRTS || err != nil {
						t.Errorf("Recover gave %s and %v", state, err)
					}
				})
			}
			callers.Wait()
			a.wantFlushed(0, 1, 2)
			ping(a, b)
			ping(b, a) // The old destination still holds.
		})
	}
}

func TestRecoverAConnectedQP(t *testing.T) {
	rdmatest.NeedRC(t)
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
		t.Run(transport.String(), func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{Transport: transport}, nil)
			ping(a, b)
			if transport == uverbs.RC {
				a.failSend()
			} else {
				Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
			}
			a.recv(1, 0, 100)
			wantError(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), uverbs.ErrState, "ERR", "Recover")
			a.wantRecovered(uverbs.StateInit)
			a.wantFlushed(1)
			b.wantRecovered(uverbs.StateRTS)
			Must(b.qp.Drain(b.ctx))
			b.wantRecovered(uverbs.StateInit)
			connect(t, a.qp, b.qp, nil)
			exchange(a, b, 1, 100)
			exchange(b, a, 2, 100)
		})
	}
}

func TestRecoverCanBeCutShort(t *testing.T) {
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE))
	a, b := pair(t, uverbs.QPConfig{Transport: uverbs.UD}, nil)
	adapter.Hold()
	Check(t, a.post(work.Send{ID: 1}))
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, ErrOf(a.qp.Recover(ctx)), context.Canceled)
	wantError(t, a.post(work.Send{}), uverbs.ErrState, "Recover")
	wantError(t, ErrOf(a.qp.PostRecv([]work.Recv{{}})), uverbs.ErrState, "Recover")
	adapter.Release()
	a.wantRecovered(uverbs.StateRTS)
	a.wantFlushed(1)
	ping(a, b)
}

// Soft-RoCE on 6.12 fails every QP when its link goes down.
func TestRecoverAfterALinkFlap(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedKernel(t, "6.12")
	addDevice(t, "flap0", "1500", "198.19.7.1/24")
	dev := open(t, "flap0")
	active, idle := newSide(t, dev, uverbs.QPConfig{Transport: uverbs.UD}), newSide(t, dev, uverbs.QPConfig{Transport: uverbs.UD})
	meet(active, active, nil)
	rdmatest.Run(t, "ip", "link", "set", "flap0", "down")
	eventually(t, "the QP fails", func() bool { return Must(active.qp.Query()).State == uverbs.StateError })
	eventually(t, "the port is down", func() bool { return Must(dev.Port(1)).State != uverbs.PortActive })
	wantError(t, ErrOf(active.qp.Recover(active.ctx)), uverbs.ErrPortDown)
	rdmatest.Run(t, "ip", "link", "set", "flap0", "up")
	eventually(t, "the port is up", func() bool { return Must(dev.Port(1)).State == uverbs.PortActive })
	wantError(t, active.qp.Activate(), uverbs.ErrState, "it is in ERR", "Recover")
	eventually(t, "the port's event is known", func() bool { return !errors.Is(idle.qp.Activate(), uverbs.ErrPortDown) })
	wantError(t, idle.qp.Activate(), uverbs.ErrState, "ERR", "Recover")
	active.wantRecovered(uverbs.StateRTS)
	idle.wantRecovered(uverbs.StateRTS)
}

func TestSQDIsRefusedByNameOnMLX5(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	wantError(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState), errors.ErrUnsupported, "no SQD")
	exchange(a, b, 1, 100)
}
