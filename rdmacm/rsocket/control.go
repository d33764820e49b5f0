package rsocket

import (
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// sendQueue numbers what is posted, from 1. Few sends are signalled, since each completion may wake
// a goroutine. One completion stands for all the sends before it.
type sendQueue struct {
	posted, signaled, completed uint64
	// delivered is the last send that the peer is known to have received, and lastData the last with data.
	delivered, lastData uint64
	// watched is what lastData was when the watcher last looked, and asked the last send whose
	// completion will show delivery.
	watched, asked uint64
	// shutdown is the send that CloseWrite made.
	shutdown uint64
	// failed is set once a send has.
	failed bool
	// quietBytes is how much of the send buffer has been posted since the last signalled send.
	quietBytes int
}

func (s *sendQueue) pending() int { return int(s.posted - s.completed) }

func (s *sendQueue) unconfirmed() bool { return s.delivered < s.lastData }

// number gives a request its ID and its flags.
func (c *stream) number(request *work.Send, signal bool) {
	s := &c.sends
	s.posted++
	request.ID = s.posted
	if signal || int(s.posted-s.signaled) >= c.q.sendDepth/2 || s.quietBytes >= c.q.sendBuffer/2 {
		s.signaled, s.quietBytes = s.posted, 0
		if !c.readProbes || request.Op == work.Read {
			s.asked = s.posted
		}
	} else {
		request.Flags = work.Unsignaled
	}
}

// send posts a message, and the write that goes with it.
func (c *stream) send(write work.Send, m message, signal bool) {
	c.number(&write, signal)
	if err := c.q.post(write, m, c.peer.order); err != nil {
		c.fail(err)
	}
}

func (c *stream) sent(done *work.Completion) {
	c.sends.completed = max(c.sends.completed, done.ID)
	if !c.readProbes || done.Kind == work.KindRead {
		c.sends.delivered, c.alive.heard = done.ID, true
	}
}

// unsent accounts for a send that has failed. The first shows that all before it succeeded.
func (c *stream) unsent(id uint64) {
	if s := &c.sends; !s.failed && !c.readProbes {
		s.failed, s.delivered = true, max(s.delivered, id-1)
	}
}

// confirm finds out whether the last data has arrived, once writes have paused. Otherwise Close
// would have to wait for a peer that has gone since.
func (c *stream) confirm() {
	switch s := &c.sends; {
	case s.watched != s.lastData:
		if s.watched = s.lastData; s.asked < s.lastData {
			c.scheduleWatch()
		}
	case s.asked < s.lastData && !c.closed && !c.sendsEndAtTCP():
		c.owed.probe = true
		c.settle()
	}
}

// owed is the control messages that wait for room in the send queue, apart from credits.
type owed struct{ shutdown, disconnect, probe bool }

// speaking reports whether control messages may be sent. A peer that has closed is still told that
// this side has: it waits for that or for an acknowledgement, which cannot be repeated once the QP is
// gone, and librdmacm on Soft-RoCE would wait for ever. On iWARP, TCP does the repeating.
func (c *stream) speaking() bool { return !c.over() || c.broken == nil && c.closed && !c.q.iwarp }

// settle sends the control messages that are due. If the send queue is full, a completion is on its
// way, and whoever handles that calls this again.
func (c *stream) settle() {
	for c.speaking() && !c.muted && c.sends.pending() < c.q.sendDepth+spareSends {
		switch {
		case c.in.due() && !c.closed:
			c.sendCredits()
		case c.owed.shutdown:
			c.owed.shutdown, c.owed.probe = false, c.owed.probe || c.readProbes
			c.send(work.Send{}, messageShutdown, true)
			c.sends.shutdown = c.sends.posted
		// On iWARP a peer that has heard this may hang up with a probe unanswered, so data is confirmed first.
		case c.owed.disconnect && (!c.readProbes || !c.sends.unconfirmed()):
			c.owed.disconnect, c.owed.probe = false, c.readProbes
			c.send(work.Send{}, messageDisconnect, true)
		case c.owed.probe:
			c.owed.probe = false
			c.sendProbe()
		default:
			return
		}
	}
}

func (c *stream) sendCredits() {
	if !c.in.bufferDue() {
		c.send(work.Send{}, c.in.grant(), false)
		return
	}
	offset, count := c.in.offer()
	buffer := c.peer.order.entry(extent{c.q.exposed.Remote(offset), uint32(c.in.half)})
	slot := c.peer.list.Add(int(count%uint64(c.peer.list.length)) * extentSize)
	c.send(work.Send{Inline: buffer[:], Remote: slot}, c.in.grant(), false)
}

// sendProbe posts a signalled request, which the peer's device answers by itself. A read is never of
// no bytes: Soft-iWARP ends the connection if one arrives while it is transmitting.
func (c *stream) sendProbe() {
	probe := work.Send{Op: work.Write, Remote: c.peer.list.Remote}
	if c.readProbes {
		probe = work.Send{Op: work.Read, Remote: c.peer.beacon.Remote, SGL: []work.SGE{c.q.private.Slice(len(c.q.private.Bytes())-1, 1)}}
	}
	c.number(&probe, true)
	if _, err := c.q.qp.PostSend([]work.Send{probe}); err != nil {
		c.fail(err)
	}
}

// liveness is the state of keep-alives.
type liveness struct {
	timer *time.Timer
	// heard is set by any sign of the peer since the timer last fired.
	heard bool
	// waited is how long a probe has had. It is counted in steps, not read from the clock, so that
	// a process that was suspended sees the answer before it gives up.
	waited time.Duration
}

func (c *stream) keepAlive() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	c.poll()
	next := c.config.KeepAlive
	switch a := &c.alive; {
	case c.over():
		return
	case a.heard:
		a.heard, a.waited = false, 0
	case a.waited >= c.config.KeepAliveTimeout:
		c.fail(fmt.Errorf("the peer did not answer a keep-alive within %v: %w", c.config.KeepAliveTimeout, syscall.ETIMEDOUT))
		return
	default:
		if a.waited == 0 {
			c.owed.probe = true
			c.settle()
		}
		const steps = 4
		next = min(next, c.config.KeepAliveTimeout/steps+1, c.config.KeepAliveTimeout-a.waited)
		a.waited += next
	}
	c.alive.timer.Reset(next)
}
