package rsocket

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"time"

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
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := d.dial(ctx, anyFamily, address)
	return c, opError("dial", nil, nil, err) // The connection manager's errors give the address.
}

// DialConn is Dial with the type that grpc.WithContextDialer takes.
func (d *Dialer) DialConn(ctx context.Context, address string) (net.Conn, error) {
	return d.DialContext(ctx, network, address)
}

// DialContext is Dial with the type that http.Transport takes. The network is "rdma", or "tcp",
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
	if err != nil || host == "" || runtime.GOOS != "linux" {
		return []string{address}, nil //nolint:nilerr // The connection manager says what is wrong.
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

// share returns how long the first of n addresses may take, so that a silent one leaves time for the rest.
func share(left time.Duration, n int) time.Duration {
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
		c, failure := d.dialOne(ctx, config, next, share(time.Until(deadline), len(addresses)-i))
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

// attemptContext bounds the attempt at one address. Tests replace it.
var attemptContext = context.WithTimeout

func (d *Dialer) dialOne(ctx context.Context, config Config, address string, limit time.Duration) (*Conn, error) {
	ctx, cancel := attemptContext(ctx, limit)
	defer cancel()
	route, err := rdmacm.Resolve(ctx, address, &rdmacm.RouteConfig{Source: d.Source, TrafficClass: d.TrafficClass})
	if err != nil {
		return nil, err
	}
	defer route.Close()
	q, err := newQueues(ctx, &route.Link, &config)
	if err != nil {
		return nil, err
	}
	cm, err := route.Connect(ctx, q.qp, q.params(&config))
	if err != nil {
		return nil, cmp.Or(err, q.abandon(ctx))
	}
	peer, err := parseHello(cm.PrivateData)
	if err != nil {
		return nil, cmp.Or(err, cm.Close(), q.close())
	}
	return newConn(config, cm, q, peer, false), nil
}
