package wire

import (
	"encoding/hex"
	"math/big"
	"math/rand/v2"
	"net/netip"
	"testing"
)

// TestEveryPosition compares each alignment and width with plain arithmetic.
func TestEveryPosition(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for offset := range 16 {
		for width := 1; width <= 64; width++ {
			f, n, b := field{offset: offset, width: width}, r.Uint64()>>(64-width), make([]byte, 10)
			f.put(b, n)
			want := new(big.Int).SetUint64(n)
			if want.Lsh(want, uint(80-offset-width)); want.Cmp(new(big.Int).SetBytes(b)) != 0 {
				t.Fatalf("%#x at %d,%d gave %x", n, offset, width, b)
			}
			for bit := range 80 {
				if bit < offset || bit >= offset+width {
					b[bit/8] |= 0x80 >> (bit % 8)
				}
			}
			if got := f.get(b); got != n {
				t.Fatalf("%#x at %d,%d, among ones, read as %#x", n, offset, width, got)
			}
		}
	}
}

type inner struct {
	Flag bool   `wire:"0,1"`
	N    uint16 `wire:"4,12"`
}

type sample struct {
	Inner inner      `wire:"8,16"`
	GID   netip.Addr `wire:"24,128"`
	Raw   [2]byte    `wire:"152,16"`
	Text  string     `wire:"168,24"`
}

var sampleLayout = New[sample](24)

func TestKinds(t *testing.T) {
	v := sample{inner{true, 0xabc}, netip.MustParseAddr("192.0.2.1"), [2]byte{1, 2}, "hi"}
	b, err := sampleLayout.Marshal(&v)
	if want := "008abc" + "00000000000000000000ffffc0000201" + "0102" + "686900"; err != nil || hex.EncodeToString(b) != want {
		t.Fatalf("got %x, %v; want %s", b, err, want)
	}
	v.GID = netip.MustParseAddr("::ffff:192.0.2.1")
	if got, err := sampleLayout.Prefix(append(b, 0xff)); err != nil || got != v {
		t.Errorf("got %+v, %v; want %+v", got, err, v)
	}
	if err := sampleLayout.Unmarshal(make([]byte, 24), &v); err != nil || v != (sample{}) {
		t.Errorf("zeros gave %+v, %v", v, err)
	}
}

func TestNothingIsClipped(t *testing.T) {
	for want, v := range map[string]sample{
		"invalid argument: sample.Inner.N is 4096: the limit is 4095":                       {Inner: inner{N: 4096}},
		`invalid argument: sample.Text is "long": the limit is 3 bytes, none of them NUL`:   {Text: "long"},
		`invalid argument: sample.Text is "a\x00b": the limit is 3 bytes, none of them NUL`: {Text: "a\x00b"},
	} {
		if _, err := sampleLayout.Marshal(&v); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func panics[T any]() (did bool) {
	defer func() { did = recover() != nil }()
	New[T](2).fields()
	return false
}

func TestBadLayouts(t *testing.T) {
	type (
		untagged struct{ A uint8 }
		overlap  struct {
			A, B uint8 `wire:"0,8"`
		}
		outside struct {
			A uint8 `wire:"12,8"`
		}
		wide struct {
			A uint8 `wire:"0,9"`
		}
		signed struct {
			A int8 `wire:"0,8"`
		}
	)
	got := [...]bool{panics[inner](), panics[untagged](), panics[overlap](), panics[outside](), panics[wide](), panics[signed]()}
	if want := [...]bool{false, true, true, true, true, true}; got != want {
		t.Errorf("got the panics %v, want %v", got, want)
	}
}
