package rsocket

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"runtime"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/ucma"
)

// CloseWrite ends this side's stream: the peer reads what was written, and then io.EOF. Reading
// goes on. Later writes, and any that are waiting, fail with syscall.EPIPE.
func (conn *Conn) CloseWrite() error {
	defer runtime.KeepAlive(conn)
	c := conn.made()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	if !c.writeClosed {
		c.writeClosed, c.owed.shutdown = true, true
		c.settle()
		if c.writing.busy || c.blocks.readingFrom {
			c.wake()
		}
	}
	if c.peerClosed {
		return nil
	}
	return c.opError("close", c.broken)
}

// Close ends the connection and frees it. Waiting calls fail with net.ErrClosed, and so does a
// second Close.
//
// It waits until all that was written is in the peer's memory, which does not depend on the peer's
// reading it. If the peer does not answer, Config.Linger says what happens. On iWARP with a C peer,
// it knows only that TCP has taken the bytes.
func (conn *Conn) Close() error {
	defer runtime.KeepAlive(conn)
	if conn != nil {
		conn.cleanup.Stop()
	}
	return conn.made().close()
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
	c.mu.Unlock()
	result := make(chan error, 1)
	go c.finish(cmp.Or(c.config.Linger, backgroundLinger), result)
	var grace <-chan time.Time
	if c.config.Linger == 0 {
		grace = time.After(closeGrace)
	}
	select {
	case err := <-result:
		return c.opError("close", err)
	case <-grace:
		return nil
	}
}

// closeGrace is how long Close waits with no Linger, since net/http calls it with locks held.
const closeGrace = 500 * time.Millisecond

// backgroundLinger is how long delivery goes on then. Tests replace it.
var backgroundLinger = 10 * time.Second

// lastWordLimit bounds the wait to tell a peer that has closed first, and may have gone unnoticed.
// It has room for several tries, and for a short outage. Tests replace it.
var lastWordLimit = 10 * time.Second

// finish delivers what it can, frees the connection, and gives Close its result.
func (c *stream) finish(limit time.Duration, result chan<- error) {
	c.mu.Lock()
	var linger deadline
	c.setDeadline(&linger, time.Now().Add(limit))
	err := c.takeLeave(&linger, limit)
	stop(linger.timer, c.openingTimer)
	unconfirmed, left := c.q.iwarp && !c.readProbes && !c.over(), time.Until(linger.at)
	c.mu.Unlock()
	if !unconfirmed {
		result <- cmp.Or(err, c.free())
		return
	}
	// The bytes are only in TCP's hands, which drops them if the peer sends to a closed socket.
	result <- err
	select {
	case <-c.cm.Done():
	case <-time.After(left):
	}
	_ = c.free() // There is nobody to tell.
}

// takeLeave tells the peer that the connection is closed, and waits until it has heard or has gone.
func (c *stream) takeLeave(linger *deadline, limit time.Duration) error {
	c.poll()
	c.owed.disconnect, c.owed.probe = true, c.readProbes
	c.settle()
	for c.speaking() && (c.owed != owed{} || c.sends.delivered < c.sends.posted) {
		if c.peerClosed && time.Until(linger.at) > lastWordLimit {
			c.setDeadline(linger, time.Now().Add(lastWordLimit))
		}
		if linger.expired {
			c.fail(fmt.Errorf("the peer did not answer within %v: %w", limit, syscall.ETIMEDOUT))
		} else {
			c.wait()
		}
	}
	// As on TCP, it is no error that a peer which has closed or reset the connection missed something.
	cutOff := errors.Is(c.broken, syscall.ETIMEDOUT) || c.config.Linger > 0 && ucma.IsLocalLoss(c.broken)
	if !c.peerClosed && c.sends.delivered < c.sends.lastData && cutOff {
		return fmt.Errorf("some of what was written may be lost: %w", c.broken)
	}
	return nil
}

func (c *stream) free() error { return cmp.Or(c.cm.Close(), c.q.close()) }

// reset is Close with no farewell, and so no wait.
func (c *stream) reset() error {
	c.mu.Lock()
	c.fail(net.ErrClosed)
	c.mu.Unlock()
	return c.close()
}
