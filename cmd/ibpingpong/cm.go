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

	"github.com/goverbs/goverbs/cmd/internal/reach"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A cmSide is a side whose lanes the connection manager connects, one after another.
type cmSide struct {
	*side
	conns []*rdmacm.Conn
}

func (c *cmSide) Close() {
	for _, conn := range c.conns {
		_ = conn.Close() // The run's outcome is settled.
	}
	if c.side != nil {
		_ = c.side.Close()
	}
}

// nextQP returns the next lane's QP. The first time, it makes the side on the link's device.
func (c *cmSide) nextQP(o *options, link *rdmacm.Link) (*uverbs.QP, error) {
	if c.side != nil {
		return c.lanes[len(c.conns)].qp, nil
	}
	dev, gid, err := o.choice().OpenLink(link)
	if err != nil {
		return nil, err
	}
	if c.side, err = newSide(o, dev, gid); err != nil {
		return nil, err
	}
	return c.lanes[0].qp, nil
}

// add records a connection, with the addresses that the connection manager chose.
func (c *cmSide) add(conn *rdmacm.Conn) error {
	i := len(c.conns)
	c.conns = append(c.conns, conn)
	if c.dev.Attr().IWARP { // It has IP addresses in place of GIDs, and nothing else.
		c.local[i].GID = conn.Local.IP
		c.remote = append(c.remote, address{GID: conn.Remote.IP})
		return nil
	}
	attr, err := c.lanes[i].qp.Query()
	c.local[i].PSN, c.local[i].GID = attr.SendPSN, c.gid.Addr
	c.remote = append(c.remote, address{LID: attr.Address.LID, QP: attr.DestQP, PSN: attr.RecvPSN, GID: attr.Address.GID})
	return err
}

// greeting is the private data with which a client connects a lane.
func greeting(o *options, lane int) []byte {
	return fmt.Appendf(nil, "ibpingpong QP %d of %d", lane+1, o.qps)
}

// patience bounds a step by --timeout.
func (o *options) patience(ctx context.Context) (context.Context, context.CancelFunc) {
	if o.timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, o.timeout)
}

// usableIP proves that the device and the flags will do, and returns the address of the GID that they choose.
func usableIP(o *options) (netip.Addr, error) {
	s, err := openSide(o, netip.Addr{})
	if err != nil {
		return netip.Addr{}, err
	}
	ip, err := reach.LocalIP(s.dev, s.gid, netip.Addr{})
	return ip, cmp.Or(err, s.Close())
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
	var c cmSide
	defer c.Close()
	for len(c.conns) < o.qps {
		if err := c.accept(ctx, o, listener); err != nil {
			return err
		}
	}
	if err := listener.Close(); err != nil {
		return err
	}
	if _, err := c.playAndPrint(ctx, serverRole, out); err != nil {
		return err
	}
	// An empty message says that this side needs nothing more. The client disconnects once that is true of both.
	ctx, cancel := o.patience(ctx)
	defer cancel()
	if _, err := c.lanes[0].qp.PostSend([]work.Send{{}}); err == nil {
		select {
		case <-c.conns[0].Done():
		case <-ctx.Done():
		}
	}
	return nil
}

func (c *cmSide) accept(ctx context.Context, o *options, listener *rdmacm.Listener) error {
	limit := o.timeout
	if len(c.conns) == 0 {
		limit = 0
	}
	var request *rdmacm.Request
	err := reach.Within(ctx, limit, func(ctx context.Context) (err error) {
		request, err = listener.Next(ctx)
		return err
	})
	if err != nil {
		return fmt.Errorf("waiting for QP %d of %d: %w", len(c.conns)+1, o.qps, err)
	}
	if got, want := bytes.TrimRight(request.PrivateData, "\x00"), greeting(o, len(c.conns)); !bytes.Equal(got, want) {
		_ = request.Reject(append([]byte("expected "), want...)) // The client may have gone.
		return fmt.Errorf("the peer said %q, not %q; run ibpingpong -R at both ends, with the same --srq and -q", got, want)
	}
	qp, err := c.nextQP(o, &request.Link)
	if err != nil {
		_ = request.Reject([]byte("the server failed; see what it printed"))
		return err
	}
	return reach.Within(ctx, o.timeout, func(ctx context.Context) error {
		conn, err := request.Accept(ctx, qp, &rdmacm.Params{Retries: reach.Retries})
		if err != nil {
			return err
		}
		return c.add(conn)
	})
}

