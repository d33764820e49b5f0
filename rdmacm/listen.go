package rdmacm

import (
	"cmp"
	"container/list"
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
// One on a single address waits while that is gone, and follows it to another device, as when a bond
// fails over.
type Listener struct {
	addr   Addr
	config ListenConfig
	// bound changes with mu held.
	bound atomic.Pointer[binding]
	// looked is when the port was last asked about, and changed when the network last changed.
	looked, changed atomic.Pointer[time.Time]
	reviews         *time.Timer

	mu    sync.Mutex
	ended error
	// deferred holds the *ucma.Event of each request that a shortage kept Next from taking.
	deferred list.List
}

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
	return l, fail("listen on", local.String(), err)
}

func listen(local Addr, config *ListenConfig) (*Listener, error) {
	l := &Listener{config: *cmp.Or(config, &ListenConfig{})}
	if l.config.Backlog < 0 {
		return nil, errs.Invalid("Backlog is %d, and must not be negative", l.config.Backlog)
	}
	err := checkSomeManaged()
	if err == nil && local.host().IsLoopback() {
		err = checkLoopback(local, l.config.Transport)
	}
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.looked.Store(new(time.Now()))
	l.reviews = time.AfterFunc(math.MaxInt64, l.review)
	l.reviews.Stop()
	// A port that the kernel chooses may be taken in the other address family, or on iWARP by TCP.
	var b *binding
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

// open gives "::" an ID for each family. One ID for both would do, but that on iWARP the
// kernel drops its IPv4 requests.
func (l *Listener) open(local Addr) (_ *binding, _ Addr, err error) {
	id, err := newID(local, l.config.Transport)
	if err != nil {
		return nil, local, err
	}
	defer closeIfFailed(id, &err)
	if local.assigned().IsValid() {
		id.Outlast(l.networkChanged)
	}
	ip := local.IP.Unmap()
	if ip.Is6() && local.meansThisMachine() {
		if err := id.OwnFamily(); err != nil { // whatever net.ipv6.bindv6only says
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
	at, err := placeOf(&bound)
	switch {
	case at.device != "" && hadFatalError(at.index, at.port): // The kernel would listen all the same.
		err = errFatal
	case err == nil && ip == netip.IPv6Unspecified():
		ipv4 := Addr{IP: netip.IPv4Unspecified(), Port: local.Port}
		var twin *ucma.ID
		if twin, err = newID(ipv4, l.config.Transport); err == nil {
			id.Absorb(twin)
			err = l.config.listen(twin, ipv4)
		}
	}
	return &binding{id, at}, local, err
}

func (c *ListenConfig) listen(id *ucma.ID, local Addr) error {
	if err := bind(id, local); err != nil {
		return err
	}
	return advise(id.Listen(cmp.Or(c.Backlog, defaultBacklog)), syscall.EADDRINUSE, "on iWARP the port must be free for TCP too")
}

// Addr returns the listener's address, with the port that the kernel chose.
func (l *Listener) Addr() Addr { return l.made().addr }

// Device returns the name of the device that has the listener's address, so that a server can make
// its PD and SRQ before the first request. It is empty for a wildcard or a loopback address, whose
// requests may come through any device. It changes if the address moves, and is empty meanwhile.
func (l *Listener) Device() string {
	if l.made() == unmadeListener {
		return ""
	}
	return l.bound.Load().device
}

// Err returns nil while the listener goes on, and then why it has ended: uverbs.ErrClosed after Close,
// or uverbs.ErrRemoved if the one device that has its address, unless that is a bond's, was removed
// or had a fatal error. It must be closed even then.
func (l *Listener) Err() error {
	if l.made() == unmadeListener {
		return errUnmadeListener
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return fail("wait for a request on", l.addr.String(), l.cause())
}

// Next waits for a request. Several goroutines may wait, and each request goes to one. Requests
// whose senders have given up are skipped. After an error the listener goes on, unless [Listener.Err]
// says otherwise. If it was for want of files or memory, the request waits for the next call.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	if l.made() == unmadeListener {
		return nil, errUnmadeListener
	}
	for {
		event, err := l.nextEvent(ctx)
		if err != nil && ctx.Err() != nil {
			return nil, fail("wait for a request on", l.addr.String(), err)
		} else if err != nil {
			if err := l.Err(); err != nil {
				return nil, err
			}
		} else if event.Type == abi.RDMA_CM_EVENT_CONNECT_REQUEST {
			if r, err := l.take(event); r != nil || err != nil {
				return r, fail("take a request on", l.addr.String(), err)
			}
		}
	}
}

// take returns nothing for a request that is to be skipped.
func (l *Listener) take(event *ucma.Event) (*Request, error) {
	e := &endpoint{id: event.Request, transport: l.config.Transport}
	err := e.describe()
	if sys.IsShortage(err) && l.putBack(event) {
		return nil, err
	}
	if err == nil && l.addr.host().IsLoopback() && !e.fromThisMachine() {
		_, _ = e.id.Reject([]byte("the listener serves only its own machine")), e.id.Close() // Either refuses.
		return nil, nil
	}
	if err == nil {
		depths := depthsOf(event)
		return &Request{Link: e.link, PrivateData: event.PrivateData, Depths: depths, depths: depths, once: newOnce(e)}, nil
	}
	if closeIfFailed(e.id, &err); errors.Is(err, syscall.ECONNABORTED) || ucma.IsLocalLoss(err) {
		return nil, nil
	}
	return nil, err
}

func (l *Listener) putBack(event *ucma.Event) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended == nil {
		l.deferred.PushBack(event)
	}
	return l.ended == nil
}

// popDeferred needs mu.
func (l *Listener) popDeferred() *ucma.Event {
	return l.deferred.Remove(l.deferred.Front()).(*ucma.Event)
}

// nextEvent looks out for a fatal error, of which the kernel tells only those who have the device open.
func (l *Listener) nextEvent(ctx context.Context) (*ucma.Event, error) {
	l.mu.Lock()
	if l.deferred.Len() > 0 && ctx.Err() == nil {
		defer l.mu.Unlock()
		return l.popDeferred(), nil
	}
	b := l.bound.Load()
	l.mu.Unlock()
	next := func(ctx context.Context) (*ucma.Event, error) {
		e, err := b.id.Next(ctx)
		return &e, err
	}
	if b.device == "" {
		return next(ctx)
	}
	// look asks about the port, unless some caller has lately. A loss wakes them all.
	look := func() error {
		last, now := l.looked.Load(), time.Now()
		if now.Sub(*last) >= portCheckInterval && l.looked.CompareAndSwap(last, &now) && hadFatalError(b.index, b.port) {
			b.id.Lose(errFatal)
		}
		return nil
	}
	_ = look() // The context may end before the first check.
	return checking(ctx, next, look)
}

// Close stops listening, rejects the requests that Next has not returned, and wakes its callers.
// Other requests, and connections, are not affected.
func (l *Listener) Close() error {
	if l.made() == unmadeListener {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.bound.Load().id.Close()
	for l.deferred.Len() > 0 {
		err = cmp.Or(err, l.popDeferred().Request.Close())
	}
	l.ended = uverbs.ErrClosed
	l.reviews.Stop()
	return fail("close the listener on", l.addr.String(), err)
}

// Request is a peer's request. It must be met with one call to Accept, Answer or Reject, which uses
// it up whether or not it succeeds.
type Request struct {
	Link
	// PrivateData is what the peer sent, padded with zeros except on iWARP.
	PrivateData []byte
	// Depths is what the peer will issue and serve, in its own words. Accept needs no help with it.
	Depths negotiation.Offer

	depths negotiation.Offer
	once   *once
}

// Reject refuses the request, with up to 148 bytes of data for the peer (136 for a lookup, 251 on
// iWARP). If there are more, it refuses without them and returns a [*uverbs.LimitError].
func (r *Request) Reject(data []byte) error {
	r = r.made()
	e, err := r.once.take()
	if err == nil {
		if err = e.checkData(rejection, data); err == nil {
			if err = e.id.Reject(data); errors.Is(withdrawn(err), syscall.ECONNABORTED) {
				err = nil // The peer has given up already.
			}
		}
		err = cmp.Or(err, e.id.Close())
	}
	return fail("reject", r.Remote.String(), err)
}
