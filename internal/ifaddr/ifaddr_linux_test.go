package ifaddr

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// notice builds a message about an address of interface 7.
func notice(kind, flags uint16, attrs map[uint16]string) []byte {
	order := binary.NativeEndian
	body := order.AppendUint32(make([]byte, 4), 7)
	for _, id := range []uint16{unix.IFA_ADDRESS, unix.IFA_LOCAL} {
		if text, ok := attrs[id]; ok {
			value := netip.MustParseAddr(text).AsSlice()
			body = append(order.AppendUint16(order.AppendUint16(body, uint16(4+len(value))), id), value...)
		}
	}
	header := order.AppendUint16(order.AppendUint16(order.AppendUint32(nil, uint32(unix.SizeofNlMsghdr+len(body))), kind), flags)
	return slices.Concat(header, make([]byte, 8), body)
}

func TestParse(t *testing.T) {
	data := slices.Concat(
		notice(unix.RTM_DELADDR, 0, map[uint16]string{unix.IFA_ADDRESS: "192.0.2.2", unix.IFA_LOCAL: "192.0.2.1"}),
		notice(unix.RTM_NEWADDR, 0, map[uint16]string{unix.IFA_ADDRESS: "192.0.2.3"}),
		notice(unix.RTM_DELADDR, 0, nil),
		notice(unix.RTM_DELADDR, 0, map[uint16]string{unix.IFA_ADDRESS: "2001:db8::1"}))
	want := []assignment{{netip.MustParseAddr("192.0.2.1"), 7}, {netip.MustParseAddr("2001:db8::1"), 7}}
	if got, done, err := parse(data, unix.RTM_DELADDR); err != nil || done || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	if _, _, err := parse(notice(unix.RTM_NEWADDR, unix.NLM_F_DUMP_INTR, nil), unix.RTM_NEWADDR); !errors.Is(err, errInterrupted) {
		t.Errorf("a list that may lack an address gave %v", err)
	}
}

func TestADumpEndsWithItsStatus(t *testing.T) {
	for _, kind := range []uint16{unix.NLMSG_DONE, unix.NLMSG_ERROR} {
		end := notice(kind, 0, nil)
		if _, done, err := parse(end, unix.RTM_NEWADDR); !done || err != nil {
			t.Errorf("type %d: got %v, %v", kind, done, err)
		}
		errno := uint32(unix.ENOMEM)
		binary.NativeEndian.PutUint32(end[unix.SizeofNlMsghdr:], -errno)
		if _, _, err := parse(end, unix.RTM_NEWADDR); !errors.Is(err, unix.ENOMEM) {
			t.Errorf("type %d: a failure gave %v", kind, err)
		}
	}
}

func TestDump(t *testing.T) {
	lo, err := net.InterfaceByName("lo")
	if err != nil {
		t.Fatal(err)
	}
	want := assignment{netip.MustParseAddr("127.0.0.1"), uint32(lo.Index)}
	if got, err := list(); err != nil || !slices.Contains(got, want) {
		t.Errorf("got %v, %v; want %v among them", got, err, want)
	}
	if _, err := dump(unix.SizeofNlMsghdr); !errors.Is(err, errTooLong) {
		t.Errorf("a list beyond the limit gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(notice(unix.RTM_DELADDR, 0, map[uint16]string{unix.IFA_ADDRESS: "2001:db8::1", unix.IFA_LOCAL: "192.0.2.1"}))
	f.Fuzz(func(t *testing.T, data []byte) {
		found, _, _ := parse(data, unix.RTM_DELADDR)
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
