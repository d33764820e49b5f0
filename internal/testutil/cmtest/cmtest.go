// Package cmtest prepares the guest's devices and network for tests, on any kind of device.
// It is apart from rdmatest because it imports uverbs.
package cmtest

import (
	"net/netip"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// WarmUp has the driver create the objects that it keeps once a device has been used, which would
// look like a leak. In Linux 6.12, mlx5r_umr_resource_init creates a CQ and a QP at the first registration.
func WarmUp(t testing.TB, device string) {
	t.Helper()
	dev := Must(uverbs.Open(device))
	Must(Must(dev.NewPD()).Alloc(1, uverbs.MRConfig{}))
	Check(t, dev.Close())
}

// AddAddress gives a device's interface an address until clean-up, and on RoCE waits for its GID.
func AddAddress(t testing.TB, on rdmatest.End, prefix string) {
	t.Helper()
	ip := netip.MustParsePrefix(prefix).Addr()
	if ip == on.Addr {
		return
	}
	add := []string{"addr", "add", prefix, "dev", on.Link}
	if ip.Is6() {
		add = append(add, "nodad")
	}
	rdmatest.Run(t, "ip", add...)
	t.Cleanup(func() { rdmatest.Run(t, "ip", "addr", "flush", "dev", on.Link, "to", ip.String()) })
	for deadline := time.Now().Add(time.Minute); !rdmatest.On(rdmatest.MLX5); time.Sleep(5 * time.Millisecond) {
		dev, _, err := uverbs.OpenFor(on.Device, uverbs.GIDQuery{Addr: ip})
		if _ = dev.Close(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// Gate returns two functions: shut makes an end's link drop every packet, and open undoes that.
// Call it before the link is in use.
func Gate(t testing.TB, end rdmatest.End) (shut, open func()) {
	t.Helper()
	if rdmatest.On(rdmatest.SoftRoCE) {
		gate := rdmatest.NewGate(t, end.Link)
		return gate.Shut, gate.Open
	}
	adapter := rdmatest.Control(t, end)
	return adapter.Drop, adapter.Pass
}

// Plug returns two functions, which remove an end's device and bring it back.
// On an emulated adapter it marks the test as slow.
func Plug(t testing.TB, end rdmatest.End) (remove, restore func()) {
	t.Helper()
	if rdmatest.On(rdmatest.SoftRoCE) {
		return func() { rdmatest.Run(t, "rdma", "link", "delete", end.Device) },
			func() { rdmatest.Run(t, "rdma", "link", "add", end.Device, "type", "rxe", "netdev", end.Link) }
	}
	rdmatest.Slow(t)
	adapter := rdmatest.Control(t, end)
	return adapter.Remove, adapter.Restore
}
