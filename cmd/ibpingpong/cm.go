package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs/work"
)

// greeting is the private data with which a client connects its next QP.
func (s *side) greeting() []byte {
	return fmt.Appendf(nil, "ibpingpong QP %d of %d", len(s.Conns)+1, s.qps)
}

// usableIP checks that the device can do what the flags ask, and returns the address of the GID that they choose.
func usableIP(o *options) (netip.Addr, error) {
	s := newSide(o)
	defer s.Close()
	if err := s.Open(netip.Addr{}); err != nil {
		return netip.Addr{}, err
	}
	return peer.LocalIP(s.Dev, s.GID, netip.Addr{})
}

func runCMServer(ctx context.Context, o *options, out *printer) error {
	ip, err := usableIP(o)
	if err != nil {
		return err
	}
	if o.gidIndex == automatic {
		ip = netip.IPv6Unspecified()
	}
	listener, err := rdmacm.ListenAddr(rdmacm.Addr{IP: ip, Port: o.service}, nil)
	if err != nil {
		return err
	}
	return serveCM(ctx, o, listener, out)
}

// serveCM serves one client, and closes the listener.
func serveCM(ctx context.Context, o *options, listener *rdmacm.Listener, out *printer) error {
	defer listener.Close()
	s := newSide(o)
	defer s.Close()
	for len(s.Conns) < o.qps {
		if err := s.accept(ctx, listener); err != nil {
			return err
		}
	}
	if err := listener.Close(); err != nil {
		return err
	}
	if err := s.runOverCM(ctx, serverRole, out); err != nil {
		return err
	}
	// An empty message says that the server has finished, and the client then disconnects. The run has succeeded either way.
	if s.QPs[0].SendInline(0, nil, 0) == nil {
		_ = peer.WithTimeout(ctx, o.timeout, func(ctx context.Context) error {
			select {
			case <-s.Conns[0].Done():
			case <-ctx.Done():
			}
			return nil
		})
	}
	return nil
}

func (s *side) accept(ctx context.Context, listener *rdmacm.Listener) error {
	limit := s.timeout
	if len(s.Conns) == 0 {
		limit = 0
	}
	var request *rdmacm.Request
	err := peer.WithTimeout(ctx, limit, func(ctx context.Context) (err error) {
		request, err = listener.Next(ctx)
		return err
	})
	if err != nil {
		return fmt.Errorf("waiting for QP %d of %d: %w", len(s.Conns)+1, s.qps, err)
	}
	if got, want := bytes.TrimRight(request.PrivateData, "\x00"), s.greeting(); !bytes.Equal(got, want) {
		_ = request.Reject(append([]byte("expected "), want...)) // The client may have gone.
		return fmt.Errorf("the peer said %q, not %q; run ibpingpong -R at both ends, with the same --srq and -q", got, want)
	}
	return s.recordAddresses(peer.WithTimeout(ctx, s.timeout, func(ctx context.Context) error { return s.Accept(ctx, request) }))
}

func runCMClient(ctx context.Context, o *options, out *printer) error {
	addrs, first := peer.LookUp(ctx, o.host)
	for _, addr := range addrs {
		source, err := o.choice().SourceIP(addr)
		if err == nil {
			if addr.IsLoopback() {
				addr = source
			}
			return connectCM(ctx, o, source, rdmacm.Addr{IP: addr, Port: o.service}, out)
		}
		first = cmp.Or(first, err)
	}
	return first
}

func connectCM(ctx context.Context, o *options, source netip.Addr, server rdmacm.Addr, out *printer) error {
	s := newSide(o)
	defer s.Close()
	for len(s.Conns) < o.qps {
		err := peer.WithTimeout(ctx, o.timeout, func(ctx context.Context) error {
			return s.Dial(ctx, server, &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: source}}, s.greeting())
		})
		if errors.Is(err, syscall.ECONNREFUSED) {
			return fmt.Errorf("%w; start the server first, with -R and the same -p, --srq and -q", err)
		}
		if err := s.recordAddresses(err); err != nil {
			return err
		}
	}
	if err := s.runOverCM(ctx, clientRole, out); err != nil {
		return err
	}
	// The run has succeeded, even if the server's empty message never comes.
	_ = peer.WithTimeout(ctx, o.timeout, func(ctx context.Context) error {
		for last, finished := make([]work.Completion, 1), s.received > s.iters; !finished; {
			_, err := s.next(ctx, last) // The last sends may still be completing.
			finished = err != nil || last[0].Status != work.Success || last[0].Kind != work.KindSend
		}
		return s.Conns[0].Disconnect(ctx)
	})
	return nil
}

// recordAddresses notes the addresses that the connection manager chose for the latest connection, unless making it failed.
func (s *side) recordAddresses(connectErr error) error {
	if connectErr != nil {
		return connectErr
	}
	i := len(s.Conns) - 1
	if s.Dev.Attr().IWARP { // It has IP addresses in place of GIDs, and nothing else.
		s.local[i].GID, s.remote = s.Conns[i].Local.IP, append(s.remote, address{GID: s.Conns[i].Remote.IP})
		return nil
	}
	attr, err := s.QPs[i].Query()
	s.local[i].PSN, s.local[i].GID = attr.SendPSN, s.GID.Addr
	s.remote = append(s.remote, address{LID: attr.Address.LID, QP: attr.DestQP, PSN: attr.RecvPSN, GID: attr.Address.GID})
	return err
}

// runOverCM is run, but asks the connections why a request has failed, and closes them.
func (s *side) runOverCM(ctx context.Context, as role, out *printer) error {
	out.local(s)
	err := s.run(ctx, as, out)
	if !errors.As(err, new(*work.Error)) || peer.IsOwnLoss(err) {
		return err
	}
	hungUp := s.Dev.Attr().IWARP // iWARP flushes requests before it reports the disconnection.
	for _, conn := range s.Conns {
		_ = conn.Close() // The run has failed already.
		switch why := conn.Err(); {
		case errors.Is(why, rdmacm.ErrDisconnected):
			hungUp = true
		case peer.IsOwnLoss(why):
			return why
		}
	}
	if hungUp && errors.Is(err, work.Flushed) {
		return fmt.Errorf("the peer hung up; see what it printed (%w)", err)
	}
	return err
}

func runCMLoopback(ctx context.Context, o *options, out *printer) error {
	ip, err := usableIP(o)
	if err != nil {
		return err
	}
	listener, err := rdmacm.ListenAddr(rdmacm.Addr{IP: ip}, nil)
	if err != nil {
		return err
	}
	server := listener.Addr()
	return both(ctx, func(ctx context.Context) error {
		return serveCM(ctx, o, listener, &printer{options: o, w: io.Discard})
	}, func(ctx context.Context) error {
		return connectCM(ctx, o, ip, server, out)
	})
}
