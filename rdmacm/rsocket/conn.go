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

// stream is apart from its Conn, which its timers and goroutines would keep from being collected.
type stream struct {
	local, remote *net.TCPAddr

	config Config
	cm     *rdmacm.Conn
	q      *queues
	peer   hello
	// readProbes is set on iWARP if the peer has a beacon. There a send completes once TCP has
	// taken it, and only a read shows that the peer has received what went before.
	readProbes bool

	// mu guards the rest. It is not held while waiting, or while data is copied.
	mu sync.Mutex
	poller
	in      inflow
	spilled bytes.Buffer // unread bytes that came before those in the ring
	out     outflow
	sends   sendQueue
	blocks  blockPool
	owed    owed
	alive   liveness
	reading direction
	writing direction
	// turnFree is signalled when a direction's turn may be free.
	turnFree sync.Cond

	// muted is set while the passive side of an iWARP connection may not send yet.
	muted bool
	// openingTimer runs unmute or knock, on iWARP.
	openingTimer *time.Timer

	closed, writeClosed, peerClosed bool
	// broken is why the connection has failed. If violated is set, the peer is no longer heeded.
	broken   error
	violated bool
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// longestMute is how long the passive side of an iWARP connection waits for the active side to
// send first, as iWARP requires. librdmacm sends nothing until its program uses the socket, but by
// now it has taken the reply, and that is what an earlier message would spoil.
const longestMute = time.Second

func newConn(config Config, cm *rdmacm.Conn, q *queues, peer hello, passive bool) *Conn {
	c := &stream{
		local: tcpAddr(cm.Local), remote: tcpAddr(cm.Remote),
		config: config, cm: cm, q: q, peer: peer, readProbes: q.iwarp && cm.Agreed.InitiatorDepth > 0 && peer.beacon.length > 0,
		in: newInflow(q.recvBuffer, q.recvDepth), out: newOutflow(peer),
		blocks: newBlockPool(q.private.Bytes()[:q.sendBuffer]), muted: q.iwarp && passive,
	}
	c.polled.L, c.turnFree.L = &c.mu, &c.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watchTimer, c.watchDue = time.AfterFunc(watchDelay, c.watch), true
	if config.KeepAlive != uverbs.None {
		c.alive.timer = time.AfterFunc(config.KeepAlive, c.keepAlive)
	}
	if c.muted {
		c.openingTimer = time.AfterFunc(longestMute, c.unmute)
	} else if q.iwarp {
		c.openingTimer = time.AfterFunc(longestMute/4, c.knock)
	}
	c.settle()
	conn := &Conn{s: c}
	conn.cleanup = runtime.AddCleanup(conn, func(c *stream) { go c.close() }, c) //nolint:errcheck // There is nobody to tell.
	return conn
}

// sendsEndAtTCP reports whether nothing can show that the peer has received a send.
func (c *stream) sendsEndAtTCP() bool { return c.q.iwarp && !c.readProbes }

func tcpAddr(a rdmacm.Addr) *net.TCPAddr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(a.IP, a.Port))
}

func (c *stream) unmute() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.muted {
		c.muted = false
		c.settle()
		c.wake()
	}
}

// knock probes a peer that has said nothing yet. Soft-iWARP starts to read its socket only after it
// has replied, and overlooks what came in between until more comes.
func (c *stream) knock() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.alive.heard && !c.closed {
		c.owed.probe = true
		c.settle()
	}
}

// LocalAddr returns this side's address, a *net.TCPAddr. Calls share it, so do not change it.
func (conn *Conn) LocalAddr() net.Addr { return conn.made().local }

// RemoteAddr is LocalAddr for the peer.
func (conn *Conn) RemoteAddr() net.Addr { return conn.made().remote }

func (c *stream) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // Only the end of the stream itself goes unwrapped.
		return err
	}
	return opError(op, c.local, c.remote, err)
}

// A direction is reading or writing. Calls take turns at it, so that their bytes do not mingle.
type direction struct {
	busy bool
	deadline
}

// check returns what stops a call in one direction, whatever the peer does.
func (c *stream) check(d *direction) error {
	switch {
	case c.closed:
		return net.ErrClosed
	case d.expired:
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (c *stream) takeTurn(d *direction) error {
	for {
		if err := c.check(d); err != nil {
			return err
		}
		if !d.busy {
			d.busy = true
			return nil
		}
		c.turnFree.Wait()
	}
}

func (c *stream) endTurn(d *direction) {
	d.busy = false
	c.turnFree.Broadcast()
}
