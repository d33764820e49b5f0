package rsocket

import (
	"cmp"
	"context"
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// ListenConfig describes a listener and its connections. The zero value suits most.
type ListenConfig struct {
	Config
	// Backlog is how many connections may be made before Accept takes them, 16 if zero. Each has its
	// buffers. Further clients wait in Dial, and pin nothing here.
	Backlog int
}

const (
	defaultBacklog = 16
	// listenerTimeout is shorter than a dial's, since a peer that has fallen silent holds buffers until then.
	listenerTimeout = time.Minute
	// maxSlow is how many slow handshakes may go uncounted, so that they do not hold up an Accept or a Dial.
	maxSlow = 128
)

// Listener takes connections. It is a [net.Listener], and is safe for concurrent use.
// One that is dropped is closed when it is collected.
type Listener struct {
	a       *acceptor
	cleanup runtime.Cleanup
}

func (ln *Listener) ok() bool { return ln != nil && ln.a != nil }

// An acceptor is a Listener's state. Goroutines refer only to this, so a dropped Listener can be collected.
type acceptor struct {
	addr   *net.TCPAddr
	cm     *rdmacm.Listener
	config Config
	// waitlist holds the requests for whose buffers there is no room yet.
	waitlist *waitlist
	// ctx ends with the listener, and its cause says why.
	ctx     context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup

	mu sync.Mutex
	// changed wakes serve, and arrived a caller of Accept. Both do when ctx has ended.
	changed, arrived sync.Cond
	closed           bool
	// pending counts each request until it has failed or Accept has returned it. Of them, slow
	// are in handshakes that have outlasted slowHandshake, and ready are connected.
	backlog, pending, slow int
	ready                  []*Conn
	// accepting counts the calls of Accept.
	accepting int
	// failure is why this side refused a client, until Accept has returned it or another client has connected.
	failure error
	// devices stay open between connections, so that each need not open one afresh.
	devices map[string]*device
}

var _ net.Listener = (*Listener)(nil)

// Listen listens on "host:port" with the defaults.
func Listen(address string) (*Listener, error) { return new(ListenConfig).Listen(address) }

// Listen listens on "host:port". An empty host means every address of every device, and port 0 lets
// the kernel choose. A listener on a loopback address serves only this machine.
func (lc *ListenConfig) Listen(address string) (*Listener, error) {
	l, err := cmp.Or(lc, &ListenConfig{}).listen(address)
	return l, opError("listen", nil, nil, err)
}

func (lc *ListenConfig) listen(address string) (*Listener, error) {
	config, err := lc.resolve()
	if err != nil {
		return nil, err
	}
	config.HandshakeTimeout = cmp.Or(lc.HandshakeTimeout, listenerTimeout)
	const maxBacklog = 1 << 16
	backlog := cmp.Or(lc.Backlog, defaultBacklog)
	if backlog < 0 {
		return nil, errs.Invalid("Backlog is %d, and must not be negative", backlog)
	} else if backlog > maxBacklog {
		return nil, &uverbs.LimitError{Field: "Backlog", Value: backlog, Limit: maxBacklog}
	}
	if err := checkSomeDevice(); err != nil {
		return nil, err
	}
	cm, err := rdmacm.Listen(address, nil)
	if err != nil {
		return nil, err
	}
	l := &acceptor{addr: tcpAddr(cm.Addr()), cm: cm, config: config, waitlist: newWaitlist(), backlog: backlog, devices: map[string]*device{}}
	l.changed.L, l.arrived.L = &l.mu, &l.mu
	l.ctx, l.end = context.WithCancelCause(context.Background())
	l.workers.Go(l.serve)
	ln := &Listener{a: l}
	ln.cleanup = runtime.AddCleanup(ln, func(l *acceptor) { go l.close() }, l) //nolint:errcheck // There is nobody to tell.
	return ln, nil
}

// update changes what mu guards, and wakes whoever that concerns.
func (l *acceptor) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.changed.Signal()
	if l.ctx.Err() != nil {
		l.arrived.Broadcast()
	} else if len(l.ready) > 0 || l.failure != nil {
		l.arrived.Signal()
	}
}

// awaitBacklog waits until the backlog has room, or the listener has ended.
func (l *acceptor) awaitBacklog() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.ctx.Err() == nil {
		taken := l.pending
		if l.accepting > len(l.ready) {
			taken -= min(l.slow, maxSlow)
		}
		if taken < l.backlog {
			return
		}
		l.changed.Wait()
	}
}

// serve gives each request a goroutine, so that one whose peer stalls holds up no other.
func (l *acceptor) serve() {
	for b := new(backoff); ; {
		l.awaitBacklog()
		request, err := l.cm.Next(l.ctx)
		switch {
		case err == nil:
			l.update(func() { l.pending++ })
			l.workers.Go(func() { l.record(l.handshake(request)) })
		case l.ctx.Err() != nil, l.cm.Err() != nil:
			l.update(func() { l.end(err) })
			return
		case isShortage(err): // The request waits.
			_ = b.pause(l.ctx, shortagePoll)
		default:
			l.update(func() { l.failure = err })
		}
	}
}

// record stores a handshake's result. Only the latest failure is kept, since a server pauses after each.
func (l *acceptor) record(conn *Conn, err error) {
	l.update(func() {
		if conn != nil {
			l.ready, l.failure = append(l.ready, conn), nil
		} else {
			l.pending, l.failure = l.pending-1, cmp.Or(err, l.failure)
		}
	})
}

