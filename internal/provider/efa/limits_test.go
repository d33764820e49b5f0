//go:build linux

package efa_test

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestEachModelOffersWhatItHas(t *testing.T) {
	for name, model := range map[string]fakedev.EFA{"sends": {}, "reads": {Read: true}, "all": efatest.Full} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, model)
			if got := r.dev.Transports(); !slices.Equal(got, []uverbs.Transport{uverbs.UD, uverbs.SRD}) {
				t.Errorf("it offers %v", got)
			}
			for op := range work.LocalInvalidate + 1 {
				ud := op == work.SendMessage || op == work.SendImm
				srd := ud || op == work.Read && model.Read || (op == work.Write || op == work.WriteImm) && model.Write
				if r.dev.Supports(uverbs.UD, op) != ud || r.dev.Supports(uverbs.SRD, op) != srd {
					t.Errorf("%s: want %t on UD and %t on SRD", op, ud, srd)
				}
			}
			for access, offered := range map[uverbs.Access]bool{
				uverbs.LocalRead: true, uverbs.LocalWrite | uverbs.RelaxedOrdering: true, uverbs.RemoteRead: model.Read, uverbs.RemoteWrite: model.Write,
				uverbs.RemoteAtomic: false, uverbs.BindWindows: false,
			} {
				config := uverbs.MRConfig{Access: access}
				for _, err := range []error{ErrOf(r.pd.Alloc(1, config)), ErrOf(r.pd.RegisterDMABuf(uverbs.DMABuf{FD: 3, Length: 4096}, config))} {
					if offered {
						r.ok(err)
					} else {
						refused(t, err, errors.ErrUnsupported, "has no "+access.String())
					}
				}
			}
		})
	}
}

func TestTheLimitsCanBeReachedAndNotPassed(t *testing.T) {
	a := install(t, efatest.Full)
	a.Answered = func(command string, reply efatest.Reply) { // none of them a power of two
		switch command {
		case "get context":
			efatest.Output[abi.EFAAllocContextResp](reply, abi.UVERBS_ATTR_UHW_OUT).MaxLLQSize = 300 * 64
		case "query device":
			efatest.Output[abi.EFAQueryDeviceResp](reply, abi.UVERBS_ATTR_UHW_OUT).MaxRQWR = 5000
			efatest.Output[abi.ExQueryDeviceResp](reply, abi.UVERBS_ATTR_CORE_OUT).Base.MaxCQE = 3000
		}
	}
	r := openRig(t, a)
	if attr := r.dev.Attr(); attr.MaxQPDepth != 256 || attr.MaxCQDepth != 2048 || attr.MaxSGE != 2 || attr.MaxReadSGE != 1 || attr.Unsignaled {
		t.Errorf("the device has %+v", attr)
	}
	for ask, want := range map[int]int{1: 1, 3: 4, 1025: 2048, uverbs.Max: 2048} {
		if got := Must(r.dev.NewCQ(uverbs.CQConfig{Depth: ask})).Depth(); got != want {
			t.Errorf("asking for a CQ of %d gave %d; want %d", ask, got, want)
		}
	}
	sizes := func(c uverbs.QPConfig) uverbs.QPLimits {
		return uverbs.QPLimits{SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, MaxSendSGE: c.MaxSendSGE, MaxRecvSGE: c.MaxRecvSGE, MaxInline: c.MaxInline}
	}
	const most = uverbs.Max
	greatest := uverbs.QPConfig{Transport: uverbs.SRD, SendDepth: most, RecvDepth: most, MaxSendSGE: most, MaxRecvSGE: most, MaxInline: most}
	want := uverbs.QPLimits{SendDepth: 256, RecvDepth: 4096 / 3, MaxSendSGE: 2, MaxRecvSGE: 3, MaxInline: 32}
	if limits, got := Must(r.dev.QPLimits(greatest)), sizes(r.qp(uverbs.SRD, greatest).Config()); limits != want || got != want {
		t.Errorf("the limits are %+v and the greatest QP has %+v; want %+v", limits, got, want)
	}
	least := sizes(r.qp(uverbs.UD, uverbs.QPConfig{SendDepth: 1, RecvDepth: 1}).Config())
	if want := (uverbs.QPLimits{SendDepth: 32, RecvDepth: 1, MaxSendSGE: 1, MaxRecvSGE: 1}); least != want {
		t.Errorf("the least QP has %+v; want %+v", least, want)
	}
	for words, config := range map[string]uverbs.QPConfig{
		"SendDepth is 257, above the limit of 256":   {SendDepth: 257},
		"RecvDepth is 2049, above the limit of 2048": {RecvDepth: 2049, MaxRecvSGE: 2},
		"MaxSendSGE is 3, above the limit of 2":      {MaxSendSGE: 3},
		"MaxRecvSGE is 4, above the limit of 3":      {MaxRecvSGE: 4},
		"MaxInline is 33, above the limit of 32":     {MaxInline: 33},
	} {
		config.Transport, config.SendCQ = uverbs.SRD, r.cq
		refused(t, ErrOf(r.pd.NewQP(config)), nil, words)
	}
}

