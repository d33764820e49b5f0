package cmdtest

import (
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Ends returns a device for our command and one for its peer. They are two adapters, whose counts
// can be told apart, or else rxe0 twice.
func Ends(t testing.TB, kinds ...rdmatest.Kind) (ours, theirs rdmatest.End) {
	t.Helper()
	if end := rdmatest.NeedDevice(t, kinds...); rdmatest.On(rdmatest.SoftRoCE) {
		return end, end
	}
	return rdmatest.NeedPair(t)
}

// RCEnds is [Ends] for the kinds that [rdmatest.NeedRC] takes.
func RCEnds(t testing.TB) (ours, theirs rdmatest.End) {
	t.Helper()
	rdmatest.NeedRC(t)
	return Ends(t)
}

// GID returns a device's GID for an IP address, or for the zero Addr its default.
func GID(t testing.TB, device string, addr netip.Addr) uverbs.GID {
	t.Helper()
	dev, gid, err := uverbs.OpenFor(device, uverbs.GIDQuery{Addr: addr})
	errtest.Check(t, err)
	errtest.Check(t, dev.Close())
	return gid
}

// LID returns the LID that sysfs gives for a device's port.
func LID(t testing.TB, device string) uverbs.LID {
	t.Helper()
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/lid")
	errtest.Check(t, err)
	lid, err := strconv.ParseUint(strings.TrimSpace(string(text)), 0, 16)
	errtest.Check(t, err)
	return uverbs.LID(lid)
}

// RemoveAddresses takes an adapter's IP addresses away until clean-up.
func RemoveAddresses(t testing.TB, end rdmatest.End) {
	t.Helper()
	rdmatest.Control(t, end) // Its clean-up gives them back.
	Shell(t, "ip addr flush dev "+end.Link)
}

// ListeningCM returns a test of whether anything listens through the connection manager.
func ListeningCM(t testing.TB) func() bool {
	return func() bool { return strings.Contains(rdmatest.Run(t, "rdma", "resource", "show", "cm_id"), "LISTEN") }
}

// BlueFlames returns a check that an mlx5 has had at least so many requests by BlueFlame since the
// last. On any other device there is nothing to check.
func BlueFlames(t testing.TB, end rdmatest.End) func(t testing.TB, least int) {
	t.Helper()
	if !rdmatest.On(rdmatest.MLX5, rdmatest.MLX5RoCE) {
		return func(testing.TB, int) {}
	}
	adapter := rdmatest.Control(t, end)
	seen := adapter.BlueFlames()
	return func(t testing.TB, least int) {
		t.Helper()
		n := adapter.BlueFlames() - seen
		if seen += n; n < least {
			t.Errorf("%s had %d requests by BlueFlame, want at least %d", end.Device, n, least)
		} else {
			t.Logf("%s had %d requests by BlueFlame", end.Device, n)
		}
	}
}
