package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"
)

// AcceptOne waits for one TCP client, on any of this machine's addresses, and then stops listening.
// If watch is set, it gives up when e loses its device or its address.
func (e *End) AcceptOne(ctx context.Context, port uint16, watch bool) (conn net.Conn, err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", hostPort("", port))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with -p", err)
	}
	defer listener.Close()
	accept := func(ctx context.Context) (err error) {
		defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
		if conn, err = listener.Accept(); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		return nil
	}
	if watch {
		err = Watch(ctx, e.Dev, e.GID, accept)
	} else {
		err = accept(ctx)
	}
	return conn, err
}

// Dial connects to a server over TCP. A timeout of zero sets no limit.
func Dial(ctx context.Context, host string, port uint16, timeout time.Duration) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", hostPort(host, port))
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; start the server first, with the same -p", err)
	}
	return conn, err
}

// IP returns the IP address of one end of a TCP connection.
func IP(a net.Addr) netip.Addr {
	tcp, _ := a.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}

func hostPort(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// LookUp returns a host's addresses.
func LookUp(ctx context.Context, host string) ([]netip.Addr, error) {
	// The resolver would drop a link-local address's zone.
	if addr, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{addr.Unmap()}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs, err
}
