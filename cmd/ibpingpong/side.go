package main

import (
	"fmt"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// A lone QP signals one send in signalEvery. Its queue leaves room for late acknowledgements.
	signalEvery = 16
	sendDepth   = 4 * signalEvery
)

// A side is one end's RDMA objects.
type side struct {
	*options
	peer.End
	cq    *uverbs.CQ
	inbox *inbox
	// outbox is what a client sends.
	outbox *uverbs.MR
	// maxInline is what the QPs were granted.
	maxInline int
	// sent and received count messages. The peer may send more than it was asked to.
	sent, received int
	// These have an entry for each QP.
	local, remote []address
	states        []qpState
}

// A qpState is the sending side of one QP, which has at most one message on its way at a time.
type qpState struct {
	uverbs.Sender
	// unacknowledged counts the signalled sends that have not completed.
	unacknowledged int
	// held is a message that waits for one of those to complete, and heldAt is its SGE.
	held   []byte
	heldAt work.SGE
}

// newSide returns a side that has no device yet.
func newSide(o *options) *side {
	s := &side{options: o}
	s.Choice, s.Build = o.choice(), s.build
	return s
}

// build makes the queues and the memory, and posts the receives.
func (s *side) build() (err error) {
	if err := s.checkSizes(); err != nil {
		return err
	}
	if s.cq, err = s.Dev.NewCQ(uverbs.CQConfig{Depth: s.rxDepth + s.qps*sendDepth, Timestamps: s.stamps}); err != nil {
		return fmt.Errorf("with -r %d: %w", s.rxDepth, err)
	}
	// Memory comes before the QPs, so that it outlasts them if the process is killed.
	if s.outbox, err = s.PD.Alloc(s.size, uverbs.MRConfig{}); err != nil {
		return err
	}
	if s.inbox, err = newInbox(s.options, s.PD); err != nil {
		return err
	}
	config, err := s.qpConfig()
	if err != nil {
		return err
	}
	for range s.qps {
		if err := s.addQP(config); err != nil {
			return err
		}
	}
	s.maxInline = s.QPs[0].Config().MaxInline
	if s.inline == 0 {
		s.maxInline = 0 // A device may grant some that was not asked for.
	}
	post := s.QPs[0].PostRecv
	if config.SRQ != nil {
		post = config.SRQ.PostRecv
	}
	return s.inbox.open(post, s.rxDepth)
}

// checkDevice says why a device cannot do what the flags ask.
func (o *options) checkDevice(dev *uverbs.Device, gid uverbs.GID) error {
	err := peer.CheckTransport(dev, gid, o.transport, "--transport", transports, o.cm)
	if err == nil && o.stamps && dev.Attr().ClockHz == 0 {
		return fmt.Errorf("%s does not stamp its completions; leave out -t", dev)
	}
	return err
}

func (s *side) checkSizes() error {
	p := &s.Port
	switch {
	case p.State != uverbs.PortActive:
		// Choosing a GID fails then, and says how to bring the port up.
		_, err := s.Dev.SelectGID(uverbs.GIDQuery{Port: s.GID.Port})
		return err
	case s.transport == uverbs.UD && s.size > int(p.ActiveMTU):
		return fmt.Errorf("a datagram of %d bytes does not fit the MTU of %s port %d; use -s %d or less", s.size, s.Dev, s.GID.Port, p.ActiveMTU)
	case !s.datagrams() && s.mtu > p.ActiveMTU:
		return fmt.Errorf("-m %d is above the MTU of %s port %d; use -m %d or less", s.mtu, s.Dev, s.GID.Port, p.ActiveMTU)
	case s.size > p.MaxMessageSize:
		return fmt.Errorf("%s cannot carry a message of %d bytes; use -s %d or less", s.Dev, s.size, p.MaxMessageSize)
	}
	return nil
}

func (s *side) qpConfig() (config uverbs.QPConfig, err error) {
	config = uverbs.QPConfig{Transport: s.transport, SendCQ: s.cq, SendDepth: sendDepth, Source: s.GID}
	if s.datagrams() {
		config.QKey = peer.QKey
	} else {
		config.MTU = s.mtu
	}
	if !s.srq {
		config.RecvDepth = s.rxDepth
	} else if config.SRQ, err = s.PD.NewSRQ(uverbs.SRQConfig{Depth: s.rxDepth}); err != nil {
		return config, err
	}
	if s.inline != automatic {
		config.MaxInline = s.inline
		return config, nil
	}
	limits, err := s.Dev.QPLimits(config)
	if s.size <= limits.MaxInline {
		config.MaxInline = s.size
	}
	return config, err
}

func (s *side) addQP(config uverbs.QPConfig) error {
	qp, err := s.NewQP(config)
	if err != nil {
		return err
	}
	s.states = append(s.states, qpState{Sender: qp.To(work.Dest{})})
	if s.cm { // The connection manager will choose the rest.
		s.local = append(s.local, address{LID: s.Port.LID, QP: qp.Number()})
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
	s.local = append(s.local, a)
	return nil
}

func (s *side) needsGID() bool {
	return s.Port.LinkLayer != uverbs.InfiniBand || s.Port.NeedsGRH
}

// connect connects each QP to the peer's QP of the same index.
func (s *side) connect(remote []address) error {
	s.remote = remote
	for i, a := range remote {
		if !a.GID.IsValid() && s.needsGID() {
			return fmt.Errorf("the peer sent no GID, and %s cannot reach it without one; run the peer with -g", s.Dev)
		}
		endpoint := uverbs.Endpoint{Transport: s.transport, QP: a.QP, PSN: a.PSN, GID: a.GID, LID: a.LID}
		if s.datagrams() {
			endpoint.QKey = peer.QKey
		}
		to, err := peer.Connect(s.QPs[i], endpoint, uverbs.ConnectConfig{Retries: peer.Retries, ServiceLevel: s.serviceLevel, PeerMTU: s.mtu})
		if err != nil {
			return err
		}
		s.states[i].Sender = s.QPs[i].To(to)
	}
	return nil
}
