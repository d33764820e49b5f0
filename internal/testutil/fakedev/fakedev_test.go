//go:build linux

package fakedev

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// These tests show that the fake objects to what is wrong. That it accepts what is right is shown by
// libmlx5 and libefa, in integration/internal/vendors.

type rig struct {
	cq *uverbs.CQ
	qp *uverbs.QP
	ah *uverbs.AH
}

// open makes one of each queue, and leaves a UD QP ready to send.
func open(t *testing.T, s *Kernel) (r rig, err error) {
	defer s.Install(t.Name())()
	dev, err := uverbs.Open(t.Name())
	if err != nil {
		return r, err
	}
	t.Cleanup(func() {
		if err := dev.Close(); err != nil || len(s.Live()) > 0 {
			t.Errorf("closing left %v: %v", s.Live(), err)
		}
	})
	pd, err := dev.NewPD()
	if err != nil {
		return r, err
	}
	if r.cq, err = dev.NewCQ(uverbs.CQConfig{Depth: 3}); err != nil {
		return r, err
	}
	if _, ok := s.Model.(MLX5); ok {
		if _, err = pd.NewSRQ(uverbs.SRQConfig{}); err != nil {
			return r, err
		}
	}
	gid, err := dev.GID(1, 0)
	if err != nil {
		return r, err
	}
	if r.ah, err = pd.NewAH(uverbs.Address{LID: 1, GID: gid.Addr, Source: gid}); err != nil {
		return r, err
	}
	if r.qp, err = pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: r.cq}); err != nil {
		return r, err
	}
	return r, r.qp.Activate()
}

func TestFailAt(t *testing.T) {
	for _, model := range []Model{MLX5{RoCE: true}, EFA{Events: true}} {
		failures := 0
		for done := false; !done && !t.Failed(); {
			t.Run("", func(t *testing.T) {
				s := New(model)
				s.Fail = FailAt(failures+1, syscall.ENOMEM)
				_, err := open(t, s)
				if done = err == nil; !done && !errors.Is(err, syscall.ENOMEM) {
					t.Errorf("failure %d became %v", failures+1, err)
				}
				s.Fail = nil
			})
			failures++
		}
		if failures < 10 {
			t.Errorf("%T: only %d calls could be failed", model, failures)
		}
	}
}

func only[T any](objects map[uint32]T) (object T) {
	for _, object = range objects {
	}
	return object
}

func TestFaults(t *testing.T) {
	store := func(k *Kernel, h *header, area, at int, data ...byte) {
		k.Stored(h.areas[area].key, at, len(data), data)
	}
	arm := func(k *Kernel, cq *CQ, word uint32) {
		store(k, &cq.uar.header, 0, uarArm, be.AppendUint32(be.AppendUint32(nil, word), cq.Number)...)
	}
	for _, c := range []struct {
		model Model
		want  string
		do    func(*Kernel, *QP)
	}{
		{MLX5{}, "could be torn", func(k *Kernel, qp *QP) { store(k, &qp.uar.header, 0, 0x900, qp.SendRing[:4]...) }},
		{MLX5{}, "in no register", func(k *Kernel, qp *QP) { store(k, &qp.uar.header, 0, 0x700, qp.SendRing[:8]...) }},
		{MLX5{}, "no QP of its own", func(k *Kernel, qp *QP) { store(k, &qp.SendCQ.uar.header, 0, 0x800, qp.SendRing[:8]...) }},
		{MLX5{}, "two doorbells in a row", func(k *Kernel, qp *QP) { store(k, &qp.uar.header, 0, 0x800, qp.SendRing[:8]...) }},
		{MLX5{}, "not its newest request", func(k *Kernel, qp *QP) {
			qp.Record[7]++
			store(k, &qp.uar.header, 0, 0x900, qp.SendRing[:8]...)
		}},
		{MLX5{}, "while its record says", func(k *Kernel, qp *QP) { arm(k, qp.SendCQ, 1) }},
		{MLX5{}, "sequence number 1", func(k *Kernel, qp *QP) {
			be.PutUint32(qp.SendCQ.Record[4:], 1<<28)
			arm(k, qp.SendCQ, 1<<28)
		}},
		{MLX5{}, "has overrun", func(_ *Kernel, qp *QP) {
			s, _ := qp.NextSend()
			for range qp.SendCQ.Entries + 1 {
				qp.CompleteSend(s, Result{})
			}
		}},
		{EFA{}, "are not its register", func(k *Kernel, qp *QP) { store(k, &qp.header, 0, 0, 2, 0, 0, 0) }},
		{EFA{}, "announces 17 sends", func(k *Kernel, qp *QP) { store(k, &qp.header, 0, efaSendDoorbell(qp), 18, 0, 0, 0) }},
		{EFA{}, "outside its send ring", func(k *Kernel, qp *QP) { store(k, &qp.header, 1, 0, make([]byte, 8)...) }},
		{EFA{}, "wrong phase", func(_ *Kernel, qp *QP) {
			qp.SendRing[3] ^= 1
			qp.NextSend()
		}},
	} {
		t.Run(c.want, func(t *testing.T) {
			k := New(c.model)
			r, err := open(t, k)
			if err == nil {
				_, err = r.qp.PostSend([]work.Send{{To: r.ah.Dest(2, 0)}})
			}
			if err := errors.Join(err, k.Faults()); err != nil {
				t.Fatal(err)
			}
			if c.do(k, only(k.QPs)); k.Faults() == nil || !strings.Contains(k.Faults().Error(), c.want) {
				t.Errorf("got the faults %v", k.Faults())
			}
		})
	}
}
