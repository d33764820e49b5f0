package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/reach"
	"github.com/goverbs/goverbs/uverbs"
)

func runTCPServer(ctx context.Context, o *options, out *printer) error {
	// Whatever is wrong with the device or the flags comes out here, before any client is let in.
	s, err := openSide(o, netip.Addr{})
	if err != nil {
		return err
	}
	defer s.Close()
	settled := o.gidIndex != automatic
	var conn net.Conn
	accept := func(ctx context.Context) (err error) {
		conn, err = reach.AcceptOne(ctx, o.service)
		return err
	}
	if settled {
		out.local(s)
		err = reach.Watch(ctx, s.dev, s.gid, accept)
	} else { // The client decides which device and address serve.
		err = accept(ctx)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	x := exchange{o, conn}
	remote, err := x.receiveAddresses(ctx)
	if err != nil {
		return err
	}
	if !settled {
		if s, err = s.facing(remote[0], reach.IP(conn.RemoteAddr())); err != nil {
			return err
		}
		defer s.Close()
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
	return playOverTCP(ctx, s, serverRole, x, out)
}

// facing returns the side that leads to a client, whose connection came from this address: s, or
// else a new one, for which s is closed.
func (s *side) facing(client address, from netip.Addr) (*side, error) {
	choice := s.choice()
	// A GID has a route of its own only on RoCE, and there only if it is not link-local.
	if !client.GID.IsValid() || client.GID.Is6() && client.GID.IsLinkLocalUnicast() {
		choice = s.portLike(client, from)
	}
	dev, gid, err := choice.Open(client.GID)
	if err != nil {
		return nil, err
	}
	if dev.Name() == s.dev.Name() && gid == s.gid {
		return s, dev.Close()
	}
	_ = s.Close() // Nothing has used it, and its memory counts against the same limit as the new one's.
	return newSide(s.options, dev, gid)
}

// portLike narrows the choice to the port that leads to an IP address, among those that are on
// InfiniBand if and only if the client is. If there is none, the choice stays as it was.
func (o *options) portLike(client address, ip netip.Addr) reach.Choice {
	choice, like := o.choice(), o.choice()
	like.Check = func(dev *uverbs.Device, gid uverbs.GID) error {
		if port, err := dev.Port(gid.Port); err != nil || (port.LinkLayer == uverbs.InfiniBand) != (client.LID != 0) {
			return errors.New("it is on another kind of network")
		}
		return o.checkDevice(dev, gid)
	}
	if dev, gid, err := like.Open(ip); err == nil {
		defer dev.Close()
		choice.Device, choice.Port = dev.Name(), gid.Port
	}
	return choice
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
	return playOverTCP(ctx, s, clientRole, x, out)
}

// dial tries the host's addresses in turn. The side comes first, because a server takes only one client.
func dial(ctx context.Context, o *options) (*side, net.Conn, error) {
	peers, err := lookUp(ctx, o.host)
	if err != nil {
		return nil, nil, err
	}
	var sideErr, dialErr error
	for _, peer := range peers {
		s, err := openSide(o, peer)
		if err != nil {
			sideErr = cmp.Or(sideErr, err)
			continue
		}
		conn, err := reach.Dial(ctx, peer.String(), o.service, o.timeout)
		if err == nil {
			return s, conn, nil
		}
		_ = s.Close() // Nothing has used it.
		dialErr = cmp.Or(dialErr, err)
	}
	return nil, nil, cmp.Or(dialErr, sideErr)
}

func lookUp(ctx context.Context, host string) ([]netip.Addr, error) {
	// The resolver would drop a link-local address's zone.
	if addr, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{addr.Unmap()}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs, err
}

func playOverTCP(ctx context.Context, s *side, as role, x exchange, out *printer) error {
	out.remote(s)
	r, err := s.play(ctx, as)
	if err != nil {
		return err
	}
	err = out.result(s, r)
	x.linger(ctx)
	return err
}
