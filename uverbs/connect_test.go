package uverbs_test

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/internal/ifaddr"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var (
	addr4       = netip.MustParseAddr("192.0.2.1")
	addr6       = netip.MustParseAddr("2001:db8::1")
	compareAddr = cmpopts.EquateComparable(netip.Addr{})
)

func TestConnectNegotiatesDepths(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	most := negotiation.Agreement{InitiatorDepth: byDevice[negotiation.Depth](128, 16, 0)}
	for _, test := range []struct {
		a, b uverbs.QPConfig
		// a's depths, as the library and then the kernel report them
		want, kernel negotiation.Agreement
	}{
		{uverbs.QPConfig{InitiatorDepth: 8}, uverbs.QPConfig{InitiatorDepth: 2}, negotiation.Agreement{InitiatorDepth: 8, ResponderResources: 2}, negotiation.Agreement{InitiatorDepth: 8, ResponderResources: 2}},
		{uverbs.QPConfig{InitiatorDepth: 3}, uverbs.QPConfig{InitiatorDepth: 5}, negotiation.Agreement{InitiatorDepth: 2, ResponderResources: 5}, negotiation.Agreement{InitiatorDepth: 2, ResponderResources: 8}},
		{uverbs.QPConfig{InitiatorDepth: uverbs.Max}, uverbs.QPConfig{}, most, most},
		{uverbs.QPConfig{InitiatorDepth: 16}, uverbs.QPConfig{ResponderResources: 4}, negotiation.Agreement{InitiatorDepth: 4}, negotiation.Agreement{InitiatorDepth: 4}},
	} {
		a, b := newSide(t, dev, test.a), newSide(t, dev, test.b)
		connect(t, a.qp, b.qp, nil)
		attr := Must(a.qp.Query())
		if onMLX5() { // It holds a logarithm, so none reads back as one. The QP's access is what refuses reads.
			test.kernel.ResponderResources = max(test.kernel.ResponderResources, 1)
		}
		if a.qp.ReadDepths() != test.want || attr.InitiatorDepth != int(test.kernel.InitiatorDepth) || attr.ResponderResources != int(test.kernel.ResponderResources) {
			t.Errorf("got %+v, and %d/%d from the kernel; want %+v and %+v", a.qp.ReadDepths(), attr.InitiatorDepth, attr.ResponderResources, test.want, test.kernel)
		}
		if serves := attr.Access&uverbs.RemoteRead != 0; serves != (test.want.ResponderResources > 0) {
			t.Errorf("a side that serves %d has access %v", test.want.ResponderResources, attr.Access)
		}
		// More reads than the depth wait their turn.
		want := b.fill(1, 0, 40*100)
		for i := range 40 {
			Check(t, a.post(work.Send{ID: uint64(i), Op: work.Read, SGL: a.sgl(i*100, 100), Remote: b.mr.Remote(i * 100)}))
		}
		for i := range 40 {
			a.expect(uint64(i), work.KindRead)
		}
		a.wantBytes(0, want)
	}
}

func TestReadAtDepthZeroIsRefused(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{InitiatorDepth: 4}), newSide(t, dev, uverbs.QPConfig{ResponderResources: uverbs.None})
	connect(t, a.qp, b.qp, nil)
	for _, op := range []work.Op{work.Read, work.CompareSwap, work.FetchAdd} {
		wantError(t, a.post(work.Send{Op: op, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0)}), uverbs.ErrInvalid, "peer serves no reads")
		wantError(t, b.post(work.Send{Op: op, SGL: b.sgl(0, 8), Remote: a.mr.Remote(0)}), uverbs.ErrInvalid, "QPConfig.InitiatorDepth")
	}
}

func TestConnectUsesTheSmallerMTU(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{MTU: 512})
	connect(t, a.qp, b.qp, nil)
	if x, y := Must(a.qp.Query()).PathMTU, Must(b.qp.Query()).PathMTU; x != 512 || y != 512 {
		t.Errorf("the path MTUs are %d and %d, want 512", x, y)
	}
	exchange(a, b, 1, 20000)
}

func TestThePortsMTUFollowsItsLink(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	if onMLX5() {
		rdmatest.Run(t, "ip", "link", "set", end.Link, "mtu", "1500")
		t.Cleanup(func() { rdmatest.Run(t, "ip", "link", "set", end.Link, "mtu", "9000") })
	} else {
		end.Device = "small"
		addDevice(t, end.Device, "1500", "203.0.113.1/24")
	}
	small := open(t, end.Device)
	if got := Must(newSide(t, small, uverbs.QPConfig{}).qp.Endpoint()).MTU; got != 1024 {
		t.Errorf("a port on a link of 1500 offers an MTU of %d", got)
	}
	wantLimit(t, ErrOf(newSide(t, small, uverbs.QPConfig{MTU: 2048}).qp.Endpoint()), "MTU", 2048, 1024)
}

