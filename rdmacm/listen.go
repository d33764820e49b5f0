package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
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
type Listener struct {
	id     *ucma.ID
	addr   Addr
	device string
	// index and port are the device's, if there is one.
	index     uint32
	port      int
	looked    atomic.Pointer[time.Time]
	transport uverbs.Transport
}

// Listen listens on "host:port". An empty host or "::" means every address of every device, and
// "0.0.0.0" every IPv4 one. Port 0 lets the kernel choose. A nil config means the defaults.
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

func listen(local Addr, config *ListenConfig) (l *Listener, err error) {
	c := cmp.Or(config, &ListenConfig{})
	if c.Backlog < 0 {
		return nil, invalid("Backlog is %d, and must not be negative", c.Backlog)
	}
	if err := checkSomeManaged(); err != nil {
		return nil, err
	}
	// A port that the kernel chooses may be taken in the other address family, or on iWARP by TCP.
	for range portTries {
		if l, err = listenOnce(local, c); local.Port != 0 || !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return l, err
}

// listenOnce gives "::" an ID for each family. One ID for both would do, but that on iWARP the
// kernel drops its IPv4 requests.
func listenOnce(local Addr, c *ListenConfig) (_ *Listener, err error) {
	id, err := newID(local, c.Transport)
	if err != nil {
		return nil, err
	}
	defer closeIfFailed(id, &err)
	ip := local.IP.Unmap()
	both := ip.Is6() && ip.IsUnspecified()
	if both {
		if err := id.OwnFamily(); err != nil { // whatever net.ipv6.bindv6only says
			return nil, err
		}
	}
	if err := c.open(id, local); err != nil {
		return nil, err
	}
	bound, err := id.Addresses()
	if err != nil {
		return nil, err
	}
	l := &Listener{id: id, addr: addrOf(&bound.SrcAddr), transport: c.Transport}
	if bound.PortNum != 0 {
		device, err := deviceAt(bound.IBDevIndex)
		if err != nil {
			return nil, err
		}
		l.device, l.index, l.port = device.Name, device.Index, int(bound.PortNum)
		l.looked.Store(new(time.Now()))
		if hadFatalError(l.index, l.port) { // The kernel would listen all the same.
			return nil, errFatal
		}
	}
	if both {
		ipv4 := Addr{IP: netip.IPv4Unspecified(), Port: l.addr.Port}
		twin, err := newID(ipv4, c.Transport)
		if err != nil {
			return nil, err
		}
		id.Absorb(twin)
		if err := c.open(twin, ipv4); err != nil {
			return nil, err
		}
	}
	return l, nil
}

func (c *ListenConfig) open(id *ucma.ID, local Addr) error {
	if err := bind(id, local); err != nil {
		return err
	}
	return advise(id.Listen(cmp.Or(c.Backlog, defaultBacklog)), syscall.EADDRINUSE, "on iWARP the port must be free for TCP too")
}

// Addr returns the listener's address, with the port that the kernel chose.
func (l *Listener) Addr() Addr { return l.made().addr }

// Device returns the name of the device that has the listener's address, so that a server can make
// its PD and SRQ before the first request. It is empty for a wildcard or a loopback address, whose
// requests may come through any device.
func (l *Listener) Device() string { return l.made().device }

// Next waits for a request. Several goroutines may wait, and each request goes to one. Requests
// whose senders have given up are skipped. If the listener's address belongs to one device and
// that is removed or has a fatal error, the error matches uverbs.ErrRemoved. If the address itself is
// removed, it matches syscall.EADDRNOTAVAIL. Either ends the listener: close it, and listen again
// when they are back.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	if l.made() == unmadeListener {
		return nil, errUnmadeListener
	}
	for {
		event, err := l.nextEvent(ctx)
		if err != nil {
			return nil, fail("wait for a request on", l.addr.String(), blame(l.id, err))
		}
		if event.Type != abi.RDMA_CM_EVENT_CONNECT_REQUEST {
			continue
		}
		e := &endpoint{id: event.Request, transport: l.transport}
		if err = e.describe(); err == nil {
			depths := depthsOf(event)
			return &Request{Link: e.link, PrivateData: event.PrivateData, Depths: depths, depths: depths, once: newOnce(e)}, nil
		}
		closeIfFailed(e.id, &err)
		if !errors.Is(err, syscall.ECONNABORTED) && !ucma.IsLocalLoss(err) {
			return nil, fail("take a request on", l.addr.String(), err)
		}
	}
}

// nextEvent looks out for a fatal error, of which the kernel tells only those who have the device open.
func (l *Listener) nextEvent(ctx context.Context) (*ucma.Event, error) {
	next := func(ctx context.Context) (*ucma.Event, error) {
		e, err := l.id.Next(ctx)
		return &e, err
	}
	if l.device == "" {
		return next(ctx)
	}
	_ = l.look() // The context may end before the first check.
	return checking(ctx, next, l.look)
}

// look asks about the port, unless some caller has lately. A loss wakes them all.
func (l *Listener) look() error {
	last, now := l.looked.Load(), time.Now()
	if now.Sub(*last) >= portCheckInterval && l.looked.CompareAndSwap(last, &now) && hadFatalError(l.index, l.port) {
		l.id.Lose(errFatal)
	}
	return nil
}

// Close stops listening, rejects the requests that Next has not returned, and wakes its callers.
// Other requests, and connections, are not affected.
func (l *Listener) Close() error {
	if l.made() == unmadeListener {
		return nil
	}
	return fail("close the listener on", l.addr.String(), l.id.Close())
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
