package main

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// wordStride gives each QP's atomic word a cache line of its own.
	wordStride = 64
	// latencyInline is the most that a latency test sends inline unless told.
	latencyInline = 220
	// maxBatch is the most completions taken in one poll.
	maxBatch = 256
)

// A side is one end's RDMA objects, and its place in the traffic.
type side struct {
	*options
	peer.End
	cq     *uverbs.CQ
	states []qpState
	// source is what this end's requests name, and target what the peer's reach. Either is nil if
	// the test has no use for it. All the QPs share them.
	source, target *uverbs.MR
	remote         work.Remote
	maxInline      int
	// signalAll is set where a completion cannot stand for the requests before it.
	signalAll bool
	traffic
}

// A qpState is one QP, with its counts for the present size.
type qpState struct {
	qp *uverbs.QP
	// to is the peer, on SRD.
	to                work.Dest
	posted, completed int64
	// limit is how many requests it is to post.
	limit int64
	// unsignaled counts the requests since the last that asked for a completion.
	unsignaled int
	// usedRecvs counts the receives that have been used and not replaced.
	usedRecvs int
	// credits is how many the client may spend, or how many the server has yet to grant.
	credits int
}

// newSide returns a side that has no device yet.
func newSide(o *options) *side {
	s := &side{options: o}
	s.Choice, s.Build = o.choice(), s.build
	return s
}

func (s *side) posts() bool    { return s.isClient() || s.pingPong() }
func (s *side) isTarget() bool { return !s.isClient() || s.pingPong() }
func (s *side) receives() bool { return s.isTarget() && s.op == work.SendMessage }

// build makes the queues and the memory, and posts the receives.
func (s *side) build() error {
	if err := s.checkSizes(); err != nil {
		return err
	}
	if err := s.allocate(); err != nil {
		return err
	}
	config, err := s.qpConfig()
	if err != nil {
		return err
	}
	depth := s.qps * max(config.SendDepth, config.RecvDepth)
	if s.pingPong() || s.usesCredits() {
		depth = s.qps * (config.SendDepth + config.RecvDepth)
	}
	if s.cq, err = s.Dev.NewCQ(uverbs.CQConfig{Depth: depth}); err != nil {
		return fmt.Errorf("%w; lower -q, -t or -r", err)
	}
	s.completions = make([]work.Completion, min(depth, maxBatch))
	s.sends = make([]work.Send, s.postList)
	if s.receives() {
		s.recvs = slices.Repeat([]work.Recv{{SGL: []work.SGE{s.target.Slice(0, s.largest())}}}, s.rxDepth)
	}
	s.states = make([]qpState, s.qps)
	for i := range s.states {
		q := &s.states[i]
		config.SendCQ = s.cq
		if q.qp, err = s.NewQP(config); err != nil {
			return err
		}
		q.usedRecvs = len(s.recvs)
		if err := s.refill(q); err != nil {
			return err
		}
	}
	return nil
}

// checkDevice says why a device cannot run the test.
func (o *options) checkDevice(dev *uverbs.Device, gid uverbs.GID) error {
	err := peer.CheckTransport(dev, gid, o.transport, "-c", []uverbs.Transport{uverbs.RC, uverbs.SRD}, o.cm)
	if err == nil && !dev.Supports(o.transport, o.op) {
		return fmt.Errorf("%s cannot run %s: it has no %s on %s QPs", dev, o.name, o.op, o.transport)
	}
	return err
}

// checkSizes checks the sizes against what the device offers.
func (s *side) checkSizes() error {
	s.signalAll = !s.Dev.Attr().Unsignaled || s.srd()
	switch port := &s.Port; {
	case s.largest() > port.MaxMessageSize && (!s.srd() || s.op == work.SendMessage):
		return fmt.Errorf("%s carries messages of up to %d bytes, not %d; use a smaller -s", s.Dev.Name(), port.MaxMessageSize, s.largest())
	case s.signalAll && s.cqMod > 1:
		return fmt.Errorf("%s signals every request on %s QPs; leave out -Q", s.Dev.Name(), s.transport)
	}
	return nil
}

func (s *side) allocate() (err error) {
	size, access := s.largest(), uverbs.LocalWrite
	switch s.op {
	case work.Write:
		access = uverbs.RemoteWrite
	case work.Read:
		access = uverbs.RemoteRead
	case work.FetchAdd, work.CompareSwap:
		size, access = s.qps*wordStride, uverbs.RemoteAtomic
	}
	if s.posts() {
		if s.source, err = s.PD.Alloc(size, uverbs.MRConfig{}); err != nil {
			return err
		}
	}
	if s.isTarget() {
		s.target, err = s.PD.Alloc(size, uverbs.MRConfig{Access: access})
	}
	return err
}

func (s *side) qpConfig() (uverbs.QPConfig, error) {
	config := uverbs.QPConfig{Transport: s.transport, SendDepth: 1, RecvDepth: 1, Source: s.GID, MTU: s.mtu}
	if s.usesCredits() {
		config.SendDepth, config.RecvDepth = creditDepth, creditDepth
	}
	if s.receives() {
		config.RecvDepth = s.rxDepth
	}
	switch {
	case s.srd():
		config.QKey = peer.QKey
	case s.fetches() && s.isClient():
		config.InitiatorDepth = s.outstanding
	case s.fetches():
		config.ResponderResources = s.outstanding
	}
	if !s.posts() {
		return config, nil
	}
	config.SendDepth, s.maxInline = s.txDepth, s.inline
	if s.inline == automatic {
		limits, err := s.Dev.QPLimits(config)
		if err != nil {
			return config, err
		}
		s.maxInline = min(latencyInline, limits.MaxInline)
	}
	config.MaxInline = s.maxInline
	return config, nil
}
