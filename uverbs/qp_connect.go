package uverbs

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/negotiation"
)

// ConnectConfig tunes a connection. The zero value suits most.
type ConnectConfig struct {
	// MinRNRTimer is how long the peer waits before sending again when no receive is posted here.
	// It is 0.64 ms if zero, and is rounded up to a value that can be encoded.
	MinRNRTimer time.Duration
	// ACKTimeout is how long this side waits before sending again. It is 537 ms if zero, for ever
	// if None, and is rounded up to 4.096 µs times a power of two.
	ACKTimeout time.Duration
	// Retries is how often this side sends again after ACKTimeout, from 1 to 7, or None. It is 6
	// if zero, because Soft-RoCE takes 7 to mean no limit (rxe_completer), and then never reports a lost peer.
	Retries int
	// RNRRetries is how often this side sends again when the peer has no receive, from 1 to 6.
	// Zero or 7 means no limit, and None means never.
	RNRRetries int

	// These are as in an Address. The first three are in the routing header, which packets
	// within an InfiniBand subnet usually go without; see Endpoint.GRHOptional.
	TrafficClass uint8
	FlowLabel    uint32
	HopLimit     uint8
	ServiceLevel uint8

	// PeerMTU is used if the peer's Endpoint has no MTU. It is 1024 if zero.
	PeerMTU MTU
	// PeerDepths is used if the peer's Endpoint has no depths. If it is nil, the peer is
	// taken to issue one read at a time and to serve one, as most C programs do.
	PeerDepths *negotiation.Offer
}

const (
	defaultACKTimeout = 500 * time.Millisecond
	defaultPeerMTU    = 1024
)

// setting resolves an option for which zero is the default and None is zero.
func setting[T int | time.Duration](value, usual T) T {
	if value == None {
		return 0
	}
	return cmp.Or(value, usual)
}

// Endpoint returns what a peer needs to connect to this QP, or to send datagrams to it. Before
// Connect the peer is not known, so without QPConfig.Source the GID is SelectGID's choice for the port.
// If Connect then finds the peer in another of the port's networks, the next Endpoint has the GID for that.
func (qp *QP) Endpoint() (e Endpoint, err error) {
	err = qp.control("describe", func() error {
		if qp.unroutedPeer.IsValid() && qp.state == StateInit {
			qp.local = Endpoint{}
		}
		if e, err = qp.endpoint(qp.unroutedPeer); err == nil {
			qp.unroutedPeer = netip.Addr{}
		}
		return err
	})
	return e, err
}

// endpoint chooses the QP's GID and MTU the first time, so that Connect uses what the peer was told.
// If the peer is known by then, the GID is the one that routes to it.
func (qp *QP) endpoint(peer netip.Addr) (Endpoint, error) {
	if qp.obj.dev.caps.IWARP {
		return Endpoint{}, errNeedsManager
	}
	if qp.local.HasDepths {
		qp.local.QKey = qp.qkey
		return qp.local, nil
	}
	d, c := qp.obj.dev, &qp.granted
	port, err := d.cachedLivePort(qp.port)
	if err != nil {
		return Endpoint{}, err
	}
	if err := bounded("MTU", int(c.MTU), int(port.ActiveMTU)); err != nil {
		return Endpoint{}, fmt.Errorf("%w, the active MTU of port %d", err, qp.port)
	}
	source, err := d.sourceGID(qp.port, c.Source, peer)
	if err != nil {
		return Endpoint{}, err
	}
	qp.lockPosts()
	qp.source = source
	qp.unlockPosts()
	qp.sourceGuessed = c.Source == GID{} && !peer.IsValid()
	qp.local = Endpoint{
		Transport: c.Transport, QP: qp.number, PSN: qp.psn, QKey: qp.qkey, GID: source.Addr, LID: port.LID,
		GRHOptional: grhOptional(port.NeedsGRH, source),
		MTU:         cmp.Or(c.MTU, port.ActiveMTU), Depths: qp.Negotiation().Request(), HasDepths: true,
	}
	return qp.local, nil
}

// Connect connects an RC or UC QP to its peer, which must do the same with this QP's Endpoint.
// The smaller MTU is used, and the read depths are negotiated. A nil config means the defaults.
//
// Connect does not contact the peer, except to resolve its address. A send fails if the peer has not
// connected before its retries run out. Pass the peer's latest Endpoint: with a wrong PSN, the peer's
// sends and writes may complete successfully and never arrive.
//
// If this QP's Endpoint was taken earlier and its GID is not in the peer's network, the error matches
// [ErrNoGID]. Send the peer a new Endpoint, and connect again. On iWARP, Connect and Endpoint give
// errors.ErrUnsupported: use package rdmacm.
func (qp *QP) Connect(peer Endpoint, config *ConnectConfig) error {
	return qp.control("connect", func() error { return qp.connect(peer, cmp.Or(config, &ConnectConfig{})) })
}

