package removal

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// hangTimeout is how long anything may take on a heavily loaded machine. It is less than the
// connection manager takes to give up by itself.
const hangTimeout = 45 * time.Second

// doorbellDelay is the time from an adapter's doorbell to its work.
const doorbellDelay = time.Millisecond

// A fault is something that befalls the near end, which is under test, or the far end, its peer.
type fault string

const (
	peerKilled         fault = "PeerKilled"
	deviceDeleted      fault = "DeviceDeleted"
	interfaceDeleted   fault = "InterfaceDeleted"
	addressRemoved     fault = "AddressRemoved"
	peerAddressRemoved fault = "PeerAddressRemoved"
	fatalError         fault = "FatalError"
	linkDown           fault = "LinkDown"
	linkSilent         fault = "LinkSilent" // the peer's
)

var softRoCE = rdmatest.On(rdmatest.SoftRoCE)

// faults returns those that the guest's devices can have. Soft-RoCE's links are broken by package link,
// and a connection on InfiniBand has no use for an address.
func faults() []fault {
	all := []fault{linkDown, fatalError, deviceDeleted, linkSilent, peerKilled}
	switch {
	case softRoCE:
		return []fault{peerKilled, deviceDeleted, interfaceDeleted, addressRemoved, peerAddressRemoved}
	case rdmatest.On(rdmatest.MLX5):
		return all
	}
	return append(all, peerAddressRemoved, addressRemoved)
}

// share returns the faults of one of three tests. An adapter's round takes several seconds, so outside a
// soak each fault there goes to only one test, and to another on InfiniBand than on RoCE.
func share(test int) (some []fault) {
	if rdmatest.On(rdmatest.MLX5) {
		test++
	}
	for i, what := range faults() {
		if softRoCE || rdmatest.Soaking() || i%3 == test%3 {
			some = append(some, what)
		}
	}
	return some
}

// silences reports whether the near end hears no more from its peer, and is told nothing.
func (f fault) silences() bool { return f == peerAddressRemoved || f == linkSilent }

// A fabric is two adapters, or rdmatest.Wire. The tests break and restore the wire through netlink, since ip and rdma are slow to start.
type fabric struct {
	near, far               rdmatest.End
	nearAdapter, farAdapter rdmatest.Adapter
}

func newFabric(t *testing.T) (f fabric) {
	rdmatest.NeedRC(t)
	if f.near, f.far = rdmatest.NeedPair(t); softRoCE {
		f.restore(t)
	}
	return f
}

// each runs a subtest for each fault. Adapters complete requests after their doorbells, so that some are in flight when it comes.
func (f fabric) each(t *testing.T, faults []fault, test func(*testing.T, fabric, fault)) {
	for _, what := range faults {
		t.Run(string(what), func(t *testing.T) {
			if !softRoCE {
				f.nearAdapter, f.farAdapter = rdmatest.Control(t, f.near), rdmatest.Control(t, f.far)
				f.nearAdapter.Delay(doorbellDelay)
				f.farAdapter.Delay(doorbellDelay)
				cmtest.WarmUp(t, f.near.Device)
				cmtest.WarmUp(t, f.far.Device)
			}
			test(t, f, what)
		})
	}
}

// inject returns once the kernel has finished, which for a device means that every user has let go.
// Killing is left to the caller. The far device goes with the near interface, so thaw is called
// to have the peer let go of that.
func (f fabric) inject(t *testing.T, what fault, thaw func()) {
	t.Helper()
	switch what {
	case deviceDeleted:
		if softRoCE {
			f.delete(t, f.near)
		} else {
			f.nearAdapter.Remove()
		}
	case fatalError:
		f.nearAdapter.Fatal()
	case linkDown:
		f.nearAdapter.Down()
	case linkSilent:
		f.farAdapter.Drop()
	case interfaceDeleted:
		deleted := make(chan error, 1)
		go func(l netlink.Link) { deleted <- netlink.LinkDel(l) }(link(t, f.near))
		eventually(t, "the device goes with its interface", func() bool { return !present(f.near) })
		thaw()
		Check(t, await(t, "the deletion of the interface", deleted))
	case addressRemoved:
		Check(t, netlink.AddrDel(link(t, f.near), subnet(f.near)))
	case peerAddressRemoved:
		Check(t, netlink.AddrDel(link(t, f.far), subnet(f.far)))
	}
}

