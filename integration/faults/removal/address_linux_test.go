package removal

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/rdmatest"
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

func (a alias) add()    { check(a.t, netlink.AddrAdd(a.link, a.addr())) }
func (a alias) remove() { check(a.t, netlink.AddrDel(a.link, a.addr())) }

// stream returns a stream that has carried bytes to ln and back, and whose server echoes.
func (a alias) stream(ln *rsocket.Listener) *rsocket.Conn {
	a.t.Helper()
	a.awaitGID()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var c *rsocket.Conn
	var err error
	for range 100 { // An IPv6 address is routed a moment after it is added.
		if c, err = dial(ctx, a.ip, a.ip, streamConfig); !errors.Is(err, syscall.ENETUNREACH) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	check(a.t, err)
	server, err := ln.AcceptConn()
	check(a.t, err)
	go func() { _ = echo(server) }()
	check(a.t, bounce(c))
	return c
}

func wildcard(t *testing.T) *rsocket.Listener {
	ln, err := listenForStreams(netip.IPv6Unspecified())
	check(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

// A stream that fails hangs up at once. If that message left before the kernel had dropped the GID,
// no program could connect through the device again. A listener on every address outlives it all.
func TestAddressComesAndGoes(t *testing.T) {
	rdmatest.Slow(t)
	end, _ := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	warm(t, end)
	for name, ip := range map[string]string{"IPv4": "198.51.100.77", "IPv6": "2001:db8:1::77"} {
		t.Run(name, func(t *testing.T) {
			rdmatest.NoLeaks(t)
			a, ln := newAlias(t, ip, end), wildcard(t)
			lost := cause{syscall.EADDRNOTAVAIL, "the local address " + ip + " was removed"}
			for round, random := range rdmatest.Rounds(t, 4, 15*time.Second) {
				busy, idle, ended := a.stream(ln), a.stream(ln), make(chan error, 2)
				go func() { ended <- repeat(func() error { return bounce(busy) }) }()
				go func() { ended <- errorOf(idle.Read(make([]byte, 1))) }()
				time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
				// However soon the address is back, it has another GID.
				brief := round%2 == 0
				if a.remove(); brief {
					a.add()
				}
				for range 2 {
					// Once the address is back, the server's end, which is told first, can hang up.
					if err := await(t, "a stream", ended); !lost.explains(err) && (!brief || !reset.explains(err)) {
						t.Errorf("the cause is not named: %v", err)
					}
				}
				check(t, errors.Join(busy.Close(), idle.Close()))
				if !brief {
					a.add()
				}
			}
			check(t, a.stream(ln).Close())
		})
	}
}

// Only the loss of a connection's own address ends it.
func TestOtherAddressesDoNotMatter(t *testing.T) {
	end, _ := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	warm(t, end)
	rdmatest.NoLeaks(t)
	a := newAlias(t, "198.51.100.77", end)
	c := a.stream(wildcard(t))
	defer c.Close()
	ln, err := rdmacm.ListenAddr(at(a.ip, connPort), nil)
	check(t, err)
	defer ln.Close()
	newAlias(t, "198.51.100.78", end).remove()
	newAlias(t, "198.51.100.77", rdmatest.End{Link: "lo"}).remove()

	// Notices come in order, so those have been dealt with once this one has.
	last := newAlias(t, "198.51.100.79", end)
	last.awaitGID()
	witness, err := rsocket.Listen(at(last.ip, 0).String())
	check(t, err)
	defer witness.Close()
	last.remove()
	if _, err := witness.Accept(); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Errorf("the listener on the removed address gave %v", err)
	}
	check(t, bounce(c))
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	if _, err := ln.Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the listener on the address that stayed gave %v", err)
	}
}

// The kernel overlooks an ARP reply that comes at once, until its time is up.
func TestResolveFindsANewNeighbourPromptly(t *testing.T) {
	f := newFabric(t)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for range 3 {
		route, err := resolve(ctx, f.near.Addr, at(f.far.Addr, connPort), uverbs.RC)
		check(t, err)
		check(t, route.Close())
		check(t, netlink.NeighDel(&netlink.Neigh{LinkIndex: link(t, f.near).Attrs().Index, IP: f.far.Addr.AsSlice()}))
	}
}
