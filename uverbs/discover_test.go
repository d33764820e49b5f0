package uverbs_test

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

func TestNetlinkSysfsAndVerbsAgree(t *testing.T) {
	end := rdmatest.NeedDevice(t)
	info, dev := device(t, end.Device), open(t, end.Device)
	port, attr := Must(dev.Port(1)), dev.Attr()
	want := uverbs.DeviceInfo{
		Name: end.Device, Driver: "rxe", Type: uverbs.NodeAdapter, NodeGUID: attr.NodeGUID, SystemImageGUID: attr.SystemImageGUID,
		NUMANode: uverbs.None, DevicePath: info.DevicePath, HasProvider: true,
		Ports: []uverbs.PortInfo{{
			Device: end.Device, Number: 1, State: uverbs.PortActive, PhysicalState: uverbs.LinkUp, LinkLayer: uverbs.Ethernet,
			Rate: port.Rate, LID: port.LID, SMLID: port.SMLID, Interface: end.Link, GIDs: Must(dev.GIDs(1)),
		}},
	}
	if class := "/sys/class/infiniband/" + end.Device; !rdmatest.On(rdmatest.SoftRoCE) {
		want.Driver, want.PCIAddress = "mlx5", filepath.Base(Must(os.Readlink(class+"/device")))
		want.Firmware = strings.TrimSpace(string(Must(os.ReadFile(class + "/fw_ver"))))
	}
	switch {
	case onEFA():
		want.Driver, want.Type, want.Ports[0].LinkLayer = "efa", uverbs.NodeUnspecified, uverbs.LinkLayerUnspecified
	case rdmatest.On(rdmatest.MLX5):
		want.Ports[0].LinkLayer = uverbs.InfiniBand
	}
	if diff := cmp.Diff(want, info, compareAddr, cmpopts.IgnoreUnexported(want)); diff != "" || attr.NodeGUID == 0 && !onEFA() || port.Rate == 0 {
		t.Errorf("GUID %v, rate %v\n%s", attr.NodeGUID, port.Rate, diff)
	}
	if gids := info.Ports[0].GIDs; port.LinkLayer == uverbs.Ethernet {
		for _, addr := range []netip.Addr{end.Addr, end.Addr6} {
			if !slices.ContainsFunc(gids, func(g uverbs.GID) bool {
				return g == uverbs.GID{Port: 1, Index: g.Index, Addr: addr, Type: uverbs.GIDRoCEv2, Interface: end.Link}
			}) {
				t.Errorf("%s is not among %v", addr, gids)
			}
		}
	} else if len(gids) != 1 || gids[0].Type != uverbs.GIDInfiniBand {
		t.Errorf("the GIDs are %v", gids)
	}
	if keys := Must(info.Ports[0].PKeys()); !slices.Equal(keys, []uverbs.PKey{0xffff}) {
		t.Errorf("the P_Keys are %x", keys)
	}

	bySysfs := Must(uverbs.DevicesWithoutNetlink())[0]
	if diff := cmp.Diff(want, bySysfs, compareAddr, cmpopts.IgnoreUnexported(want), cmpopts.IgnoreFields(want, "HasProvider")); diff != "" {
		t.Error(diff)
	}
	Check(t, Must(bySysfs.Open()).Close())
}

func TestCounters(t *testing.T) {
	end := rdmatest.NeedDevice(t)
	port := device(t, end.Device).Ports[0]
	before := Must(port.Counters())
	if !rdmatest.On(rdmatest.SoftRoCE) { // The emulator counts no traffic.
		if _, ok := before[map[bool]string{false: "port_rcv_packets", true: "rx_pkts"}[onEFA()]]; !ok {
			t.Errorf("the counters are %v", before)
		}
	} else {
		a, b := pair(t, uverbs.QPConfig{}, nil)
		exchange(a, b, 1, 10)
		eventually(t, "the counters show the message", func() bool { return Must(port.Counters())["rdma_recvs"] > before["rdma_recvs"] })
	}
	port.Device = "gone"
	wantError(t, ErrOf(port.Counters()), uverbs.ErrNoDevice, "gone")
	wantError(t, ErrOf(port.PKeys()), uverbs.ErrNoDevice, "gone")
}

// fewestCommands returns how many commands f gives an adapter's firmware. The drivers have their own
// work to do now and then, so it is the least of several tries, which end at the first within the limit.
func fewestCommands(adapter rdmatest.Adapter, limit int, f func()) int {
	fewest := math.MaxInt
	for try := 0; try < 8 && fewest > limit; try++ {
		before := adapter.Commands()
		f()
		fewest = min(fewest, adapter.Commands()-before)
	}
	return fewest
}

