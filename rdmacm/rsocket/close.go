package rsocket

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"runtime"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// CloseWrite ends this side's stream: the peer reads what was written, and then io.EOF. Reading
// goes on. Later writes, and any that are waiting, fail with syscall.EPIPE.
//
// It waits as Close does, so that the program may exit next. If it times out, delivery goes on.
func (conn *Conn) CloseWrite() error {
	if !conn.ok() {
		return closedError("close")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.poll()
	if !c.writeClosed {
		c.writeClosed, c.pendingControl.shutdown = true, true
		c.sendControl()
		if c.writing.busy || c.blocks.readingFrom {
			c.wake()
		}
	}
	delivered := func() bool { return !c.pendingControl.shutdown && c.sends.delivered >= c.sends.shutdown }
	c.await(func() bool { return c.peerGone() || delivered() }, time.Now().Add(c.linger()), c.graceIsEnough())
	switch {
	case c.peerClosed || delivered():
		return nil
	case c.broken != nil:
		return c.opError("close", c.broken)
	case c.sends.unconfirmed():
		return c.opError("close", mayBeLost(c.unanswered()))
	}
	return nil
}

// Close ends the connection and frees it. Waiting calls fail with net.ErrClosed, and so does a
// second Close.
//
// Close waits, for Config.Linger at most, until all that was written is in the peer's memory. The peer
// need not have read it. Close returns nil only if the data has arrived, or if the peer has closed and so
// wants no more. On iWARP with a C peer, it knows only that TCP has taken the bytes.
func (conn *Conn) Close() error {
	if !conn.ok() {
		return closedError("close")
	}
	defer runtime.KeepAlive(conn)
	conn.cleanup.Stop()
	return conn.s.close()
}

// closeGrace is how long a call waits when only the end of the stream is left to deliver. That is
// enough to send it again, and no more, since net/http closes its idle connections one after another.
const closeGrace = 700 * time.Millisecond

// Tests replace these.
var (
	defaultLinger = 10 * time.Second
	// lateCloseLimit bounds the wait to send the disconnect message to a peer that closed first, and may have
	// exited since. It has room for several retransmissions, and for a short outage.
	lateCloseLimit = 10 * time.Second
)

func (c *stream) linger() time.Duration { return cmp.Or(c.config.Linger, defaultLinger) }

// graceIsEnough reports whether a Close or CloseWrite that begins now need wait no longer than closeGrace.
func (c *stream) graceIsEnough() bool { return c.config.Linger == 0 && !c.sends.unconfirmed() }

func (c *stream) unanswered() error {
	return fmt.Errorf("the peer did not answer within %v: %w", c.linger(), syscall.ETIMEDOUT)
}

func mayBeLost(cause error) error {
	return fmt.Errorf("some of what was written may be lost: %w", cause)
}

func (c *stream) close() error {
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	c.closed = true
	stop(c.reading.timer, c.writing.timer, c.alive.timer, c.pollTimer)
	c.wake()
	c.poll()
	c.pendingControl.disconnect, c.pendingControl.probe = true, c.readProbes && c.sends.unconfirmed()
	c.sendControl()
	end := time.Now().Add(c.linger())
	c.await(c.closeDelivered, end, c.graceIsEnough())
	if !c.closeDelivered() && (c.config.Linger > 0 || time.Until(end) <= 0) {
		c.fail(c.unanswered())
	}
	err := c.dataLoss()
	// Bytes that only TCP holds are dropped if the peer sends to a closed socket, so the socket stays open.
	finished := c.closeDelivered() && (!c.sendsEndAtTCP() || c.peerGone())
	c.mu.Unlock()
	if finished {
		return c.opError("close", cmp.Or(err, c.free()))
	}
	go c.closeInBackground(end)
	return c.opError("close", err)
}

// closeDelivered reports whether the peer has received the disconnect message, or never will.
func (c *stream) closeDelivered() bool {
	return !c.canSendControl() || c.pendingControl == pendingControl{} && c.sends.delivered == c.sends.posted
}

// await waits until done or until end. It gives up sooner if brief is set, or once the peer has closed.
func (c *stream) await(done func() bool, end time.Time, brief bool) {
	var limit deadline
	defer func() { stop(limit.timer) }()
	for !done() && !limit.expired {
		left := time.Until(end)
		switch {
		case brief || c.peerClosed && c.config.Linger == 0:
			left = min(left, closeGrace)
		case c.peerClosed:
			left = min(left, lateCloseLimit)
		}
		if at := time.Now().Add(left); limit.at.IsZero() || at.Before(limit.at) {
			c.setDeadline(&limit, at)
		}
		if !limit.expired {
			c.wait()
		}
	}
}

// dataLoss returns an error if the connection has failed with data unconfirmed. As on TCP, data that
// misses a peer which has closed does not count.
func (c *stream) dataLoss() error {
	if c.broken == nil || c.peerClosed || !c.sends.unconfirmed() {
		return nil
	}
	for c.leading { // It has been woken, and may hold completions.
		c.polled.Wait()
	}
	if !c.readProbes && !c.sends.failed { // An unsignalled send has succeeded if draining does not flush it.
		const longestDrain = 5 * time.Second
		ctx, cancel := context.WithTimeout(context.Background(), longestDrain)
		defer cancel()
		if rest, err := c.q.qp.Drain(ctx); err == nil {
			c.handle(append(rest, work.Completion{ID: c.sends.posted + 1, Status: work.Flushed}))
		}
	}
	if c.peerClosed || !c.sends.unconfirmed() {
		return nil
	}
	return mayBeLost(c.broken)
}

// closeInBackground goes on delivering the end of the stream after Close has returned, and frees the connection.
func (c *stream) closeInBackground(end time.Time) {
	c.mu.Lock()
	var limit deadline
	for c.setDeadline(&limit, end); !c.closeDelivered() && !limit.expired; {
		c.wait()
	}
	stop(limit.timer)
	inTCP := c.sendsEndAtTCP() && !c.peerGone()
	c.mu.Unlock()
	if inTCP {
		select {
		case <-c.cm.Done():
		case <-time.After(time.Until(end)):
		}
	}
	_ = c.free() // There is nobody to tell.
}

func (c *stream) free() error {
	c.mu.Lock()
	stop(c.firstSendTimer)
	c.mu.Unlock()
	return cmp.Or(c.cm.Close(), c.q.close())
}

// reset is like Close, but sends no disconnect message and does not wait.
func (c *stream) reset() error {
	c.mu.Lock()
	c.fail(net.ErrClosed)
	c.mu.Unlock()
	return c.close()
}
