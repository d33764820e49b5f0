package rsocket

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/rdmacm"
)

// Dialer makes connections. The zero value suits most.
type Dialer struct {
	Config
	// Source is the local address, which also chooses the device. Zero leaves it to the routing table.
	Source rdmacm.Addr
	// TrafficClass is the IP header's DSCP and ECN byte, as in rdmacm.RouteConfig.
	TrafficClass uint8
}

// Dial connects to "host:port" with the defaults.
func Dial(ctx context.Context, address string) (*Conn, error) { return new(Dialer).Dial(ctx, address) }

// Dial connects to "host:port". The context bounds only the connecting. A name's addresses are tried
// in turn, each with a share of the time, and if all fail the error matches each one's.
// An empty host, a wildcard or a loopback address means this machine.
//
// Dial waits, up to HandshakeTimeout, if the server is busy, or if this process's other
// connections have all the memory that it may lock.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := d.dial(ctx, anyFamily, address)
	return c, opError("dial", nil, nil, err) // The connection manager's errors give the address.
}

// DialConn is like Dial, with the type that grpc.WithContextDialer takes.
func (d *Dialer) DialConn(ctx context.Context, address string) (net.Conn, error) {
	return d.DialContext(ctx, network, address)
}

// DialContext is like Dial, with the type that http.Transport takes. The network is "rdma", or "tcp",
// which is what such callers ask for, and means the same. "tcp4" uses only IPv4, and "tcp6" only IPv6.
func (d *Dialer) DialContext(ctx context.Context, networkName, address string) (net.Conn, error) {
	f, known := families[networkName]
	if !known {
		return nil, opError("dial", nil, nil, net.UnknownNetworkError(networkName))
	}
	c, err := d.dial(ctx, f, address)
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return c, nil
}

// A family reports whether an address may be dialled.
type family func(netip.Addr) bool

var (
	anyFamily family = netip.Addr.IsValid
	families         = map[string]family{network: anyFamily, "tcp": anyFamily, "tcp4": netip.Addr.Is4, "tcp6": netip.Addr.Is6}
)

// lookupHost returns a name's addresses, or a literal one as it is. Tests replace it.
var lookupHost = func(ctx context.Context, host string) ([]string, error) {
	return net.DefaultResolver.LookupHost(ctx, host)
}

// candidates returns the "ip:port" addresses to try, of which there is at least one.
func candidates(ctx context.Context, f family, address string) ([]string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil || runtime.GOOS != "linux" {
		return []string{address}, nil //nolint:nilerr // The connection manager says what is wrong.
	}
	if host == "" || host == "::" { // Both stand for either family.
		switch {
		case !f(netip.IPv6Unspecified()):
			host = "0.0.0.0"
		case !f(netip.IPv4Unspecified()):
			host = "::1"
		}
		return []string{net.JoinHostPort(host, port)}, nil
	}
	ips, err := lookupHost(ctx, host)
	if err != nil {
		return nil, err
	}
	var suitable []string
	for _, text := range ips {
		if ip, err := netip.ParseAddr(text); err == nil && f(ip.Unmap()) {
			suitable = append(suitable, net.JoinHostPort(text, port))
		}
	}
	if len(suitable) == 0 {
		return nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return suitable, nil
}

// timeShare returns how long the first of n addresses may take, so that a silent one leaves time for the rest.
func timeShare(left time.Duration, n int) time.Duration {
	const least = 2 * time.Second
	return max(left/time.Duration(n), least)
}

func (d *Dialer) dial(ctx context.Context, f family, address string) (*Conn, error) {
	d = cmp.Or(d, &Dialer{})
	config, err := d.resolve()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, config.HandshakeTimeout)
	defer cancel()
	deadline, _ := ctx.Deadline()
	addresses, err := candidates(ctx, f, address)
	for i, next := range addresses {
		c, failure := d.dialOne(ctx, config, next, timeShare(time.Until(deadline), len(addresses)-i))
		if failure == nil {
			return c, nil
		}
		if err != nil {
			failure = fmt.Errorf("%w; %w", err, failure)
		}
		if err = failure; ctx.Err() != nil {
			break
		}
	}
	return nil, err
}

// Tests replace these. attemptContext bounds the attempt at one address.
var (
	attemptContext = context.WithTimeout
	resolveRoute   = rdmacm.Resolve
)

// dialOne dials one address. It retries after each failure that TCP would have waited out.
func (d *Dialer) dialOne(ctx context.Context, config Config, address string, limit time.Duration) (*Conn, error) {
	ctx, cancel := attemptContext(ctx, limit)
	defer cancel()
	var earlier error
	for b := (backoff{10 * time.Millisecond}); ; _ = b.pause(ctx, time.Second) {
		c, err := d.handshake(ctx, config, address)
		switch {
		case errors.As(err, new(retryableError)):
			earlier = err
		case earlier != nil && ctx.Err() != nil && err != nil:
			return nil, fmt.Errorf("%w; before that, %s", err, earlier.Error())
		default:
			return c, err
		}
	}
}

// retryableError is a failed handshake after which another may succeed.
type retryableError struct{ error }

// answerLimit outlasts all the kernel's repeats of a request. After it, the peer has the request but
// has not answered, or else the kernel has forgotten it, as it does one that could not be sent.
// Tests replace it.
var answerLimit = 2 * time.Minute

// connect returns a retryableError if another handshake may succeed.
func connect(ctx context.Context, route *rdmacm.Route, q *queues, config *Config) (*rdmacm.Conn, error) {
	attempt, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	conn, err := route.Connect(attempt, q.qp, q.params(config))
	if err == nil {
		return conn, nil
	}
	refusal, refused := errors.AsType[*rdmacm.RejectError](err)
	switch late := errors.Is(err, context.DeadlineExceeded); {
	case late && ctx.Err() != nil:
		err = fmt.Errorf("%w (a server keeps its clients waiting while it does not accept, or can lock no more memory)", err)
	case late, q.iwarp && errors.Is(err, syscall.ETIMEDOUT), // The driver waits only seconds for a reply.
		refused && bytes.HasPrefix(refusal.PrivateData, []byte(ucma.BacklogFull)),
		refused && bytes.HasPrefix(refusal.PrivateData, []byte(noRoom)):
		err = retryableError{err}
	}
	return nil, cmp.Or(err, q.abandon(attempt))
}

// handshake makes one handshake, once it has a slot and there is room for its buffers.
func (d *Dialer) handshake(ctx context.Context, config Config, address string) (*Conn, error) {
	route, err := resolveRoute(ctx, address, &rdmacm.RouteConfig{Source: d.Source, TrafficClass: d.TrafficClass})
	if err != nil {
		return nil, err
	}
	defer route.Close()
	to := holdDestination(route.Remote)
	defer to.release()
	slot, err := to.awaitSlot(ctx)
	if err != nil {
		return nil, err
	}
	defer slot.end()
	// A dial fails at once if the process is out of files, as on TCP, or if it has no connection whose end could make room.
	q, err := to.waitlist.newQueues(ctx, &route.Link, &config, func(err error) bool {
		return (errors.Is(err, syscall.ENOMEM) && config.mayFit() || errors.Is(err, syscall.EAGAIN)) && anyDeviceHeld()
	})
	if err != nil {
		return nil, err
	}
	slot.begin()
	conn, err := connect(ctx, route, q, &config)
	if err != nil {
		return nil, err
	}
	peer, err := parseHello(conn.PrivateData)
	if err != nil {
		return nil, cmp.Or(err, conn.Close(), q.close())
	}
	return newConn(config, conn, q, peer, false), nil
}
