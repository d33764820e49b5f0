package linkloss

import (
	"errors"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

func TestCauseTrustsOnlyTheSecondQuery(t *testing.T) {
	absent := netip.MustParseAddr("203.0.113.77")
	var lost error
	if runtime.GOOS == "linux" {
		lost = syscall.EADDRNOTAVAIL
	}
	for _, c := range []struct {
		states [2]uint8
		local  netip.Addr
		want   error
		words  string
	}{
		{states: [2]uint8{abi.IB_PORT_DOWN, abi.IB_PORT_ACTIVE}},
		{states: [2]uint8{abi.IB_PORT_ACTIVE, abi.IB_PORT_ACTIVE}, local: netip.MustParseAddr("127.0.0.9")},
		{[2]uint8{abi.IB_PORT_ACTIVE, abi.IB_PORT_ACTIVE}, absent, lost, "203.0.113.77 was removed"},
		{[2]uint8{abi.IB_PORT_ACTIVE, abi.IB_PORT_DOWN}, absent, errs.ErrPortDown, "the link of dev0 went down on port 2"},
		{[2]uint8{abi.IB_PORT_ACTIVE, abi.IB_PORT_INIT}, netip.Addr{}, errs.ErrPortDown, "start a subnet manager"},
	} {
		queries := 0
		err := Cause(func() error { queries++; return PortError("dev0", 2, c.states[queries-1]) }, c.local)
		if !errors.Is(err, c.want) || Is(err) != (c.want != nil) || err != nil && !strings.Contains(err.Error(), c.words) {
			t.Errorf("with states %v and address %v, got %v", c.states, c.local, err)
		}
	}
	if err := Cause(func() error { return syscall.EMFILE }, netip.Addr{}); err != nil {
		t.Errorf("a query that could not be made gave %v", err)
	}
}
