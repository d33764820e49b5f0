//go:build linux

package efa_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	qkey        = 0x1234
	bufSize     = 1 << 18
	hangTimeout = time.Minute
)

// rig is an open adapter with a PD, a CQ, a region of random bytes, and a handle for its own address.
type rig struct {
	t       testing.TB
	adapter *efatest.Adapter
	dev     *uverbs.Device
	pd      *uverbs.PD
	cq      *uverbs.CQ
	mr      *uverbs.MR
	buf     []byte
	ah      *uverbs.AH
}

func newRig(t testing.TB, model fakedev.EFA) *rig { return openRig(t, install(t, model)) }

// install makes an adapter that has the test's name, and checks at the end that it was used well.
func install(t testing.TB, model fakedev.EFA) *efatest.Adapter {
	a := efatest.New(model, 1)
	t.Cleanup(a.Install(t.Name()))
	t.Cleanup(func() {
		if err := a.Check(); err != nil {
			t.Error(err)
		}
	})
	return a
}

func openRig(t testing.TB, a *efatest.Adapter) *rig {
	r := &rig{t: t, adapter: a, dev: Must(uverbs.Open(t.Name()))}
	t.Cleanup(func() { r.ok(r.dev.Close()) })
	r.pd, r.cq = Must(r.dev.NewPD()), Must(r.dev.NewCQ(uverbs.CQConfig{Depth: 1024}))
	access := uverbs.LocalWrite
	if r.dev.Supports(uverbs.SRD, work.Read) {
		access |= uverbs.RemoteRead
	}
	if r.dev.Supports(uverbs.SRD, work.Write) {
		access |= uverbs.RemoteWrite
	}
	r.mr = Must(r.pd.Alloc(bufSize, uverbs.MRConfig{Access: access}))
	r.buf = r.mr.Bytes()
	Must(rand.NewChaCha8([32]byte{}).Read(r.buf))
	r.ah = r.newAH()
	return r
}

func (r *rig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// refused checks that an error has this cause, unless that is nil, and these words.
func refused(t testing.TB, err, cause error, words string) {
	t.Helper()
	if err == nil || cause != nil && !errors.Is(err, cause) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v; want an error with %q, caused by %v", err, words, cause)
	}
}

func (r *rig) newAH() *uverbs.AH {
	return Must(r.pd.NewAH(uverbs.Address{GID: Must(r.dev.GID(1, 0)).Addr}))
}

// idleQP returns a QP in INIT. It has the rig's CQ unless config names one.
func (r *rig) idleQP(transport uverbs.Transport, config uverbs.QPConfig) *uverbs.QP {
	if config.Transport, config.QKey = transport, qkey; config.SendCQ == nil {
		config.SendCQ = r.cq
	}
	return Must(r.pd.NewQP(config))
}

func (r *rig) qp(transport uverbs.Transport, config uverbs.QPConfig) *uverbs.QP {
	qp := r.idleQP(transport, config)
	r.ok(qp.Activate())
	return qp
}

func (r *rig) srd() *uverbs.QP { return r.qp(uverbs.SRD, uverbs.QPConfig{}) }

func (r *rig) to(qp *uverbs.QP) work.Dest { return r.ah.Dest(qp.Number(), qkey) }

// sgl takes offsets and lengths in turn.
func (r *rig) sgl(ranges ...int) (sgl []work.SGE) {
	for ; len(ranges) > 0; ranges = ranges[2:] {
		sgl = append(sgl, r.mr.Slice(ranges[0], ranges[1]))
	}
	return sgl
}

func (r *rig) send(qp *uverbs.QP, requests ...work.Send) {
	r.t.Helper()
	r.ok(ErrOf(qp.PostSend(requests)))
}

func (r *rig) recv(qp *uverbs.QP, id uint64, ranges ...int) {
	r.t.Helper()
	r.ok(ErrOf(qp.PostRecv([]work.Recv{{ID: id, SGL: r.sgl(ranges...)}})))
}

// poll returns the CQ's completions by ID, of which there must be n.
func (r *rig) poll(n int) map[uint64]work.Completion {
	r.t.Helper()
	var all []work.Completion
	for some := make([]work.Completion, 16); len(some) > 0; all = append(all, some...) {
		some = some[:Must(r.cq.Poll(some[:cap(some)]))]
	}
	byID := map[uint64]work.Completion{}
	for _, c := range all {
		byID[c.ID] = c
	}
	if len(all) != n || len(byID) != n {
		r.t.Fatalf("polled %+v; want %d different completions", all, n)
	}
	return byID
}

func (r *rig) expect(want ...work.Completion) {
	r.t.Helper()
	got := r.poll(len(want))
	for _, w := range want {
		if got[w.ID] != w {
			r.t.Errorf("got  %+v\nwant %+v", got[w.ID], w)
		}
	}
}

func deadline(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	return ctx
}