func TestADoorbellAnnouncesNoMoreThanTheAdapterTakes(t *testing.T) {
	for name, test := range map[string]struct {
		batch, least uint16
		want         []uint32
	}{
		"no limit":         {0, 0, []uint32{32}},
		"not a whole ring": {0, 32, []uint32{31, 32}},
		"small batches":    {11, 32, []uint32{11, 22, 32}},
	} {
		t.Run(name, func(t *testing.T) {
			a := efatest.New(efatest.Full, 1) // It is not checked, since it still holds to its own limit.
			defer a.Install(t.Name())()
			a.Answered = spoil("get context", abi.UVERBS_ATTR_UHW_OUT, func(r *abi.EFAAllocContextResp) { r.MaxTxBatch, r.MinSQWR = test.batch, test.least })
			r := openRig(t, a)
			qp := r.qp(uverbs.UD, uverbs.QPConfig{SendDepth: 32})
			var rung []uint32
			a.Do(func(k *fakedev.Kernel) {
				k.Store = func(s fakedev.Store) {
					if s.Caching == fakedev.Uncached {
						rung = append(rung, binary.LittleEndian.Uint32(s.Data))
					}
				}
			})
			if r.send(qp, slices.Repeat([]work.Send{{To: r.to(qp)}}, 32)...); !slices.Equal(rung, test.want) {
				t.Errorf("the doorbells were %v; want %v", rung, test.want)
			}
		})
	}
}

