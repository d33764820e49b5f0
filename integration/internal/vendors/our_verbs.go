//go:build linux

package vendors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ourVerbs is the verbs of package uverbs, through its public API.
type ourVerbs struct {
	kernel *fakedev.Kernel
	// unwatched keeps the kernel from seeing doorbells.
	unwatched bool
	failure   error

	dev     *uverbs.Device
	pd      *uverbs.PD
	regions []*uverbs.MR
	windows []*uverbs.MW
	ahs     []*uverbs.AH
	cqs     []*uverbs.CQ
	srqs    []*uverbs.SRQ
	qps     []*uverbs.QP
}

func (v *ourVerbs) err() error { return v.failure }

func (v *ourVerbs) try(f func() error) {
	if v.failure == nil {
		v.failure = f()
	}
}

// keep adds a new object to its list.
func keep[T any](v *ourVerbs, list *[]T, create func() (T, error)) (object T, ok bool) {
	v.try(func() (err error) {
		object, err = create()
		return err
	})
	*list = append(*list, object)
	return object, v.failure == nil
}

var devices atomic.Int64

func (v *ourVerbs) open() {
	name, install := fmt.Sprint("fake", devices.Add(1)), v.kernel.Install
	if v.unwatched {
		install = v.kernel.InstallUnwatched
	}
	defer install(name)()
	if v.dev, v.failure = uverbs.Open(name); v.failure == nil {
		v.pd, v.failure = v.dev.NewPD()
	}
}

func (v *ourVerbs) register(s regionSpec) (work.LKey, work.RKey) {
	config := uverbs.MRConfig{Access: s.access, IOVA: s.iova}
	mr, ok := keep(v, &v.regions, func() (*uverbs.MR, error) {
		if s.fd != 0 {
			return v.pd.RegisterDMABuf(uverbs.DMABuf{FD: s.fd, Offset: s.offset, Length: s.length}, config)
		}
		return v.pd.Alloc(s.length, config)
	})
	if !ok {
		return 0, 0
	}
	return mr.Slice(0, 1).Key, mr.Remote(0).Key
}

func (v *ourVerbs) newWindow(t uverbs.MWType) {
	keep(v, &v.windows, func() (*uverbs.MW, error) { return v.pd.NewMW(t) })
}

func (v *ourVerbs) newAH(a uverbs.Address) {
	keep(v, &v.ahs, func() (*uverbs.AH, error) { return v.pd.NewAH(a) })
}

func (v *ourVerbs) newCQ(c uverbs.CQConfig, _ bool) int {
	c.Vector = cmp.Or(c.Vector, uverbs.None)
	if cq, ok := keep(v, &v.cqs, func() (*uverbs.CQ, error) { return v.dev.NewCQ(c) }); ok {
		return cq.Depth()
	}
	return 0
}

func (v *ourVerbs) resizeCQ(cq, depth int) (granted int) {
	v.try(func() error {
		err := v.cqs[cq].Resize(depth)
		granted = v.cqs[cq].Depth()
		return err
	})
	return granted
}

func (v *ourVerbs) newSRQ(c uverbs.SRQConfig) uverbs.SRQConfig {
	if srq, ok := keep(v, &v.srqs, func() (*uverbs.SRQ, error) { return v.pd.NewSRQ(c) }); ok {
		return srq.Config()
	}
	return c
}

func (v *ourVerbs) limitSRQ(srq, limit int) {
	v.try(func() error { return v.srqs[srq].SetLimit(limit) })
}

