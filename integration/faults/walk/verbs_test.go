//go:build linux

package walk

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"syscall"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var verbsSteps = []step{
	{2, func(w *walker) { w.open() }, "uverbs.Open"},
	{3, func(w *walker) { w.newPD() }, "NewPD"},
	{6, func(w *walker) { w.newCQ(w.device()) }, "NewCQ"},
	{8, func(w *walker) { w.newMR(w.domain()) }, "Alloc Register"},
	{4, func(w *walker) { w.newMW(w.domain()) }, "NewMW"},
	{4, func(w *walker) { w.newSRQ(w.domain()) }, "NewSRQ"},
	{4, func(w *walker) { w.newAH(w.domain()) }, "NewAH"},
	{10, func(w *walker) { w.newQP(w.domain(), nil) }, "NewQP"},
	{6, func(w *walker) { w.readyQP(nil) }, "QP.Connect Activate QP.Endpoint"},
	{4, (*walker).queryDevice, "Device.Port GID GIDs SelectGID IPAddrs QPLimits Diagnose"},
	{3, (*walker).nextEvent, "Device.NextEvent"},
	{2, (*walker).registerDMABuf, "RegisterDMABuf"},
	{4, (*walker).reregister, "Reregister"},
	{4, (*walker).resize, "Resize"},
	{4, (*walker).limit, "SRQ.Limit SetLimit"},
	{10, (*walker).modify, "Modify Query"},
	{4, (*walker).attach, "Attach Detach"},
	{3, (*walker).getters, "String Name Attr Transports Supports Done Err Device Depth Vector Number PD Config Negotiation ReadDepths Bytes AH.Address"},
	{1, func(w *walker) {
		if w.chance(2) { // It undoes much.
			closeOne(w, "uverbs.Device.Close", &w.devs, (*uverbs.Device).Close)
		}
	}, "Device.Close"},
	{4, func(w *walker) { closeOne(w, "uverbs.PD.Close", &w.pds, (*uverbs.PD).Close) }, "PD.Close"},
	{5, func(w *walker) { closeOne(w, "uverbs.CQ.Close", &w.cqs, (*uverbs.CQ).Close) }, "CQ.Close"},
	{4, func(w *walker) { closeOne(w, "uverbs.MR.Close", &w.mrs, (*uverbs.MR).Close) }, "MR.Close"},
	{3, func(w *walker) { closeOne(w, "uverbs.MW.Close", &w.mws, (*uverbs.MW).Close) }, "MW.Close"},
	{3, func(w *walker) { closeOne(w, "uverbs.AH.Close", &w.ahs, (*uverbs.AH).Close) }, "AH.Close"},
	{4, func(w *walker) { closeOne(w, "uverbs.SRQ.Close", &w.srqs, (*uverbs.SRQ).Close) }, "SRQ.Close"},
	{10, func(w *walker) { closeOne(w, "uverbs.QP.Close", &w.qps, (*uverbs.QP).Close) }, "QP.Close"},
}

const (
	regionSize = 32 << 10
	dmabufSize = 4096
	roomyDepth = 512
	qkey       = rdmacm.DatagramQKey
)

