package uverbs

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestSearchLimit(t *testing.T) {
	for limit := range 1100 {
		tries := 0
		got, err := searchLimit(inlineCeiling, func(size int) (bool, error) { tries++; return size <= limit, nil })
		if got != limit || err != nil || tries > 20 {
			t.Fatalf("found %d (%v) in %d tries, want %d", got, err, tries, limit)
		}
	}
	if _, err := searchLimit(100, func(int) (bool, error) { return false, syscall.ENOMEM }); !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("a passing failure became %v", err)
	}
}

func TestHandleTable(t *testing.T) {
	var table, other handleTable[int]
	values := make([]int, 100)
	var handles []work.Handle
	for i := range values {
		h, _ := table.add(&values[i])
		handles = append(handles, h)
	}
	foreign, _ := other.add(new(int))
	table.remove(handles[7])
	reused, _ := table.add(new(int))
	for i, h := range handles {
		if got := table.get(h); (got == &values[i]) != (i != 7) || i == 7 && got != nil {
			t.Errorf("handle %d finds %p", i, got)
		}
	}
	if table.get(0) != nil || table.get(foreign) != nil || table.get(slotMask) != nil || table.get(reused) == nil || reused&slotMask != 7 {
		t.Error("a handle that is zero, foreign or out of range was found, or a slot was not reused")
	}
}

func TestPickGID(t *testing.T) {
	ip := netip.MustParseAddr
	var roce []GID // as an adapter has them: both versions of each address, link-local first
	for _, e := range [][2]string{{"fe80::1", "eth0"}, {"2001:db8::1", "eth0"}, {"192.0.2.1", "eth0"}, {"198.51.100.1", "eth0.7"}} {
		for _, kind := range []GIDType{GIDRoCEv1, GIDRoCEv2} {
			roce = append(roce, GID{Port: 1, Index: len(roce), Addr: ip(e[0]), Interface: e[1], Type: kind})
		}
	}
	ib := []GID{{Port: 1, Addr: ip("fe80::2:c903:0:1")}}
	routes := map[[2]string]string{
		{"198.51.100.9", ""}: "198.51.100.1", {"203.0.113.9", ""}: "203.0.113.1", {"203.0.113.9", "eth0"}: "192.0.2.1", {"fe80::9", "eth0"}: "fe80::1",
	}
	route := func(peer netip.Addr, via string) (netip.Addr, error) {
		if source, ok := routes[[2]string{peer.String(), via}]; ok {
			return ip(source), nil
		}
		return netip.Addr{}, syscall.ENETUNREACH
	}
	for _, test := range []struct {
		gids   []GID
		query  GIDQuery
		routes routeKind
		index  int
		lack   string
	}{
		{roce, GIDQuery{}, anyRoute, 5, ""},
		{roce, GIDQuery{Interface: "eth0.7"}, anyRoute, 7, ""},
		{roce, GIDQuery{Addr: ip("fe80::1")}, anyRoute, 1, ""},
		{roce, GIDQuery{Peer: ip("::1")}, anyRoute, 3, ""},
		{roce, GIDQuery{Peer: ip("198.51.100.9")}, mainRoute, 7, ""},
		{roce, GIDQuery{Peer: ip("203.0.113.9")}, anyRoute, 5, ""},
		{roce, GIDQuery{Peer: ip("203.0.113.9")}, mainRouteOrNone, 0, "leaves from 203.0.113.1"},
		{roce, GIDQuery{Peer: ip("fe80::9%eth0")}, anyRoute, 1, ""},
		{roce, GIDQuery{Peer: ip("fe80::9")}, mainRoute, 1, ""},
		{roce[:2], GIDQuery{}, anyRoute, 0, "routable"},
		{nil, GIDQuery{}, anyRoute, 0, "in use"},
		{ib, GIDQuery{Peer: ip("203.0.113.9")}, mainRouteOrNone, 0, ""},
		{ib, GIDQuery{Peer: ip("203.0.113.9")}, mainRoute, 0, "routes to"},
	} {
		gid, lack := pickGID(test.gids, test.query, test.routes, route)
		if gid.Index != test.index || (lack == "") != (test.lack == "") || !strings.Contains(lack, test.lack) {
			t.Errorf("%+v chose %v and lacked %q, want index %d and %q", test.query, gid, lack, test.index, test.lack)
		}
	}
}

func TestParseGRH(t *testing.T) {
	const (
		ipv4 = "4568004c00004000" + "4011b635" + "c0000201" + "c0000202"
		gids = "fe800000000000000000000000000001" + "fe800000000000000000000000000002"
	)
	v4 := routingHeader{source: netip.MustParseAddr("192.0.2.1"), dest: netip.MustParseAddr("192.0.2.2"), trafficClass: 0x68, overUDP: true}
	v6 := routingHeader{source: netip.MustParseAddr("fe80::1"), dest: netip.MustParseAddr("fe80::2"), trafficClass: 0x68, flowLabel: 0x12345}
	udp := v6
	udp.overUDP = true
	for text, want := range map[string]routingHeader{
		strings.Repeat("00", 20) + ipv4: v4,
		strings.Repeat("60", 20) + ipv4: v4, // What precedes an IPv4 header is undefined.
		"6681234500201b40" + gids:       v6,
		"6681234500201140" + gids:       udp,
	} {
		b, _ := hex.DecodeString(text)
		if got, ok := parseGRH([40]byte(b)); !ok || got != want {
			t.Errorf("%s is %+v, want %+v", text, got, want)
		}
	}
}

func TestUnreadEventsMakeWayForNewOnes(t *testing.T) {
	d := &Device{node: new(sys.Device), events: make(chan Event, eventBacklog)}
	const sent = 3 * eventBacklog
	for i := range uint64(sent) {
		d.handleEvent(abi.AsyncEventDesc{Element: i, EventType: abi.IB_EVENT_GID_CHANGE})
	}
	lost := 0
	for want := sent - eventBacklog; want < sent; want++ {
		e, err := d.NextEvent(t.Context())
		if err != nil || e.Port != want {
			t.Fatalf("got %v and %v, want port %d", e, err, want)
		}
		lost += e.Lost
	}
	if lost != sent-eventBacklog {
		t.Errorf("%d were counted as lost, want %d", lost, sent-eventBacklog)
	}
}

func TestDevicesSortByNumber(t *testing.T) {
	want := []string{"efa0", "mlx5_2", "mlx5_10", "rxe0"}
	if got := slices.SortedFunc(slices.Values([]string{"mlx5_10", "rxe0", "mlx5_2", "efa0"}), compareNames); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestAMissingTransportNamesThoseOnOffer(t *testing.T) {
	d := &Device{node: new(sys.Device), caps: &provider.Capabilities{Transports: []provider.Transport{{Type: abi.IB_UVERBS_QPT_UD, Ops: provider.Ops(work.SendMessage)}}}}
	_, err := d.QPLimits(QPConfig{})
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "has no RC; it offers UD") || d.Supports(RC, work.SendMessage) || !d.Supports(UD, work.SendMessage) {
		t.Errorf("got %v", err)
	}
}
