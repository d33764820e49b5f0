//go:build linux

package uverbs_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"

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
	if err := dev.Diagnose(gid, work.Flushed); err != work.Flushed { //nolint:errorlint // It must come back as it is.
		t.Errorf("with nothing gone, got %v", err)
	}
	for _, step := range []struct {
		command, words string
		cause          error
	}{
		{"addr flush dev " + end.Link, "the local address " + end.Addr.String() + " was removed", syscall.EADDRNOTAVAIL},
		{"link set " + end.Link + " down", "went down", uverbs.ErrPortDown},
		{"link del " + end.Link, "the device was removed", uverbs.ErrRemoved},
	} {
		rdmatest.Run(t, "ip", strings.Fields(step.command)...)
		if err := dev.Diagnose(gid, work.Flushed); !errors.Is(err, step.cause) || !errors.Is(err, work.Flushed) || !strings.Contains(err.Error(), step.words) {
			t.Errorf("after ip %s, got %v", step.command, err)
		}
	}
}
