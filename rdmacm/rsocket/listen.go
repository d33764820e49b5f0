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

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// ListenConfig describes a listener and its connections. The zero value suits most.
type ListenConfig struct {
	Config
	// Backlog is how many connections may be in their handshakes or waiting for Accept, 128 if zero.
	// Each has its buffers. Another 1,024 requests wait with none, and any more are refused.
	Backlog int
}

const defaultBacklog = 128

// Listener takes connections. It is a [net.Listener], and is safe for concurrent use.
// One that is dropped is closed when it is collected.
type Listener struct {
	a       *acceptor
	cleanup runtime.Cleanup
}

// acceptor is apart from its Listener, which its goroutines would keep from being collected.
type acceptor struct {
	addr   *net.TCPAddr
	cm     *rdmacm.Listener
	config Config
	// places holds a token for each request from its arrival until Accept has returned its outcome.
	places   chan struct{}
	outcomes chan outcome
	// ctx ends with the listener, and its cause says why.
	ctx     context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup

	mu     sync.Mutex
	closed bool
	// devices stay open between connections, so that each need not open one afresh.
	devices map[string]*device
}

var _ net.Listener = (*Listener)(nil)

type outcome struct {
	conn *Conn
	err  error
}

// Listen listens on "host:port" with the defaults.
func Listen(address string) (*Listener, error) { return new(ListenConfig).Listen(address) }

// Listen listens on "host:port". An empty host means every address of every device, and port 0 lets
// the kernel choose.
func (lc *ListenConfig) Listen(address string) (*Listener, error) {
	l, err := cmp.Or(lc, &ListenConfig{}).listen(address)
	return l, opError("listen", nil, nil, err)
}

func (lc *ListenConfig) listen(address string) (*Listener, error) {
	config, err := lc.resolve()
	if err != nil {
		return nil, err
	}
	const maxBacklog = 1 << 16
	backlog := cmp.Or(lc.Backlog, defaultBacklog)
	if backlog < 0 {
		return nil, invalid("Backlog is %d, and must not be negative", backlog)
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
	l := &acceptor{
		addr: tcpAddr(cm.Addr()), cm: cm, config: config, devices: map[string]*device{},
		places: make(chan struct{}, backlog), outcomes: make(chan outcome, backlog),
	}
	l.ctx, l.end = context.WithCancelCause(context.Background())
	l.workers.Go(l.serve)
	ln := &Listener{a: l}
	ln.cleanup = runtime.AddCleanup(ln, func(l *acceptor) { go l.close() }, l) //nolint:errcheck // There is nobody to tell.
	return ln, nil
}

// serve gives each request a goroutine, so that one whose peer stalls holds up no other.
func (l *acceptor) serve() {
	for {
		select {
		case l.places <- struct{}{}:
		case <-l.ctx.Done():
			return
		}
		request, err := l.cm.Next(l.ctx)
		switch {
		case err == nil:
			l.workers.Go(func() {
				if conn, err := l.shake(request); conn != nil || err != nil {
					l.outcomes <- outcome{conn, err}
				} else {
					<-l.places
				}
			})
		case l.ctx.Err() != nil, ucma.IsLocalLoss(err), errors.Is(err, uverbs.ErrClosed):
			l.end(err)
			return
		default:
			l.outcomes <- outcome{err: err}
		}
	}
}

// Tests replace these, to choose which handshakes time out or fail.
var (
	handshakeContext = context.WithTimeout
	acceptRequest    = (*rdmacm.Request).Accept
)

// shake answers a request. It returns an error only if the fault is this side's; a peer's gives nothing.
func (l *acceptor) shake(request *rdmacm.Request) (*Conn, error) {
	peer, err := parseHello(request.PrivateData)
	if err != nil {
		_ = request.Reject([]byte("not a valid rsocket handshake")) // A refusal that fails is one all the same.
		return nil, nil
	}
	ctx, cancel := handshakeContext(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	q, err := newQueues(ctx, &request.Link, &l.config)
	if err != nil {
		_ = request.Reject([]byte("the server could not set up the connection"))
		if ctx.Err() != nil || ucma.IsLocalLoss(err) || errors.Is(err, uverbs.ErrNoDevice) {
			return nil, nil
		}
		return nil, err
	}
	l.keep(q.dev)
	cm, err := acceptRequest(request, ctx, q.qp, q.params(&l.config))
	if err != nil {
		if ctx.Err() != nil || peerLeft(err, q.iwarp) || ucma.IsLocalLoss(err) {
			err = nil
		}
		return nil, cmp.Or(err, q.abandon(ctx))
	}
	return newConn(l.config, cm, q, peer, true), nil
}

// peerLeft reports whether accepting failed because the peer gave up, refused the reply or fell silent.
func peerLeft(err error, iwarp bool) bool {
	if iwarp && errors.Is(err, uverbs.ErrState) { // The driver stops the QP when the peer hangs up.
		return true
	}
	return slices.ContainsFunc([]error{
		syscall.ECONNABORTED, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE,
		syscall.ETIMEDOUT, syscall.EHOSTUNREACH, rdmacm.ErrDisconnected,
	}, func(sign error) bool { return errors.Is(err, sign) })
}

func (l *acceptor) keep(d *device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	old := l.devices[d.Name()]
	if old == d {
		return
	}
	if old != nil {
		_ = old.release() // It has been removed.
	}
	d.share()
	l.devices[d.Name()] = d
}

// Accept is AcceptConn with the type that net.Listener has.
func (ln *Listener) Accept() (net.Conn, error) {
	c, err := ln.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for a connection. Handshakes that the peer spoils or leaves are passed over.
// If this side could not make or connect its buffers and queues, as when it may lock no more memory,
// the peer is refused and the error is Temporary: the listener goes on. Unlike TCP's, a listener on
// one address ends for good if that is removed, with syscall.EADDRNOTAVAIL. A wildcard one does not.
func (ln *Listener) AcceptConn() (*Conn, error) {
	defer runtime.KeepAlive(ln)
	l := ln.made()
	if l.ctx.Err() == nil {
		select {
		case o := <-l.outcomes:
			if <-l.places; o.err != nil {
				return nil, opError("accept", nil, l.addr, temporaryError{o.err})
			}
			return o.conn, nil
		case <-l.ctx.Done():
		}
	}
	return nil, opError("accept", nil, l.addr, context.Cause(l.ctx))
}

// Addr returns the listener's address, a *net.TCPAddr, with the port that the kernel chose.
// Calls share it, so do not change it.
func (ln *Listener) Addr() net.Addr { return ln.made().addr }

// Close stops listening, and resets the connections that Accept has not returned. Accept fails with
// net.ErrClosed, and so does a second Close.
func (ln *Listener) Close() error {
	defer runtime.KeepAlive(ln)
	if ln != nil {
		ln.cleanup.Stop()
	}
	return ln.made().close()
}

func (l *acceptor) close() error {
	l.mu.Lock()
	again := l.closed
	l.closed = true
	l.mu.Unlock()
	if again {
		return opError("close", nil, l.addr, net.ErrClosed)
	}
	l.end(net.ErrClosed)
	err := l.cm.Close()
	l.workers.Wait()
	for {
		select {
		case o := <-l.outcomes:
			if o.conn != nil {
				err = cmp.Or(err, o.conn.s.reset())
			}
		default:
			for _, d := range l.devices {
				err = cmp.Or(err, d.release())
			}
			return opError("close", nil, l.addr, err)
		}
	}
}
