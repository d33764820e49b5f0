package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// RouteConfig says how to reach a peer. The zero value suits most.
type RouteConfig struct {
	// Transport is RC for Connect, or UD for Lookup and Join. Each has its own ports.
	Transport uverbs.Transport
	// Source is the local address, which also chooses the device. Zero leaves it to the routing table.
	Source Addr
	// ReuseAddr lets other routes that set it share Source's port.
	ReuseAddr bool
	// TrafficClass is the IP header's DSCP and ECN byte, for both directions. On InfiniBand it is the QoS
	// class of the path query. Zero means the port's default.
	TrafficClass uint8
	// Path is used as it is, in place of the one that the kernel would find. On RoCE its DGID must be the peer's address.
	Path *mad.PathRecord
	// Timeout is how long the kernel waits for the peer's hardware address, and then for the path.
	// It is 2 s if zero.
	Timeout time.Duration
}

const defaultResolveTimeout = 2 * time.Second

// Route is a resolved path to a peer. It serves for one call to Connect, Lookup or Join, whether or not
// that succeeds. If there will be no such call, call Close.
type Route struct {
	Link
	config RouteConfig
	e      *endpoint
}

func (r *Route) ok() bool { return r != nil && r.e != nil }

// Resolve finds the device, port and path that reach "host:port". Of a name's addresses, it takes
// the first that an RDMA device reaches. A nil config means the defaults.
//
// An empty host, a wildcard or a loopback address means this machine. The route then runs from one of
// a device's addresses to itself.
func Resolve(ctx context.Context, address string, config *RouteConfig) (*Route, error) {
	route, err := tryEach(ctx, address, func(remote Addr) (*Route, error) { return newRoute(ctx, remote, config) })
	return route, fail("resolve", address, err)
}

// ResolveAddr is Resolve for an Addr.
func ResolveAddr(ctx context.Context, remote Addr, config *RouteConfig) (*Route, error) {
	route, err := newRoute(ctx, remote, config)
	return route, fail("resolve", remote, err)
}

func newRoute(ctx context.Context, remote Addr, config *RouteConfig) (*Route, error) {
	c := *cmp.Or(config, &RouteConfig{})
	var (
		e   *endpoint
		err error
	)
	if remote.isLocalHost() {
		e, err = resolveLocal(ctx, remote, &c)
	} else {
		e, err = resolve(ctx, remote, &c, nil)
	}
	if err != nil {
		if ctx.Err() == nil && !errors.Is(err, uverbs.ErrInvalid) && !linkloss.Is(err) {
			err = cmp.Or(checkCMDevices(), err)
		}
		return nil, err
	}
	return &Route{Link: e.link, config: c, e: e.closeWhenDropped()}, nil
}

// Close gives up a route that has not been used. It does nothing to one that has, so it can be deferred.
func (r *Route) Close() error {
	if !r.ok() || r.e.claim() != nil {
		return nil
	}
	return fail("close the route to", r.Remote, r.e.id.Close())
}

func (c *RouteConfig) check(remote Addr) error {
	switch host := remote.host(); {
	case c.Timeout < 0:
		return errs.Invalid("Timeout is %v, and must not be negative", c.Timeout)
	case host.IsUnspecified():
		return errs.Invalid("the address names no host")
	case c.Source.host().IsValid() && !c.Source.sameFamily(remote):
		return errs.Invalid("Source, %s, is of another address family", c.Source)
	case host.IsMulticast() && (c.Transport != uverbs.UD || c.Path != nil):
		return errs.Invalid("a multicast group needs Transport UD, and takes no Path")
	case c.Path != nil && c.Path.MTU.Bytes() == 0:
		return errs.Invalid("Path has no valid MTU")
	}
	return nil
}