// These say where the walk is. The fake adapters are walked outside any guest.
var (
	own        = rdmatest.Device()
	onSoftRoCE = rdmatest.On(rdmatest.SoftRoCE)
	onRoCE     = rdmatest.On(rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	onEFA      = rdmatest.On(rdmatest.EFA)
)

// The device's own addresses, one beside them that nothing has, and one that has no route. An EFA has none.
var (
	ownIPv4, ownIPv6 = cmp.Or(own.Addr, unrouted), cmp.Or(own.Addr6, netip.MustParseAddr("2001:db8::1"))
	vacant           = netip.AddrFrom4([4]byte(append(ownIPv4.AsSlice()[:3], 77)))
	unrouted         = netip.MustParseAddr("198.18.0.1")
)

// keep adds an object if its call succeeded, and otherwise returns nil.
func keep[T any](w *walker, call string, p *pool[T], it *item[T], err error) *item[T] {
	if (it.v == nil) == (err == nil) {
		w.fail("%s returned %v and %v", call, it.v, err)
	}
	if !w.did(call, err) {
		return nil
	}
	if it.pd != nil {
		it.dev = it.pd.dev
	}
	if it.dev != nil {
		it.parent = &it.dev.lifetime
	}
	return p.add(it)
}

func in[T any](pd *domain, v *T) *item[T] { return &item[T]{v: v, facts: facts{pd: pd}} }

func of[T any](pd *domain) func(*item[T]) bool { return func(it *item[T]) bool { return it.pd == pd } }

func (w *walker) device() *device { return w.devs.pick(w, nil, (*walker).open) }
func (w *walker) domain() *domain { return w.pds.pick(w, nil, (*walker).newPD) }
func (w *walker) anyQP() *queuePair {
	return w.qps.pick(w, nil, func(w *walker) *queuePair { return w.newQP(w.domain(), nil) })
}

func (w *walker) open() *device {
	name := oneOf(w, w.devices...)
	if w.real {
		name = orBad(w, "name", name, "absent", "../"+own.Device, own.Device+"\x00")
	}
	dev, err := uverbs.Open(name)
	return keep(w, "uverbs.Open", &w.devs, &device{v: dev}, err)
}

func (w *walker) newPD() *domain {
	dev := w.device()
	pd, err := dev.v.NewPD()
	return keep(w, "uverbs.Device.NewPD", &w.pds, &domain{v: pd, facts: facts{dev: dev}}, err)
}

func (w *walker) queueDepth() int {
	if !w.real || onEFA { // A fake device reports an overrun as a bug in the library, and an EFA does not report one.
		return w.number("Depth", 8*roomyDepth<<w.IntN(2))
	}
	if !w.smallCQs {
		return w.number("Depth", 2*roomyDepth<<w.IntN(2))
	}
	return w.number("Depth", mayBe(w, roomyDepth<<w.IntN(2), 0, 1, 2))
}

func (w *walker) newCQ(dev *device) *completionQueue {
	config := uverbs.CQConfig{
		Depth: w.queueDepth(), Vector: w.number("Vector", oneOf(w, 0, uverbs.None)), SolicitedOnly: mayBe(w, false, true),
		Spin: w.duration("Spin", oneOf(w, 0, 20*time.Microsecond)), Timestamps: mayBe(w, false, true),
	}
	cq, err := dev.v.NewCQ(config)
	it := &completionQueue{v: cq, facts: facts{dev: dev}}
	it.tainted.Store(config.Depth < roomyDepth)
	return keep(w, "uverbs.Device.NewCQ", &w.cqs, it, err)
}

func (w *walker) regionConfig(dev *uverbs.Device) uverbs.MRConfig {
	access := uverbs.RemoteRead | uverbs.RemoteWrite
	if dev.Attr().Atomicity != uverbs.AtomicNone {
		access |= uverbs.RemoteAtomic | uverbs.BindWindows
	}
	if dev.Supports(uverbs.RC, work.Flush) {
		access |= uverbs.RemoteFlush
	}
	access = mayBe(w, access, 0, uverbs.LocalRead, uverbs.RemoteRead, access|uverbs.RelaxedOrdering, uverbs.RemoteFlushPersistent)
	return uverbs.MRConfig{Access: orBad(w, "Access", access, 1<<31, math.MaxUint32), IOVA: orBad[uint64](w, "IOVA", 0, uverbs.ZeroIOVA-1)}
}

func (w *walker) newMR(pd *domain) *region {
	config := w.regionConfig(pd.v.Device())
	if w.chance(2) {
		config.Alignment = orBad(w, "Alignment", 0, 64)
		mr, err := pd.v.Register(orBad(w, "buffer", make([]byte, regionSize+64)[8*w.IntN(8):], nil, []byte{}), config)
		return keep(w, "uverbs.PD.Register", &w.mrs, in(pd, mr), err)
	}
	config.Alignment, config.HugePages = w.number("Alignment", orBad(w, "Alignment", oneOf(w, 0, 8), 3)), w.misuses() && w.chance(4)
	if config.IOVA == 0 {
		config.IOVA = oneOf(w, 0, 1<<50+w.lastID.Add(1)<<20+64)
	}
	if config.IOVA == 0 && onSoftRoCE && w.chance(2) { // An adapter gives a closed region's key to the next, so their addresses must differ.
		config.IOVA = uverbs.ZeroIOVA
	}
	mr, err := pd.v.Alloc(w.number("size", orBad(w, "size", regionSize, 0, uverbs.Max)), config)
	return keep(w, "uverbs.PD.Alloc", &w.mrs, in(pd, mr), err)
}

// A fake device takes any file for a dma-buf.
func (w *walker) registerDMABuf() {
	pd := w.domain()
	buf := uverbs.DMABuf{FD: w.number("FD", w.dmabuf), Offset: orBad(w, "Offset", 0, -1, uverbs.Max), Length: orBad(w, "Length", dmabufSize, 0, -1)}
	mr, err := pd.v.RegisterDMABuf(buf, uverbs.MRConfig{Access: orBad(w, "Access", uverbs.RemoteRead, uverbs.BindWindows)})
	if errors.Is(err, syscall.EINVAL) {
		w.fail("the kernel was left to refuse an Access: %v", err)
	}
	it := in(pd, mr)
	it.tainted.Store(true)
	keep(w, "uverbs.PD.RegisterDMABuf", &w.mrs, it, err)
}

func (w *walker) reregister() {
	mr := w.mrs.pick(w, nil, func(w *walker) *region { return w.newMR(w.domain()) })
	var pd *uverbs.PD
	if other := w.pds.find(w, nil); other != nil && w.chance(3) {
		pd = orBad(w, "PD", other.v, new(uverbs.PD))
	}
	buf := orBad(w, "buffer", oneOf(w, nil, nil, make([]byte, 4096)), []byte{})
	mr.tainted.Store(true)
	w.did("uverbs.MR.Reregister", mr.v.Reregister(pd, buf, w.regionConfig(mr.pdOrNil().Device())))
}

func (f *facts) pdOrNil() *uverbs.PD {
	if f.pd == nil {
		return nil
	}
	return f.pd.v
}

func (w *walker) newMW(pd *domain) *window {
	mw, err := pd.v.NewMW(orBad(w, "type", oneOf(w, uverbs.MWType1, uverbs.MWType2), 0, 3, 255))
	return keep(w, "uverbs.PD.NewMW", &w.mws, in(pd, mw), err)
}

func (w *walker) newSRQ(pd *domain) *sharedQueue {
	srq, err := pd.v.NewSRQ(uverbs.SRQConfig{Depth: w.number("Depth", oneOf(w, 0, 4, 16)), MaxSGE: w.number("MaxSGE", mayBe(w, 2, 0, uverbs.Max))})
	return keep(w, "uverbs.PD.NewSRQ", &w.srqs, in(pd, srq), err)
}

// ownAddress returns the address of a device's port, which is also every other device's.
func (w *walker) ownAddress(dev *uverbs.Device) uverbs.Address {
	if onRoCE {
		return uverbs.Address{GID: oneOf(w, ownIPv4, ownIPv6)}
	}
	port, _ := dev.Port(1) // If these fail, so will the call that uses the address.
	gid, _ := dev.GID(1, 0)
	return uverbs.Address{GID: gid.Addr, LID: port.LID, Source: gid}
}

func (w *walker) address(dev *uverbs.Device) uverbs.Address {
	a := w.ownAddress(dev)
	a.Port, a.FlowLabel = w.number("Port", w.IntN(2)), orBad[uint32](w, "FlowLabel", 0, 1<<20)
	a.Source = mayBe(w, a.Source, uverbs.GID{Port: 1, Index: w.IntN(4)}, uverbs.GID{Index: 1}, uverbs.GID{Port: 1, Index: -1}, uverbs.GID{Port: 1, Addr: vacant})
	a.GID = mayBe(w, a.GID, netip.Addr{}, vacant, netip.IPv6Loopback(), netip.MustParseAddr("fe80::9%nowhere"))
	return a
}

func (w *walker) newAH(pd *domain) *addressHandle {
	ah, err := pd.v.NewAH(w.address(pd.v.Device()))
	return keep(w, "uverbs.PD.NewAH", &w.ahs, in(pd, ah), err)
}

func (w *walker) queueOn(dev *device) *completionQueue {
	cq := w.cqs.pick(w, func(cq *completionQueue) bool { return cq.dev == dev }, func(w *walker) *completionQueue {
		if dev == nil {
			return nil
		}
		return w.newCQ(dev)
	})
	if cq.dev != dev {
		w.mustFail = "another device's CQ"
	}
	return cq
}

func (w *walker) sizes(transport uverbs.Transport) uverbs.QPConfig {
	return uverbs.QPConfig{
		Transport: orBad(w, "Transport", transport, 9, 255),
		SendDepth: w.number("SendDepth", oneOf(w, 0, 4, 16)), RecvDepth: w.number("RecvDepth", oneOf(w, 0, 4, 16)),
		MaxSendSGE: w.number("MaxSendSGE", mayBe(w, 2, 0, uverbs.Max)), MaxRecvSGE: w.number("MaxRecvSGE", mayBe(w, 2, 0, uverbs.Max)),
		MaxInline: w.number("MaxInline", mayBe(w, maxInline, 0, 60000, uverbs.Max)),
	}
}

// newQP makes a QP of any transport, if none is given.
func (w *walker) newQP(pd *domain, transport *uverbs.Transport) *queuePair {
	if transport == nil {
		offered := append(pd.v.Device().Transports(), uverbs.RC)
		transport = &offered[w.IntN(len(offered))]
	}
	it := in[uverbs.QP](pd, nil)
	c := w.sizes(*transport)
	it.transport, it.sendCQ = c.Transport, w.queueOn(pd.dev)
	c.SendCQ, it.recvCQ = it.sendCQ.v, it.sendCQ
	if w.chance(3) {
		if other := w.careful().queueOn(pd.dev); other.v != nil {
			c.RecvCQ, it.recvCQ = other.v, other
		}
	}
	if srq := w.srqs.find(w, mayBe(w, of[uverbs.SRQ](pd), nil)); srq != nil && w.mustFail == "" && w.chance(3) {
		c.SRQ, c.RecvDepth, c.MaxRecvSGE, it.srq = orBad(w, "SRQ", srq.v, new(uverbs.SRQ)), orBad(w, "RecvDepth", 0, 1), 0, srq
	}
	if c.SRQ != nil || w.chance(2) {
		c.Tag = w.lastID.Add(1)
	}
	if c.Transport == uverbs.RC {
		c.InitiatorDepth = orBad(w, "InitiatorDepth", mayBe(w, 4, 0, uverbs.Max), -2)
		c.ResponderResources = orBad(w, "ResponderResources", mayBe(w, 0, 1, uverbs.None, 1<<32), -2)
	}
	c.Port, c.PKeyIndex, c.QKey = w.number("Port", w.IntN(2)), w.number("PKeyIndex", 0), mayBe(w, qkey, 7, 1<<31)
	c.MTU = orBad(w, "MTU", oneOf[uverbs.MTU](w, 0, 0, 1024), 1000, -1, 1<<32+1024)
	var err error
	it.v, err = pd.v.NewQP(c)
	return keep(w, "uverbs.PD.NewQP", &w.qps, it, err)
}

// freshQP claims a QP that nobody has connected.
func (w *walker) freshQP(transport *uverbs.Transport) *queuePair {
	return w.qps.pick(w, func(qp *queuePair) bool {
		return (transport == nil || qp.transport == *transport) && !qp.tainted.Load() && !qp.claimed.Swap(true)
	}, func(w *walker) *queuePair {
		qp := w.newQP(w.domain(), transport)
		if qp != nil {
			qp.claimed.Store(true)
		}
		return qp
	})
}

func (f *facts) datagram() bool { return f.transport == uverbs.UD || f.transport == uverbs.SRD }

// readyQP activates a QP, or connects two.
func (w *walker) readyQP(transport *uverbs.Transport) *queuePair {
	a := w.freshQP(transport)
	if a.datagram() != w.misuses() {
		a.ready.Store(w.did("uverbs.QP.Activate", a.v.Activate()) || a.ready.Load())
		return a
	}
	first, err := a.v.Endpoint()
	w.did("uverbs.QP.Endpoint", err)
	b := w.freshQP(&a.transport)
	second, err := b.v.Endpoint()
	w.did("uverbs.QP.Endpoint", err)
	w.connect(a, b, second)
	w.connect(b, a, first)
	return a
}

func (w *walker) connect(qp, peer *queuePair, e uverbs.Endpoint) {
	if w.misuses() {
		e.PSN = 5
		peer.wrongPSN.Store(true)
	}
	e.QP, e.PSN = orBad(w, "QP", e.QP, 1<<24), orBad(w, "PSN", e.PSN, 1<<24)
	e.HasDepths, e.GID = mayBe(w, true, false), mayBe(w, e.GID, netip.Addr{}, vacant, ownIPv6)
	config := mayBe(w, &uverbs.ConnectConfig{MinRNRTimer: 50 * time.Millisecond}, nil, &uverbs.ConnectConfig{RNRRetries: uverbs.None, PeerDepths: &negotiation.Offer{}})
	if config != nil {
		config.Retries, config.ACKTimeout = w.number("Retries", 0), w.duration("ACKTimeout", 0)
		config.PeerMTU = orBad[uverbs.MTU](w, "PeerMTU", 0, 3)
	}
	if w.did("uverbs.QP.Connect", qp.v.Connect(e, config)) {
		qp.peer.Store(peer)
		qp.ready.Store(true)
	}
}

func (w *walker) queryDevice() {
	dev := w.device().v
	mustFail := w.mustFail
	ask := func(method string, err error) {
		w.did("uverbs.Device."+method, err)
		w.mustFail = mustFail
	}
	ask("Port", ErrOf(dev.Port(w.number("port", 1))))
	ask("GID", ErrOf(dev.GID(w.number("port", 1), w.number("index", w.IntN(2)))))
	ask("GIDs", ErrOf(dev.GIDs(w.number("port", 1))))
	gid, err := dev.SelectGID(w.gidQuery())
	ask("SelectGID", err)
	ask("IPAddrs", ErrOf(dev.IPAddrs(orBad(w, "GID", mayBe(w, gid, uverbs.GID{Port: 1, Index: 200}), uverbs.GID{}, uverbs.GID{Port: 2}))))
	ask("QPLimits", ErrOf(dev.QPLimits(w.sizes(oneOf(w, uverbs.RC, uverbs.UD)))))
	if err := dev.Diagnose(mayBe(w, gid, uverbs.GID{}, uverbs.GID{Port: 2}), syscall.ETIMEDOUT); !errors.Is(err, syscall.ETIMEDOUT) {
		w.fail("Diagnose lost the error that it was given: %v", err)
	}
	w.counts.call("uverbs.Device.Diagnose", nil)
}

func (w *walker) gidQuery() uverbs.GIDQuery {
	return uverbs.GIDQuery{
		Port: w.number("Port", w.IntN(2)), Peer: mayBe(w, oneOf(w, netip.Addr{}, vacant), ownIPv6.WithZone("999"), unrouted),
		Addr: orBad(w, "Addr", netip.Addr{}, vacant), Interface: orBad(w, "Interface", "", "nowhere"),
	}
}

// nextEvent first has an SRQ's limit raise an event, if it can.
func (w *walker) nextEvent() {
	dev := w.device()
	if w.careless() {
		dev = w.device()
	} else if qp := w.qps.find(w, func(qp *queuePair) bool { return qp.srq != nil }); qp != nil {
		dev = qp.dev
		_ = qp.srq.v.SetLimit(qp.srq.v.Config().Depth) // These may be closed.
		if peer := qp.peer.Load(); peer != nil {
			w.careful().postSends(peer)
		}
	} else {
		dev = w.careful().overrun(dev)
	}
	ctx := w.context(context.Background())
	w.inBackgroundCounted(&w.watchers, func(w *walker) {
		e, err := dev.v.NextEvent(ctx)
		if w.tried("uverbs.Device.NextEvent", err) && e.String() == "" {
			w.fail("an event has no words: %#v", e)
		}
	})
}

// overrun flushes more receives than a CQ has room for, and returns the device.
func (w *walker) overrun(dev *device) *device {
	pd := w.pds.find(w, func(pd *domain) bool { return pd.dev == dev })
	if pd == nil || !w.real || onEFA {
		return dev
	}
	cq, err := dev.v.NewCQ(uverbs.CQConfig{Depth: 1})
	if err != nil {
		return dev
	}
	defer cq.Close()
	if qp, err := pd.v.NewQP(uverbs.QPConfig{SendCQ: cq}); err == nil {
		defer qp.Close()
		if _, err = qp.PostRecv(make([]work.Recv, 8)); err == nil {
			err = qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
		}
		for buf := make([]work.Completion, 1); err == nil && w.chance(2); {
			_, err = cq.Poll(buf)
		}
		time.Sleep(w.callTime())
	}
	return dev
}

func (w *walker) resize() {
	cq := w.cqs.pick(w, nil, func(w *walker) *completionQueue { return w.newCQ(w.device()) })
	depth := w.queueDepth()
	if depth < roomyDepth {
		cq.tainted.Store(true)
	}
	w.did("uverbs.CQ.Resize", cq.v.Resize(depth))
}

func (w *walker) limit() {
	srq := w.srqs.pick(w, nil, func(w *walker) *sharedQueue { return w.newSRQ(w.domain()) })
	if w.chance(2) {
		w.did("uverbs.SRQ.SetLimit", srq.v.SetLimit(w.number("limit", w.IntN(4))))
		return
	}
	_, err := srq.v.Limit()
	w.did("uverbs.SRQ.Limit", err)
}

// modify tries a usual change, or a random one.
func (w *walker) modify() {
	qp := w.anyQP()
	attr, err := qp.v.Query()
	if w.did("uverbs.QP.Query", err); w.chance(2) {
		return
	}
	mask := uverbs.AttrState
	attr.State = oneOf(w, uverbs.StateError, uverbs.StateReset, uverbs.StateSQD, uverbs.StateRTS, uverbs.StateInit, uverbs.StateRTR)
	if attr.State == uverbs.StateInit {
		attr.Port, mask = 1, mask|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrAccess
		if qp.datagram() {
			attr.QKey, mask = qkey, mask^(uverbs.AttrAccess|uverbs.AttrQKey)
		}
	}
	for w.misuses() {
		mask ^= 1 << w.IntN(23)
	}
	attr.State, attr.Port, attr.Retries = mayBe(w, attr.State, uverbs.StateSQE, 7, 255), mayBe(w, attr.Port, 0, -1, 257), mayBe(w, attr.Retries, -1, 256)
	attr.MinRNRTimer = mayBe(w, attr.MinRNRTimer, -1, time.Hour)
	if attr.State == uverbs.StateReset {
		qp.wasReset.Store(true)
	}
	if w.did("uverbs.QP.Modify", qp.v.Modify(attr, mask)) {
		qp.tainted.Store(true)
	}
}

var multicastGroups = []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("239.1.2.4")}