func TestConnectOptionsReadBack(t *testing.T) {
	rdmatest.NeedRC(t)
	dev := openSubject(t)
	source := Must(dev.GID(1, 0))
	if onRoCE() {
		source = Must(dev.SelectGID(uverbs.GIDQuery{Addr: rdmatest.Device().Addr6}))
	}
	config := uverbs.QPConfig{Source: source, InitiatorDepth: 16}
	a, b := newSide(t, dev, config), newSide(t, dev, config)
	// The peer is like a C program, which tells neither its MTU nor its depths, nor that it needs no GRH.
	peer := Must(b.qp.Endpoint())
	peer.MTU, peer.Depths, peer.HasDepths, peer.GRHOptional = 0, negotiation.Offer{}, false, false
	Check(t, a.qp.Connect(peer, &uverbs.ConnectConfig{
		MinRNRTimer: time.Millisecond, ACKTimeout: time.Second, Retries: 3, RNRRetries: uverbs.None,
		TrafficClass: 0x68, FlowLabel: 0xabcde, PeerMTU: 2048, PeerDepths: &negotiation.Offer{InitiatorDepth: 2, ResponderResources: 4},
	}))
	want := uverbs.QPAttr{
		State: uverbs.StateRTS, CurrentState: uverbs.StateRTS, Port: 1, PathMTU: 2048, DestQP: b.qp.Number(),
		Address: uverbs.Address{GID: source.Addr, LID: peer.LID, Port: 1, Source: source, TrafficClass: 0x68, FlowLabel: 0xabcde, HopLimit: 64},
		RecvPSN: peer.PSN, SendPSN: Must(a.qp.Endpoint()).PSN, InitiatorDepth: 4, ResponderResources: 2,
		MinRNRTimer: 1280 * time.Microsecond, ACKTimeout: 4096 << 18, Retries: 3,
	}
	if diff := cmp.Diff(want, Must(a.qp.Query()), compareAddr, cmpopts.IgnoreFields(want, "Access")); diff != "" {
		t.Error(diff)
	}
	peer = Must(a.qp.Endpoint())
	peer.MTU, peer.HasDepths, peer.GRHOptional = 0, false, false
	Check(t, b.qp.Connect(peer, nil))
	if got := Must(b.qp.Query()); got.PathMTU != 1024 || got.InitiatorDepth != 1 || got.ResponderResources != 1 {
		t.Errorf("with nothing known of the peer, got %+v", got)
	}
	exchange(a, b, 1, 100)
}

func TestConnectTakesTheGIDThatRoutesToThePeer(t *testing.T) {
	own := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	dev := openSubject(t)
	client, server := newSide(t, dev, uverbs.QPConfig{Source: Must(dev.SelectGID(uverbs.GIDQuery{Peer: own.Addr6}))}), newSide(t, dev, uverbs.QPConfig{})
	wantLimit(t, server.qp.Connect(uverbs.Endpoint{GID: own.Addr}, &uverbs.ConnectConfig{Retries: 8}), "Retries", 8, 7)
	connect(t, server.qp, client.qp, nil)
	if got := server.qp.Config().Source.Addr; got != own.Addr6 {
		t.Errorf("the server sends from %s", got)
	}
	exchange(client, server, 1, 100)
}

func TestAnEndpointInTheWrongNetworkIsRefusedAndMended(t *testing.T) {
	near, far := rdmatest.NeedPair(t, rdmatest.MLX5RoCE)
	addAddress := func(end rdmatest.End, prefix string) uverbs.GID {
		rdmatest.Run(t, "ip", "addr", "add", prefix, "dev", end.Link)
		t.Cleanup(func() { rdmatest.Run(t, "ip", "addr", "delete", prefix, "dev", end.Link) })
		var gid uverbs.GID
		dev := open(t, end.Device)
		eventually(t, "there is a GID", func() bool {
			gid, _ = dev.SelectGID(uverbs.GIDQuery{Addr: netip.MustParsePrefix(prefix).Addr()})
			return gid.Type == uverbs.GIDRoCEv2
		})
		return gid
	}
	right := addAddress(near, "10.77.0.1/24")
	dev := open(t, near.Device)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, open(t, far.Device), uverbs.QPConfig{Source: addAddress(far, "10.77.0.2/24")})
	if offered := Must(a.qp.Endpoint()).GID; offered != near.Addr {
		t.Fatalf("the first endpoint has %s", offered)
	}
	for range 2 { // The peer has the old one until a new one is taken.
		wantError(t, a.qp.Connect(Must(b.qp.Endpoint()), nil), uverbs.ErrNoGID, near.Addr.String(), "leaves from 10.77.0.1", "new Endpoint")
	}
	if offered := Must(a.qp.Endpoint()).GID; offered != right.Addr {
		t.Fatalf("the second endpoint has %s", offered)
	}
	connect(t, a.qp, b.qp, nil)
	exchange(a, b, 1, 100)

	// A second address in the peer's own network is no reason to refuse.
	same, err := ifaddr.SameNetwork(right.Addr, b.qp.Config().Source.Addr)
	if !same || err != nil {
		t.Errorf("two addresses of one prefix are in different networks (%v)", err)
	}
}