// undo returns once the fabric works again.
func (f fabric) undo(t *testing.T, what fault) {
	t.Helper()
	switch {
	case softRoCE:
		f.restore(t)
	case what.silences():
		f.farAdapter.Restore()
		f.farAdapter.Delay(doorbellDelay)
	case what != peerKilled:
		f.nearAdapter.Restore()
		f.nearAdapter.Delay(doorbellDelay)
	}
}

// restore puts back whatever Soft-RoCE's fabric lacks, and waits until it works.
func (f fabric) restore(t *testing.T) {
	t.Helper()
	ends := []rdmatest.End{f.near, f.far}
	if _, err := netlink.LinkByName(f.near.Link); err != nil {
		eventually(t, "both devices go with the veth pair", func() bool { return !present(f.near) && !present(f.far) })
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = f.near.Link, 4200
		Check(t, netlink.LinkAdd(&netlink.Veth{LinkAttrs: attrs, PeerName: f.far.Link}))
	}
	for i, end := range ends {
		l, other := link(t, end), ends[1-i].Addr
		Check(t, os.WriteFile("/proc/sys/net/ipv4/conf/"+end.Link+"/accept_local", []byte("1"), 0))
		Check(t, netlink.AddrReplace(l, subnet(end)))
		Check(t, netlink.LinkSetUp(l))
		Check(t, netlink.RouteReplace(&netlink.Route{
			LinkIndex: l.Attrs().Index, Dst: netlink.NewIPNet(other.AsSlice()), Scope: netlink.SCOPE_LINK, Table: 101 + i,
		}))
	}
	for _, end := range ends {
		if !present(end) {
			Check(t, netlink.RdmaLinkAdd(end.Device, "rxe", end.Link))
		}
		eventually(t, end.Device+" is active, with its address", func() bool { return usable(end) })
	}
}

// stripped returns the Soft-RoCE device that loses its address, if either does.
func (f fabric) stripped(what fault) (end rdmatest.End, ok bool) {
	end, ok = map[fault]rdmatest.End{addressRemoved: f.near, peerAddressRemoved: f.far}[what]
	return end, ok && softRoCE
}

// nobody returns an address on the link that is never found.
func (f fabric) nobody() netip.Addr { return f.far.Addr.Next() }

func (fabric) delete(t *testing.T, end rdmatest.End) {
	t.Helper()
	deleted := make(chan error, 1)
	go func() { deleted <- netlink.RdmaLinkDel(end.Device) }()
	Check(t, await(t, "the deletion of "+end.Device, deleted))
}

func link(t *testing.T, end rdmatest.End) netlink.Link {
	t.Helper()
	l, err := netlink.LinkByName(end.Link)
	Check(t, err)
	return l
}

func subnet(end rdmatest.End) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: end.Addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}
}

func present(end rdmatest.End) bool {
	_, err := os.Stat("/sys/class/infiniband/" + end.Device)
	return err == nil
}

func usable(end rdmatest.End) bool {
	_, err := activeGID(end)
	return err == nil
}

func gidIndex(t *testing.T, end rdmatest.End) int {
	t.Helper()
	gid, err := activeGID(end)
	Check(t, err)
	return gid.Index
}

func activeGID(end rdmatest.End) (uverbs.GID, error) {
	dev, gid, err := uverbs.OpenFor(end.Device, uverbs.GIDQuery{Addr: end.Addr})
	return gid, cmp.Or(err, dev.Close())
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	rdmatest.Eventually(t, hangTimeout, what, done)
}

func await[T any](t *testing.T, what string, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(hangTimeout):
		t.Fatalf("%s hangs\n%s", what, rdmatest.Stacks())
		panic("unreachable")
	}
}
