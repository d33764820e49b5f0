package rsocket

import (
	"net"
	"runtime"
	"time"
)

// A deadline keeps its timer, so that moving it allocates nothing.
type deadline struct {
	// at is on the monotonic clock, or zero.
	at      time.Time
	expired bool
	timer   *time.Timer
}

// SetDeadline sets both the read and the write deadline.
func (conn *Conn) SetDeadline(t time.Time) error { return conn.setDeadlines(t, true, true) }

// SetReadDeadline sets the time after which Read and WriteTo fail, even if they are waiting already.
// Zero means never. The connection stays usable.
func (conn *Conn) SetReadDeadline(t time.Time) error { return conn.setDeadlines(t, true, false) }

// SetWriteDeadline is like SetReadDeadline, for Write and ReadFrom. A call that times out may have written some bytes.
func (conn *Conn) SetWriteDeadline(t time.Time) error { return conn.setDeadlines(t, false, true) }

func (conn *Conn) setDeadlines(t time.Time, read, write bool) error {
	if !conn.ok() {
		return closedError("set")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	if read {
		c.setDeadline(&c.reading.deadline, t)
	}
	if write {
		c.setDeadline(&c.writing.deadline, t)
	}
	return nil
}

func (c *stream) setDeadline(d *deadline, t time.Time) {
	d.at, d.expired = time.Time{}, false
	if t.IsZero() {
		stop(d.timer)
		return
	}
	now := time.Now()
	left := t.Sub(now)
	if left <= 0 {
		stop(d.timer)
		d.expired = true
		c.wake()
		return
	}
	if d.at = now.Add(left); d.timer == nil {
		d.timer = time.AfterFunc(left, func() { c.expire(d) })
	} else {
		d.timer.Reset(left)
	}
}

func (c *stream) expire(d *deadline) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The deadline may have moved since the timer fired.
	if !d.at.IsZero() && time.Until(d.at) <= 0 {
		d.expired = true
		c.wake()
	}
}

func stop(timers ...*time.Timer) {
	for _, t := range timers {
		if t != nil {
			t.Stop()
		}
	}
}
