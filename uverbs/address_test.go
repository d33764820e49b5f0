package uverbs_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A portChange is the offset of a switch in the emulator's pci/control.go.
type portChange int64

const (
	newLID portChange = 197 + iota
	newSubnet
	requireGRH // from when the driver next starts
)

// changeablePort returns a function that changes an emulated InfiniBand port. Call it before opening the device.
func changeablePort(t *testing.T, end rdmatest.End) (rdmatest.Adapter, func(portChange)) {
	adapter := rdmatest.Control(t, end)
	config := Must(os.OpenFile(filepath.Join("/sys/class/infiniband", end.Device, "device/config"), os.O_WRONLY, 0))
	t.Cleanup(func() {
		adapter.Remove() // Its driver and IPoIB start afresh.
		Must(config.WriteAt([]byte{0, 0, 0}, int64(newLID)))
		Check(t, config.Close())
	})
	return adapter, func(c portChange) { Must(config.WriteAt([]byte{1}, int64(c))) }
}

func awaitPortEvent(t *testing.T, dev *uverbs.Device, want uverbs.EventType) {
	for ctx := deadline(t); Must(dev.NextEvent(ctx)).Type != want; {
	}
}

// checkHeaders sends both ways on every transport, between endpoints that have been through their
// text and then through edit, and checks whether the packets have a routing header.
func checkHeaders(t *testing.T, near, far *uverbs.Device, want bool, edit func(*uverbs.Endpoint)) {
	t.Helper()
	endpoint := func(s *side) (e uverbs.Endpoint) {
		Check(t, e.UnmarshalText(Must(Must(s.qp.Endpoint()).MarshalText())))
		if edit != nil {
			edit(&e)
		}
		return e
	}
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
		a, b := newSide(t, near, uverbs.QPConfig{Transport: transport}), newSide(t, far, uverbs.QPConfig{Transport: transport})
		// What only one side asks for must not set the two at odds.
		Check(t, a.qp.Connect(endpoint(b), &uverbs.ConnectConfig{TrafficClass: 32, FlowLabel: 5, HopLimit: 3}))
		Check(t, b.qp.Connect(endpoint(a), nil))
		for _, s := range []*side{a, b} {
			if got := Must(s.qp.Query()).Address; got.GID.IsValid() != want {
				t.Errorf("%s on %s has the path %+v", transport, s.dev, got)
			}
		}
		exchange(a, b, 1, 100)
		exchange(b, a, 2, 100)
	}
	a, b := newSide(t, near, uverbs.QPConfig{Transport: uverbs.UD}), newSide(t, far, uverbs.QPConfig{Transport: uverbs.UD})
	Check(t, a.qp.Activate())
	Check(t, b.qp.Activate())
	send := func(from, to *side, address uverbs.Address) uverbs.Address {
		ah, peer := Must(from.pd.NewAH(address)), endpoint(to)
		to.recv(1, 0, 100)
		from.do(work.Send{SGL: from.sgl(200, 8), To: ah.Dest(peer.QP, peer.QKey)}, work.KindSend)
		c := to.expect(1, work.KindRecv)
		if c.HasGRH() != want || ah.Address().GID.IsValid() != want {
			t.Errorf("a datagram for %+v came with HasGRH %t", ah.Address(), c.HasGRH())
		}
		return Must(to.qp.ReplyAddress(&c, to.mr.Bytes()))
	}
	send(b, a, send(a, b, endpoint(b).Address()))
	send(a, b, send(b, a, endpoint(a).Address()))
}

func TestRoutingHeaderOnlyWhereNeeded(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	near, far := open(t, a.Device), open(t, b.Device)
	if rdmatest.On(rdmatest.MLX5RoCE) {
		checkHeaders(t, near, far, true, func(e *uverbs.Endpoint) {
			if e.GRHOptional {
				t.Errorf("RoCE has the endpoint %s", e)
			}
			e.GRHOptional = true
		})
		return
	}
	checkHeaders(t, near, far, false, nil)
	// So it is with an endpoint of version 1, and with a C program that gives its GID.
	checkHeaders(t, near, far, true, func(e *uverbs.Endpoint) { e.GRHOptional = false })

	pd, group := Must(near.NewPD()), netip.MustParseAddr("ff12:401b:ffff::1")
	if got := Must(pd.NewAH(uverbs.Address{GID: group, LID: 0xc001, GRHOptional: true})).Address(); got.GID != group {
		t.Errorf("a multicast group's address became %+v", got)
	}
	wantError(t, ErrOf(pd.NewAH(uverbs.Address{LID: 0xc001})), uverbs.ErrInvalid, "0xc001", "GID")
}

func TestPortThatRequiresARoutingHeader(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	adapter, change := changeablePort(t, b)
	change(requireGRH)
	adapter.Remove()
	adapter.Restore()
	near, far := open(t, a.Device), open(t, b.Device)
	if Must(near.Port(1)).NeedsGRH || !Must(far.Port(1)).NeedsGRH {
		t.Fatal("only the second port should need a header")
	}
	checkHeaders(t, near, far, true, nil)
	wantError(t, ErrOf(Must(far.NewPD()).NewAH(uverbs.Address{LID: 2})), uverbs.ErrInvalid, "by GID")
}

