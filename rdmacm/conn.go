package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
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
// state, so that every request completes.
//
// It also ends, and the peer is told, when its QP fails or is drained, reset or closed. A peer whose
// machine or link fails says nothing, so that ends the connection only once a send has failed.
type Conn struct {
	Link
	// PrivateData is what the peer sent with the handshake, padded with zeros except on iWARP.
	PrivateData []byte
	// Agreed is how many reads and atomics this side may issue, and how many it serves. The QP's
	// ReadDepths gives those in effect, which may issue fewer.
	Agreed negotiation.Agreement

	id     *ucma.ID
	qp     qpwatch.Watch
	peer   Addr
	device string
	iwarp  bool
	// port is the local port that the ID holds, which on the passive side is none.
	port   uint16
	events chan Event
	ending ending
	// parted ends when the kernel has finished with the peer.
	parted ending
	closed ending
	// spent is set once events has been closed. Only the ID's handler uses it.
	spent bool
}

const keptEvents = 16

// newConn starts from the event that ended the handshake.
func newConn(e *endpoint, qp *uverbs.QP, agreed negotiation.Agreement, data []byte, last *ucma.Event) *Conn {
	c := &Conn{
		Link: e.link, PrivateData: data, Agreed: agreed,
		id: e.id, peer: e.link.Remote, device: e.link.Device, iwarp: e.iwarp, events: make(chan Event, keptEvents),
		ending: ending{done: make(chan struct{})}, parted: ending{done: make(chan struct{})}, closed: ending{done: make(chan struct{})},
	}
	if EventType(last.Type) == EventResponse {
		c.port = e.link.Local.port()
	}
	watching := make(chan struct{})
	c.qp = qpwatch.Start(qp, func() {
		if <-watching; !c.iwarp { // There the kernel ends the connection, and a flush may be the peer's doing.
			c.end(nil)
		}
	})
	close(watching)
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
	// The kernel has no more to say of the connection, so the ID need not wait for Close.
	kind := EventType(e.Type)
	last := err != nil || (c.iwarp || kind == EventTimeWaitExit || kind == EventRejected) && c.parted.begun.Load()
	if last && !c.spent {
		c.spent = true
		close(c.events)
		_ = c.id.Close() // There is nobody to tell.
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

// end halts the QP, and then starts a disconnection or answers the peer's. A nil sign is the QP's own.
func (c *Conn) end(sign error) {
	var cause error
	if !c.ending.begun.Load() {
		cause = c.causeOf(sign)
	}
	c.ending.end(fail("connection with", c.peer.String(), cause), func() {
		c.giveUpOn(cause)
		_ = kernel.Do(func() error { c.qp.Halt(); return nil })
		if !c.iwarp { // There the QP is the connection, and halting it has ended that.
			_ = c.id.Disconnect() // It fails only if there is nothing left to disconnect.
		}
	})
}

// causeOf looks for what came before the first sign of the end. Either side may hang up because a
// request has failed, and be quicker than the news of why.
func (c *Conn) causeOf(sign error) error {
	stop := c.qp.Err()
	switch {
	case errors.Is(sign, ErrDisconnected):
		_ = kernel.Do(func() error { stop = c.qp.Check(); return nil })
	case sign == nil:
		_ = kernel.Do(func() error { stop = c.qp.Check(); return nil })
		fallthrough
	case errors.Is(sign, uverbs.ErrClosed):
		if loss := c.id.Err(); ucma.IsLocalLoss(loss) && !errors.Is(stop, uverbs.ErrRemoved) {
			return loss
		}
	default:
		return sign
	}
	if stop == nil || c.iwarp && errors.Is(stop, work.Flushed) {
		return sign
	}
	if !errors.Is(stop, uverbs.ErrClosed) && !errors.Is(stop, uverbs.ErrRemoved) {
		stop = blame(c.id, fmt.Errorf("%w: %w", ErrQPFailed, stop))
	}
	if c.iwarp { // A send also fails there if the peer disconnects under it.
		return errs.Explain(sign, "%w", stop)
	}
	return stop
}

// Done returns a channel that is closed once the connection has ended and its QP is in the error state.
func (c *Conn) Done() <-chan struct{} { return c.made().ending.done }

// Err returns nil until Done is closed, and then why: [ErrDisconnected] if the peer ended the
// connection, uverbs.ErrClosed if this side did, [ErrQPFailed], uverbs.ErrRemoved,
// syscall.EADDRNOTAVAIL if on RoCE the local address was removed, or a [*RejectError] if the peer's
// Accept was cancelled at the last moment. If the ending has flushed a request, Err has the reason
// by the time that its completion is polled. If the QP failed first, wait for Done.
func (c *Conn) Err() error { return c.made().ending.err() }

// NextEvent waits for the connection's next event, starting with the one that completed the
// handshake. Nothing depends on its being called: the connection keeps the newest 16. The last is
// EventTimeWaitExit, or on iWARP EventDisconnected. Once that has been read, or no more can come, it returns Err.
func (c *Conn) NextEvent(ctx context.Context) (Event, error) {
	c = c.made()
	var e Event
	ok := false
	select {
	case e, ok = <-c.events:
	case <-c.closed.done:
		select {
		case e, ok = <-c.events:
		default:
		}
	case <-ctx.Done():
		return Event{}, fail("wait for an event from", c.peer.String(), ctx.Err())
	}
	if !ok {
		return Event{}, c.Err()
	}
	return e, nil
}

// Disconnect ends the connection, and waits until the peer has acknowledged that. Sends that have
// not completed are flushed, and may or may not arrive. Soft-iWARP does not wait: it leaves that to
// TCP. If this side's port is down, the error matches uverbs.ErrPortDown.
func (c *Conn) Disconnect(ctx context.Context) error {
	c = c.made()
	c.end(errs.Explain(uverbs.ErrClosed, "this side disconnected"))
	_, err := bounded(ctx, func(ctx context.Context) (*struct{}, error) { return nil, c.awaitParting(ctx) })
	return fail("disconnect from", c.peer.String(), err)
}

func (c *Conn) awaitParting(ctx context.Context) error {
	for checks := time.Tick(portCheckInterval); ; {
		select {
		case <-c.parted.done:
			if err := c.parted.cause; !errors.Is(err, ErrDisconnected) && !errors.As(err, new(*RejectError)) {
				return blame(c.id, err)
			}
			return nil
		case <-c.closed.done:
			if !c.parted.begun.Load() {
				return uverbs.ErrClosed
			}
		case <-checks:
			if err := portDown(c.id); err != nil {
				c.giveUpOn(err)
				return err
			}
		case <-ctx.Done():
			return unanswered(ctx.Err())
		}
	}
}

// Close ends the connection if need be, and frees it. It does not wait: while the process lives, the
// peer is told again until it answers, for a minute or two. A program that is about to exit can wait
// for that with Disconnect. The QP stays open, and may be closed before or after.
func (c *Conn) Close() (err error) {
	if c.made() == unmadeConn {
		return nil
	}
	c.end(errs.Explain(uverbs.ErrClosed, "this side closed it"))
	c.closed.end(uverbs.ErrClosed, func() {
		if c.iwarp || c.parted.begun.Load() {
			err = c.id.Close()
		} else {
			c.linger()
		}
	})
	return fail("close the connection with", c.peer.String(), err)
}