func (qp *QP) connect(peer Endpoint, o *ConnectConfig) error {
	d, transport := qp.obj.dev, qp.granted.Transport
	switch {
	case d.caps.IWARP:
		return errNeedsManager
	case qp.datagram:
		return errs.Invalid("a %s QP has no one peer; call Activate, and give each send a destination", transport)
	case qp.state != StateInit:
		return qp.errNotInit("connected")
	case peer.Transport != transport:
		return errs.Invalid("it is %s and the peer is %s", transport, peer.Transport)
	}
	if err := cmp.Or(peer.check(), o.PeerMTU.check("PeerMTU")); err != nil {
		return err
	}
	if !qp.local.HasDepths { // A GID that was chosen for this peer alone must not outlive a failure.
		defer func() {
			if qp.state == StateInit {
				qp.lockPosts()
				qp.local, qp.source = Endpoint{}, qp.granted.Source
				qp.unlockPosts()
			}
		}()
	}
	local, err := qp.endpoint(endpointGID(peer.GID))
	if err != nil {
		return err
	}
	if err := qp.checkGuessedSource(endpointGID(peer.GID)); err != nil {
		return err
	}
	if !peer.HasDepths {
		peer.Depths = *cmp.Or(o.PeerDepths, &negotiation.Offer{InitiatorDepth: 1, ResponderResources: 1})
	}
	agreed := negotiation.Exchange(local.Depths, peer.Depths)
	attr := QPAttr{
		Access: Access(agreed.Access()), DestQP: peer.QP, RecvPSN: peer.PSN, SendPSN: local.PSN,
		PathMTU: min(local.MTU, cmp.Or(peer.MTU, o.PeerMTU, defaultPeerMTU)),
		Address: Address{
			GID: peer.GID, LID: peer.LID, GRHOptional: peer.GRHOptional, Source: qp.source,
			TrafficClass: o.TrafficClass, FlowLabel: o.FlowLabel, HopLimit: o.HopLimit, ServiceLevel: o.ServiceLevel,
		},
		InitiatorDepth: int(agreed.MaxRdAtomic()), ResponderResources: int(agreed.MaxDestRdAtomic()),
		MinRNRTimer: cmp.Or(o.MinRNRTimer, ibtime.DefaultRNR), ACKTimeout: setting(o.ACKTimeout, defaultACKTimeout),
		Retries: setting(o.Retries, ibtime.DefaultRetries), RNRRetries: setting(o.RNRRetries, ibtime.MaxRetries),
	}
	if agreed.ResponderResources > 0 {
		attr.Access |= d.flushAccess()
	}
	if d.attr.Atomicity == AtomicNone { // mlx5 refuses the flag then.
		attr.Access &^= RemoteAtomic
	}
	// The second step's attributes are checked before the first, so that a bad option leaves the QP in INIT.
	for _, which := range []QPAttrMask{AttrACKTimeout, AttrRetries, AttrRNRRetries} {
		if err := attr.check(which, d, nil); err != nil {
			return err
		}
	}
	return qp.makeReady(&attr, AttrAccess, 0)
}

// checkGuessedSource fails if the peer was sent a GID that is not in the network that routes to the peer.
// The peer expects packets from that GID, so it is too late to use another.
func (qp *QP) checkGuessedSource(peer netip.Addr) error {
	offered := qp.source
	if !qp.sourceGuessed || offered.Type != GIDRoCEv2 || !peer.IsValid() || peer.Is4() != offered.Addr.Is4() || peer == offered.Addr {
		return nil
	}
	// If the route is missing or unknown, leave it to the kernel. A peer on this same port needs no route.
	routed, err := qp.obj.dev.gidFor(qp.port, peer)
	if err != nil || routed.Addr == offered.Addr || routed.Addr == peer {
		return nil
	}
	if same, err := ifaddr.SameNetwork(offered.Addr, routed.Addr); same || err != nil {
		return nil
	}
	qp.unroutedPeer = peer
	return errs.Explain(ErrNoGID, "its Endpoint was taken before the peer was known and has the GID %s, but the route to %s leaves from %s; "+
		"send the peer a new Endpoint, which will have that, and connect again, or set QPConfig.Source", offered.Addr, peer, routed.Addr)
}

// Activate lets a UD or SRD QP send and receive. If the device supports RNR retries, an SRD QP retries
// without limit while its peer has no receive posted. To set a limit, use Modify with AttrRNRRetries instead.
func (qp *QP) Activate() error {
	return qp.control("activate", func() error {
		switch {
		case !qp.datagram:
			return errs.Invalid("an %s QP is made ready by Connect", qp.granted.Transport)
		case qp.state != StateInit:
			return qp.errNotInit("activated")
		}
		return qp.activate(ibtime.MaxRetries)
	})
}

func (qp *QP) activate(rnrRetries int) error {
	if _, err := qp.obj.dev.cachedLivePort(qp.port); err != nil {
		return err
	}
	if qp.obj.dev.findTransport(qp.granted.Transport).RNRRetry {
		return qp.makeReady(&QPAttr{SendPSN: qp.psn, RNRRetries: rnrRetries}, 0, AttrRNRRetries)
	}
	return qp.makeReady(&QPAttr{SendPSN: qp.psn}, 0, 0)
}

// errNotInit is the error for a call that needs a QP in INIT. It queries the state, since the device may have changed it.
func (qp *QP) errNotInit(verb string) error {
	state, err := qp.kernelState()
	if err != nil {
		return err
	}
	return errs.Explain(ErrState, "it is in %s, and can be %s only from INIT%s", state, verb, state.advice())
}

// makeReady takes the QP from INIT to RTS, with each step's required attributes, plus toRTR and toRTS.
func (qp *QP) makeReady(attr *QPAttr, toRTR, toRTS QPAttrMask) error {
	has := qp.granted.Transport.attrs()
	attr.State = StateRTR
	if err := qp.modify(attr, AttrState|toRTR|has&rtrAttrs); err != nil {
		return err
	}
	attr.State = StateRTS
	return qp.modify(attr, AttrState|toRTS|has&rtsAttrs)
}
