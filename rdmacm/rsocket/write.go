package rsocket

import (
	"io"
	"math"
	"runtime"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Write sends p, waiting while the peer has no room for it. When it returns, the bytes are with the
// device, and p can be reused. The bytes of concurrent writes are not interleaved.
func (conn *Conn) Write(p []byte) (n int, err error) {
	if !conn.ok() {
		return 0, closedError("write")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	c.mu.Lock()
	if err = c.acquire(&c.writing); err == nil {
		n, err = c.write(p)
		c.release(&c.writing)
	}
	c.mu.Unlock()
	return n, c.opError("write", err)
}

func (c *stream) write(p []byte) (total int, err error) {
	if len(p) == 0 {
		return 0, c.checkWrite()
	}
	for total < len(p) && err == nil {
		var n int
		n, err = c.writeSome(p[total:])
		total += n
	}
	return total, err
}

// writeSome sends one message.
func (c *stream) writeSome(p []byte) (int, error) {
	room, err := c.awaitRoom()
	if err != nil {
		return 0, err
	}
	if p = p[:min(len(p), room)]; len(p) <= maxInline {
		return c.sendData([]work.Send{{Inline: p}}, len(p))
	}
	b, err := c.awaitBlock(len(p))
	if err != nil {
		return 0, err
	}
	c.mu.Unlock()
	n := copy(b.free(), p)
	c.mu.Lock()
	b.held = false
	// Only the call that holds the direction uses up room, so it is still there.
	if err := c.checkWrite(); err != nil {
		return 0, err
	}
	return c.sendFrom(b, n)
}

// checkWrite returns an error if no write can succeed now.
func (c *stream) checkWrite() error {
	switch err := c.check(&c.writing); {
	case err != nil:
		return err
	case c.writeClosed:
		return errWriteClosed
	case c.peerClosed:
		return errPeerClosed
	}
	return c.broken
}

// awaitRoom waits until a data message can be sent, and returns how many bytes it may carry.
func (c *stream) awaitRoom() (int, error) {
	for {
		c.poll()
		if err := c.checkWrite(); err != nil {
			return 0, err
		}
		if room := c.out.room(); room > 0 && !c.sendBlocked && c.sends.pending() < c.q.sendDepth {
			return room, nil
		}
		if !c.spill() {
			c.wait()
		}
	}
}

// awaitBlock waits for a block of the send buffer, to put up to n bytes in.
func (c *stream) awaitBlock(n int) (*block, error) {
	for {
		if err := c.checkWrite(); err != nil {
			return nil, err
		}
		if b := c.blocks.hold(n, c.sends.completed); b != nil {
			return b, nil
		}
		if c.sends.signaled <= c.sends.completed { // No completion is coming to free one.
			c.pendingControl.probe = true
			if c.sendControl(); c.peerGone() {
				continue
			}
		}
		c.wait()
	}
}

// sendFrom sends the next n bytes of a block.
func (c *stream) sendFrom(b *block, n int) (int, error) {
	data := c.q.private.Slice(b.start+b.used, n)
	b.used, b.last = b.used+n, c.sends.posted+1
	c.sends.unsignaledBytes += n
	return c.sendData([]work.Send{{SGL: []work.SGE{data}}}, n)
}

func (c *stream) sendData(write []work.Send, n int) (int, error) {
	write[0].Remote = c.out.take(n)
	// A write that comes alone is confirmed by its own completion, which saves a probe.
	first := c.sends.lastData == c.sends.seenData && !c.q.iwarp
	if c.send(write, kindData|message(n), first); c.broken != nil {
		c.poll() // The peer may have said why.
		return 0, c.checkWrite()
	}
	c.sends.lastData = c.sends.posted
	c.schedulePoll()
	return n, nil
}

// ReadFrom sends what r yields until io.EOF, having it read straight into the send buffer. Other
// writes can go on while r blocks. r's errors are returned as they are.
func (conn *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	if !conn.ok() {
		return 0, closedError("write")
	}
	defer runtime.KeepAlive(conn)
	c := conn.s
	if r == nil {
		return 0, c.opError("readfrom", errs.Invalid("the reader is nil"))
	}
	c.mu.Lock()
	if c.blocks.readingFrom {
		c.mu.Unlock()
		return io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{r})
	}
	defer c.mu.Unlock()
	c.blocks.readingFrom = true
	defer func() { c.blocks.readingFrom = false }()
	for {
		n, err := c.readSomeFrom(r)
		if total += int64(n); err == io.EOF { //nolint:errorlint // io.Reader's contract is this very value.
			return total, nil
		} else if err != nil {
			return total, err
		}
	}
}

func (c *stream) readSomeFrom(r io.Reader) (int, error) {
	b, err := c.awaitBlock(math.MaxInt)
	if err != nil {
		return 0, c.opError("write", err)
	}
	defer func() { b.held = false }()
	var n int
	var readErr error
	space := b.free()
	c.unlocked(func() { n, readErr = r.Read(space) })
	if n < 0 || n > len(space) {
		return 0, c.opError("readfrom", errBadCount)
	}
	if n, err = c.writeBlock(b, n); err != nil {
		return n, c.opError("write", err)
	}
	return n, readErr
}

// writeBlock is Write for the next n bytes of a block.
func (c *stream) writeBlock(b *block, n int) (total int, err error) {
	if n == 0 {
		return 0, nil
	}
	if err := c.acquire(&c.writing); err != nil {
		return 0, err
	}
	defer c.release(&c.writing)
	for total < n {
		room, err := c.awaitRoom()
		if err != nil {
			return total, err
		}
		sent, err := c.sendFrom(b, min(n-total, room))
		if total += sent; err != nil {
			return total, err
		}
	}
	return total, nil
}
