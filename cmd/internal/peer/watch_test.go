//go:build linux

package peer

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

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
