package uverbs_test

import (
	"net/netip"
	"slices"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// wantOpenFor checks which device a query leads to, and returns its GID.
func wantOpenFor(t *testing.T, q uverbs.GIDQuery, want string) uverbs.GID {
	t.Helper()
	dev, gid, err := uverbs.OpenFor("", q)
	if Check(t, err); dev.Name() != want {
		t.Errorf("%+v led to %s, want %s", q, dev, want)
	}
	Check(t, dev.Close())
	return gid
}

// stage runs ip with "add" between a kind of object and its description, and with "delete" at clean-up.
func stage(t *testing.T, kind string, description ...string) {
	t.Helper()
	rdmatest.Run(t, "ip", append([]string{kind, "add"}, description...)...)
	t.Cleanup(func() { rdmatest.Run(t, "ip", append([]string{kind, "delete"}, description...)...) })
}

func TestDefaultDeviceFollowsTheRoute(t *testing.T) {
	first, second := rdmatest.NeedPair(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	ip := netip.MustParseAddr
	stage(t, "route", "198.18.5.0/24", "dev", second.Link)
	for _, end := range []rdmatest.End{first, second} {
		for _, q := range []uverbs.GIDQuery{{Peer: end.Addr}, {Peer: end.Addr6}, {Addr: end.Addr}, {Addr: end.Addr6}, {Interface: end.Link}} {
			if gid := wantOpenFor(t, q, end.Device); gid.Interface != end.Link {
				t.Errorf("%+v led to the interface %q", q, gid.Interface)
			}
		}
	}
	wantOpenFor(t, uverbs.GIDQuery{Peer: ip("198.18.5.9")}, second.Device)
	wantOpenFor(t, uverbs.GIDQuery{Peer: ip("127.0.0.1")}, first.Device)
	_, _, err := uverbs.OpenFor(first.Device, uverbs.GIDQuery{Addr: second.Addr})
	wantError(t, err, uverbs.ErrNoGID, second.Addr.String())

	unrouted := uverbs.GIDQuery{Peer: ip("198.18.6.9")}
	if rdmatest.On(rdmatest.MLX5RoCE) {
		_, _, err := uverbs.OpenFor("", unrouted)
		wantError(t, err, uverbs.ErrNoGID, "198.18.6.9")
		return
	}
	// InfiniBand needs no IP, and its own GIDs lead to a port too.
	wantOpenFor(t, unrouted, first.Device)
	wantOpenFor(t, uverbs.GIDQuery{Addr: device(t, second.Device).Ports[0].GIDs[0].Addr}, second.Device)
	wantOpenFor(t, uverbs.GIDQuery{Peer: ip("fe80::9%" + second.Link)}, second.Device)
}

func TestIPAddrs(t *testing.T) {
	end := rdmatest.NeedDevice(t)
	dev := open(t, end.Device)
	gid := Must(dev.SelectGID(uverbs.GIDQuery{}))
	var want []netip.Addr
	switch {
	case rdmatest.On(rdmatest.MLX5):
		stage(t, "addr", "fe80::9/64", "dev", end.Link, "nodad")
		want = []netip.Addr{end.Addr, end.Addr6, netip.MustParseAddr("fe80::9%" + end.Link)}
	case !onEFA():
		want = []netip.Addr{end.Addr}
	}
	// The link-local address that the kernel gives IPoIB may be there yet or not.
	got := slices.DeleteFunc(Must(dev.IPAddrs(gid)), func(a netip.Addr) bool {
		return a.Zone() == end.Link && a.IsLinkLocalUnicast() && !slices.Contains(want, a)
	})
	if !slices.Equal(got, want) {
		t.Errorf("%v has the addresses %v, want %v", gid, got, want)
	}
	wantError(t, ErrOf(dev.IPAddrs(uverbs.GID{})), uverbs.ErrInvalid, "no Port")
	wantError(t, ErrOf(dev.IPAddrs(uverbs.GID{Port: 1, Index: 7})), uverbs.ErrNoGID, "index 7")
}

func TestIPAddrsOfIWARP(t *testing.T) {
	end := rdmatest.NeedSIW(t)
	dev := open(t, end.Device)
	for _, gid := range []uverbs.GID{Must(dev.GID(1, 0)), {Port: 1}} { // The second names no interface, as on Linux 6.1.
		if got := Must(dev.IPAddrs(gid)); len(got) < 2 || got[0] != end.Addr || got[1] != end.Addr6 {
			t.Errorf("%+v has the addresses %v", gid, got)
		}
	}
}

func TestIPoIBChildAndPortWithoutIP(t *testing.T) {
	rdmatest.Slow(t)
	first, second := rdmatest.NeedPair(t, rdmatest.MLX5)
	rdmatest.Control(t, second)
	child := netip.MustParseAddr("198.18.7.1")
	rdmatest.Run(t, "ip", "link", "add", "blue", "link", second.Link, "up", "type", "ipoib", "pkey", "0xffff")
	t.Cleanup(func() { rdmatest.Run(t, "ip", "link", "delete", "blue") })
	rdmatest.Run(t, "ip", "addr", "add", child.String()+"/24", "dev", "blue")

	dev, gid := open(t, second.Device), wantOpenFor(t, uverbs.GIDQuery{Peer: child.Next()}, second.Device)
	if addrs := Must(dev.IPAddrs(gid)); gid.Interface != "blue" || addrs[0] != child || slices.Contains(addrs, second.Addr) {
		t.Errorf("the route leads to %q, with %v", gid.Interface, addrs)
	}
	if got := device(t, second.Device).Ports[0].Interface; got != second.Link {
		t.Errorf("the port's interface is %q", got)
	}

	rdmatest.Run(t, "ip", "link", "set", "blue", "down")
	rdmatest.Run(t, "ip", "link", "set", second.Link, "down")
	if addrs := Must(dev.IPAddrs(Must(dev.SelectGID(uverbs.GIDQuery{Peer: first.Addr})))); len(addrs) != 0 {
		t.Errorf("with its interfaces down, the port has %v", addrs)
	}
}