func runCMClient(ctx context.Context, o *options, out *printer) error {
	peers, err := lookUp(ctx, o.host)
	if err != nil {
		return err
	}
	var first error
	for _, peer := range peers {
		source, err := o.choice().SourceIP(peer)
		if err == nil {
			if peer.IsLoopback() {
				peer = source
			}
			return connectCM(ctx, o, rdmacm.Addr{IP: peer, Port: o.service}, &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: source}}, out)
		}
		first = cmp.Or(first, err)
	}
	return first
}

func connectCM(ctx context.Context, o *options, server rdmacm.Addr, config *rdmacm.RouteConfig, out *printer) error {
	var c cmSide
	defer c.Close()
	for len(c.conns) < o.qps {
		if err := reach.Within(ctx, o.timeout, func(ctx context.Context) error { return c.dial(ctx, o, server, config) }); err != nil {
			return err
		}
	}
	r, err := c.playAndPrint(ctx, clientRole, out)
	if err != nil {
		return err
	}
	// The run is whole, so a server that never signs off is only waited for.
	ctx, cancel := o.patience(ctx)
	defer cancel()
	for last, signedOff := make([]work.Completion, 1), r.surplus > 0; !signedOff; {
		_, err := c.next(ctx, last) // The last sends may still be completing.
		signedOff = err != nil || last[0].Status != work.Success || last[0].Kind != work.KindSend
	}
	_ = c.conns[0].Disconnect(ctx)
	return nil
}

func (c *cmSide) dial(ctx context.Context, o *options, server rdmacm.Addr, config *rdmacm.RouteConfig) error {
	route, err := rdmacm.ResolveAddr(ctx, server, config)
	if err != nil {
		return err
	}
	defer route.Close()
	qp, err := c.nextQP(o, &route.Link)
	if err != nil {
		return err
	}
	conn, err := route.Connect(ctx, qp, &rdmacm.Params{PrivateData: greeting(o, len(c.conns)), Retries: reach.Retries})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w; start the server first, with -R and the same -p, --srq and -q", err)
	} else if err != nil {
		return err
	}
	return c.add(conn)
}

func (c *cmSide) playAndPrint(ctx context.Context, as role, out *printer) (*result, error) {
	out.local(c.side)
	out.remote(c.side)
	r, err := c.play(ctx, as)
	if err != nil {
		return nil, c.explain(err)
	}
	return r, out.result(c.side, r)
}

// explain asks the connections why a request has failed, and closes them.
func (c *cmSide) explain(err error) error {
	if !errors.As(err, new(*work.Error)) || reach.IsOwnLoss(err) {
		return err
	}
	hungUp := c.dev.Attr().IWARP // There the flush comes before the news.
	for _, conn := range c.conns {
		_ = conn.Close() // The run has failed already.
		switch why := conn.Err(); {
		case errors.Is(why, rdmacm.ErrDisconnected):
			hungUp = true
		case reach.IsOwnLoss(why):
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
	local := rdmacm.Addr{IP: ip}
	listener, err := rdmacm.ListenAddr(local, nil)
	if err != nil {
		return err
	}
	server := listener.Addr()
	return both(ctx, func(ctx context.Context) error {
		return serveCM(ctx, o, listener, &printer{options: o, w: io.Discard})
	}, func(ctx context.Context) error {
		return connectCM(ctx, o, server, &rdmacm.RouteConfig{Source: local}, out)
	})
}
