package sa_test

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

// TestOpenOnInfiniBand queries the emulated subnet's administrator through a real umad device.
func TestOpenOnInfiniBand(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	open := func(device string) (*sa.Client, mad.Local) {
		c, err := sa.Open(device, 0, &mad.ClientConfig{Timeout: 10 * time.Second})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { c.Close() })
		local, err := c.Local()
		if err != nil {
			t.Fatal(err)
		}
		return c, local
	}
	c, local := open("")
	if want := (mad.Local{Device: a.Device, Port: 1, Active: true, LID: 2, SMLID: 1, GID: netip.MustParseAddr("fe80::200:ff:fe00:a00")}); local != want {
		t.Fatalf("opened %#v, want %#v", local, want)
	}
	_, other := open(b.Device)
	path, err := c.Path(t.Context(), mad.PathRecord{SGID: local.GID, DGID: other.GID}, sa.PathSGID|sa.PathDGID)
	if err != nil || path.SLID != local.LID || path.DLID != other.LID || path.MTU != mad.MTU4096 {
		t.Errorf("got %+v, %v", path, err)
	}
	if _, err := c.Path(t.Context(), mad.PathRecord{DGID: netip.MustParseAddr("fe80::77")}, sa.PathDGID); !errors.Is(err, sa.StatusNoRecords) {
		t.Errorf("a path to nobody gave %v", err)
	}
}
