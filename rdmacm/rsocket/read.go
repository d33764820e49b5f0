package rsocket

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"runtime"

	"github.com/goverbs/goverbs/internal/errs"
)

// Read reads what has arrived, and waits if nothing has. It returns io.EOF once the peer has closed
// its stream and all of it has been read. If the connection fails, what arrived before is read first.
func (conn *Conn) Read(p []byte) (n int, err error) {
	if !conn.ok() {
		return 0, closedError("read")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	c.mu.Lock()
	if err = c.acquire(&c.reading); err == nil {
		n, err = c.read(p)
		c.release(&c.reading)
	}
	c.mu.Unlock()
	return n, c.opError("read", err)
}

func (c *stream) read(p []byte) (n int, err error) {
	for n < len(p) && (n == 0 || c.spilled.Len() > 0 || c.in.read < c.in.filled) {
		data, err := c.awaitData()
		if err != nil && n > 0 {
			break // The next call meets the error.
		} else if err != nil {
			return 0, err
		}
		c.mu.Unlock()
		copied := copy(p[n:], data)
		c.mu.Lock()
		c.consume(copied)
		n += copied
	}
	return n, nil
}

// awaitData returns some unread bytes, which stay valid until they are consumed.
func (c *stream) awaitData() ([]byte, error) {
	for {
		if err := c.check(&c.reading); err != nil {
			return nil, err
		}
		c.poll()
		switch offset, n := c.in.unread(); {
		case c.spilled.Len() > 0:
			return c.spilled.Bytes(), nil
		case n > 0:
			return c.q.ring[offset : offset+n : offset+n], nil
		case c.in.ended && !c.violated:
			return nil, io.EOF
		case c.broken != nil && !c.leading: // A leader may hold data that came before the failure.
			return nil, c.broken
		}
		c.wait()
	}
}

func (c *stream) consume(n int) {
	if c.spilled.Len() > 0 {
		c.spilled.Next(n)
		return
	}
	c.in.read += uint64(n)
	c.sendControl()
}

// spill moves unread bytes from a full ring to the heap, and reports whether it did. A write that must wait
// calls it, so that two ends with small buffers can each write as much as large ones before either reads.
func (c *stream) spill() bool {
	if c.in.filled < c.in.offered || c.reading.busy || c.config.sizes() != (sizes{}) ||
		c.spilled.Len()+c.q.recvBuffer >= largeSizes.recvBuffer {
		return false
	}
	offset, n := c.in.unread()
	c.spilled.Write(c.q.ring[offset : offset+n])
	c.in.read += uint64(n)
	c.sendControl()
	return n > 0
}

var errBadCount = errors.New("the reader or writer returned an impossible count")

// WriteTo writes the peer's stream to w until it ends. w's errors are returned as they are.
func (conn *Conn) WriteTo(w io.Writer) (total int64, err error) {
	if !conn.ok() {
		return 0, closedError("read")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	if w == nil {
		return 0, c.opError("writeto", errs.Invalid("the writer is nil"))
	}
	var private []byte
	if !readsOnce(w) {
		private = make([]byte, copySize)
	}
	for {
		n, ended, err := c.writeSomeTo(w, private)
		if total += int64(n); ended || err != nil {
			return total, err
		}
	}
}

const copySize = 32 << 10

// readsOnce reports whether w reads each byte only once, and so may be given the receive buffer itself. A peer
// that breaks the protocol can change that at any time, so another writer might check one value and use another.
func readsOnce(w io.Writer) bool {
	switch w.(type) {
	case *Conn, *net.TCPConn, *net.UnixConn, *os.File, *bytes.Buffer:
		return true
	}
	return w == io.Discard
}

// writeSomeTo makes one write to w. It first copies the data to private, unless that is nil.
func (c *stream) writeSomeTo(w io.Writer, private []byte) (n int, ended bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.acquire(&c.reading); err != nil {
		return 0, false, c.opError("read", err)
	}
	defer c.release(&c.reading)
	data, err := c.awaitData()
	if errors.Is(err, io.EOF) {
		return 0, true, nil
	} else if err != nil {
		return 0, false, c.opError("read", err)
	}
	// Stopping at the end of a half lets the peer fill that while w has the other.
	data = data[:min(len(data), c.in.half-int(c.in.read%uint64(c.in.half)))]
	c.unlocked(func() {
		if private != nil {
			data = private[:copy(private, data)]
		}
		n, err = w.Write(data)
	})
	if n < 0 || n > len(data) {
		return 0, false, c.opError("writeto", errBadCount)
	}
	if c.consume(n); n < len(data) && err == nil {
		err = io.ErrShortWrite
	}
	return n, false, err
}

// unlocked runs the caller's code, which may block or panic.
func (c *stream) unlocked(f func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	f()
}
