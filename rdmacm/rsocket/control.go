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
	// seenData is what lastData was at the last background poll. confirming is the last send whose
	// completion will show that the peer has received it.
	seenData, confirming uint64
	// shutdown is the send that CloseWrite made.
	shutdown uint64
	// failed is set once a send has.
	failed bool
	// unsignaledBytes is how much of the send buffer has been posted since the last signalled send.
	unsignaledBytes int
}

func (s *sendQueue) pending() int { return int(s.posted - s.completed) }

func (s *sendQueue) unconfirmed() bool { return s.delivered < s.lastData }

// next numbers a request, and chooses whether it is signalled.
func (c *stream) next(signal, isRead bool) (id uint64, flags work.Flags) {
	s := &c.sends
	s.posted++
	if !signal && int(s.posted-s.signaled) < c.q.sendDepth/2 && s.unsignaledBytes < c.q.sendBuffer/2 {
		return s.posted, work.Unsignaled
	}
	s.signaled, s.unsignaledBytes = s.posted, 0
	if !c.readProbes || isRead {
		s.confirming = s.posted
	}
	return s.posted, 0
}

// send posts a message, after the write in post[0] if that has any bytes.
func (c *stream) send(post []work.Send, m message, signal bool) {
	var err error
	id, flags := c.next(signal, false)
	switch write := &post[0]; {
	case !c.q.iwarp:
		write.ID, write.Op, write.Flags, write.Imm = id, work.WriteImm, flags, uint32(m)
		_, err = c.q.qp.PostSend(post)
	case len(write.SGL) == 0 && len(write.Inline) == 0:
		word := c.peer.order.word(uint32(m))
		err = c.q.qp.SendInline(id, word[:], flags)
	default: // One batch rings the doorbell once.
		word := c.peer.order.word(uint32(m))
		write.ID, write.Op, write.Flags = id, work.Write, work.Unsignaled
		_, err = c.q.qp.PostSend([]work.Send{*write, {ID: id, Flags: flags, Inline: word[:]}})
	}
	if err != nil {
		c.fail(err)
	}
}

func (c *stream) sent(done *work.Completion) {
	c.sends.completed = max(c.sends.completed, done.ID)
	if !c.readProbes || done.Kind == work.KindRead {
		c.sends.delivered, c.alive.peerSeen = done.ID, true
	}
}

// sendFailed accounts for a send that has failed. The first shows that all before it succeeded.
func (c *stream) sendFailed(id uint64) {
	if s := &c.sends; !s.failed && !c.readProbes {
		s.failed, s.delivered = true, max(s.delivered, id-1)
	}
}

// confirmDelivery finds out whether the last data has arrived, once writes have paused. Otherwise Close
// would have to wait for a peer that has gone since.
func (c *stream) confirmDelivery() {
	switch s := &c.sends; {
	case s.seenData != s.lastData:
		if s.seenData = s.lastData; s.confirming < s.lastData {
			c.schedulePoll()
		}
	case s.confirming < s.lastData && !c.closed && !c.sendsEndAtTCP():
		c.pendingControl.probe = true
		c.sendControl()
	}
}

// pendingControl is the control messages, other than credits, that are waiting to be posted.
type pendingControl struct{ shutdown, disconnect, probe bool }

// canSendControl reports whether control messages may be sent. A peer that has closed is still sent this
// side's disconnect message. That peer waits for either the message or the ACK of its own, and a lost ACK
// is not repeated once this QP is gone: librdmacm on Soft-RoCE would wait for ever. On iWARP, TCP repeats it.
func (c *stream) canSendControl() bool {
	return !c.peerGone() || c.broken == nil && c.closed && !c.q.iwarp
}

// sendControl sends the control messages that are due. If the send queue is full, a completion is on its
// way, and whoever handles that calls this again.
func (c *stream) sendControl() {
	for c.canSendControl() && !c.sendBlocked && c.sends.pending() < c.q.sendDepth+spareSends {
		switch {
		case c.in.due() && !c.closed:
			c.sendCredits()
		case c.pendingControl.shutdown:
			c.pendingControl.shutdown, c.pendingControl.probe = false, c.pendingControl.probe || c.readProbes
			c.send([]work.Send{{}}, messageShutdown, true)
			c.sends.shutdown = c.sends.posted
		// On iWARP a peer that has received this may disconnect with a probe unanswered, so data is confirmed first.
		case c.pendingControl.disconnect && (!c.readProbes || !c.sends.unconfirmed()):
			c.pendingControl.disconnect, c.pendingControl.probe = false, c.readProbes
			c.send([]work.Send{{}}, messageDisconnect, true)
		case c.pendingControl.probe:
			c.pendingControl.probe = false
			c.sendProbe()
		default:
			return
		}
	}
}

func (c *stream) sendCredits() {
	if !c.in.bufferDue() {
		c.send([]work.Send{{}}, c.in.grant(), false)
		return
	}
	offset, count := c.in.offer()
	buffer := c.peer.order.entry(extent{c.q.exposed.Remote(offset), uint32(c.in.half)})
	slot := c.peer.list.Add(int(count%uint64(c.peer.list.length)) * extentSize)
	c.send([]work.Send{{Inline: buffer[:], Remote: slot}}, c.in.grant(), false)
}

// sendProbe posts a signalled request, which the peer's device answers by itself. A read has one byte:
// in Linux 6.1 and 6.12, an empty one that siw_activate_tx takes from its queue ends the connection.
func (c *stream) sendProbe() {
	var err error
	if id, flags := c.next(true, c.readProbes); c.readProbes {
		err = c.q.qp.ReadOne(id, c.q.private.Slice(len(c.q.private.Bytes())-1, 1), c.peer.probeTarget.Remote, flags)
	} else {
		err = c.q.qp.WriteInline(id, nil, c.peer.list.Remote, flags)
	}
	if err != nil {
		c.fail(err)
	}
}

// keepAliveState is what the keep-alive timer remembers.
type keepAliveState struct {
	timer *time.Timer
	// peerSeen is set by any sign of the peer since the timer last fired.
	peerSeen bool
	// waited is how long a probe has gone unanswered. It is counted in steps, not read from the clock, so that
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
	case c.peerGone():
		return
	case a.peerSeen:
		a.peerSeen, a.waited = false, 0
	case a.waited >= c.config.KeepAliveTimeout:
		c.fail(fmt.Errorf("the peer did not answer a keep-alive within %v: %w", c.config.KeepAliveTimeout, syscall.ETIMEDOUT))
		return
	default:
		if a.waited == 0 {
			c.pendingControl.probe = true
			c.sendControl()
		}
		const steps = 4
		next = min(next, c.config.KeepAliveTimeout/steps+1, c.config.KeepAliveTimeout-a.waited)
		a.waited += next
	}
	c.alive.timer.Reset(next)
}
