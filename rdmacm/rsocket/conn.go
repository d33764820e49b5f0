package rsocket

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// Conn is a stream of bytes in each direction. It is a [net.Conn], and is safe for concurrent use.
// Close it even after an error. One that is dropped is closed when it is collected.
type Conn struct {
	s       *stream
	cleanup runtime.Cleanup
}

func (conn *Conn) ok() bool { return conn != nil && conn.s != nil }

// A stream is a Conn's state. Timers and goroutines refer only to this, so a dropped Conn can be collected.
type stream struct {
	local, remote *net.TCPAddr

	config Config
	cm     *rdmacm.Conn
	q      *queues
	peer   hello
	// readProbes is set on iWARP if the peer has a probe target. On iWARP a send completes once TCP has
	// taken it, and only a read shows that the peer has received what went before.
	readProbes bool

	// mu guards the rest. It is not held while waiting, or while data is copied.
	mu sync.Mutex
	poller
	in             recvWindow
	spilled        bytes.Buffer // unread bytes that came before those in the ring
	out            sendWindow
	sends          sendQueue
	blocks         blockPool
	pendingControl pendingControl
	alive          keepAliveState
	reading        direction
	writing        direction
	// directionFree is signalled when a direction may have become free.
	directionFree sync.Cond

	// sendBlocked is set while the passive side of an iWARP connection may not send yet.
	sendBlocked bool
	// firstSendTimer runs unblockSends or sendFirstProbe, on iWARP.
	firstSendTimer *time.Timer

	closed, writeClosed, peerClosed bool
	// broken is why the connection has failed. If violated is set, the peer broke the protocol, and its messages are ignored.
	broken   error
	violated bool
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// firstSendDelay is how long the passive side of an iWARP connection waits for the active side to
// send first, as iWARP requires. librdmacm sends nothing until its program uses the socket. After this
// delay it has processed the MPA reply, which an earlier message would corrupt.
const firstSendDelay = time.Second

func newConn(config Config, cm *rdmacm.Conn, q *queues, peer hello, passive bool) *Conn {
	c := &stream{
		local: tcpAddr(cm.Local), remote: tcpAddr(cm.Remote),
		config: config, cm: cm, q: q, peer: peer, readProbes: q.iwarp && cm.Agreed.InitiatorDepth > 0 && peer.probeTarget.length > 0,
		in: newRecvWindow(q.recvBuffer, q.recvDepth), out: newSendWindow(peer),
		blocks: newBlockPool(q.private.Bytes()[:q.sendBuffer]), sendBlocked: q.iwarp && passive,
	}
	c.polled.L, c.directionFree.L = &c.mu, &c.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pollTimer, c.pollDue = time.AfterFunc(backgroundPollDelay, c.pollInBackground), true
	if config.KeepAlive != uverbs.None {
		c.alive.timer = time.AfterFunc(config.KeepAlive, c.keepAlive)
	}
	if c.sendBlocked {
		c.firstSendTimer = time.AfterFunc(firstSendDelay, c.unblockSends)
	} else if q.iwarp {
		c.firstSendTimer = time.AfterFunc(firstSendDelay/4, c.sendFirstProbe)
	}
	c.sendControl()
	conn := &Conn{s: c}
	conn.cleanup = runtime.AddCleanup(conn, func(c *stream) { go c.close() }, c) //nolint:errcheck // There is nobody to tell.
	return conn
}

// sendsEndAtTCP reports whether nothing can show that the peer has received a send.
func (c *stream) sendsEndAtTCP() bool { return c.q.iwarp && !c.readProbes }

func tcpAddr(a rdmacm.Addr) *net.TCPAddr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(a.IP, a.Port))
}

func (c *stream) unblockSends() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sendBlocked {
		c.sendBlocked = false
		c.sendControl()
		c.wake()
	}
}

// sendFirstProbe probes a peer that has sent nothing yet. In Linux 6.1 and 6.12, siw_accept starts to read
// its socket only after it has replied. What arrives in between stays unread until more comes.
func (c *stream) sendFirstProbe() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.alive.peerSeen && !c.closed {
		c.pendingControl.probe = true
		c.sendControl()
	}
}

// LocalAddr returns this side's address, a *net.TCPAddr. Calls share it, so do not change it.
func (conn *Conn) LocalAddr() net.Addr {
	if !conn.ok() {
		return new(net.TCPAddr)
	}
	return conn.s.local
}

// RemoteAddr returns the peer's address, a *net.TCPAddr. Calls share it, so do not change it.
func (conn *Conn) RemoteAddr() net.Addr {
	if !conn.ok() {
		return new(net.TCPAddr)
	}
	return conn.s.remote
}

func (c *stream) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // Only the end of the stream itself goes unwrapped.
		return err
	}
	return opError(op, c.local, c.remote, err)
}

// A direction is reading or writing. One call at a time holds it, so that calls' bytes are not interleaved.
type direction struct {
	busy bool
	deadline
}

// check returns an error if this side has closed, or the direction's deadline has passed.
func (c *stream) check(d *direction) error {
	switch {
	case c.closed:
		return net.ErrClosed
	case d.expired:
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (c *stream) acquire(d *direction) error {
	for {
		if err := c.check(d); err != nil {
			return err
		}
		if !d.busy {
			d.busy = true
			return nil
		}
		c.directionFree.Wait()
	}
}

func (c *stream) release(d *direction) {
	d.busy = false
	c.directionFree.Broadcast()
}
