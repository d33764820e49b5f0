package ifaddr

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/netlink"
)

// notice builds a message about an address of interface 7, with a prefix of 24 bits.
func notice(kind uint16, attrs map[uint16]string) netlink.Message {
	data := binary.NativeEndian.AppendUint32([]byte{0, 24, 0, 0}, 7)
	for id, text := range attrs {
		data = netlink.AppendAttr(data, id, netip.MustParseAddr(text).AsSlice())
	}
	return netlink.Message{Type: kind, Data: data}
}

func TestParse(t *testing.T) {
	messages := []netlink.Message{
		notice(unix.RTM_DELADDR, map[uint16]string{unix.IFA_ADDRESS: "192.0.2.2", unix.IFA_LOCAL: "192.0.2.1"}),
		notice(unix.RTM_NEWADDR, map[uint16]string{unix.IFA_ADDRESS: "192.0.2.3"}),
		notice(unix.RTM_DELADDR, nil),
		notice(unix.RTM_DELADDR, map[uint16]string{unix.IFA_ADDRESS: "2001:db8::1"}),
	}
	want := []assignment{
		{netip.MustParseAddr("192.0.2.1"), 7, netip.MustParsePrefix("192.0.2.2/24")},
		{netip.MustParseAddr("2001:db8::1"), 7, netip.MustParsePrefix("2001:db8::1/24")},
	}
	if got, err := parse(messages, unix.RTM_DELADDR); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestDump(t *testing.T) {
	lo, err := net.InterfaceByName("lo")
	if err != nil {
		t.Fatal(err)
	}
	want := assignment{netip.MustParseAddr("127.0.0.1"), uint32(lo.Index), netip.MustParsePrefix("127.0.0.1/8")}
	if got, err := list(); err != nil || !slices.Contains(got, want) {
		t.Errorf("got %v, %v; want %v among them", got, err, want)
	}
	isLoopback := func(l Link) bool { return l.Name == "lo" && l.Up && !l.Bonded && slices.Contains(l.Addrs, want.addr) }
	if got, err := Links(); err != nil || !slices.ContainsFunc(got, isLoopback) {
		t.Errorf("got the links %v, %v", got, err)
	}
	if got, err := InterfaceName(want.index); got != "lo" || err != nil {
		t.Errorf("got the name %q, %v", got, err)
	}
	for other, same := range map[string]bool{"127.9.9.9": true, "203.0.113.213": false} {
		if got, err := SameNetwork(want.addr, netip.MustParseAddr(other)); got != same || err != nil {
			t.Errorf("%s shares the network: got %v, %v", other, got, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(notice(unix.RTM_DELADDR, map[uint16]string{unix.IFA_ADDRESS: "2001:db8::1", unix.IFA_LOCAL: "192.0.2.1"}).Marshal())
	f.Fuzz(func(t *testing.T, data []byte) {
		messages, _ := netlink.Parse(data)
		found, _ := parse(messages, unix.RTM_DELADDR)
		if slices.ContainsFunc(found, func(a assignment) bool { return !a.addr.IsValid() }) {
			t.Errorf("got %v", found)
		}
	})
}

func TestMissing(t *testing.T) {
	missing := Missing()
	for text, want := range map[string]bool{"127.0.0.1": false, "::ffff:127.0.0.1": false, "203.0.113.213": true} {
		if got := missing(netip.MustParseAddr(text)); got != want {
			t.Errorf("%s is missing: got %v", text, got)
		}
	}
}
