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
	err := s.Open(netip.Addr{})
	if err != nil {
		return err
	}
	fixedGID := o.gidIndex != automatic
	var conn net.Conn
	accept := func(ctx context.Context) (err error) {
		conn, err = peer.AcceptOne(ctx, o.service)
		return err
	}
	if fixedGID {
		out.local(s)
		err = peer.Watch(ctx, s.Dev, s.GID, accept)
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
	choice := s.choice()
	// A GID has a route of its own only on RoCE, and there only if it is not link-local.
	if !client.GID.IsValid() || client.GID.Is6() && client.GID.IsLinkLocalUnicast() {
		choice = s.portLike(client, from)
	}
	dev, gid, err := choice.Open(client.GID)
	if err != nil {
		return err
	}
	if dev.Name() == s.Dev.Name() && gid == s.GID {
		return dev.Close()
	}
	s.Close() // Its memory counts against the same limit as the new one's.
	*s = side{options: s.options, End: peer.End{Build: s.build}}
	return s.Adopt(dev, gid, nil)
}

// portLike narrows the choice to the port that routes to ip, among those on the client's kind of
// network: InfiniBand or not. If there is none, the choice stays as it was.
func (o *options) portLike(client address, ip netip.Addr) peer.Choice {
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
	return runOverTCP(ctx, s, clientRole, x, out)
}

// dial tries the host's addresses in turn. The side comes first, because a server takes only one client.
func dial(ctx context.Context, o *options) (*side, net.Conn, error) {
	addrs, err := lookUp(ctx, o.host)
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

func runOverTCP(ctx context.Context, s *side, as role, x exchange, out *printer) error {
	out.remote(s)
	r, err := s.run(ctx, as)
	if err != nil {
		return err
	}
	err = out.result(s, r)
	x.linger(ctx)
	return err
}
