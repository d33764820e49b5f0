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
	defer runtime.KeepAlive(conn)
	c := conn.made()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.poll()
	if !c.writeClosed {
		c.writeClosed, c.owed.shutdown = true, true
		c.settle()
		if c.writing.busy || c.blocks.readingFrom {
			c.wake()
		}
	}
	told := func() bool { return !c.owed.shutdown && c.sends.delivered >= c.sends.shutdown }
	c.await(func() bool { return c.over() || told() }, time.Now().Add(c.linger()), c.mayHurry())
	switch {
	case c.peerClosed || told():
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
// It waits until all that was written is in the peer's memory, which does not depend on the peer's
// reading it, for Config.Linger at most. It returns nil only if that is so, or if the peer has closed
// and so wants no more. On iWARP with a C peer, it knows only that TCP has taken the bytes.
func (conn *Conn) Close() error {
	defer runtime.KeepAlive(conn)
	if conn != nil {
		conn.cleanup.Stop()
	}
	return conn.made().close()
}

// closeGrace is how long a call waits when only the end of the stream is left to deliver. That is
// enough to send it again, and no more, since net/http closes its idle connections one after another.
const closeGrace = 700 * time.Millisecond

// Tests replace these.
var (
	defaultLinger = 10 * time.Second
	// lastWordLimit bounds the wait to tell a peer that has closed first, and may have gone unnoticed.
	// It has room for several tries, and for a short outage.
	lastWordLimit = 10 * time.Second
)

func (c *stream) linger() time.Duration { return cmp.Or(c.config.Linger, defaultLinger) }

// mayHurry reports whether a call that begins now need wait no longer than closeGrace.
func (c *stream) mayHurry() bool { return c.config.Linger == 0 && !c.sends.unconfirmed() }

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
	stop(c.reading.timer, c.writing.timer, c.alive.timer, c.watchTimer)
	c.wake()
	c.poll()
	c.owed.disconnect, c.owed.probe = true, c.readProbes && c.sends.unconfirmed()
	c.settle()
	end := time.Now().Add(c.linger())
	c.await(c.parted, end, c.mayHurry())
	if !c.parted() && (c.config.Linger > 0 || time.Until(end) <= 0) {
		c.fail(c.unanswered())
	}
	err := c.loss()
	// If the bytes are only in TCP's hands, it drops them when the peer sends to a closed socket.
	finished := c.parted() && (!c.sendsEndAtTCP() || c.over())
	c.mu.Unlock()
	if finished {
		return c.opError("close", cmp.Or(err, c.free()))
	}
	go c.finish(end)
	return c.opError("close", err)
}

// parted reports whether the peer has received the news of Close, or never will.
func (c *stream) parted() bool {
	return !c.speaking() || c.owed == owed{} && c.sends.delivered == c.sends.posted
}

// await waits until done or until end. It gives up sooner if it may hurry, or once the peer has closed.
func (c *stream) await(done func() bool, end time.Time, hurry bool) {
	var limit deadline
	defer func() { stop(limit.timer) }()
	for !done() && !limit.expired {
		left := time.Until(end)
		switch {
		case hurry || c.peerClosed && c.config.Linger == 0:
			left = min(left, closeGrace)
		case c.peerClosed:
			left = min(left, lastWordLimit)
		}
		if at := time.Now().Add(left); limit.at.IsZero() || at.Before(limit.at) {
			c.setDeadline(&limit, at)
		}
		if !limit.expired {
			c.wait()
		}
	}
}

// loss returns an error if the connection has failed with data unconfirmed. As on TCP, it is no
// loss that a peer which has closed missed something.
func (c *stream) loss() error {
	if c.broken == nil || c.peerClosed || !c.sends.unconfirmed() {
		return nil
	}
	for c.leading { // It has been woken, and may hold completions.
		c.polled.Wait()
	}
	if !c.readProbes && !c.sends.failed { // A send that succeeded unsignalled is known by not being flushed.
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

// finish goes on delivering the end of the stream after Close has returned, and frees the connection.
func (c *stream) finish(end time.Time) {
	c.mu.Lock()
	var limit deadline
	for c.setDeadline(&limit, end); !c.parted() && !limit.expired; {
		c.wait()
	}
	stop(limit.timer)
	inTCP := c.sendsEndAtTCP() && !c.over()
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
	stop(c.openingTimer)
	c.mu.Unlock()
	return cmp.Or(c.cm.Close(), c.q.close())
}

// reset is Close with no farewell, and so no wait.
func (c *stream) reset() error {
	c.mu.Lock()
	c.fail(net.ErrClosed)
	c.mu.Unlock()
	return c.close()
}
