package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/goverbs/goverbs/cmd/internal/peer"
)

const (
	heartbeatInterval = time.Second
	// grace is how long an end waits for the reason that its peer has failed.
	grace = time.Second
	// maxReason keeps a failure within maxBody, even if JSON escapes every character.
	maxReason = 500
)

var errHungUp = errors.New("the peer hung up or died before the test was over")

// A control is the TCP connection beside the QPs. It stays open throughout, because most RDMA
// operations show their target nothing, not even that the peer has gone.
type control struct {
	conn    net.Conn
	timeout time.Duration
	frames  chan frame
	cancel  context.CancelCauseFunc
	tasks   sync.WaitGroup
}

// newControl owns conn. The context ends, with the cause, when the peer fails, leaves or falls silent.
func newControl(ctx context.Context, conn net.Conn, timeout time.Duration) (*control, context.Context) {
	ctx, cancel := context.WithCancelCause(ctx)
	c := &control{conn: conn, timeout: timeout, frames: make(chan frame), cancel: cancel}
	c.tasks.Go(func() { cancel(c.listen(ctx)) })
	c.tasks.Go(func() {
		for ticks := time.Tick(heartbeatInterval); ; {
			select {
			case <-ticks:
				_ = c.send(&heartbeat{}) // listen finds out why.
			case <-ctx.Done():
				return
			}
		}
	})
	return c, ctx
}

func (c *control) listen(ctx context.Context) error {
	for {
		if err := c.conn.SetReadDeadline(time.Now().Add(c.timeout)); err != nil {
			return err
		}
		f, err := readFrame(c.conn)
		if err != nil {
			return c.explain(err)
		}
		switch f.kind {
		case kindHeartbeat:
		case kindFailure:
			var m failure
			if err := f.decode(&m); err != nil {
				return err
			}
			return fmt.Errorf("the peer failed: %s", printable(m.Reason))
		default:
			select {
			case c.frames <- f:
			case <-ctx.Done():
			}
		}
	}
}

// explain puts the connection's own errors in terms of the peer.
func (c *control) explain(err error) error {
	var network *net.OpError
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("no progress for %v: the peer has fallen silent", c.timeout)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errHungUp
	case errors.As(err, &network):
		return fmt.Errorf("%w (%w)", errHungUp, network.Err)
	}
	return err
}

func (c *control) send(m message) error {
	b, err := encode(m)
	if err != nil {
		return err
	}
	if err := c.conn.SetWriteDeadline(time.Now().Add(c.timeout)); err != nil {
		return err
	}
	_, err = c.conn.Write(b)
	return c.explain(err)
}

// await waits for the next message, for as long as the peer is alive.
func (c *control) await(ctx context.Context, m message) error {
	select {
	case f := <-c.frames:
		return f.decode(m)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// receive is await, for a message that is due now.
func (c *control) receive(ctx context.Context, m message) error {
	return c.step(ctx, "the peer's "+m.kind().String(), func(ctx context.Context) error { return c.await(ctx, m) })
}

// step gives f the time limit to wait for something.
func (c *control) step(ctx context.Context, what string, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("no progress for %v while waiting for %s", c.timeout, what))
	defer cancel()
	return causeOf(ctx, f(ctx))
}

// swap sends one message and receives another.
func (c *control) swap(ctx context.Context, out, in message) error {
	sendErr := c.send(out)
	if err := c.receive(ctx, in); err != nil {
		return err // This has the peer's reason for leaving, which says more than a failed send.
	}
	return sendErr
}

func (c *control) agree(ctx context.Context, ours *plan) error {
	var theirs plan
	if err := c.swap(ctx, ours, &theirs); err != nil {
		return err
	}
	if theirs != *ours {
		return fmt.Errorf("the settings differ: this end runs %q and the peer %.200q; give both the same", ours, &theirs)
	}
	return nil
}

// linger waits, after a whole run, until the peer has received everything and hung up. If this end
// closed first, the peer's heartbeat would reset the connection, and a lost message would not be sent again.
// ctx is the one from newControl.
func (c *control) linger(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(c.timeout):
	}
}

// close tells the peer the reason, if there is one, and gives it a moment to hang up first: closing
// with its messages unread would reset the connection.
func (c *control) close(reason error) {
	defer time.AfterFunc(grace, func() { _ = c.conn.Close() }).Stop()
	if errors.Is(reason, context.Canceled) {
		reason = errors.New("interrupted")
	}
	// The outcome is decided, and the peer may have gone, so errors no longer matter.
	if reason != nil {
		_ = c.send(&failure{printable(reason.Error())})
	}
	c.cancel(nil)
	if tcp, ok := c.conn.(*net.TCPConn); ok {
		_ = tcp.CloseWrite()
	}
	c.tasks.Wait()
	_ = c.conn.Close()
}

func (c *control) localIP() netip.Addr { return peer.IP(c.conn.LocalAddr()) }
func (c *control) peerIP() netip.Addr  { return peer.IP(c.conn.RemoteAddr()) }

// printable makes a peer's text fit for one line of a terminal.
func printable(s string) string {
	return fmt.Sprintf("%.*s", maxReason, strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, s))
}
