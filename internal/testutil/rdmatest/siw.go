package rdmatest

import (
	"net/netip"
	"os"
	"os/exec"
	"testing"
)

// SIWKernel is the series for which the test driver builds Soft-iWARP.
const SIWKernel = "6.12"

// SIWAddr6 is the IPv6 address of the device that [NeedSIW] makes.
const SIWAddr6 = "2001:db8:18::1"

// NeedSIW is [NeedKernel] for Soft-iWARP. It adds siw0 on the dummy link iwarp0
// (198.18.0.1/24, 2001:db8:18::1/64), and removes it at clean-up. If the device
// is there already, from an outer test or from rdmaguest -siw, it is left alone.
// Its QPs connect only through rdmacm, and its traffic is TCP on the link lo.
func NeedSIW(t testing.TB) End {
	t.Helper()
	NeedKernel(t, SIWKernel)
	end := End{"siw0", "iwarp0", netip.MustParseAddr("198.18.0.1"), netip.MustParseAddr(SIWAddr6)}
	present := func() bool { return read("/sys/class/infiniband", end.Device, "node_type") != "" }
	if present() {
		return end
	}
	// The module and the link stay, because they are slow to make and harmless without a device.
	if _, err := os.Stat("/sys/module/siw"); err != nil {
		insertModule(t, "siw")
	}
	if _, err := os.Stat("/sys/class/net/" + end.Link); err != nil {
		batch(t, "ip", []string{
			"link add " + end.Link + " mtu 9000 up type dummy",
			"addr add " + end.Addr.String() + "/24 dev " + end.Link,
			"addr add " + SIWAddr6 + "/64 dev " + end.Link + " nodad",
		})
	}
	Run(t, "rdma", "link", "add", end.Device, "type", "siw", "netdev", end.Link)
	t.Cleanup(func() {
		if !present() { // The test may have deleted it.
			return
		}
		out, err := exec.Command("rdma", "link", "delete", end.Device).CombinedOutput()
		if err != nil && !eventually(func() bool { return !present() }) {
			t.Errorf("deleting %s: %v\n%s", end.Device, err, out)
		}
	})
	return end
}
