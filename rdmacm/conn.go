package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Conn is a connection. Data goes through its QP. However the connection ends, the QP is moved to the
// error state, so that every request completes.
//
// The connection also ends, and the peer is told, when its QP fails or is drained, reset or closed.
// If the peer's machine or link fails, no message comes, so the connection ends only once a send has failed.
type Conn struct {
	Link
	// PrivateData is what the peer sent with the handshake, padded with zeros except on iWARP.
	PrivateData []byte
	// Agreed is how many reads and atomics this side may have outstanding, and how many it serves.
	// The QP's ReadDepths gives the values in effect, whose InitiatorDepth may be lower.
	Agreed negotiation.Agreement

	e  *endpoint
	qp qpwatch.Watch
	// starting is held until qp has been set.
	starting sync.Mutex
	// first is the event that completed the handshake. Use events through queue.
	first      Event
	events     chan Event
	makeEvents sync.Once
	// eventsClosed is used only by the ID's handler.
	eventsClosed bool
	// ended is set when the QP is stopped, disconnected when the kernel has finished with the peer, and closed by Close.
	ended, disconnected, closed latch
}

var errNoConn = errs.Invalid("rdmacm: the Conn is nil, or was not made by Connect or Accept")

func (c *Conn) ok() bool { return c != nil && c.e != nil }

// newConn starts from the event that completed the handshake.
func newConn(e *endpoint, qp *uverbs.QP, agreed negotiation.Agreement, data []byte, first *ucma.Event) *Conn {
	c := &Conn{Link: e.link, PrivateData: data, Agreed: agreed, e: e, first: eventOf(first)}
	c.starting.Lock()
	c.qp = qpwatch.Start(qp, c.qpStopped)
	c.starting.Unlock()
	c.endIfFinal(first)
	e.id.Watch(c.handle)
	return c
}

func (c *Conn) qpStopped() {
	c.starting.Lock()
	defer c.starting.Unlock()
	if !c.e.iwarp { // On iWARP the kernel ends the connection, and the peer may have caused the flush.
		c.end(nil)
	}
}

// queue returns the events that NextEvent has yet to return. It is made late, since few programs read it.
func (c *Conn) queue() chan Event {
	c.makeEvents.Do(func() {
		const keptEvents = 16
		c.events = make(chan Event, keptEvents)
		c.events <- c.first
	})
	return c.events
}

// handle is the ID's handler.
func (c *Conn) handle(e ucma.Event, err error) {
	if err != nil {
		c.end(err)
		c.disconnected.set(err, nil)
	} else if !c.eventsClosed {
		c.endIfFinal(&e)
		if events := c.queue(); len(events) == cap(events) {
			select {
			case <-events: // The oldest makes room.
			default:
			}
		}
		c.events <- eventOf(&e)
	}
	kind := EventType(e.Type)
	last := err != nil || (c.e.iwarp || kind == EventTimeWaitExit || kind == EventRejected) && c.disconnected.begun.Load()
	if last && !c.eventsClosed { // The kernel has no more events, so the ID need not wait for Close.
		c.eventsClosed = true
		close(c.queue())
		_ = c.e.id.Close() // There is nobody to tell.
	}
}

// endIfFinal ends the connection if the event says that the peer or the device has gone.
func (c *Conn) endIfFinal(e *ucma.Event) {
	switch EventType(e.Type) {
	case EventDisconnected, EventRejected, EventDeviceRemoved:
		cause := eventError(e)
		c.end(cause)
		if EventType(e.Type) == EventDisconnected && e.Status < 0 {
			cause = advise(syscall.Errno(-e.Status), syscall.ETIMEDOUT, "the peer did not answer")
		}
		c.disconnected.set(cause, nil)
	}
}

// end stops the QP, and then starts a disconnection or answers the peer's. trigger is nil if the QP stopped first.
func (c *Conn) end(trigger error) {
	var cause error
	if !c.ended.begun.Load() {
		cause = c.rootCause(trigger)
	}
	c.ended.set(fail("connection with", c.e.link.Remote, cause), func() {
		c.abandonDisconnect(cause)
		_ = kernel.Do(func() error { c.qp.Halt(); return nil })
		if !c.e.iwarp { // On iWARP, stopping the QP has ended the connection.
			_ = c.e.id.Disconnect() // It fails only if there is nothing left to disconnect.
		}
	})
}

