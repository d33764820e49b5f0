package main

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// connect builds the side, and returns once both ends are ready for traffic.
func (s *side) connect(ctx context.Context, c *control) error {
	connect := s.swapEndpoints
	if s.cm && s.isClient() {
		connect = s.dialQPs
	} else if s.cm {
		connect = s.acceptQPs
	}
	if err := connect(ctx, c); err != nil {
		return err
	}
	ours, theirs := ready{Receives: uint32(len(s.recvs))}, ready{}
	if s.target != nil && s.op != work.SendMessage {
		ours.Target = s.target.Remote(0)
	}
	if err := c.swap(ctx, &ours, &theirs); err != nil {
		return err
	}
	s.remote = theirs.Target
	if s.usesCredits() {
		return s.startCredits(int(theirs.Receives))
	}
	return nil
}

func (s *side) swapEndpoints(ctx context.Context, c *control) error {
	// TCP often runs over another network than RDMA does. Then no GID routes to the peer, and Open takes any.
	_ = s.Choose(c.peerIP())
	if err := s.Open(netip.Addr{}); err != nil {
		return err
	}
	config := uverbs.ConnectConfig{Retries: peer.Retries, ServiceLevel: s.serviceLevel, TrafficClass: s.trafficClass}
	for i, qp := range s.QPs {
		ours, err := qp.Endpoint()
		if err != nil {
			return err
		}
		var theirs endpoint
		if err := c.swap(ctx, &endpoint{ours}, &theirs); err != nil {
			return err
		}
		if s.states[i].to, err = peer.Connect(qp, theirs.Endpoint, config); err != nil {
			return err
		}
	}
	return nil
}

// acceptQPs lets the kernel choose the port, because on iWARP the one of -p is taken by TCP.
func (s *side) acceptQPs(ctx context.Context, c *control) error {
	ip := c.localIP()
	if ip.IsLoopback() { // The client will name this machine by its own device's address.
		ip = netip.IPv6Unspecified()
	}
	listener, err := rdmacm.ListenAddr(rdmacm.Addr{IP: ip}, nil)
	if err != nil {
		return fmt.Errorf("%s: %w", peer.CMAdvice, err)
	}
	defer listener.Close()
	if err := c.send(&cmPort{listener.Addr().Port}); err != nil {
		return err
	}
	return s.connectEach(ctx, c, func(ctx context.Context) error {
		request, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		return s.Accept(ctx, request)
	})
}

func (s *side) dialQPs(ctx context.Context, c *control) (err error) {
	var listening cmPort
	if err := c.receive(ctx, &listening); err != nil {
		return err
	}
	source, server := c.localIP(), c.peerIP()
	if server.IsLoopback() {
		if source, err = s.Choice.SourceIP(server); err != nil {
			return err
		}
		server = source
	}
	config := &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: source}, TrafficClass: s.trafficClass}
	return s.connectEach(ctx, c, func(ctx context.Context) error {
		return s.Dial(ctx, rdmacm.Addr{IP: server, Port: listening.Port}, config, nil)
	})
}

func (s *side) connectEach(ctx context.Context, c *control, connect func(context.Context) error) (err error) {
	for n := 1; n <= s.qps && err == nil; n++ {
		err = c.step(ctx, fmt.Sprintf("rdma_cm to connect QP %d of %d", n, s.qps), connect)
	}
	return err
}