// Tests replace these, to choose which handshakes time out or fail.
var (
	handshakeContext = context.WithTimeout
	acceptRequest    = (*rdmacm.Request).Accept
)

// handshake answers a request. It returns an error only if the fault is this side's, and nil, nil if it is the peer's.
func (l *acceptor) handshake(request *rdmacm.Request) (*Conn, error) {
	peer, err := parseHello(request.PrivateData)
	if err != nil {
		_ = request.Reject([]byte("not a valid rsocket handshake")) // Reject closes the request even if it fails.
		return nil, nil
	}
	q, err := l.awaitQueues(request)
	if q == nil {
		return nil, err
	}
	l.keepOpen(q.dev)
	ctx, cancel := handshakeContext(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	// The increment and the decrement may come in either order.
	slow := time.AfterFunc(slowHandshake, func() { l.update(func() { l.slow++ }) })
	defer func() {
		if !slow.Stop() {
			l.update(func() { l.slow-- })
		}
	}()
	cm, err := acceptRequest(request, ctx, q.qp, q.params(&l.config))
	if err != nil {
		if ctx.Err() != nil || peerLeft(err, q.iwarp) || linkloss.Is(err) {
			err = nil
		}
		return nil, cmp.Or(err, q.abandon(ctx))
	}
	return newConn(l.config, cm, q, peer, true), nil
}

// noRoom rejects a request that has waited too long for resources. Dial tries again if it still has time.
const noRoom = "the server has no room for another connection"

// awaitQueues makes a request's queues once there is room for them, or else rejects the request.
// Like handshake, it returns an error only if the fault is this side's.
func (l *acceptor) awaitQueues(request *rdmacm.Request) (*queues, error) {
	ctx, cancel := context.WithTimeout(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	temporary := func(err error) bool { return isShortage(err) && (!errors.Is(err, syscall.ENOMEM) || l.config.mayFit()) }
	q, err := l.waitlist.newQueues(ctx, &request.Link, &l.config, temporary)
	if err == nil {
		return q, nil
	}
	reason := "the server could not set up the connection"
	if temporary(err) {
		reason = noRoom
	} else if ctx.Err() != nil || linkloss.Is(err) || errors.Is(err, uverbs.ErrNoDevice) {
		err = nil
	}
	_ = request.Reject([]byte(reason))
	return nil, err
}

// peerLeft reports whether accepting failed because the peer gave up, refused the reply or fell silent.
func peerLeft(err error, iwarp bool) bool {
	if iwarp && errors.Is(err, uverbs.ErrState) { // The driver stops the QP when the peer disconnects.
		return true
	}
	return slices.ContainsFunc([]error{
		syscall.ECONNABORTED, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE,
		syscall.ETIMEDOUT, syscall.EHOSTUNREACH, rdmacm.ErrDisconnected,
	}, func(sign error) bool { return errors.Is(err, sign) })
}

// keepOpen holds a device until the listener closes.
func (l *acceptor) keepOpen(d *device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if old := l.devices[d.Name()]; old != d {
		_ = old.release() // If there was one, it has been removed.
		l.devices[d.Name()] = d
		devices.Lock()
		defer devices.Unlock()
		d.holders++
	}
}

// Accept is like AcceptConn, with the type that net.Listener has.
func (ln *Listener) Accept() (net.Conn, error) {
	c, err := ln.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for a connection. It skips handshakes that fail because of the peer.
//
// While this side is short of locked memory, files or the device's objects, clients wait.
// If one has waited for HandshakeTimeout, or fails for another fault of this side's, it is refused and
// the error is Temporary: the listener goes on. Any other error is final.
func (ln *Listener) AcceptConn() (*Conn, error) {
	if !ln.ok() {
		return nil, closedError("accept")
	}
	defer runtime.KeepAlive(ln)
	l := ln.a
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accepting++
	defer func() { l.accepting-- }()
	l.changed.Signal()
	for ; l.ctx.Err() == nil; l.arrived.Wait() {
		if len(l.ready) > 0 {
			conn := l.ready[0]
			l.ready = slices.Delete(l.ready, 0, 1)
			l.pending--
			l.changed.Signal()
			return conn, nil
		}
		if err := l.failure; err != nil {
			l.failure = nil
			return nil, opError("accept", nil, l.addr, temporaryError{err})
		}
	}
	return nil, opError("accept", nil, l.addr, context.Cause(l.ctx))
}

// Addr returns the listener's address, a *net.TCPAddr, with the port that the kernel chose.
// Calls share it, so do not change it.
func (ln *Listener) Addr() net.Addr {
	if !ln.ok() {
		return new(net.TCPAddr)
	}
	return ln.a.addr
}

// Close stops listening, and resets the connections that Accept has not returned. Accept fails with
// net.ErrClosed, and so does a second Close.
func (ln *Listener) Close() error {
	if !ln.ok() {
		return closedError("close")
	}
	defer runtime.KeepAlive(ln)
	ln.cleanup.Stop()
	return ln.a.close()
}

func (l *acceptor) close() error {
	var again bool
	l.update(func() {
		again, l.closed = l.closed, true
		l.end(net.ErrClosed)
	})
	if again {
		return opError("close", nil, l.addr, net.ErrClosed)
	}
	err := l.cm.Close()
	l.workers.Wait()
	var unaccepted []*Conn
	l.update(func() { unaccepted, l.ready = l.ready, nil })
	for _, conn := range unaccepted {
		err = cmp.Or(err, conn.s.reset())
	}
	for _, d := range l.devices {
		err = cmp.Or(err, d.release())
	}
	return opError("close", nil, l.addr, err)
}
