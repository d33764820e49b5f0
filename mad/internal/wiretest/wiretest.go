// Package wiretest holds what the codecs' tests share.
package wiretest

import (
	"encoding"
	"math/rand/v2"
	"testing"
)

// Bytes returns n bytes that depend only on the seed.
func Bytes(seed uint64, n int) []byte {
	r, b := rand.New(rand.NewPCG(seed, 0)), make([]byte, n)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

// Fuzz checks that a T decodes from exactly size bytes and no other number,
// and that it encodes to the same value without setting any new bit.
func Fuzz[T comparable, P interface {
	*T
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}](f *testing.F, size int) {
	for seed, n := range []int{0, size - 1, size + 1, size, size, size} {
		f.Add(Bytes(uint64(seed), n))
	}
	f.Add(make([]byte, size))
	f.Fuzz(func(t *testing.T, in []byte) {
		var first, second T
		err := P(&first).UnmarshalBinary(in)
		if (err == nil) != (len(in) == size) {
			t.Fatalf("decoding %d bytes, of a type that has %d: %v", len(in), size, err)
		}
		if err != nil {
			return
		}
		out, err := P(&first).MarshalBinary()
		if err != nil {
			t.Fatal(err)
		}
		if err := P(&second).UnmarshalBinary(out); err != nil || first != second {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
		for i := range out {
			if out[i]&^in[i] != 0 {
				t.Fatalf("byte %d was %#02x and became %#02x", i, in[i], out[i])
			}
		}
	})
}
