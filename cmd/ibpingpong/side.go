package main

import (
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/reach"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	datagramKey work.QKey = 0x11111111 // ibv_ud_pingpong's

	// A lone QP signals one send in signalEvery. Its queue leaves room for late acknowledgements.
	signalEvery = 16
	sendDepth   = 4 * signalEvery
)

// A side is one end's RDMA objects.
type side struct {
	*options
	dev      *uverbs.Device
	gid      uverbs.GID
	portAttr uverbs.PortAttr
	pd       *uverbs.PD
	cq       *uverbs.CQ
	lanes    []lane
	inbox    *inbox
	// outbox is what a client sends.
	outbox *uverbs.MR
	// maxInline is what the QPs were granted.
	maxInline     int
	local, remote []address
}

// A lane is one QP, with at most one message on its way at a time.
type lane struct {
	qp *uverbs.QP
	to work.Dest
	// unacknowledged counts its signalled sends that have not completed.
	unacknowledged int
	// held is a message that waits for one of those, and lies at heldAt.
	held   []byte
	heldAt work.SGE
}

// openSide makes a side with its receives posted, on the device that leads to peer.
func openSide(o *options, peer netip.Addr) (*side, error) {
	dev, gid, err := o.choice().Open(peer)
	if err != nil {
		return nil, err
	}
	return newSide(o, dev, gid)
}

// newSide owns dev, even if it fails.
func newSide(o *options, dev *uverbs.Device, gid uverbs.GID) (*side, error) {
	s := &side{options: o, dev: dev, gid: gid}
	if err := s.build(); err != nil {
		_ = dev.Close() // The first error is the one to tell.
		return nil, err
	}
	return s, nil
}

func (s *side) Close() error { return s.dev.Close() }

func (s *side) build() (err error) {
	if s.portAttr, err = s.dev.Port(s.gid.Port); err != nil {
		return err
	}
	if err := s.checkSizes(); err != nil {
		return err
	}
	if s.pd, err = s.dev.NewPD(); err != nil {
		return err
	}
	if s.cq, err = s.dev.NewCQ(uverbs.CQConfig{Depth: s.rxDepth + s.qps*sendDepth, Timestamps: s.stamps}); err != nil {
		return fmt.Errorf("with -r %d: %w", s.rxDepth, err)
	}
	// Memory comes before the QPs, so that it outlasts them if the process is killed.
	if s.outbox, err = s.pd.Alloc(s.size, uverbs.MRConfig{}); err != nil {
		return err
	}
	if s.inbox, err = newInbox(s.options, s.pd); err != nil {
		return err
	}
	config, err := s.qpConfig()
	if err != nil {
		return err
	}
	for i := range s.qps {
		config.Tag = uint64(i)
		if err := s.addLane(config); err != nil {
			return err
		}
	}
	s.maxInline = s.lanes[0].qp.Config().MaxInline
	if s.inline == 0 {
		s.maxInline = 0 // A device may grant some that was not asked for.
	}
	post := s.lanes[0].qp.PostRecv
	if config.SRQ != nil {
		post = config.SRQ.PostRecv
	}
	return s.inbox.open(post, s.rxDepth)
}

// checkDevice says why a device cannot do what the flags ask.
func (o *options) checkDevice(dev *uverbs.Device, gid uverbs.GID) error {
	err := reach.CheckTransport(dev, gid, o.transport, "--transport", transports, o.cm)
	if err == nil && o.stamps && dev.Attr().ClockHz == 0 {
		return fmt.Errorf("%s does not stamp its completions; leave out -t", dev)
	}
	return err
}

func (s *side) checkSizes() error {
	p := &s.portAttr
	switch {
	case p.State != uverbs.PortActive:
		// Choosing a GID fails then, and says how to bring the port up.
		_, err := s.dev.SelectGID(uverbs.GIDQuery{Port: s.gid.Port})
		return err
	case s.transport == uverbs.UD && s.size > int(p.ActiveMTU):
		return fmt.Errorf("a datagram of %d bytes does not fit the MTU of %s port %d; use -s %d or less", s.size, s.dev, s.gid.Port, p.ActiveMTU)
	case !s.datagrams() && s.mtu > p.ActiveMTU:
		return fmt.Errorf("-m %d is above the MTU of %s port %d; use -m %d or less", s.mtu, s.dev, s.gid.Port, p.ActiveMTU)
	case s.size > p.MaxMessageSize:
		return fmt.Errorf("%s cannot carry a message of %d bytes; use -s %d or less", s.dev, s.size, p.MaxMessageSize)
	}
	return nil
}

func (s *side) qpConfig() (config uverbs.QPConfig, err error) {
	config = uverbs.QPConfig{Transport: s.transport, SendCQ: s.cq, SendDepth: sendDepth, Source: s.gid}
	if s.datagrams() {
		config.QKey = datagramKey
	} else {
		config.MTU = s.mtu
	}
	if !s.srq {
		config.RecvDepth = s.rxDepth
	} else if config.SRQ, err = s.pd.NewSRQ(uverbs.SRQConfig{Depth: s.rxDepth}); err != nil {
		return config, err
	}
	if s.inline != automatic {
		config.MaxInline = s.inline
		return config, nil
	}
	limits, err := s.dev.QPLimits(config)
	if s.size <= limits.MaxInline {
		config.MaxInline = s.size
	}
	return config, err
}

func (s *side) addLane(config uverbs.QPConfig) error {
	qp, err := s.pd.NewQP(config)
	if err != nil {
		return err
	}
	if s.cm { // The connection manager will settle the rest.
		s.lanes, s.local = append(s.lanes, lane{qp: qp}), append(s.local, address{LID: s.portAttr.LID, QP: qp.Number()})
		return nil
	}
	e, err := qp.Endpoint()
	if err != nil {
		return err
	}
	a := address{LID: e.LID, QP: e.QP, PSN: e.PSN}
	// A C peer that was given no -g cannot answer a GID, so none is offered where a LID will do.
	if s.gidIndex != automatic || s.needsGID() {
		a.GID = e.GID
	}
	s.lanes, s.local = append(s.lanes, lane{qp: qp}), append(s.local, a)
	return nil
}

func (s *side) needsGID() bool {
	return s.portAttr.LinkLayer != uverbs.InfiniBand || s.portAttr.NeedsGRH
}

// connect joins each lane to the peer's QP of the same index.
func (s *side) connect(remote []address) error {
	s.remote = remote
	for i, a := range remote {
		if !a.GID.IsValid() && s.needsGID() {
			return fmt.Errorf("the peer sent no GID, and %s cannot reach it without one; run the peer with -g", s.dev)
		}
		if err := s.connectLane(&s.lanes[i], a); err != nil {
			return err
		}
	}
	return nil
}

func (s *side) connectLane(l *lane, a address) error {
	if !s.datagrams() {
		peer := uverbs.Endpoint{Transport: s.transport, QP: a.QP, PSN: a.PSN, GID: a.GID, LID: a.LID}
		return l.qp.Connect(peer, &uverbs.ConnectConfig{Retries: reach.Retries, ServiceLevel: s.serviceLevel, PeerMTU: s.mtu})
	}
	ah, err := s.pd.NewAH(uverbs.Address{GID: a.GID, LID: a.LID, Source: s.gid, ServiceLevel: s.serviceLevel})
	if err != nil {
		return err
	}
	l.to = ah.Dest(a.QP, datagramKey)
	return l.qp.Activate()
}
