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
	"github.com/goverbs/goverbs/cmd/internal/reach"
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
	conn, err := meet(ctx, o)
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	c, linked := newControl(ctx, conn, o.timeout)
	s := &side{options: o}
	defer s.close()
	err = s.run(linked, c, stdout, stderr)
	if peerEnded(err) {
		// The connection manager tells of a peer's end sooner than TCP does, but not why.
		select {
		case <-linked.Done():
		case <-time.After(grace):
		}
	}
	if err != nil {
		// What befalls this end can make the peer fail first.
		if err = cmp.Or(ctx.Err(), blame(linked, err)); s.dev != nil {
			err = reach.Blame(s.dev, s.gid, err)
		}
	} else if !o.isClient() { // The server has the last word.
		c.linger(linked)
	}
	c.close(err)
	return err
}

func peerEnded(err error) bool {
	var rejected *rdmacm.RejectError
	return errors.Is(err, work.Flushed) && !reach.IsOwnLoss(err) || errors.As(err, &rejected)
}

// blame returns why ctx ended, if err is no more than an effect of that.
func blame(ctx context.Context, err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || peerEnded(err) {
		return cmp.Or(context.Cause(ctx), err)
	}
	return err
}

// meet makes the TCP connection over which the two ends agree on the test.
func meet(ctx context.Context, o *options) (conn net.Conn, err error) {
	// A server takes one client, so a missing device should show before they meet.
	dev, err := uverbs.Open(o.device)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	if o.isClient() {
		return reach.Dial(ctx, o.host, o.service, o.timeout)
	}
	fixedGID := o.gidIndex != automatic && !o.cm
	if o.device == "" && !fixedGID { // The client's address decides which device serves.
		return reach.AcceptOne(ctx, o.service)
	}
	var gid uverbs.GID
	if fixedGID { // If there is none, both ends are told once they have met.
		if chosen, own, err := o.choice().Open(netip.Addr{}); err == nil {
			defer chosen.Close()
			dev, gid = chosen, own
		}
	}
	err = reach.Watch(ctx, dev, gid, func(ctx context.Context) (err error) {
		conn, err = reach.AcceptOne(ctx, o.service)
		return err
	})
	return conn, err
}

// run connects the side, and measures.
func (s *side) run(ctx context.Context, c *control, stdout, stderr io.Writer) error {
	if err := c.agree(ctx, s.plan()); err != nil {
		return err
	}
	if err := s.connect(ctx, c); err != nil {
		return err
	}
	err := reach.Watch(ctx, s.dev, s.gid, func(ctx context.Context) error { return s.eachSize(ctx, c, stdout, stderr) })
	return reach.Blame(s.dev, s.gid, err)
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
			r, err = s.lead(ctx, c, stderr)
		} else {
			r, err = s.follow(ctx, c)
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