func TestDiscoverySparesTheFirmware(t *testing.T) {
	rdmatest.Slow(t)
	near, far := rdmatest.NeedPair(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	other := rdmatest.Control(t, far)
	for _, name := range []string{near.Device, ""} {
		if n := fewestCommands(other, 0, func() { Check(t, Must(uverbs.Open(name)).Close()) }); n != 0 {
			t.Errorf("Open(%q) gave %s %d commands", name, far.Device, n)
		}
	}
	// A port is queried twice, because netlink does not tell its rate.
	limit := 0
	switch {
	case rdmatest.On(rdmatest.MLX5):
		limit = 2 * 5
	case rdmatest.On(rdmatest.MLX5RoCE):
		limit = 2 * 2
	}
	n := fewestCommands(other, limit, func() { Must(uverbs.Devices()) })
	if t.Logf("Devices takes %d commands for each port", n); n > limit {
		t.Errorf("that is above %d", limit)
	}
}

func TestBrokenDeviceHidesNoOther(t *testing.T) {
	rdmatest.Slow(t)
	broken, healthy := rdmatest.NeedPair(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	adapter := rdmatest.Control(t, broken)
	dev := open(t, broken.Device)
	port := Must(mad.Open(broken.Device, 1))
	defer port.Close()
	Check(t, port.Listen(mad.ListenConfig{Class: mad.ClassVendor, ClassVersion: 1, OUI: 0x1405}))
	received := make(chan error, 1)
	go func() { received <- ErrOf(port.Receive(deadline(t))) }()
	defer func() { wantError(t, <-received, uverbs.ErrRemoved, "fatal error") }()
	adapter.Fatal()
	eventually(t, "the driver has noticed", func() bool { return dev.Err() != nil })
	for _, list := range []func() ([]uverbs.DeviceInfo, error){uverbs.Devices, uverbs.DevicesWithoutNetlink} {
		infos := Must(list())
		if len(infos) != 2 || infos[0].Name != broken.Device || len(infos[1].Ports) != 1 || infos[1].Ports[0].State != uverbs.PortActive {
			t.Errorf("the devices are %+v", infos)
		}
	}
	if got := open(t, "").Name(); got != healthy.Device {
		t.Errorf("opened %s", got)
	}
	for _, q := range []uverbs.GIDQuery{{}, {Peer: healthy.Addr}, {Addr: healthy.Addr}} {
		wantOpenFor(t, q, healthy.Device)
	}
	wantError(t, ErrOf(uverbs.Open(broken.Device)), uverbs.ErrRemoved, broken.Device, "kernel's log")
	wantError(t, ErrOf(Must(uverbs.DevicesWithoutNetlink())[0].Open()), uverbs.ErrRemoved, "kernel's log")
}

func TestDeviceWithNoProvider(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	rdmatest.LoadModule(t, "fakeib")
	info := device(t, "fakeib0")
	if p := info.Ports[0]; info.HasProvider || p.LinkLayer != uverbs.InfiniBand || p.State != uverbs.PortActive ||
		p.LID != 2 || p.Rate != 10e9 || p.GIDs[0].Type != uverbs.GIDInfiniBand || Must(p.PKeys())[0] != 0xffff {
		t.Errorf("got %+v", info)
	}
	wantError(t, ErrOf(uverbs.Open("fakeib0")), errors.ErrUnsupported, "no provider", "rxe")
	wantError(t, ErrOf(uverbs.Open("mlx5_9")), uverbs.ErrNoDevice, "mlx5_9", "fakeib0, rxe0")
	if got := open(t, "").Name(); got != "rxe0" {
		t.Errorf("opened %s", got)
	}
}

// This runs on any machine, and most have no RDMA.
func TestOpenSaysWhyItCannot(t *testing.T) {
	_, err := uverbs.Open("no such device")
	if !errors.Is(err, uverbs.ErrNoDevice) && !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
	if _, listErr := uverbs.Devices(); listErr != nil {
		if _, statErr := os.Stat("/sys/class/infiniband"); statErr == nil {
			t.Errorf("this kernel has RDMA, and listing failed: %v", listErr)
		}
		wantError(t, err, errors.ErrUnsupported)
	}
}

func TestSelectGID(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	addDevice(t, "two", "1500", "203.0.113.1/25", "203.0.113.129/25", "2001:db8:2::1/64")
	dev := open(t, "two")
	ip := netip.MustParseAddr
	for _, test := range []struct {
		query uverbs.GIDQuery
		want  string
	}{
		{uverbs.GIDQuery{}, "203.0.113.1"},
		{uverbs.GIDQuery{Peer: ip("203.0.113.200")}, "203.0.113.129"},
		{uverbs.GIDQuery{Peer: ip("::ffff:203.0.113.7")}, "203.0.113.1"},
		{uverbs.GIDQuery{Peer: ip("2001:db8:2::9")}, "2001:db8:2::1"},
		{uverbs.GIDQuery{Peer: ip("192.0.2.9")}, "203.0.113.1"}, // The main route is rxe0's.
		{uverbs.GIDQuery{Peer: ip("::1")}, "2001:db8:2::1"},
		{uverbs.GIDQuery{Addr: ip("203.0.113.129")}, "203.0.113.129"},
		{uverbs.GIDQuery{Interface: "two", Port: 1}, "203.0.113.1"},
	} {
		var got uverbs.GID
		var err error
		eventually(t, fmt.Sprintf("%+v finds a GID", test.query), func() bool { got, err = dev.SelectGID(test.query); return err == nil })
		if got.Addr != ip(test.want) || got != Must(dev.GID(1, got.Index)) {
			t.Errorf("%+v chose %v, want %s", test.query, got, test.want)
		}
	}
	wantError(t, ErrOf(dev.SelectGID(uverbs.GIDQuery{Addr: addr4})), uverbs.ErrNoGID, "192.0.2.1", "203.0.113.129")
	wantError(t, ErrOf(dev.SelectGID(uverbs.GIDQuery{Interface: "rdma0"})), uverbs.ErrNoGID, "rdma0")
	wantError(t, ErrOf(dev.SelectGID(uverbs.GIDQuery{Peer: ip("2001:db8:9::9")})), uverbs.ErrNoGID, "2001:db8:9::9", "unreachable")
	for _, index := range []int{-1, 77, 5000} {
		wantError(t, ErrOf(dev.GID(1, index)), uverbs.ErrNoGID, fmt.Sprint("index ", index), "203.0.113.1")
	}

	for peer, want := range map[string]string{"203.0.113.200": "two", "192.0.2.9": "rxe0", "2001:db8:2::9": "two", "127.0.0.1": "rxe0"} {
		chosen, gid, err := uverbs.OpenFor("", uverbs.GIDQuery{Peer: ip(peer)})
		Check(t, err)
		if chosen.Name() != want || gid.Addr.Is4() != ip(peer).Is4() {
			t.Errorf("%s is reached through %s and %v, want %s", peer, chosen, gid, want)
		}
		Check(t, chosen.Close())
	}
	for _, name := range []string{"", "two"} {
		chosen, gid, err := uverbs.OpenFor(name, uverbs.GIDQuery{Addr: ip("203.0.113.1")})
		if Check(t, err); chosen.Name() != "two" || gid.Addr != ip("203.0.113.1") {
			t.Errorf("OpenFor(%q) by address gave %s and %v", name, chosen, gid)
		}
		Check(t, chosen.Close())
	}
	_, _, err := uverbs.OpenFor("rxe0", uverbs.GIDQuery{Addr: ip("203.0.113.1")})
	wantError(t, err, uverbs.ErrNoGID, "203.0.113.1", "rxe0")
	_, _, err = uverbs.OpenFor("", uverbs.GIDQuery{Peer: ip("198.51.100.9")})
	wantError(t, err, uverbs.ErrNoGID, "198.51.100.9", "rxe0", "two")
}

func TestStaleAndMissingGIDs(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	addDevice(t, "moving", "1500", "203.0.113.1/24")
	dev := open(t, "moving")
	endpoint := func(source uverbs.GID) (uverbs.Endpoint, error) {
		time.Sleep(2 * uverbs.CacheTTL)
		return newSide(t, dev, uverbs.QPConfig{Source: source}).qp.Endpoint()
	}
	old := Must(dev.SelectGID(uverbs.GIDQuery{}))
	Must(endpoint(uverbs.GID{}))

	rdmatest.Run(t, "ip", "addr", "delete", "203.0.113.1/24", "dev", "moving")
	eventually(t, "the GID has gone", func() bool { return ErrOf(dev.GID(1, old.Index)) != nil })
	// Only the link-local GID is left, and it is not taken in silence.
	wantError(t, ErrOf(endpoint(uverbs.GID{})), uverbs.ErrNoGID, "routable", "fe80::")

	rdmatest.Run(t, "ip", "addr", "add", "203.0.113.2/24", "dev", "moving")
	eventually(t, "the entry is reused", func() bool { return ErrOf(dev.GID(1, old.Index)) == nil })
	wantError(t, ErrOf(endpoint(old)), uverbs.ErrNoGID, "203.0.113.1", "has become 203.0.113.2")
	if got := Must(endpoint(uverbs.GID{})).GID; got != netip.MustParseAddr("203.0.113.2") {
		t.Errorf("the default GID is %s", got)
	}

	rdmatest.Run(t, "ip", "link", "set", "moving", "down")
	wantError(t, ErrOf(endpoint(uverbs.GID{})), uverbs.ErrPortDown, "port 1 is down", "ip link set")
}

func TestManyGIDs(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	addDevice(t, "many", "1500")
	rdmatest.Run(t, "sh", "-c", "for i in $(seq 40); do echo addr add 203.0.113.$i/24 dev many; done | ip -batch -")
	dev := open(t, "many")
	eventually(t, "all 40 addresses are listed", func() bool {
		return len(slices.DeleteFunc(Must(dev.GIDs(1)), func(g uverbs.GID) bool { return !g.Addr.Is4() })) == 40
	})
}
