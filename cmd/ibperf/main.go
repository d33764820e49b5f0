// Ibperf measures the latency and bandwidth of RDMA sends, writes, reads and atomics, with
// perftest's usual flags and columns. It must run at both ends.
package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() { cli.Main("ibperf", run) }

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseOptions(args, stdout)
	if err != nil {
		return err
	}
	conn, err := connectTCP(ctx, o)
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	c, linked := newControl(ctx, conn, o.timeout)
	s := newSide(o)
	defer s.Close()
	err = s.run(linked, c, stdout, stderr)
	if peerEnded(err) {
		// A peer's failure shows on the QP first, and its reason follows over TCP.
		select {
		case <-linked.Done():
		case <-time.After(grace):
		}
	}
	if err != nil {
		// A fault at this end can make the peer fail first.
		if err = cmp.Or(ctx.Err(), causeOf(linked, err)); s.Dev != nil {
			err = s.Dev.Diagnose(s.GID, err)
		}
	} else if !o.isClient() { // The server sends the last message.
		c.linger(linked)
	}
	c.close(err)
	return err
}

func peerEnded(err error) bool {
	var rejected *rdmacm.RejectError
	return errors.Is(err, work.Flushed) && !peer.IsOwnLoss(err) || errors.As(err, &rejected)
}

// causeOf returns why ctx ended, if err is no more than an effect of that.
func causeOf(ctx context.Context, err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || peerEnded(err) {
		return cmp.Or(context.Cause(ctx), err)
	}
	return err
}

// connectTCP makes the TCP connection over which the two ends agree on the test.
func connectTCP(ctx context.Context, o *options) (conn net.Conn, err error) {
	// A server takes one client, so a missing device should show before they connect. If there is
	// no such GID, both ends are told afterwards.
	e, fixedGID := peer.End{Choice: o.choice()}, !o.isClient() && o.gidIndex != automatic
	if !fixedGID || e.Choose(netip.Addr{}) != nil {
		if e.Dev, err = uverbs.Open(o.device); err != nil {
			return nil, err
		}
	}
	defer e.Close()
	if o.isClient() {
		return peer.Dial(ctx, o.host, o.service, o.timeout)
	}
	// With neither flag, the client's address decides which device serves.
	return e.AcceptOne(ctx, o.service, fixedGID || o.device != "")
}

// run connects the side, and measures.
func (s *side) run(ctx context.Context, c *control, stdout, stderr io.Writer) error {
	if err := c.agree(ctx, s.plan()); err != nil {
		return err
	}
	if err := s.connect(ctx, c); err != nil {
		return err
	}
	err := peer.Watch(ctx, s.Dev, s.GID, func(ctx context.Context) error { return s.eachSize(ctx, c, stdout, stderr) })
	return s.Dev.Diagnose(s.GID, err)
}

func (s *side) eachSize(ctx context.Context, c *control, stdout, stderr io.Writer) error {
	setup, err := s.describe()
	if err != nil {
		return err
	}
	out := printer{options: s.options, setup: setup, w: stdout}
	if err := out.header(); err != nil {
		return err
	}
	for _, size := range s.sizes {
		s.prepare(size)
		var r *result
		if s.isClient() {
			r, err = s.runClient(ctx, c, stderr)
		} else {
			r, err = s.runServer(ctx, c)
		}
		if err != nil {
			return err
		}
		if err := out.row(r); err != nil {
			return err
		}
	}
	return nil
}
