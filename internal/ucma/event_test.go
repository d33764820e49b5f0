package ucma

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
)

func FuzzDecodeEvent(f *testing.F) {
	counting := make([]byte, len(abi.Bytes(new(abi.UCMEventResp))))
	for i := range counting {
		counting[i] = byte(i)
	}
	for _, seed := range [][]byte{nil, counting, bytes.Repeat([]byte{0xff}, len(counting))} {
		f.Add(seed, false)
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, data []byte, datagram bool) {
		var raw abi.UCMEventResp
		copy(abi.Bytes(&raw), data)
		b := bytes.Clone(abi.Bytes(&raw))
		e := decodeEvent(&raw, datagram)
		clear(abi.Bytes(&raw)) // The event must not share its memory.

		word := func(offset int) uint32 { return binary.NativeEndian.Uint32(b[offset:]) }
		private, right := b[28:], e.ResponderResources == b[286] && e.InitiatorDepth == b[287]
		if datagram {
			private, right = b[60:], e.QP == word(20) && e.QKey == word(24) && bytes.Equal(e.Address.GRH.DGID[:], b[28:44])
		}
		if !right || e.Type != word(12) || e.Status != int32(word(16)) || !bytes.Equal(e.PrivateData, private[:private[256]]) {
			t.Errorf("%x gave %+v", b, e)
		}
	})
}
