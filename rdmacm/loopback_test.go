//go:build linux

package rdmacm_test

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

func TestRouteToThisMachine(t *testing.T) {
	ctx := start(t)
	for _, c := range []struct {
		remote       string
		source, want netip.Addr
	}{
		{"127.0.0.1:1", netip.Addr{}, ipv4},
		{"127.0.0.1:1", ipv4, ipv4},
		{"127.0.0.2:1", netip.MustParseAddr("127.0.0.1"), ipv4},
		{"[::1]:1", netip.Addr{}, ipv6},
		{":1", netip.Addr{}, ipv4},
		{":1", ipv6, ipv6},
	} {
		route := resolve(ctx, t, c.remote, &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: c.source}})
		if route.Local.IP != c.want || route.Remote != (rdmacm.Addr{IP: c.want, Port: 1}) {
			t.Errorf("%+v: the route is from %s to %s", c, route.Local, route.Remote)
		}
	}
}

func TestLoopbackListener(t *testing.T) {
	ctx := start(t)
	ln := listen(t, "127.0.0.1:0", nil)
	client, server := &end{}, &end{}
	join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, client, server)
	say(ctx, t, client, server, "ping")

	listen(t, at(netip.IPv6Loopback(), ln.Addr().Port), nil)
	_, err := rdmacm.ListenAddr(ln.Addr(), nil)
	WantError(t, err, syscall.EADDRINUSE)
	_, err = rdmacm.Listen("127.0.0.1:0", &rdmacm.ListenConfig{Transport: uverbs.UD})
	WantError(t, err, errors.ErrUnsupported, "cannot be kept to this machine")

	Check(t, errors.Join(ln.Err(), ln.Close()))
	WantError(t, ln.Err(), uverbs.ErrClosed)
}