func (w *walker) datagramQP() *queuePair {
	return w.qps.pick(w, func(qp *queuePair) bool { return qp.transport == uverbs.UD }, func(w *walker) *queuePair { return w.readyQP(new(uverbs.UD)) })
}

func (w *walker) attach() {
	qp := w.datagramQP()
	g := uverbs.MulticastGroup{GID: orBad(w, "GID", oneOf(w, multicastGroups...), netip.Addr{}, ownIPv4)}
	if !onRoCE && g.GID.IsMulticast() {
		g = uverbs.MulticastGroup{GID: netip.MustParseAddr("ff12::1"), LID: 0xc001}
	}
	if !w.misuses() {
		w.did("uverbs.QP.Attach", qp.v.Attach(g))
	}
	if w.chance(2) {
		w.did("uverbs.QP.Detach", qp.v.Detach(g))
	}
}

func (w *walker) getters() {
	dev := w.device().v
	dev.Supports(uverbs.Transport(w.IntN(6)), work.Op(oneOf(w, w.IntN(16), 255)))
	w.tried("uverbs.Device.Supports", nil)
	for _, object := range []any{
		dev, w.pds.pick(w, nil, nil).v, w.cqs.pick(w, nil, nil).v, w.qps.pick(w, nil, nil).v,
		w.srqs.pick(w, nil, nil).v, w.mrs.pick(w, nil, nil).v, w.mws.pick(w, nil, nil).v, w.ahs.pick(w, nil, nil).v,
	} {
		w.callGetters(object)
	}
}
