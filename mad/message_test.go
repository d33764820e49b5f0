package mad_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
)

func TestMessageLengths(t *testing.T) {
	for _, c := range []struct {
		class        mad.Class
		active       bool
		data, length int // a length of 0 is an error
	}{
		{mad.ClassPerf, false, 0, 256},
		{mad.ClassPerf, false, 232, 256},
		{mad.ClassPerf, false, 233, 0},
		{mad.ClassPerf, true, 10, 0},
		{mad.ClassSA, false, 220, 256},
		{mad.ClassSA, false, 221, 257},
		{mad.ClassSA, true, 20, 56},
		{mad.ClassSA, true, 19, 0},
		{mad.ClassVendor, false, mad.MaxMessageSize - 36, mad.MaxMessageSize},
		{mad.ClassVendor, false, mad.MaxMessageSize - 35, 0},
	} {
		m := mad.Message{Header: mad.Header{Class: c.class}, RMPP: mad.RMPPHeader{Active: c.active}, Data: make([]byte, c.data)}
		b, err := m.MarshalBinary()
		if len(b) != c.length || (err == nil) != (c.length != 0) {
			t.Errorf("%+v: got %d bytes, %v", c, len(b), err)
		}
		if c.length == mad.MaxMessageSize {
			if err := m.UnmarshalBinary(b); err != nil {
				t.Errorf("decoding the largest message: %v", err)
			}
			if err := m.UnmarshalBinary(append(b, 0)); !errors.Is(err, mad.ErrTooLarge) {
				t.Errorf("decoding one byte more: %v", err)
			}
		}
	}
}

func TestTruncatedMessage(t *testing.T) {
	for _, class := range []mad.Class{mad.ClassSubnet, mad.ClassSA} {
		b, err := (&mad.Message{Header: mad.Header{Class: class}}).MarshalBinary()
		if err != nil {
			t.Fatal(err)
		}
		b = append(b, 0)
		for n := range len(b) + 1 {
			if err := new(mad.Message).UnmarshalBinary(b[:n]); (err == nil) != (n == mad.Size) {
				t.Errorf("%v, %d bytes: %v", class, n, err)
			}
		}
	}
}

func TestDirectionBitIsNotAStatus(t *testing.T) {
	req := mad.Message{Header: mad.Header{Class: mad.ClassSubnetDirected, Method: mad.MethodSet}}
	b, err := req.Reply(nil).MarshalBinary()
	if err != nil || !bytes.HasPrefix(b, []byte{1, 0x81, 0, 0x81, 0x80, 0}) {
		t.Fatalf("got %x, %v", b, err)
	}
	if err := req.UnmarshalBinary(b); err != nil || req.Status != 0 {
		t.Errorf("got status %#x, %v", uint16(req.Status), err)
	}
}

func TestStatusIs(t *testing.T) {
	err := fmt.Errorf("wrapped: %w", mad.StatusBusy|mad.StatusUnsupportedAttribute|0x0300)
	for target, want := range map[mad.Status]bool{
		mad.StatusBusy: true, mad.StatusUnsupportedAttribute: true, 0x0300: true,
		mad.StatusRedirect: false, mad.StatusBadVersion: false, mad.StatusUnsupportedMethod: false, 0x0100: false, 0: false,
	} {
		if errors.Is(err, target) != want {
			t.Errorf("errors.Is(%v, %v) is not %t", err, target, want)
		}
	}
}

func TestCodes(t *testing.T) {
	got := fmt.Sprint(mad.MTU256, mad.MTU4096, mad.MTUCode(6), mad.RateCode(1), mad.RateCode(2), mad.RateCode(5), mad.RateCode(16), mad.RateCode(24), mad.RateCode(25),
		mad.TimeCode(0), mad.TimeCode(18))
	if want := "256 4096 MTUCode(6) RateCode(1) 2.5 Gb/s 5 Gb/s 100 Gb/s 1200 Gb/s RateCode(25) 4.096µs 1.073741824s"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if mad.TimeCode(50).Duration() != 1<<62 || mad.TimeCode(51).Duration() != math.MaxInt64 {
		t.Error("long times do not saturate")
	}
}

func FuzzMessage(f *testing.F) {
	for _, class := range []mad.Class{mad.ClassSubnetDirected, mad.ClassSA, mad.ClassCM, mad.ClassVendor} {
		for _, n := range []int{2, 30, 56, 255, 256, 257, 1000} {
			b := wiretest.Bytes(uint64(n), n)
			b[0], b[1] = 1, byte(class)
			f.Add(b)
		}
	}
	f.Fuzz(func(t *testing.T, in []byte) {
		var first, second mad.Message
		if first.UnmarshalBinary(in) != nil {
			return
		}
		out, err := first.MarshalBinary()
		if err != nil || len(out) != len(in) || !first.RMPP.Active && len(in) != mad.Size {
			t.Fatalf("%d bytes came back as %d, %v", len(in), len(out), err)
		}
		if r := &first.RMPP; r.Active && r.Version == 0 && r.Type == 0 {
			r.Version, r.Type = 1, mad.RMPPData
		}
		if err := second.UnmarshalBinary(out); err != nil || !cmp.Equal(first, second) {
			t.Fatalf("%v: %s", err, cmp.Diff(first, second))
		}
	})
}

func FuzzPathRecord(f *testing.F)    { wiretest.Fuzz[mad.PathRecord](f, 64) }
func FuzzClassPortInfo(f *testing.F) { wiretest.Fuzz[mad.ClassPortInfo](f, 72) }
