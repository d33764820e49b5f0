//go:build linux

package rsocket_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

// The guest's EFAs sort before its mlx5. They do not hinder it, and without it both packages refuse.
func TestBesideEFA(t *testing.T) {
	efa := rdmatest.NeedDevice(t, rdmatest.EFA)
	mlx5 := rdmatest.End{Device: "mlx5_0", Link: "eth0", Addr: netip.MustParseAddr("198.51.100.1")}
	adapter := rdmatest.Control(t, mlx5)
	t.Run("with an mlx5", func(t *testing.T) {
		noLeaks(t)
		testEnds(t, mlx5)
	})
	adapter.Remove()
	noLeaks(t)
	const words = "need an InfiniBand, RoCE or iWARP device, and this machine has only "
	for _, address := range []string{":7471", "127.0.0.1:7471"} {
		wantError(t, ErrOf(rsocket.Listen(address)), errors.ErrUnsupported, words+efa.Device)
	}
	wantError(t, ErrOf(rsocket.Dial(testContext(t), "127.0.0.1:7471")), errors.ErrUnsupported, words+efa.Device)
	datagrams := &rdmacm.RouteConfig{Transport: uverbs.UD}
	for _, err := range []error{ErrOf(rdmacm.Listen(":7471", nil)), ErrOf(rdmacm.Resolve(testContext(t), "127.0.0.1:7471", datagrams))} {
		if !errors.Is(err, errors.ErrUnsupported) || !errors.Is(err, uverbs.ErrNoRDMA) || !strings.Contains(err.Error(), "exchange uverbs.Endpoint") {
			t.Errorf("rdmacm gave %v", err)
		}
	}
}