func TestConnectErrors(t *testing.T) {
	rdmatest.NeedRC(t)
	s := newSide(t, openSubject(t), uverbs.QPConfig{})
	good := Must(s.qp.Endpoint())
	with := func(change func(*uverbs.Endpoint)) error {
		e := good
		change(&e)
		return s.qp.Connect(e, nil)
	}
	if own := rdmatest.Device(); onRoCE() {
		wantError(t, with(func(e *uverbs.Endpoint) { e.GID = netip.Addr{} }), uverbs.ErrInvalid, "by GID")
		wantError(t, with(func(e *uverbs.Endpoint) { e.GID = own.Addr6 }), uverbs.ErrNoGID, own.Addr.String(), own.Addr6.String(), "IP versions")
	} else {
		wantError(t, with(func(e *uverbs.Endpoint) { e.LID = 0 }), uverbs.ErrInvalid, "LID")
	}
	wantError(t, with(func(e *uverbs.Endpoint) { e.Transport = uverbs.UC }), uverbs.ErrInvalid, "peer is UC")
	wantLimit(t, with(func(e *uverbs.Endpoint) { e.QP = 1 << 24 }), "QP", 1<<24, 1<<24-1)
	wantLimit(t, s.qp.Connect(good, &uverbs.ConnectConfig{Retries: 8}), "Retries", 8, 7)
	wantLimit(t, s.qp.Connect(good, &uverbs.ConnectConfig{FlowLabel: 1 << 20}), "FlowLabel", 1<<20, 1<<20-1)
	wantError(t, s.qp.Connect(good, &uverbs.ConnectConfig{MinRNRTimer: time.Second}), uverbs.ErrInvalid, "MinRNRTimer", "655.36ms")
	wantError(t, s.qp.Activate(), uverbs.ErrInvalid, "Connect")
	Check(t, s.qp.Connect(good, nil)) // Every failure left it in INIT.
	wantError(t, s.qp.Connect(good, nil), uverbs.ErrState, "RTS")
}

func TestModifyExplains(t *testing.T) {
	rdmatest.NeedRC(t)
	s := newSide(t, openSubject(t), uverbs.QPConfig{})
	rtr := uverbs.QPAttr{State: uverbs.StateRTR, Address: s.address(), PathMTU: 1024, DestQP: s.qp.Number()}
	const mask = uverbs.AttrState | uverbs.AttrAddress | uverbs.AttrPathMTU | uverbs.AttrDestQP | uverbs.AttrRecvPSN |
		uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer

	err := s.qp.Modify(rtr, mask&^uverbs.AttrRecvPSN|uverbs.AttrQKey)
	wantError(t, err, syscall.EINVAL, "INIT to RTR", "needs RecvPSN", "does not allow QKey")
	wantError(t, s.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), uverbs.ErrState, "from INIT to RTS")
	wantError(t, s.qp.Modify(rtr, mask|1<<25), uverbs.ErrInvalid, "bit 25")
	if onRoCE() {
		wantError(t, s.qp.Modify(rtr, mask|uverbs.AttrAltPath), errors.ErrUnsupported, "only InfiniBand")
	}
	tooDeep := rtr
	tooDeep.ResponderResources = 200 // Soft-RoCE would take this, and wrap it to 0.
	wantLimit(t, s.qp.Modify(tooDeep, mask), "ResponderResources", 200, byDevice(128, 16, 0))
	Check(t, s.qp.Modify(rtr, mask))
}