// rootCause looks for a failure that came before the trigger. Either side may disconnect because a
// request has failed, before the QP's failure has been reported here.
func (c *Conn) rootCause(trigger error) error {
	qpErr := c.qp.Err()
	switch {
	case errors.Is(trigger, ErrDisconnected):
		qpErr = kernel.Do(c.qp.Check)
	case trigger == nil:
		qpErr = kernel.Do(c.qp.Check)
		fallthrough
	case errors.Is(trigger, uverbs.ErrClosed):
		if loss := c.e.id.Err(); linkloss.Is(loss) && !errors.Is(qpErr, uverbs.ErrRemoved) {
			return loss
		}
	default:
		return trigger
	}
	if qpErr == nil || c.e.iwarp && errors.Is(qpErr, work.Flushed) {
		return trigger
	}
	if !errors.Is(qpErr, uverbs.ErrClosed) && !errors.Is(qpErr, uverbs.ErrRemoved) {
		qpErr = diagnose(c.e.id, fmt.Errorf("%w: %w", ErrQPFailed, qpErr))
	}
	if c.e.iwarp { // On iWARP a send also fails if the peer disconnects while it is in progress.
		return errs.Explain(trigger, "%w", qpErr)
	}
	return qpErr
}

// Done returns a channel that is closed once the connection has ended and its QP is in the error state.
func (c *Conn) Done() <-chan struct{} {
	if !c.ok() {
		return doneForNil()
	}
	return c.ended.done()
}

// Err returns nil until Done is closed, and then why the connection ended:
//
//   - [ErrDisconnected] if the peer ended it, or uverbs.ErrClosed if this side did
//   - [ErrQPFailed] or uverbs.ErrRemoved
//   - syscall.EADDRNOTAVAIL if, on RoCE, the local address was removed
//   - a [*RejectError] if the peer's Accept was cancelled at the last moment
//
// If the end of the connection flushes a request, Err has the reason by the time that the completion
// is polled. If the QP failed first, wait for Done before calling Err.
func (c *Conn) Err() error {
	if !c.ok() {
		return errNoConn
	}
	return c.ended.err()
}

// NextEvent waits for the connection's next event, starting with the one that completed the
// handshake. Calling it is optional: the connection keeps the newest 16 events. The last event is
// EventTimeWaitExit, or on iWARP EventDisconnected. When no more can come, NextEvent returns Err's error.
func (c *Conn) NextEvent(ctx context.Context) (e Event, _ error) {
	if !c.ok() {
		return Event{}, errNoConn
	}
	ok := false
	select {
	case e, ok = <-c.queue():
	case <-c.closed.done():
		select {
		case e, ok = <-c.queue():
		default:
		}
	case <-ctx.Done():
		return Event{}, fail("wait for an event from", c.e.link.Remote, ctx.Err())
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
	if !c.ok() {
		return errNoConn
	}
	c.end(errs.Explain(uverbs.ErrClosed, "this side disconnected"))
	return fail("disconnect from", c.e.link.Remote, c.awaitDisconnect(ctx))
}

func (c *Conn) awaitDisconnect(ctx context.Context) error {
	for checks, limit := time.Tick(portCheckInterval), time.After(answerTimeout(ctx)); ; {
		select {
		case <-c.disconnected.done():
			if err := c.disconnected.cause; !errors.Is(err, ErrDisconnected) && !errors.As(err, new(*RejectError)) {
				return diagnose(c.e.id, err)
			}
			return nil
		case <-c.closed.done():
			if !c.disconnected.begun.Load() {
				return uverbs.ErrClosed
			}
		case <-checks:
			if err := portDown(c.e.id); err != nil {
				c.abandonDisconnect(err)
				return err
			}
		case <-limit:
			return errNoAnswer()
		case <-ctx.Done():
			return explainDeadline(ctx.Err())
		}
	}
}

// Close ends the connection if need be, and frees it. It does not wait for the peer: while the process
// lives, the kernel repeats the disconnect request until the peer answers, for a minute or two. A program
// that is about to exit can wait for the answer with Disconnect. The QP stays open, and may be closed
// before or after.
func (c *Conn) Close() (err error) {
	if !c.ok() {
		return nil
	}
	c.end(errs.Explain(uverbs.ErrClosed, "this side closed it"))
	c.closed.set(uverbs.ErrClosed, func() {
		if c.e.iwarp || c.disconnected.begun.Load() {
			err = c.e.id.Close()
		} else {
			c.linger()
		}
	})
	return fail("close the connection with", c.e.link.Remote, err)
}
