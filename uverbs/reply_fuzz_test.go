package uverbs

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/goverbs/goverbs/uverbs/work"
)

// FuzzGRH checks that a sender is found in any header, and that whatever lies before a true IPv4
// header cannot hide it.
func FuzzGRH(f *testing.F) {
	f.Add([]byte{0: 0x6a, 1: 0xbc, 3: 1, 6: 17, 8: 0xfe, 9: 0x80, 23: 1, 24: 0xfe, 25: 0x80, 39: 2})
	f.Add([]byte{20: 0x45, 21: 0x60, 29: 17, 32: 192, 34: 2, 35: 1, 36: 192, 38: 2, 39: 2})
	f.Fuzz(func(t *testing.T, input []byte) {
		var b [work.GRHSize]byte
		copy(b[:], input)
		h, ok := parseGRH(b)
		if !ok && b[0]>>4 == 6 || ok && (!h.source.IsValid() || !h.dest.IsValid() || h.source.Is4In6() || h.flowLabel > maxFlowLabel) {
			t.Errorf("%x gave %+v, %v", b, h, ok)
		}

		v4 := b[20:]
		v4[0], v4[9], v4[10], v4[11] = 0x45, 17, 0, 0
		var sum uint32
		for i := 0; i < len(v4); i += 2 {
			sum += uint32(binary.BigEndian.Uint16(v4[i:]))
			sum = sum&0xffff + sum>>16
		}
		binary.BigEndian.PutUint16(v4[10:], ^uint16(sum))
		want := routingHeader{source: netip.AddrFrom4([4]byte(v4[12:])), dest: netip.AddrFrom4([4]byte(v4[16:])), trafficClass: v4[1], overUDP: true}
		if h, ok := parseGRH(b); !ok || h != want {
			t.Errorf("%x gave %+v, %v; want %+v", b, h, ok, want)
		}
	})
}
