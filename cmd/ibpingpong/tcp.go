package main

import (
	"cmp"
	"context"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/reach"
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
		if s, err = s.facing(remote[0].GID); err != nil {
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

// facing returns the side that leads to peer: s, or else a new one, for which s is closed.
func (s *side) facing(peer netip.Addr) (*side, error) {
	dev, gid, err := s.choice().Open(peer)
	if err != nil {
		return nil, err
	}
	if dev.Name() == s.dev.Name() && gid == s.gid {
		return s, dev.Close()
	}
	_ = s.Close() // Nothing has used it, and its memory counts against the same limit as the new one's.
	return newSide(s.options, dev, gid)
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