func TestARequestThatTheAdapterCannotTakeIsRefused(t *testing.T) {
	r := newRig(t, efatest.Full)
	config := uverbs.QPConfig{MaxSendSGE: 2, MaxInline: 16}
	srd, ud := r.qp(uverbs.SRD, config), r.qp(uverbs.UD, config)
	to, remote, closed := r.to(srd), r.mr.Remote(0), r.newAH()
	r.ok(closed.Close())
	for _, test := range []struct {
		qp    *uverbs.QP
		send  work.Send
		cause error
		words string
	}{
		{srd, work.Send{}, uverbs.ErrInvalid, "To is not set"},
		{srd, work.Send{Op: work.Read, SGL: r.sgl(0, 1), Remote: remote}, uverbs.ErrInvalid, "To is not set"},
		{srd, work.Send{To: closed.Dest(1, qkey)}, uverbs.ErrInvalid, "closed"},
		{srd, work.Send{To: r.ah.Dest(1<<16, qkey)}, nil, "To.QP is 65536, above the limit of 65535"},
		{srd, work.Send{To: to, Flags: work.Unsignaled}, errors.ErrUnsupported, "unsignalled"},
		{srd, work.Send{To: to, Flags: work.Fence}, errors.ErrUnsupported, "Fence"},
		{srd, work.Send{To: to, Flags: work.Solicited}, errors.ErrUnsupported, "Solicited"},
		{srd, work.Send{To: to, Op: work.FetchAdd, SGL: r.sgl(0, 8)}, errors.ErrUnsupported, "fetch-and-add"},
		{srd, work.Send{To: to, Op: 200}, errors.ErrUnsupported, "operation 200"},
		{srd, work.Send{To: to, Inline: r.buf[:17]}, nil, "is 17, above the limit of 16"},
		{srd, work.Send{To: to, SGL: r.sgl(0, 1, 1, 1, 2, 1)}, nil, "SGEs is 3, above the limit of 2"},
		{srd, work.Send{To: to, SGL: r.sgl(0, 8929)}, nil, "is 8929, above the limit of 8928"},
		{srd, work.Send{To: to, Op: work.Write, Remote: remote, Inline: r.buf[:1]}, uverbs.ErrInvalid, "only a send can have Inline"},
		{srd, work.Send{To: to, Op: work.Read, Remote: remote, SGL: r.sgl(0, 1, 1, 1)}, nil, "SGEs is 2, above the limit of 1"},
		{srd, work.Send{To: to, Op: work.Write, Remote: remote, SGL: []work.SGE{{Length: 1<<30 + 1}}}, nil, "above the limit of 1073741824"},
		{ud, work.Send{To: to, SGL: r.sgl(0, 4097)}, nil, "is 4097, above the limit of 4096"},
		{ud, work.Send{To: to, Op: work.Write, Remote: remote}, errors.ErrUnsupported, "has no write"},
	} {
		n, err := test.qp.PostSend([]work.Send{{ID: 1, To: r.ah.Dest(999, qkey)}, test.send})
		if refused(t, err, test.cause, test.words); n != 1 || r.poll(1)[1].ID != 1 {
			t.Errorf("%q: %d were posted; want just the one before", test.words, n)
		}
	}
	refused(t, ErrOf(srd.PostRecv([]work.Recv{{SGL: r.sgl(0, 1, 1, 1)}})), nil, "SGEs is 2, above the limit of 1")
	refused(t, ErrOf(srd.PostRecv([]work.Recv{{SGL: r.sgl(bufSize, 1)}})), uverbs.ErrInvalid, "outside its region")
}

func TestWhatEFALacksIsRefusedByName(t *testing.T) {
	r := newRig(t, fakedev.EFA{Events: true})
	qp, ready := r.qp(uverbs.UD, uverbs.QPConfig{}), r.idleQP(uverbs.SRD, uverbs.QPConfig{})
	r.ok(ready.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState))
	for words, err := range map[string]error{
		"has no RC; it offers UD, SRD": ErrOf(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.cq})),
		"no shared receive queues":     ErrOf(r.pd.NewSRQ(uverbs.SRQConfig{})),
		"no windows":                   ErrOf(r.pd.NewMW(uverbs.MWType1)),
		"no multicast":                 qp.Attach(uverbs.MulticastGroup{GID: netip.MustParseAddr("ff02::1")}),
		"cannot resize":                r.cq.Resize(2048),
		"no solicited":                 ErrOf(r.dev.NewCQ(uverbs.CQConfig{SolicitedOnly: true})),
		"does not stamp":               ErrOf(r.dev.NewCQ(uverbs.CQConfig{Timestamps: true})),
		"register a new region":        r.mr.Reregister(nil, nil, uverbs.MRConfig{}),
		"does not flush":               ErrOf(qp.Drain(t.Context())),
		"sender's GID":                 ErrOf(qp.ReplyAddress(&work.Completion{Kind: work.KindRecv, QP: qp.Number()}, r.buf)),
		"cannot set its RNR retries":   ready.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState|uverbs.AttrSendPSN|uverbs.AttrRNRRetries),
	} {
		refused(t, err, errors.ErrUnsupported, words)
	}
	refused(t, ErrOf(r.pd.NewAH(uverbs.Address{LID: 1})), uverbs.ErrInvalid, "addresses peers by GID")
	refused(t, ready.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), syscall.EINVAL, "needs SendPSN")

	r.send(qp, work.Send{To: r.to(qp)}) // None of that has harmed the QP or its CQ.
	r.expect(work.Completion{QP: qp.Number()})
	r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	refused(t, ErrOf(qp.PostSend([]work.Send{{To: r.to(qp)}})), uverbs.ErrState, "would never complete")
	refused(t, ErrOf(qp.PostRecv(make([]work.Recv, 1))), uverbs.ErrState, "would never complete")
}
