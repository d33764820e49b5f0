package main

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/reach"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// connect builds the side, and returns once both ends are ready for traffic.
func (s *side) connect(ctx context.Context, c *control) error {
	join := s.swapEndpoints
	if s.cm && s.isClient() {
		join = s.dialLanes
	} else if s.cm {
		join = s.acceptLanes
	}
	if err := join(ctx, c); err != nil {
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

// chooseGID opens the device that the flags name, and prefers the GID that routes to peer. There may
// be none, since TCP often runs over another network than RDMA does.
func (s *side) chooseGID(peer netip.Addr) (err error) {
	if s.dev, s.gid, err = s.choice().Open(peer); err != nil {
		s.dev, s.gid, err = s.choice().Open(netip.Addr{})
	}
	return err
}

func (s *side) swapEndpoints(ctx context.Context, c *control) error {
	if err := s.chooseGID(c.peerIP()); err != nil {
		return err
	}
	if err := s.build(); err != nil {
		return err
	}
	for i := range s.lanes {
		ours, err := s.lanes[i].qp.Endpoint()
		if err != nil {
			return err
		}
		var theirs endpoint
		if err := c.swap(ctx, &endpoint{ours}, &theirs); err != nil {
			return err
		}
		if err := s.join(&s.lanes[i], theirs.Endpoint); err != nil {
			return err
		}
	}
	return nil
}

func (s *side) join(l *lane, peer uverbs.Endpoint) error {
	if !s.srd() {
		return l.qp.Connect(peer, &uverbs.ConnectConfig{Retries: reach.Retries, ServiceLevel: s.serviceLevel, TrafficClass: s.trafficClass})
	}
	// The target of a read or a write needs a handle for its peer too.
	address := peer.Address()
	address.Source, address.ServiceLevel, address.TrafficClass = s.gid, s.serviceLevel, s.trafficClass
	ah, err := l.qp.PD().NewAH(address)
	if err != nil {
		return err
	}
	l.to = ah.Dest(peer.QP, peer.QKey)
	return l.qp.Activate()
}

// buildOn builds the side where the connection manager needs it, unless that has been done.
func (s *side) buildOn(link *rdmacm.Link) (err error) {
	if s.dev != nil {
		return nil
	}
	if s.dev, s.gid, err = s.choice().OpenLink(link); err != nil {
		return err
	}
	return s.build()
}

const cmAdvice = "-R needs the address of the server's RDMA interface: %w"

// acceptLanes lets the kernel choose the port, because on iWARP the one of -p is taken by TCP.
func (s *side) acceptLanes(ctx context.Context, c *control) error {
	ip := c.localIP()
	if ip.IsLoopback() { // The client will name this machine by its own device's address.
		ip = netip.IPv6Unspecified()
	}
	listener, err := rdmacm.ListenAddr(rdmacm.Addr{IP: ip}, nil)
	if err != nil {
		return fmt.Errorf(cmAdvice, err)
	}
	defer listener.Close()
	if err := c.send(&rendezvous{listener.Addr().Port}); err != nil {
		return err
	}
	return s.eachConnection(ctx, c, func(ctx context.Context, lane int) (*rdmacm.Conn, error) {
		request, err := listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		if err := s.buildOn(&request.Link); err != nil {
			_ = request.Reject(nil) // The reason follows over TCP.
			return nil, err
		}
		return request.Accept(ctx, s.lanes[lane].qp, &rdmacm.Params{Retries: reach.Retries})
	})
}

func (s *side) dialLanes(ctx context.Context, c *control) error {
	var server rendezvous
	if err := c.receive(ctx, &server); err != nil {
		return err
	}
	source, peer := c.localIP(), c.peerIP()
	if peer.IsLoopback() {
		own, err := s.choice().SourceIP(peer)
		if err != nil {
			return err
		}
		source, peer = own, own
	}
	config := &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: source}, TrafficClass: s.trafficClass}
	return s.eachConnection(ctx, c, func(ctx context.Context, lane int) (*rdmacm.Conn, error) {
		route, err := rdmacm.ResolveAddr(ctx, rdmacm.Addr{IP: peer, Port: server.Port}, config)
		if err != nil {
			return nil, fmt.Errorf(cmAdvice, err)
		}
		defer route.Close()
		if err := s.buildOn(&route.Link); err != nil {
			return nil, err
		}
		return route.Connect(ctx, s.lanes[lane].qp, &rdmacm.Params{Retries: reach.Retries})
	})
}

func (s *side) eachConnection(ctx context.Context, c *control, connect func(ctx context.Context, lane int) (*rdmacm.Conn, error)) error {
	for lane := range s.qps {
		err := c.step(ctx, fmt.Sprintf("rdma_cm to connect QP %d of %d", lane+1, s.qps), func(ctx context.Context) error {
			conn, err := connect(ctx, lane)
			if err == nil {
				s.conns = append(s.conns, conn)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
