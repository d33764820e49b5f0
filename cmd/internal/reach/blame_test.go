//go:build linux

package reach

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// On 6.1, the sends before the one that fails for want of an address can be reported first, as flushed.
func TestAFlushIsBlamedOnWhatHasGone(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // It takes the links of Wire apart.
	end, _ := rdmatest.Wire(t)
	dev, gid, err := uverbs.OpenFor(end.Device, uverbs.GIDQuery{Addr: end.Addr})
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	if err := Blame(dev, gid, work.Flushed); IsOwnLoss(err) {
		t.Errorf("with nothing gone, got %v", err)
	}
	for _, step := range []struct{ command, words string }{
		{"addr flush dev " + end.Link, "the local address " + end.Addr.String() + " was removed"},
		{"link set " + end.Link + " down", "went down"},
		{"link del " + end.Link, "the device was removed"},
	} {
		rdmatest.Run(t, "ip", strings.Fields(step.command)...)
		if err := Blame(dev, gid, work.Flushed); !IsOwnLoss(err) || !errors.Is(err, work.Flushed) || !strings.Contains(err.Error(), step.words) {
			t.Errorf("after ip %s, got %v", step.command, err)
		}
	}
}

// An interface that goes down loses its IPv6 addresses, which is the effect and not the cause.
func TestWatchNamesTheLinkBeforeTheAddress(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // It takes the links of Wire apart.
	end, _ := rdmatest.Wire(t)
	addr := netip.MustParseAddr("2001:db8:1::77")
	rdmatest.Run(t, "ip", "addr", "add", addr.String()+"/64", "dev", end.Link, "nodad")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	dev, gid, err := uverbs.OpenFor(end.Device, uverbs.GIDQuery{Addr: addr})
	for ; errors.Is(err, uverbs.ErrNoGID) && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		dev, gid, err = uverbs.OpenFor(end.Device, uverbs.GIDQuery{Addr: addr})
	}
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	err = Watch(ctx, dev, gid, func(ctx context.Context) error {
		rdmatest.Run(t, "ip", "link", "set", end.Link, "down")
		<-ctx.Done()
		return work.Flushed
	})
	if !errors.Is(err, uverbs.ErrPortDown) || !errors.Is(err, work.Flushed) {
		t.Errorf("got %v", err)
	}
}
