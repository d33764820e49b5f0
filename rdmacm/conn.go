package rdmacm

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// ending records the first reason for which something ended.
type ending struct {
	once  sync.Once
	begun atomic.Bool
	cause error
	done  chan struct{}
}

// end calls undo and records cause, the first time. Every call returns only once that is done.
func (e *ending) end(cause error, undo func()) {
	e.once.Do(func() {
		e.begun.Store(true)
		undo()
		e.cause = cause
		close(e.done)
	})
}

// err waits for an undo that is under way, so whoever has seen its effects gets the cause.
func (e *ending) err() error {
	if !e.begun.Load() {
		return nil
	}
	<-e.done
	return e.cause
}

// Conn is a connection. Data goes through its QP. However it ends, the QP is moved to the error
// state, so that every request completes. It must be closed even then.
//
// A peer whose machine or link fails says nothing, and shows only as a failed send.
type Conn struct {
	Link
	// PrivateData is what the peer sent with the handshake, padded with zeros except on iWARP.
	PrivateData []byte
	// Agreed is how many reads and atomics this side may issue, and how many it serves. The QP's
	// ReadDepths gives those in effect, which may issue fewer.
	Agreed negotiation.Agreement

	id     *ucma.ID
	qp     *uverbs.QP
	peer   Addr
	iwarp  bool
	events chan Event
	ending ending
	// parted ends when the kernel has finished with the peer.
	parted ending
	// spent is set once events has been closed. Only the ID's handler uses it.
	spent bool
}

const keptEvents = 16

// newConn starts from the event that ended the handshake.
func newConn(e *endpoint, qp *uverbs.QP, agreed negotiation.Agreement, data []byte, last *ucma.Event) *Conn {
	c := &Conn{
		Link: e.link, PrivateData: data, Agreed: agreed,
		id: e.id, qp: qp, peer: e.link.Remote, iwarp: e.iwarp, events: make(chan Event, keptEvents),
		ending: ending{done: make(chan struct{})}, parted: ending{done: make(chan struct{})},
	}
	c.watch(*last, nil)
	c.id.Watch(c.watch)
	return c
}

func (c *Conn) watch(e ucma.Event, err error) {
	if err == nil {
		if !c.spent {
			c.handle(&e)
		}
	} else {
		c.end(err)
		c.parted.end(err, func() {})
	}
	// The kernel keeps the ID until Close, but has no more to say of the connection.
	last := err != nil || (c.iwarp || EventType(e.Type) == EventTimeWaitExit) && c.parted.begun.Load()
	if last && !c.spent {
		c.spent = true
		close(c.events)
	}
}

func (c *Conn) handle(e *ucma.Event) {
	switch EventType(e.Type) {
	case EventDisconnected, EventRejected, EventDeviceRemoved:
		cause := eventError(e)
		c.end(cause)
		if EventType(e.Type) == EventDisconnected && e.Status < 0 {
			cause = advise(syscall.Errno(-e.Status), syscall.ETIMEDOUT, "the peer did not answer")
		}
		c.parted.end(cause, func() {})
	}
	for event := (Event{Type: EventType(e.Type), Status: int(e.Status), Depths: depthsOf(e)}); ; {
		select {
		case c.events <- event:
			return
		default:
		}
		select {
		case <-c.events:
		default:
		}
	}
}

// end halts the QP, and then starts a disconnection or answers the peer's.
func (c *Conn) end(cause error) {
	if !c.ending.begun.Load() && errors.Is(cause, uverbs.ErrClosed) {
		// A program that hangs up because a request has failed may be quicker than the news of why.
		if loss := c.id.Err(); ucma.IsLocalLoss(loss) {
			cause = loss
		}
	}
	c.ending.end(fail("connection with", c.peer.String(), cause), func() {
		halt(c.qp)
		if !c.iwarp { // There the QP is the connection, and halting it has ended that.
			_ = c.id.Disconnect() // It fails only if there is nothing left to disconnect.
		}
	})
}

// Done returns a channel that is closed once the connection has ended and its QP is in the error state.
func (c *Conn) Done() <-chan struct{} { return c.made().ending.done }

// Err returns nil until Done is closed, and then why: [ErrDisconnected] if the peer ended the
// connection, uverbs.ErrClosed if this side did, uverbs.ErrRemoved, syscall.EADDRNOTAVAIL if on
// RoCE the local address was removed, or a [*RejectError] if the peer's Accept was cancelled at the
// last moment. If the ending has flushed a request, Err has the reason by the time that its
// completion is polled.
func (c *Conn) Err() error { return c.made().ending.err() }

// NextEvent waits for the connection's next event, starting with the one that completed the
// handshake. Nothing depends on its being called: the connection keeps the newest 16. The last is
// EventTimeWaitExit, or on iWARP EventDisconnected. Once that has been read, or no more can come, it returns Err.
func (c *Conn) NextEvent(ctx context.Context) (Event, error) {
	c = c.made()
	select {
	case e, ok := <-c.events:
		if !ok {
			return Event{}, c.Err()
		}
		return e, nil
	case <-ctx.Done():
		return Event{}, fail("wait for an event from", c.peer.String(), ctx.Err())
	}
}

// Disconnect ends the connection, and waits until the peer has acknowledged that. Sends that have
// not completed are flushed, and may or may not arrive. Soft-iWARP does not wait: it leaves that to
// TCP. If this side's port is down, the error matches uverbs.ErrPortDown.
func (c *Conn) Disconnect(ctx context.Context) error {
	c = c.made()
	c.end(explain(uverbs.ErrClosed, "this side disconnected"))
	return fail("disconnect from", c.peer.String(), c.awaitParting(ctx))
}

func (c *Conn) awaitParting(ctx context.Context) error {
	for checks := time.Tick(portCheckInterval); ; {
		select {
		case <-c.parted.done:
			if err := c.parted.cause; !errors.Is(err, ErrDisconnected) && !errors.As(err, new(*RejectError)) {
				return blame(c.id, err)
			}
			return nil
		case <-checks:
			if err := portDown(c.id); err != nil {
				return err
			}
		case <-ctx.Done():
			return unanswered(ctx.Err())
		}
	}
}

// Close ends the connection if need be, and frees it. It does not wait for the peer, which is told
// only once; on a network that may lose packets, call Disconnect first. The QP stays open, and may
// be closed before or after.
func (c *Conn) Close() error {
	if c.made() == unmadeConn {
		return nil
	}
	c.end(explain(uverbs.ErrClosed, "this side closed it"))
	return fail("close the connection with", c.peer.String(), c.id.Close())
}
