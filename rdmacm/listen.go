package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// ListenConfig describes a listener. The zero value suits most.
type ListenConfig struct {
	// Transport is RC to take connections, or UD to answer lookups. Each has its own ports.
	Transport uverbs.Transport
	// Backlog is how many requests may wait for Next, 1024 if zero. More are rejected.
	Backlog int
}

const defaultBacklog = 1024

// Listener takes requests. It goes on doing so after the process has dropped its privileges, as
// long as that can still open /dev/infiniband/rdma_cm.
//
// A listener on a single address waits while that address is gone, and follows it to another device, as
// when a bond fails over.
type Listener struct {
	addr   Addr
	config ListenConfig
	// bound changes with mu held.
	bound atomic.Pointer[location]
	// checked is when the device was last checked for a fatal error, and changed when the network last changed.
	checked, changed atomic.Pointer[time.Time]
	rebindTimer      *time.Timer

	mu    sync.Mutex
	ended error
}

var errNoListener = errs.Invalid("rdmacm: the Listener is nil, or was not made by Listen")

func (l *Listener) ok() bool { return l != nil && l.bound.Load() != nil }

// Listen listens on "host:port". An empty host or "::" means every address of every device, and
// "0.0.0.0" every IPv4 one. Port 0 lets the kernel choose. A nil config means the defaults.
//
// A listener on a loopback address serves only this machine. It is refused if no device can reach
// it, and for lookups.
//
// Accepted connections do not hold the port, so it is free again as soon as the listener is closed.
func Listen(address string, config *ListenConfig) (*Listener, error) {
	l, err := tryEach(context.Background(), address, func(local Addr) (*Listener, error) { return listen(local, config) })
	return l, fail("listen on", address, err)
}

// ListenAddr is Listen for an Addr.
func ListenAddr(local Addr, config *ListenConfig) (*Listener, error) {
	l, err := listen(local, config)
	return l, fail("listen on", local, err)
}

func listen(local Addr, config *ListenConfig) (*Listener, error) {
	l := &Listener{config: *cmp.Or(config, &ListenConfig{})}
	if l.config.Backlog < 0 {
		return nil, errs.Invalid("Backlog is %d, and must not be negative", l.config.Backlog)
	}
	err := checkCMDevices()
	if err == nil && local.host().IsLoopback() {
		err = checkLoopback(local, l.config.Transport)
	}
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.checked.Store(new(time.Now()))
	l.rebindTimer = time.AfterFunc(math.MaxInt64, l.checkBinding)
	l.rebindTimer.Stop()
	// A port that the kernel chooses may be taken in the other address family, or on iWARP by TCP.
	var b *location
	for range portTries {
		if b, l.addr, l.ended = l.open(local); local.Port != 0 || !errors.Is(l.ended, syscall.EADDRINUSE) {
			break
		}
	}
	if l.ended != nil {
		return nil, l.ended
	}
	l.bound.Store(b)
	return l, nil
}

// open gives "::" an ID for each family. With one ID for both, iw_conn_req_handler in Linux 6.12
// would drop IPv4 requests on iWARP, since it finds no interface with their IPv4-mapped address.
func (l *Listener) open(local Addr) (_ *location, _ Addr, err error) {
	id, err := newID(local, l.config.Transport)
	if err != nil {
		return nil, local, err
	}
	defer closeIfFailed(id, &err)
	if local.interfaceAddr().IsValid() {
		id.WatchNetwork(l.networkChanged)
	}
	ip := local.IP.Unmap()
	if ip.Is6() && local.isLocalHost() {
		if err := id.SetAFOnly(); err != nil { // whatever net.ipv6.bindv6only says
			return nil, local, err
		}
	}
	if err := l.config.listen(id, local); err != nil {
		return nil, local, err
	}
	bound, err := id.Addresses()
	if err != nil {
		return nil, local, err
	}
	local = addrOf(&bound.SrcAddr)
	at, err := locationOf(&bound)
	if at.device != "" { // The kernel would listen even after a fatal error.
		err = at.fatalError()
	} else if err == nil && ip == netip.IPv6Unspecified() {
		ipv4 := Addr{IP: netip.IPv4Unspecified(), Port: local.Port}
		var child *ucma.ID
		if child, err = newID(ipv4, l.config.Transport); err == nil {
			id.Adopt(child)
			err = l.config.listen(child, ipv4)
		}
	}
	at.id = id
	return &at, local, err
}

func (c *ListenConfig) listen(id *ucma.ID, local Addr) error {
	if err := bind(id, local); err != nil {
		return err
	}
	return advise(id.Listen(cmp.Or(c.Backlog, defaultBacklog)), syscall.EADDRINUSE, "on iWARP the port must be free for TCP too")
}

// Addr returns the listener's address, with the port that the kernel chose.
func (l *Listener) Addr() Addr {
	if !l.ok() {
		return Addr{}
	}
	return l.addr
}