// resolve makes an ID, and resolves its address and its route. ackTimeout, if not nil, is a timer code.
func resolve(ctx context.Context, remote Addr, c *RouteConfig, ackTimeout *uint8) (_ *endpoint, err error) {
	sockaddr, err := remote.sockaddr()
	if err = cmp.Or(err, c.check(remote), ctx.Err()); err != nil {
		return nil, err
	}
	id, err := newID(remote, c.Transport)
	if err != nil {
		return nil, err
	}
	defer closeIfFailed(id, &err)
	if c.TrafficClass != 0 {
		err = id.SetTOS(c.TrafficClass)
	}
	if err == nil && c.ReuseAddr {
		err = id.ReuseAddr()
	}
	if err == nil && ackTimeout != nil {
		err = id.SetACKTimeout(*ackTimeout)
	}
	if err == nil && c.Source != (Addr{}) {
		err = bind(id, c.Source)
	}
	if err != nil {
		return nil, err
	}

	timeout := cmp.Or(c.Timeout, defaultResolveTimeout)
	if err := resolveNeighbor(ctx, id, sockaddr, timeout); err != nil {
		err = advise(err, syscall.ENODEV, "the route to it uses an interface with no RDMA device; see rdma link, or set Source")
		return nil, advise(err, syscall.ETIMEDOUT, fmt.Sprintf("its hardware address was not found within %v; check that it is up", timeout))
	}
	e := &endpoint{id: id, transport: c.Transport}
	if !remote.host().IsMulticast() { // A group's path comes with joining it.
		if err := e.resolveRoute(ctx, c.Path, timeout); err != nil {
			return nil, err
		}
	}
	if err := e.query(); err != nil {
		return nil, err
	}
	// The kernel does not check that a given Path leads anywhere. In Linux 6.1 and 6.12, a MAD sent on one
	// with no route fails in rxe_prepare, and Soft-RoCE then makes no more connections for anyone.
	if peer := e.link.Remote.host().WithZone(""); e.roce && c.Path != nil && !peer.IsMulticast() && c.Path.DGID.Unmap().WithZone("") != peer {
		return nil, errs.Invalid("Path.DGID is %v, and on RoCE must be the peer's address, %v", c.Path.DGID, peer)
	}
	return e, nil
}

// resolveAgain gives the endpoint a new ID between the same addresses. The local port changes if the
// kernel chose it.
func (e *endpoint) resolveAgain(ctx context.Context, c RouteConfig, ackTimeout *uint8) error {
	if err := e.id.Close(); err != nil {
		return err
	}
	if !c.Source.host().IsValid() || c.Source.host().IsUnspecified() {
		c.Source.IP = e.link.Local.IP
	}
	again, err := resolve(ctx, e.link.Remote, &c, ackTimeout)
	if err != nil {
		return err
	}
	before := e.link
	if e.id, e.link = again.id, again.link; e.link.Device != before.Device || e.link.Port != before.Port {
		return errs.Explain(syscall.ENETRESET, "the route has moved to port %d of %s; resolve it again", e.link.Port, e.link.Device)
	}
	return nil
}

// resolveNeighbor makes several short attempts. In Linux 6.1 and 6.12, rdma_resolve_ip sends the ARP request
// before it queues its own, so a quick reply is noticed only at the timeout. Nor does it ask again once
// ARP has given up.
func resolveNeighbor(ctx context.Context, id *ucma.ID, sockaddr []byte, timeout time.Duration) error {
	const first, longest = 4 * time.Millisecond, 500 * time.Millisecond
	for attempt, waited := first, time.Duration(0); ; attempt = min(2*attempt, longest) {
		err := id.ResolveAddr(sockaddr, min(attempt, timeout-waited))
		if err == nil {
			_, err = await(ctx, id, abi.RDMA_CM_EVENT_ADDR_RESOLVED, 0)
		}
		if waited += attempt; waited >= timeout || !errors.Is(err, syscall.ETIMEDOUT) {
			return err
		}
		if waited%portCheckInterval < attempt {
			if err := portDown(id); err != nil {
				return err
			}
		}
	}
}

func (e *endpoint) resolveRoute(ctx context.Context, given *mad.PathRecord, timeout time.Duration) (err error) {
	if given == nil {
		err = e.id.ResolveRoute(timeout)
	} else {
		var record []byte
		if record, err = given.MarshalBinary(); err != nil {
			return errs.Invalid("Path: %w", err)
		}
		err = e.id.SetPath(record)
	}
	if err == nil {
		_, err = await(ctx, e.id, abi.RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
	}
	if err != nil {
		err = advise(err, syscall.ENODEV, "on RoCE rdma_cm has no path to a native address; use an IP address of the device's interface")
		return fmt.Errorf("find the path: %w", advise(err, syscall.ETIMEDOUT, "check that the subnet manager is running"))
	}
	return nil
}
