package mad

import (
	"errors"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// The kernel keeps a message until it has been read whole, so one over the
// limit must not block those behind it.
func TestPortSurvivesAnOversizedMessage(t *testing.T) {
	on := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	p, err := Open(on.Device, 1)
	check(err)
	defer func() { check(p.Close()) }()
	check(p.Listen(ListenConfig{Class: ClassVendor, ClassVersion: 1, OUI: 0x5e}))
	to := Addr{GID: on.Addr6}
	to.GIDIndex, err = p.GIDIndex(to.GID)
	check(err)

	m := &Message{Header: Header{Class: ClassVendor, ClassVersion: 1, Method: MethodSet}, RMPP: RMPPHeader{Active: true}, Data: []byte{0, 0, 0, 0x5e}}
	small, err := m.MarshalBinary()
	check(err)
	// At the real limit, an emulated guest takes too long.
	p.limit = 10_000
	check(p.Send(Packet{Addr: to, Data: append(small, make([]byte, p.limit+1-len(small))...)}))
	got, err := p.Receive(t.Context())
	if check(err); !errors.Is(got.Err, ErrTooLarge) {
		t.Fatalf("got %d bytes and %v, want ErrTooLarge", len(got.Data), got.Err)
	}

	m.TID++
	check(send(p, to, m, 0))
	got, err = p.Receive(t.Context())
	if check(err); got.Err != nil || len(got.Data) != len(small) {
		t.Errorf("the next message has %d bytes and %v", len(got.Data), got.Err)
	}
}
