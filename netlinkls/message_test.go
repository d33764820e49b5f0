package netlinkls

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

var (
	localGID = netip.MustParseAddr("fe80::1")
	peerGID  = netip.MustParseAddr("fe80::2:c903:0:3")
)

// The builders below spell out the kernel's numbers, apart from package abi.

func mandatory(kind uint16, value []byte) []byte { return netlink.AppendAttr(nil, 0x2000|kind, value) }

func pathHeader(use PathUse) []byte {
	b := make([]byte, 68)
	copy(b, "mlx5_0")
	b[64], b[65], b[66], b[67] = 2, byte(use), 0xaa, 0xbb // The kernel does not zero the padding.
	return b
}

func fullRequest() []byte {
	return slices.Concat(pathHeader(UseAll),
		mandatory(3, native.AppendUint64(nil, 0x0106_1d2f)), mandatory(4, peerGID.AsSlice()), mandatory(5, localGID.AsSlice()),
		mandatory(6, []byte{0x60}), mandatory(7, native.AppendUint16(nil, 0x8001)), mandatory(8, native.AppendUint16(nil, 0x123)))
}

func addrRequest(ip netip.Addr) []byte {
	kind := uint16(10)
	if ip.Is4() {
		kind = 9
	}
	return append(native.AppendUint32(nil, 7), mandatory(kind, ip.AsSlice())...)
}

func TestDecodePathRequest(t *testing.T) {
	want := PathRequest{
		Device: "mlx5_0", Port: 2, Use: UseAll, SGID: localGID, DGID: peerGID,
		ServiceID: 0x0106_1d2f, PKey: 0x8001, TClass: 0x60, QoSClass: 0x123,
		Mask: sa.PathServiceID | sa.PathDGID | sa.PathSGID | sa.PathTClass | sa.PathPKey | sa.PathQoSClass,
	}
	for name, b := range map[string][]byte{
		"as sent":                 fullRequest(),
		"with an optional extra":  netlink.AppendAttr(fullRequest(), 99, []byte{1}),
		"with no padding at last": fullRequest()[:len(fullRequest())-2],
	} {
		if got, err := decodePathRequest(b); err != nil || got != want {
			t.Errorf("%s: got %#v, %v", name, got, err)
		}
	}

	query, mask := want.Query()
	wantQuery := mad.PathRecord{SGID: localGID, DGID: peerGID, ServiceID: 0x0106_1d2f, PKey: 0x8001, TClass: 0x60, QoSClass: 0x123, NumbPath: 1, Reversible: true}
	if query != wantQuery || mask != want.Mask|sa.PathNumbPath|sa.PathReversible {
		t.Errorf("Query() = %+v, %#x", query, mask)
	}
	want.Use = UseUnidirectional
	if query, mask := want.Query(); query.Reversible || mask&sa.PathReversible != 0 {
		t.Errorf("a unidirectional query asks for a reversible path: %+v, %#x", query, mask)
	}
}

func TestBadRequests(t *testing.T) {
	header, dgid := pathHeader(UseAll), mandatory(4, peerGID.AsSlice())
	for want, b := range map[string][]byte{
		"too few for its header":   header[:67],
		"no DGID":                  header,
		"header is cut short":      slices.Concat(header, dgid, []byte{8, 0}),
		"claims 20 bytes, of 19":   slices.Concat(header, dgid[:19]),
		"claims 0 bytes":           slices.Concat(header, make([]byte, 4)),
		"has 4 bytes, want 16":     slices.Concat(header, mandatory(4, make([]byte, 4))),
		"repeated":                 slices.Concat(header, dgid, dgid),
		"mandatory and unknown":    slices.Concat(header, dgid, mandatory(99, nil)),
		"unknown PathUse(3)":       slices.Concat(pathHeader(3), dgid),
		"bytes: the limit is 4096": netlink.AppendAttr(fullRequest(), 99, make([]byte, 4096)),
	} {
		if _, err := decodePathRequest(b); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestDecodeAddrRequest(t *testing.T) {
	v4, v6 := netip.MustParseAddr("203.0.113.3"), netip.MustParseAddr("2001:db8:1::3")
	for _, ip := range []netip.Addr{v4, v6} {
		b := addrRequest(ip)
		if got, err := decodeAddrRequest(b); err != nil || got != (AddrRequest{7, ip}) {
			t.Errorf("got %v, %v", got, err)
		}
		for n := range len(b) {
			if got, err := decodeAddrRequest(b[:n]); err == nil {
				t.Errorf("%d bytes of %d decode to %v", n, len(b), got)
			}
		}
	}
	if got, err := decodeAddrRequest(append(addrRequest(v4), addrRequest(v6)[4:]...)); err == nil {
		t.Errorf("two addresses decode to %v", got)
	}
}

// FuzzDecodeRequest checks that whatever decodes is whole, and comes from the input.
func FuzzDecodeRequest(f *testing.F) {
	f.Add(fullRequest())
	f.Add(addrRequest(netip.MustParseAddr("203.0.113.3")))
	f.Add(addrRequest(peerGID))
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, err := decodePathRequest(b); err == nil {
			if !r.DGID.Is6() || !bytes.Contains(b, r.DGID.AsSlice()) || r.Use > UseManagement ||
				r.SGID.IsValid() != (r.Mask&sa.PathSGID != 0) || !bytes.HasPrefix(b, []byte(r.Device)) {
				t.Errorf("decoded %#v", r)
			}
		}
		if r, err := decodeAddrRequest(b); err == nil && (!r.IP.IsValid() || !bytes.Contains(b, r.IP.AsSlice())) {
			t.Errorf("decoded %#v", r)
		}
	})
}
