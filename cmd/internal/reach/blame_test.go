//go:build linux

package reach

import (
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// On 6.1, the sends before the one that fails for want of an address can be reported first, as flushed.
func TestAFlushIsBlamedOnWhatHasGone(t *testing.T) {
	rdmatest.NeedGuest(t)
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
	} {
		rdmatest.Run(t, "ip", strings.Fields(step.command)...)
		if err := Blame(dev, gid, work.Flushed); !IsOwnLoss(err) || !errors.Is(err, work.Flushed) || !strings.Contains(err.Error(), step.words) {
			t.Errorf("after ip %s, got %v", step.command, err)
		}
	}
}
