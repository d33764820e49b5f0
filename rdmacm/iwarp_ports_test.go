//go:build linux

package rdmacm_test

import (
	"cmp"
	"net"
	"net/netip"
	"syscall"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// The connection manager chooses a route's port with no regard to TCP, which must then bind it.
func (t iwarp) portsThatTCPHas() {
	listening := func(local, _ rdmacm.Addr) {
		socket, err := new(net.ListenConfig).Listen(t.ctx, "tcp", local.String())
		Check(t, err)
		t.Cleanup(func() { Check(t, socket.Close()) })
	}
	// This socket shares its port, so that only the whole pair of addresses is taken.
	connected := func(local, remote rdmacm.Addr) {
		d := net.Dialer{
			LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(local.IP, local.Port)),
			Control: func(_, _ string, c syscall.RawConn) (err error) {
				return cmp.Or(c.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) }), err)
			},
		}
		t.keep(d.DialContext(t.ctx, "tcp", remote.String()))
	}
	ln := t.listen()
	const ownPort = 18000 // below the kernel's choices
	for i, c := range []struct {
		take  func(local, remote rdmacm.Addr)
		errno syscall.Errno
	}{{listening, syscall.EADDRINUSE}, {connected, syscall.EADDRNOTAVAIL}} {
		route := t.route(ln.Addr().String())
		c.take(route.Local, route.Remote)
		client, server := t.end(uverbs.QPConfig{}), t.end(uverbs.QPConfig{})
		req := join(t.ctx, t, route, ln, client, server)
		if local := client.conn.Local; local != req.Remote || local.IP != route.Local.IP || local.Port == route.Local.Port {
			t.Errorf("with %s taken, the client is at %s and the server sees %s", route.Local, local, req.Remote)
		}
		say(t.ctx, t, client, server, "hello")

		route = resolve(t.ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: t.Addr, Port: ownPort + uint16(i)}})
		c.take(route.Local, route.Remote)
		_, err := route.Connect(t.ctx, t.qp(), nil)
		WantError(t, err, c.errno, "TCP")
	}
}
