package removal

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

// An alias is an address that a test adds to a link, with both ends of a stream on it. Removing one
// can fail Soft-RoCE's management QP, so the guest's own rxe0, which later tests need, is not used.
type alias struct {
	t      *testing.T
	device string
	ip     netip.Addr
	link   netlink.Link
}

func newAlias(t *testing.T, ip string, on rdmatest.End) alias {
	a := alias{t, on.Device, netip.MustParseAddr(ip), link(t, on)}
	a.add()
	t.Cleanup(func() { _ = netlink.AddrDel(a.link, a.addr()) })
	return a
}

func (a alias) addr() *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(a.ip.AsSlice()), Flags: syscall.IFA_F_NODAD}
}

func (a alias) awaitGID() {
	a.t.Helper()
	eventually(a.t, "the address has a GID", func() bool { return usable(rdmatest.End{Device: a.device, Addr: a.ip}) })
}

func (a alias) add()    { Check(a.t, netlink.AddrAdd(a.link, a.addr())) }
func (a alias) remove() { Check(a.t, netlink.AddrDel(a.link, a.addr())) }

// stream returns a stream that has carried bytes to ln and back, and whose server echoes.
func (a alias) stream(ln *rsocket.Listener) *rsocket.Conn {
	a.t.Helper()
	a.awaitGID()
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	defer cancel()
	var c *rsocket.Conn
	var err error
	for range 100 { // An IPv6 address is routed a moment after it is added.
		if c, err = dial(ctx, a.ip, a.ip, streamConfig); !errors.Is(err, syscall.ENETUNREACH) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	Check(a.t, err)
	server, err := ln.AcceptConn()
	Check(a.t, err)
	go func() { _ = echo(server) }()
	Check(a.t, bounce(c))
	return c
}

func wildcard(t *testing.T) *rsocket.Listener {
	ln, err := listenForStreams(netip.IPv6Unspecified())
	Check(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

// A stream that fails disconnects at once. If that message left before the kernel had dropped the GID,
// no program could connect through the device again. A listener on every address outlives it all.
func TestAddressComesAndGoes(t *testing.T) {
	rdmatest.Slow(t)
	end, _ := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	cmtest.WarmUp(t, end.Device)
	for name, ip := range map[string]string{"IPv4": "198.51.100.77", "IPv6": "2001:db8:1::77"} {
		t.Run(name, func(t *testing.T) {
			rdmatest.NoLeaks(t)
			a, ln := newAlias(t, ip, end), wildcard(t)
			lost := cause{syscall.EADDRNOTAVAIL, "the local address " + ip + " was removed"}
			for round, random := range rdmatest.Rounds(t, 4, 15*time.Second) {
				busy, idle, ended := a.stream(ln), a.stream(ln), make(chan error, 2)
				go func() { ended <- repeat(func() error { return bounce(busy) }) }()
				go func() { ended <- ErrOf(idle.Read(make([]byte, 1))) }()
				time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
				// However soon the address is back, it has another GID.
				brief := round%2 == 0
				if a.remove(); brief {
					a.add()
				}
				for range 2 {
					// Once the address is back, the server's end, which is told first, can disconnect.
					if err := await(t, "a stream", ended); !lost.explains(err) && (!brief || !reset.explains(err)) {
						t.Errorf("the cause is not named: %v", err)
					}
				}
				// The busy one may have had bytes on their way.
				if err := busy.Close(); err != nil && !lost.explains(err) && (!brief || !reset.explains(err)) {
					t.Errorf("Close does not name the cause: %v", err)
				}
				Check(t, idle.Close())
				if !brief {
					a.add()
				}
			}
			Check(t, a.stream(ln).Close())
		})
	}
}

// hears waits until a listener serves its address, which must be on a device.
func hears(t *testing.T, ln *rsocket.Listener, device string, ip netip.Addr) {
	t.Helper()
	alias{t: t, device: device, ip: ip}.awaitGID()
	var c *rsocket.Conn
	eventually(t, "the listener is reached on "+device, func() bool {
		var err error
		c, err = dial(t.Context(), ip, ip, streamConfig)
		return err == nil
	})
	server, err := ln.AcceptConn()
	Check(t, err)
	echoed := make(chan error, 1)
	go func() { echoed <- echo(server) }()
	Check(t, errors.Join(bounce(c), c.Close(), await(t, "the echo", echoed)))
}

func TestListenerFollowsItsAddress(t *testing.T) {
	rdmatest.Slow(t)
	one, other := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	cmtest.WarmUp(t, one.Device)
	cmtest.WarmUp(t, other.Device)
	rdmatest.NoLeaks(t)
	for _, ip := range []string{"198.51.100.77", "2001:db8:1::77"} {
		a := newAlias(t, ip, one)
		a.awaitGID()
		var ln *rsocket.Listener
		eventually(t, "the address can be listened on", func() bool {
			ln, _ = listenForStreams(a.ip)
			return ln != nil
		})
		a.remove()
		a.add()
		hears(t, ln, one.Device, a.ip)
		a.remove()
		newAlias(t, ip, other)
		hears(t, ln, other.Device, a.ip)
		Check(t, ln.Close())
	}
}

// The kernel gives no event for this, since the bond keeps its hardware address.
func TestListenerSurvivesABondsFailover(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedKernel(t, "6.12")
	run := func(command string) {
		words := strings.Fields(command)
		rdmatest.Run(t, words[0], words[1:]...)
	}
	run("modprobe bonding max_bonds=0")
	run("ip link add bond7 up type bond mode active-backup")
	defer run("ip link del bond7")
	for _, name := range []string{"leg1", "leg2"} {
		run("ip link add " + name + " master bond7 type dummy")
		defer run("ip link del " + name)
		run("rdma link add rxe" + name + " type rxe netdev " + name)
	}
	run("ip addr add 198.51.100.77/24 dev bond7")
	ip := netip.MustParseAddr("198.51.100.77")
	alias{t: t, device: "rxeleg1", ip: ip}.awaitGID()
	ln, err := listenForStreams(ip)
	Check(t, err)
	defer ln.Close()
	hears(t, ln, "rxeleg1", ip)
	run("ip link set bond7 type bond active_slave leg2")
	hears(t, ln, "rxeleg2", ip)
	// The loss of the active device comes before the failover that it causes.
	run("rdma link del rxeleg2")
	run("ip link set bond7 type bond active_slave leg1")
	hears(t, ln, "rxeleg1", ip)
	run("rdma link del rxeleg1")
}

// Only the loss of a connection's own address ends it.
func TestOtherAddressesDoNotMatter(t *testing.T) {
	end, _ := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	cmtest.WarmUp(t, end.Device)
	rdmatest.NoLeaks(t)
	a := newAlias(t, "198.51.100.77", end)
	c := a.stream(wildcard(t))
	defer c.Close()
	ln, err := rdmacm.ListenAddr(at(a.ip, connPort), nil)
	Check(t, err)
	defer ln.Close()
	newAlias(t, "198.51.100.78", end).remove()
	newAlias(t, "198.51.100.77", rdmatest.End{Link: "lo"}).remove()

	// Notices come in order, so those have been dealt with once this one has.
	last := newAlias(t, "198.51.100.79", end)
	last.awaitGID()
	witness, err := rdmacm.ResolveAddr(t.Context(), at(last.ip, connPort), nil)
	Check(t, err)
	last.remove()
	if _, err := witness.Connect(t.Context(), nil, nil); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Errorf("the route from the removed address gave %v", err)
	}
	Check(t, bounce(c))
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	if _, err := ln.Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the listener on the address that stayed gave %v", err)
	}
}

// The kernel overlooks an ARP reply that comes at once, until its time is up.
func TestResolveFindsANewNeighbourPromptly(t *testing.T) {
	f := newFabric(t)
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	defer cancel()
	for range 3 {
		route, err := resolve(ctx, f.near.Addr, at(f.far.Addr, connPort), uverbs.RC)
		Check(t, err)
		Check(t, route.Close())
		Check(t, netlink.NeighDel(&netlink.Neigh{LinkIndex: link(t, f.near).Attrs().Index, IP: f.far.Addr.AsSlice()}))
	}
}