// The explanations come from a table of our own, which must agree with the kernel's.
func TestModifyRulesAgreeWithTheKernel(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.Slow(t)
	dev := openSubject(t)
	pd, cq := Must(dev.NewPD()), Must(dev.NewCQ(uverbs.CQConfig{}))
	address := newSide(t, dev, uverbs.QPConfig{}).address()
	address.Source = Must(dev.SelectGID(uverbs.GIDQuery{}))
	for _, transport := range dev.Transports() {
		qp := Must(pd.NewQP(uverbs.QPConfig{Transport: transport, SendCQ: cq}))
		modify := func(to uverbs.QPState, mask uverbs.QPAttrMask) error {
			now := Must(qp.Query()).State
			return qp.Modify(uverbs.QPAttr{State: to, CurrentState: now, Port: 1, Address: address, PathMTU: 1024, DestQP: 99}, mask)
		}
		path := []uverbs.QPState{uverbs.StateReset, uverbs.StateInit, uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS, uverbs.StateRTS, uverbs.StateError}
		for step := 1; step < len(path); step++ {
			from, to, moved := path[step-1], path[step], true
			for bit := uverbs.AttrCurrentState; bit <= uverbs.AttrDestQP; bit <<= 1 {
				if bit == uverbs.AttrMigrationState<<1 || bit == uverbs.AttrAltPath {
					continue // One is no attribute, and RoCE lacks the other.
				}
				if moved || Must(qp.Query()).State != from {
					Check(t, modify(uverbs.StateReset, uverbs.AttrState))
					for i := 1; i < step; i++ {
						Check(t, modify(path[i], uverbs.NeededAttrs(transport, path[i-1], path[i])))
					}
				}
				mask := uverbs.NeededAttrs(transport, from, to) ^ bit
				err, predicted := modify(to, mask), uverbs.CheckTransition(transport, from, to, mask)
				if moved = err == nil; moved != (predicted == nil) || err != nil && !errors.Is(err, uverbs.ErrInvalid) {
					t.Errorf("%s, %s to %s with %s: the kernel said %v, and the table %v", transport, from, to, mask, err, predicted)
				}
			}
		}
	}
}

func TestReconnectAfterReset(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 3, RecvDepth: 3}, nil)
	for round := range uint64(5) {
		exchange(a, b, round, 100)
		for _, s := range []*side{a, b} {
			s.recv(99, 0, 1)
			if round%2 == 0 {
				Must(s.qp.Drain(s.ctx))
			}
			Check(t, s.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
			Check(t, s.qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrAccess))
		}
		connect(t, a.qp, b.qp, nil)
	}
}

func TestAcrossALink(t *testing.T) {
	x, y := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5, rdmatest.MLX5RoCE)
	rdmatest.Slow(t)
	a, b := newSide(t, open(t, x.Device), uverbs.QPConfig{InitiatorDepth: 2}), newSide(t, open(t, y.Device), uverbs.QPConfig{})
	connect(t, a.qp, b.qp, nil)
	exchange(a, b, 1, 100000)
	want := b.fill(2, 0, 100000)
	a.do(work.Send{Op: work.Read, SGL: a.sgl(0, 100000), Remote: b.mr.Remote(0)}, work.KindRead)
	a.wantBytes(0, want)

	wantError(t, ErrOf(a.pd.NewQP(uverbs.QPConfig{SendCQ: b.cq})), uverbs.ErrInvalid, "another Device", y.Device)
	if !onRoCE() {
		return
	}
	// Nobody answers ARP for this address.
	absent := uverbs.Endpoint{GID: netip.MustParseAddr("198.51.100.77")}
	for _, err := range []error{ErrOf(a.pd.NewAH(absent.Address())), newSide(t, a.dev, uverbs.QPConfig{}).qp.Connect(absent, nil)} {
		wantError(t, err, nil, "198.51.100.77", "did not resolve", x.Addr.String())
	}
}

// The peer takes a request from before the PSN that it expects for a repeat, as the protocol says.
func TestAWrongPSNLosesWritesInSilence(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // The emulated fabric has no packets, and so no repeats.
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{})
	stale := Must(a.qp.Endpoint())
	for stale.PSN < 3<<22 { // Soft-RoCE's answer names the last PSN of all, which must seem a later one.
		a = newSide(t, dev, uverbs.QPConfig{})
		stale = Must(a.qp.Endpoint())
	}
	stale.PSN = 5
	Check(t, a.qp.Connect(Must(b.qp.Endpoint()), nil))
	Check(t, b.qp.Connect(stale, nil))
	a.fill(1, 0, 32)
	before := b.fill(2, 0, 32)
	a.do(work.Send{Op: work.Write, SGL: a.sgl(0, 32), Remote: b.mr.Remote(0)}, work.KindWrite)
	b.wantBytes(0, before)
}
