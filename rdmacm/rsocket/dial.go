package rsocket

import (
	"cmp"
	"context"
	"net"

	"github.com/goverbs/goverbs/rdmacm"
)

// Dialer makes connections. The zero value suits most.
type Dialer struct {
	Config
	// Source is the local address, which also chooses the device. Zero leaves it to the routing table.
	Source rdmacm.Addr
	// TOS is the IP header's DSCP and ECN byte, as in rdmacm.RouteConfig.
	TOS uint8
}

// Dial connects to "host:port" with the defaults.
func Dial(ctx context.Context, address string) (*Conn, error) { return new(Dialer).Dial(ctx, address) }

// Dial connects to "host:port". The context bounds only the connecting.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := d.dial(ctx, address)
	return c, opError("dial", nil, nil, err) // The connection manager's errors give the address.
}

// DialConn is Dial with the type that grpc.WithContextDialer takes.
func (d *Dialer) DialConn(ctx context.Context, address string) (net.Conn, error) {
	c, err := d.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// DialContext is Dial with the type that http.Transport takes. The network is "rdma", or "tcp",
// which is what such callers ask for, and means the same.
func (d *Dialer) DialContext(ctx context.Context, networkName, address string) (net.Conn, error) {
	if networkName != network && networkName != "tcp" {
		return nil, opError("dial", nil, nil, net.UnknownNetworkError(networkName))
	}
	return d.DialConn(ctx, address)
}

func (d *Dialer) dial(ctx context.Context, address string) (*Conn, error) {
	config, err := d.resolve()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, config.HandshakeTimeout)
	defer cancel()
	route, err := rdmacm.Resolve(ctx, address, &rdmacm.RouteConfig{Source: d.Source, TOS: d.TOS})
	if err != nil {
		if ctx.Err() != nil {
			return nil, err
		}
		return nil, cmp.Or(inKernel(ctx, checkSomeRC), err)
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
