package main

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/cmd/internal/reach"
	"github.com/goverbs/goverbs/rdmacm"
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

	datagramKey work.QKey = 0x11111111
)

// A side is one end's RDMA objects, and its place in the traffic.
type side struct {
	*options
	dev   *uverbs.Device
	gid   uverbs.GID
	cq    *uverbs.CQ
	conns []*rdmacm.Conn
	lanes []lane
	// source is what this end's requests name, and target what the peer's reach. Either is nil if
	// the test has no use for it. All the QPs share them.
	source, target *uverbs.MR
	remote         work.Remote
	maxInline      int
	portMTU        uverbs.MTU
	// signalAll is set where a completion cannot stand for the requests before it.
	signalAll bool
	traffic
}

// A lane is one QP, with its counts for the present size.
type lane struct {
	qp *uverbs.QP
	// to is the peer, on SRD.
	to                work.Dest
	posted, completed int64
	// limit is how many requests it is to post.
	limit int64
	// unsignaled counts the requests since the last that asked for a completion.
	unsignaled int
	// owed counts the receives that have been used and not replaced.
	owed int
	// credits is how many the client may spend, or how many the server has yet to grant.
	credits int
}

func (s *side) posts() bool    { return s.isClient() || s.pingPong() }
func (s *side) isTarget() bool { return !s.isClient() || s.pingPong() }
func (s *side) receives() bool { return s.isTarget() && s.op == work.SendMessage }

// build makes the queues and the memory on s.dev, and posts the receives.
func (s *side) build() error {
	if err := s.suitDevice(); err != nil {
		return err
	}
	pd, err := s.dev.NewPD()
	if err != nil {
		return err
	}
	if err := s.allocate(pd); err != nil {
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
	if s.cq, err = s.dev.NewCQ(uverbs.CQConfig{Depth: depth}); err != nil {
		return fmt.Errorf("%w; lower -q, -t or -r", err)
	}
	s.completions = make([]work.Completion, min(depth, maxBatch))
	s.sends = make([]work.Send, s.postList)
	if s.receives() {
		s.recvs = slices.Repeat([]work.Recv{{SGL: []work.SGE{s.target.Slice(0, s.largest())}}}, s.rxDepth)
	}
	s.lanes = make([]lane, s.qps)
	for i := range s.lanes {
		l := &s.lanes[i]
		config.SendCQ, config.Tag = s.cq, uint64(i)
		if l.qp, err = pd.NewQP(config); err != nil {
			return err
		}
		l.owed = len(s.recvs)
		if err := s.refill(l); err != nil {
			return err
		}
	}
	return nil
}

// checkDevice says why a device cannot run the test.
func (o *options) checkDevice(dev *uverbs.Device, gid uverbs.GID) error {
	err := reach.CheckTransport(dev, gid, o.transport, "-c", []uverbs.Transport{uverbs.RC, uverbs.SRD}, o.cm)
	if err == nil && !dev.Supports(o.transport, o.op) {
		return fmt.Errorf("%s cannot run %s: it has no %s on %s QPs", dev, o.name, o.op, o.transport)
	}
	return err
}

// suitDevice checks the sizes against what the device offers.
func (s *side) suitDevice() error {
	port, err := s.dev.Port(s.gid.Port)
	s.portMTU, s.signalAll = port.ActiveMTU, !s.dev.Attr().Unsignaled || s.srd()
	switch {
	case err != nil:
		return err
	case s.largest() > port.MaxMessageSize && (!s.srd() || s.op == work.SendMessage):
		return fmt.Errorf("%s carries messages of up to %d bytes, not %d; use a smaller -s", s.dev.Name(), port.MaxMessageSize, s.largest())
	case s.signalAll && s.cqMod > 1:
		return fmt.Errorf("%s signals every request on %s QPs; leave out -Q", s.dev.Name(), s.transport)
	}
	return nil
}

func (s *side) allocate(pd *uverbs.PD) (err error) {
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
		if s.source, err = pd.Alloc(size, uverbs.MRConfig{}); err != nil {
			return err
		}
	}
	if s.isTarget() {
		s.target, err = pd.Alloc(size, uverbs.MRConfig{Access: access})
	}
	return err
}

func (s *side) qpConfig() (uverbs.QPConfig, error) {
	config := uverbs.QPConfig{Transport: s.transport, SendDepth: 1, RecvDepth: 1, Source: s.gid, MTU: s.mtu}
	if s.usesCredits() {
		config.SendDepth, config.RecvDepth = creditDepth, creditDepth
	}
	if s.receives() {
		config.RecvDepth = s.rxDepth
	}
	switch {
	case s.srd():
		config.QKey = datagramKey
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
		limits, err := s.dev.QPLimits(config)
		if err != nil {
			return config, err
		}
		s.maxInline = min(latencyInline, limits.MaxInline)
	}
	config.MaxInline = s.maxInline
	return config, nil
}

// close ignores errors, because the outcome is settled.
func (s *side) close() {
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	if s.dev != nil {
		_ = s.dev.Close()
	}
}