// Device returns the name of the device that has the listener's address, so that a server can make
// its PD and SRQ before the first request. It is empty for a wildcard or a loopback address, whose
// requests may come through any device. It changes if the address moves, and is empty meanwhile.
func (l *Listener) Device() string {
	if !l.ok() {
		return ""
	}
	return l.bound.Load().device
}

// Err returns nil while the listener is working, and then why it has ended: uverbs.ErrClosed after Close,
// or uverbs.ErrRemoved if the device that has its address was removed or had a fatal error. A listener on
// a bond's address survives that. Close the listener even after it has ended.
func (l *Listener) Err() error {
	if !l.ok() {
		return errNoListener
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return fail("wait for a request on", l.addr, l.cause())
}

// Next waits for a request. Several goroutines may wait, and each request goes to one. Requests
// whose senders have given up are skipped. After an error the listener goes on, unless [Listener.Err]
// says otherwise. If the process was out of files or memory, the request is kept for the next call.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	if !l.ok() {
		return nil, errNoListener
	}
	for {
		b := l.bound.Load()
		event, err := l.nextEvent(ctx, b)
		if err != nil && ctx.Err() != nil {
			return nil, fail("wait for a request on", l.addr, err)
		} else if err != nil {
			if err := l.Err(); err != nil {
				return nil, err
			}
		} else if event.Type == abi.RDMA_CM_EVENT_CONNECT_REQUEST {
			if r, err := l.take(b.id, event); r != nil || err != nil {
				return r, fail("take a request on", l.addr, err)
			}
		}
	}
}

// take returns nil, nil for a request that is to be skipped.
func (l *Listener) take(from *ucma.ID, event ucma.Event) (*Request, error) {
	e := &endpoint{id: event.Request, transport: l.config.Transport}
	err := e.query()
	if sys.IsShortage(err) {
		from.Unread(event)
		return nil, err
	}
	if err == nil && l.addr.host().IsLoopback() && !e.fromThisMachine() {
		_, _ = e.id.Reject([]byte("the listener serves only its own machine")), e.id.Close() // Close rejects if Reject has failed.
		return nil, nil
	}
	if err == nil {
		depths := depthsOf(&event)
		return &Request{Link: e.link, PrivateData: event.PrivateData, Depths: depths, depths: depths, e: e.closeWhenDropped()}, nil
	}
	if closeIfFailed(e.id, &err); errors.Is(err, syscall.ECONNABORTED) || linkloss.Is(err) {
		return nil, nil
	}
	return nil, err
}

// nextEvent also checks the device for a fatal error, for which the connection manager sends no event.
func (l *Listener) nextEvent(ctx context.Context, b *location) (e ucma.Event, err error) {
	if b.device == "" {
		return b.id.Next(ctx, 0)
	}
	for {
		// One caller checks for all, and a fatal error wakes them all.
		if last := l.checked.Load(); time.Since(*last) >= portCheckInterval && l.checked.CompareAndSwap(last, new(time.Now())) {
			if err := b.fatalError(); err != nil {
				b.id.DeviceRemoved(err)
			}
		}
		if e, err = b.id.Next(ctx, portCheckInterval); !errors.Is(err, ucma.ErrNoEvent) {
			return e, err
		}
	}
}

// Close stops listening, rejects the requests that Next has not returned, and wakes its callers.
// Other requests, and connections, are not affected.
func (l *Listener) Close() error {
	if !l.ok() {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = uverbs.ErrClosed
	l.rebindTimer.Stop()
	return fail("close the listener on", l.addr, l.bound.Load().id.Close())
}

// Request is a peer's request. Make exactly one call to Accept, Answer or Reject. The request is
// finished after that call, whether or not it succeeds.
type Request struct {
	Link
	// PrivateData is what the peer sent, padded with zeros except on iWARP.
	PrivateData []byte
	// Depths is the read depths that the peer offers, from its point of view. Accept negotiates them itself.
	Depths negotiation.Offer

	depths negotiation.Offer
	e      *endpoint
}

func (r *Request) ok() bool { return r != nil && r.e != nil }

// Reject refuses the request, with up to 148 bytes of data for the peer (136 for a lookup, 251 on
// iWARP). If there are more, it refuses without them and returns a [*uverbs.LimitError].
func (r *Request) Reject(data []byte) error {
	if !r.ok() {
		return errNoEndpoint
	}
	e, err := r.e, r.e.claim()
	if err == nil {
		if err = e.checkData(rejection, data); err == nil {
			if err = e.id.Reject(data); errors.Is(explainAbort(err), syscall.ECONNABORTED) {
				err = nil // The peer has given up already.
			}
		}
		err = cmp.Or(err, e.id.Close())
	}
	return fail("reject", r.Remote, err)
}
