package rdmatest

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
)

// A Kind is the kind of device that a guest is there to test.
type Kind string

// The guests that the test driver boots. One for an adapter has two of it, and no Soft-RoCE.
// The one for EFA also has an mlx5 on RoCE, mlx5_0 with eth0, for tests of a mixed host.
const (
	SoftRoCE Kind = "rxe"
	MLX5     Kind = "mlx5" // on InfiniBand
	MLX5RoCE Kind = "mlx5-roce"
	EFA      Kind = "efa"
)

// An End is a device in the guest. An EFA has only a name.
type End struct {
	Device      string // the RDMA device
	Link        string // its network interface
	Addr, Addr6 netip.Addr
}

// guestKind is empty outside a guest. It goes by the kernel's command line, which no stray
// environment variable can imitate: guest tests rearrange the network.
var guestKind = sync.OnceValue(func() Kind {
	cmdline, _ := os.ReadFile("/proc/cmdline") // Without it, this is no guest.
	for _, word := range strings.Fields(string(cmdline)) {
		if devices, ok := strings.CutPrefix(word, "rdmaguest="); ok {
			first, _, _ := strings.Cut(devices, ",")
			return Kind(first)
		}
	}
	return ""
})

func inGuest() bool { return guestKind() != "" && os.Geteuid() == 0 }

// On reports whether the test runs as root in a guest of one of these kinds.
func On(kinds ...Kind) bool { return inGuest() && slices.Contains(kinds, guestKind()) }

// NeedDevice skips the test unless it runs as root in a guest of one of these kinds, or of any
// kind if none is given. It returns the guest's first device. The test may change the guest's
// links and devices, and must put them back.
func NeedDevice(t testing.TB, kinds ...Kind) End {
	t.Helper()
	switch {
	case len(kinds) == 0 && !inGuest():
		t.Skip("needs a guest")
	case len(kinds) > 0 && !On(kinds...):
		t.Skipf("needs a guest with one of %v", kinds)
	}
	return Device()
}

// NeedRC is [NeedDevice] for the kinds that have connected QPs, an IP address and rdma_cm.
func NeedRC(t testing.TB) End {
	t.Helper()
	return NeedDevice(t, SoftRoCE, MLX5, MLX5RoCE)
}

// NeedSoftRoCE marks a test that holds only for Soft-RoCE, or that adds such devices.
func NeedSoftRoCE(t testing.TB) End {
	t.Helper()
	return NeedDevice(t, SoftRoCE)
}

// NeedPair is [NeedDevice] for two devices that reach each other. On Soft-RoCE they are
// those of [Wire]. An rdma_cm client must bind its source address.
func NeedPair(t testing.TB, kinds ...Kind) (a, b End) {
	t.Helper()
	if NeedDevice(t, kinds...); On(SoftRoCE) {
		return Wire(t)
	}
	return device(0), device(1)
}

// Device returns the guest's first device, for code that runs once a need has been met.
func Device() End { return device(0) }

func device(n int) End {
	end := func(device, link, prefix, prefix6 string) End {
		return End{fmt.Sprint(device, n), fmt.Sprint(link, n),
			netip.MustParseAddr(fmt.Sprint(prefix, n+1)), netip.MustParseAddr(fmt.Sprint(prefix6, n+1))}
	}
	switch guestKind() {
	case MLX5:
		return end("mlx5_", "ib", "203.0.113.", "2001:db8:113::")
	case MLX5RoCE:
		return end("mlx5_", "eth", "198.51.100.", "2001:db8:100::")
	case EFA:
		return End{Device: fmt.Sprint("efa_", n)}
	}
	return end("rxe", "rdma", "192.0.2.", "2001:db8::")
}
