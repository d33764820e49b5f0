//go:build linux

package fakedev

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// These tests show that the fake objects to what is wrong. That it accepts what is right is shown by
// libmlx5 and libefa, in integration/internal/vendors.

// spoiler damages the driver data of a good provider's commands, or its mappings, on their way to the kernel.
type spoiler struct {
	*Kernel
	method sys.Method
	spoil  func(data []byte, attr *abi.IoctlAttr)
	// shorten is taken from the length of each mapping.
	shorten int
}

func (s *spoiler) Ioctl(raw []byte) error {
	hdr := decode[abi.IoctlHdr](raw)
	for at := headerSize; at < len(raw) && s.spoil != nil && s.method == (sys.Method{Object: hdr.ObjectID, ID: hdr.MethodID}); at += attrSize {
		if attr := decode[abi.IoctlAttr](raw[at:]); attr.AttrID == abi.UVERBS_ATTR_UHW_IN {
			data := abi.Bytes(&attr.Data)
			if attr.Len > 8 {
				data = self{}.Memory(attr.Data, int(attr.Len))
			}
			s.spoil(data, &attr)
			copy(raw[at:], abi.Bytes(&attr))
		}
	}
	return s.Kernel.Ioctl(raw)
}

func (s *spoiler) Mmap(key uint64, length int, access sys.Protection) ([]byte, error) {
	return s.Kernel.Mmap(key, length-s.shorten, access)
}

type rig struct {
	cq *uverbs.CQ
	qp *uverbs.QP
	ah *uverbs.AH
}

// open makes one of each queue, and leaves a UD QP ready to send.
func open(t *testing.T, s *spoiler) (r rig, err error) {
	defer sys.AddStandIn(t.Name(), sys.StandIn{Driver: s.Model.Driver(), ABI: driverABI, Open: func() (sys.Kernel, error) { return s, nil }})()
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

func TestRefusals(t *testing.T) {
	flip := func(at int, bits byte) func([]byte, *abi.IoctlAttr) {
		return func(data []byte, _ *abi.IoctlAttr) { data[at] ^= bits }
	}
	cut := func(length uint16) func([]byte, *abi.IoctlAttr) {
		return func(_ []byte, attr *abi.IoctlAttr) { attr.Len = length }
	}
	cq, qp, srq := sys.Method{Object: abi.UVERBS_OBJECT_CQ}, sys.Method{Object: abi.UVERBS_OBJECT_QP}, sys.Method{Object: abi.UVERBS_OBJECT_SRQ}
	for name, c := range map[string]struct {
		model  Model
		method sys.Method
		spoil  func([]byte, *abi.IoctlAttr)
		want   syscall.Errno
	}{
		"mlx5 context flags":        {MLX5{}, getContext, flip(8, 2), syscall.EOPNOTSUPP},
		"mlx5 context mask":         {MLX5{}, getContext, flip(12, 1), syscall.EOPNOTSUPP},
		"mlx5 context reserved":     {MLX5{}, getContext, flip(23, 1), syscall.EOPNOTSUPP},
		"mlx5 context too short":    {MLX5{}, getContext, cut(12), syscall.EINVAL},
		"mlx5 CQ ring misaligned":   {MLX5{}, cq, flip(0, 32), syscall.EINVAL},
		"mlx5 CQ record misaligned": {MLX5{}, cq, flip(8, 4), syscall.EINVAL},
		"mlx5 CQE size":             {MLX5{}, cq, flip(16, 1), syscall.EINVAL},
		"mlx5 CQ names no UAR":      {MLX5{}, cq, flip(22, 2), syscall.EINVAL},
		"mlx5 CQ names a wrong UAR": {MLX5{}, cq, flip(25, 0x40), syscall.EINVAL},
		"mlx5 CQ reserved":          {MLX5{}, cq, flip(31, 1), syscall.EINVAL},
		"mlx5 SRQ reserved":         {MLX5{}, srq, flip(20, 1), syscall.EINVAL},
		"mlx5 QP blocks":            {MLX5{}, qp, flip(16, 1), syscall.EINVAL},
		"mlx5 QP flags":             {MLX5{}, qp, flip(31, 1), syscall.EINVAL},
		"mlx5 QP user index":        {MLX5{}, qp, flip(35, 1), syscall.EINVAL},
		"mlx5 QP reserved":          {MLX5{}, qp, flip(55, 1), syscall.EINVAL},
		"mlx5 QP too short":         {MLX5{}, qp, cut(40), syscall.EINVAL},
		"EFA handshake":             {EFA{}, getContext, flip(0, 2), syscall.EOPNOTSUPP},
		"EFA CQ mask":               {EFA{}, cq, flip(0, 1), syscall.EINVAL},
		"EFA CQE size":              {EFA{}, cq, flip(4, 8), syscall.EINVAL},
		"EFA sub-queues":            {EFA{}, cq, flip(8, 1), syscall.EINVAL},
		"EFA CQ wants events":       {EFA{}, cq, flip(10, 1), syscall.EINVAL},
		"EFA CQ reserved":           {EFA{}, cq, flip(15, 1), syscall.EINVAL},
		"EFA QP mask":               {EFA{}, qp, flip(0, 1), syscall.EINVAL},
		"EFA QP ring":               {EFA{}, qp, flip(8, 64), syscall.EINVAL},
		"EFA QP flags":              {EFA{}, qp, flip(16, 1), syscall.EOPNOTSUPP},
		"EFA QP too short":          {EFA{}, qp, cut(12), syscall.EINVAL},
		"a mandatory attribute":     {EFA{}, qp, func(_ []byte, attr *abi.IoctlAttr) { attr.AttrID = 0x1777 }, syscall.EPROTONOSUPPORT},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := open(t, &spoiler{Kernel: New(c.model), method: c.method, spoil: c.spoil})
			if !errors.Is(err, c.want) || !strings.Contains(err.Error(), "the fake kernel") {
				t.Errorf("got %v, want %v from the kernel", err, c.want)
			}
		})
	}
	t.Run("part of a mapping", func(t *testing.T) {
		if _, err := open(t, &spoiler{Kernel: New(MLX5{}), shorten: pageSize}); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("got %v, want EINVAL", err)
		}
	})
}

func TestFailAt(t *testing.T) {
	for _, model := range []Model{MLX5{RoCE: true}, EFA{Events: true}} {
		failures := 0
		for done := false; !done && !t.Failed(); {
			t.Run("", func(t *testing.T) {
				s := &spoiler{Kernel: New(model)}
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
			r, err := open(t, &spoiler{Kernel: k})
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
