package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

func runTCPServer(ctx context.Context, o *options, out *printer) error {
	// A fault in the device or the flags shows here, before a client is accepted.
	s := newSide(o)
	defer s.Close()
	if err := s.Open(netip.Addr{}); err != nil {
		return err
	}
	fixedGID := o.gidIndex != automatic // Otherwise the client decides which device and address serve.
	if fixedGID {
		out.local(s)
	}
	conn, err := s.AcceptOne(ctx, o.service, fixedGID)
	if err != nil {
		return err
	}
	defer conn.Close()
	x := exchange{o, conn}
	remote, err := x.receiveAddresses(ctx)
	if err != nil {
		return err
	}
	if !fixedGID {
		if err := s.routeTo(remote[0], peer.IP(conn.RemoteAddr())); err != nil {
			return err
		}
		out.local(s)
	}
	if err := s.connect(remote); err != nil {
		return err
	}
	if err := x.sendAddresses(ctx, s.local); err != nil {
		return err
	}
	if err := x.expect(ctx, done); err != nil {
		return err
	}
	return runOverTCP(ctx, s, serverRole, x, out)
}

// routeTo rebuilds the side, if need be, on the device and GID that lead to a client. from is the
// client's TCP address.
func (s *side) routeTo(client address, from netip.Addr) error {
	e := peer.End{Choice: s.Choice, Build: s.build}
	// A GID has a route of its own only on RoCE, and there only if it is not link-local. Otherwise
	// take the port that routes to from, among those on the client's kind of network, if there is one.
	if !client.GID.IsValid() || client.GID.Is6() && client.GID.IsLinkLocalUnicast() {
		like := e
		like.Choice.Check = func(dev *uverbs.Device, gid uverbs.GID) error {
			if port, err := dev.Port(gid.Port); err != nil || (port.LinkLayer == uverbs.InfiniBand) != (client.LID != 0) {
				return errors.New("it is on another kind of network")
			}
			return s.checkDevice(dev, gid)
		}
		if like.Choose(from) == nil {
			e.Choice.Device, e.Choice.Port = like.Dev.Name(), like.GID.Port
			like.Close()
		}
	}
	if err := e.Choose(client.GID); err != nil || e.Dev.Name() == s.Dev.Name() && e.GID == s.GID {
		e.Close()
		return err
	}
	s.Close() // Its memory counts against the same limit as the new one's.
	*s = side{options: s.options, End: e}
	return s.Open(client.GID)
}

func runTCPClient(ctx context.Context, o *options, out *printer) error {
	s, conn, err := dial(ctx, o)
	if err != nil {
		return err
	}
	defer s.Close()
	defer conn.Close()
	out.local(s)
	x := exchange{o, conn}
	if err := x.sendAddresses(ctx, s.local); err != nil {
		return err
	}
	remote, err := x.receiveAddresses(ctx)
	if err != nil {
		return err
	}
	if err := s.connect(remote); err != nil {
		return err
	}
	if err := x.write(ctx, []byte(done)); err != nil {
		return err
	}
	return runOverTCP(ctx, s, clientRole, x, out)
}

// dial tries the host's addresses in turn. The side comes first, because a server takes only one client.
func dial(ctx context.Context, o *options) (*side, net.Conn, error) {
	addrs, err := peer.LookUp(ctx, o.host)
	if err != nil {
		return nil, nil, err
	}
	var sideErr, dialErr error
	for _, addr := range addrs {
		s := newSide(o)
		if err := s.Open(addr); err != nil {
			sideErr = cmp.Or(sideErr, err)
		} else if conn, err := peer.Dial(ctx, addr.String(), o.service, o.timeout); err != nil {
			dialErr = cmp.Or(dialErr, err)
		} else {
			return s, conn, nil
		}
		s.Close()
	}
	return nil, nil, cmp.Or(dialErr, sideErr)
}

func runOverTCP(ctx context.Context, s *side, as role, x exchange, out *printer) error {
	err := s.run(ctx, as, out)
	if err == nil {
		x.linger(ctx)
	}
	return err
}