func TestAddressesFollowTheSubnetManager(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	_, change := changeablePort(t, b)
	near, far := open(t, a.Device), open(t, b.Device)
	endpoint := func() uverbs.Endpoint { return Must(newSide(t, far, uverbs.QPConfig{}).qp.Endpoint()) }
	old := endpoint()

	change(newLID)
	awaitPortEvent(t, far, uverbs.EventLIDChange)
	if got := endpoint().LID; got == old.LID || got != Must(far.Port(1)).LID {
		t.Errorf("the LID went from %d to %d", old.LID, got)
	}
	checkHeaders(t, near, far, false, nil)

	change(newSubnet)
	eventually(t, "the kernel has the new GID", func() bool { return Must(far.GID(1, 0)).Addr != old.GID })
	time.Sleep(2 * uverbs.CacheTTL) // Programs get no event for this.
	if got, gids := endpoint().GID, Must(far.GIDs(1)); len(gids) != 1 || got != gids[0].Addr {
		t.Errorf("the endpoint has %s, and the port %v", got, gids)
	}
	checkHeaders(t, near, far, true, nil)
}

func TestAddressesFollowTheLink(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	adapter := rdmatest.Control(t, end)
	dev := open(t, end.Device)
	endpoint := func() (uverbs.Endpoint, error) { return newSide(t, dev, uverbs.QPConfig{}).qp.Endpoint() }
	pd, old := Must(dev.NewPD()), Must(endpoint())
	Must(pd.NewAH(old.Address()))

	adapter.Down()
	awaitPortEvent(t, dev, uverbs.EventPortDown)
	wantError(t, ErrOf(endpoint()), uverbs.ErrPortDown)
	wantError(t, ErrOf(pd.NewAH(old.Address())), uverbs.ErrPortDown)
	adapter.Up()
	Must(pd.NewAH(Must(endpoint()).Address()))

	if rdmatest.On(rdmatest.MLX5) {
		return
	}
	// The kernel raises no event for this. The first two differ by one byte.
	for _, step := range []struct {
		link string
		want uverbs.MTU
	}{{"4192", 4096}, {"4191", 2048}, {"1500", 1024}, {"9000", 4096}} {
		rdmatest.Run(t, "ip", "link", "set", end.Link, "mtu", step.link)
		adapter.Up()
		time.Sleep(2 * uverbs.CacheTTL)
		if got := Must(endpoint()).MTU; got != step.want || got != Must(dev.Port(1)).ActiveMTU {
			t.Errorf("with an MTU of %s on the link, the endpoint has %d", step.link, got)
		}
	}
}

func TestAddressFollowsTheGIDTable(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	dev := open(t, end.Device)
	pd := Must(dev.NewPD())
	for _, addr := range []string{"198.18.8.1", "198.18.8.2"} { // The second takes the first's entries.
		t.Run(addr, func(t *testing.T) {
			own := netip.MustParseAddr(addr)
			Must(pd.NewAH(uverbs.Address{GID: end.Addr}))
			stage(t, "addr", addr+"/24", "dev", end.Link)
			eventually(t, "the GID is there", func() bool {
				gid, err := dev.SelectGID(uverbs.GIDQuery{Addr: own})
				return err == nil && gid.Type == uverbs.GIDRoCEv2
			})
			got := Must(pd.NewAH(uverbs.Address{GID: own})).Address().Source
			if got.Addr != own || got != Must(dev.GID(1, got.Index)) {
				t.Errorf("the source is %v", got)
			}
		})
	}
}

func TestPeerOnAnotherPortOfThisMachine(t *testing.T) {
	near, far := rdmatest.NeedPair(t, rdmatest.MLX5RoCE)
	pd := Must(open(t, near.Device).NewPD())
	if got := Must(pd.NewAH(uverbs.Address{GID: far.Addr})).Address().Source; got.Addr != near.Addr || got.Type != uverbs.GIDRoCEv2 {
		t.Errorf("%s is reached from %v", far.Addr, got)
	}
	wantError(t, ErrOf(pd.NewAH(uverbs.Address{GID: far.Addr6})), uverbs.ErrNoGID, "another interface of this machine", "use IPv4")
}

func TestUnreachableEFA(t *testing.T) {
	pd := Must(open(t, rdmatest.NeedDevice(t, rdmatest.EFA).Device).NewPD())
	for _, gid := range []string{"fe80::99", "198.51.100.1"} {
		wantError(t, ErrOf(pd.NewAH(uverbs.Address{GID: netip.MustParseAddr(gid)})), syscall.EINVAL, "cannot reach "+gid, "availability zone")
	}
}

func TestQPZeroIsAPeerLikeAnyOther(t *testing.T) {
	near, far := rdmatest.NeedPair(t, rdmatest.EFA)
	a, b := newSide(t, open(t, near.Device), uverbs.QPConfig{}), newSide(t, open(t, far.Device), uverbs.QPConfig{})
	var byText, byBytes uverbs.Endpoint
	e := Must(b.qp.Endpoint())
	Check(t, byText.UnmarshalText(Must(e.MarshalText())))
	Check(t, byBytes.UnmarshalBinary(Must(e.MarshalBinary())))
	if e.QP != 0 || byText != e || byBytes != e {
		t.Fatalf("the first QP is %s, and comes back as %s and %s", e, byText, byBytes)
	}
	meet(a, b, nil)
	exchange(a, b, 1, 100)
	exchange(b, a, 2, 100)
}