func (v *ourVerbs) newQP(s qpSpec) (work.QPN, abi.QPCap) {
	c := uverbs.QPConfig{
		Transport: s.transport, SendCQ: v.cqs[s.sendCQ], RecvCQ: v.cqs[s.recvCQ], QKey: s.qkey, Port: 1,
		SendDepth: int(s.size.MaxSendWR), RecvDepth: int(s.size.MaxRecvWR),
		MaxSendSGE: int(s.size.MaxSendSGE), MaxRecvSGE: int(s.size.MaxRecvSGE), MaxInline: int(s.size.MaxInlineData),
	}
	if s.srq != noSRQ {
		c.SRQ = v.srqs[s.srq]
	}
	qp, ok := keep(v, &v.qps, func() (*uverbs.QP, error) { return v.pd.NewQP(c) })
	if !ok {
		return 0, s.size
	}
	c = qp.Config()
	return qp.Number(), abi.QPCap{
		MaxSendWR: uint32(c.SendDepth), MaxRecvWR: uint32(c.RecvDepth),
		MaxSendSGE: uint32(c.MaxSendSGE), MaxRecvSGE: uint32(c.MaxRecvSGE), MaxInlineData: uint32(c.MaxInline),
	}
}

func (v *ourVerbs) modify(qp int, attr uverbs.QPAttr, mask uverbs.QPAttrMask) {
	v.try(func() error { return v.qps[qp].Modify(attr, mask) })
}

// post takes a full queue for a short count.
func (v *ourVerbs) post(f func() (int, error)) (n int) {
	v.try(func() (err error) {
		if n, err = f(); errors.Is(err, uverbs.ErrQueueFull) {
			return nil
		}
		return err
	})
	return n
}

func (v *ourVerbs) postSend(qp int, sends []send) int {
	return v.post(func() (n int, err error) {
		transport := v.qps[qp].Config().Transport
		requests := make([]work.Send, len(sends))
		for i, s := range sends {
			switch b := s.bind; {
			case transport == uverbs.UD || transport == uverbs.SRD:
				s.To = v.ahs[s.ah].Dest(s.To.QP, s.To.QKey)
			case s.Op == work.Bind && b.length == 0:
				s.Binding, err = v.windows[b.window].Unbind()
			case s.Op == work.Bind:
				s.Binding, err = v.windows[b.window].Bind(v.regions[b.region], b.offset, b.length, b.access)
			}
			if requests[i] = s.Send; err != nil {
				return 0, err
			}
		}
		return v.qps[qp].PostSend(requests)
	})
}

func (v *ourVerbs) postRecv(of kind, queue int, recvs []work.Recv) int {
	return v.post(func() (int, error) {
		if of == anSRQ {
			return v.srqs[queue].PostRecv(recvs)
		}
		return v.qps[queue].PostRecv(recvs)
	})
}

func (v *ourVerbs) poll(cq, room int) (completions []work.Completion) {
	v.try(func() error {
		// A poll must fill in every field, so none begins as zero.
		completions = make([]work.Completion, room)
		for i := range completions {
			b := abi.Bytes(&completions[i])
			for j := range b {
				b[j] = 0xee
			}
		}
		n, err := v.cqs[cq].Poll(completions)
		completions = completions[:n]
		return err
	})
	return completions
}

// arm begins a wait, and ends it as soon as the adapter sees a store. The wait finds any event itself.
func (v *ourVerbs) arm(cq int, _ bool) {
	v.try(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		watch := v.kernel.Store
		defer func() { v.kernel.Store = watch }()
		v.kernel.Store = func(s fakedev.Store) {
			watch(s)
			cancel()
		}
		if n, err := v.cqs[cq].Wait(ctx, make([]work.Completion, 1)); !errors.Is(err, context.Canceled) {
			return errors.Join(fmt.Errorf("a wait on an empty CQ gave %d completions, and did not arm it", n), err)
		}
		return nil
	})
}

func (v *ourVerbs) close(of kind, i int) {
	v.try(func() error {
		var object io.Closer = v.dev
		switch of {
		case aRegion:
			object = v.regions[i]
		case aWindow:
			object = v.windows[i]
		case anAH:
			object = v.ahs[i]
		case aCQ:
			object = v.cqs[i]
		case anSRQ:
			object = v.srqs[i]
		case aQP:
			object = v.qps[i]
		}
		return object.Close()
	})
}
