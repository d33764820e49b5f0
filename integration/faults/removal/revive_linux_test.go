package removal

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// lookups returns how many of them the kernel's connection manager has sent and received on a device.
func lookups(t *testing.T, end rdmatest.End) (sent, received int) {
	return messages(t, end, "cm_tx_msgs/sidr_req"), messages(t, end, "cm_rx_msgs/sidr_req")
}

// messages reads one of the connection manager's counters.
func messages(t *testing.T, end rdmatest.End, counter string) (n int) {
	text, err := os.ReadFile(filepath.Join("/sys/class/infiniband", end.Device, "ports/1", counter))
	Check(t, err)
	Check(t, ErrOf(fmt.Sscan(string(text), &n)))
	return n
}

// revive makes a device again if its connection manager no longer receives, and reports whether it had.
// Soft-RoCE fails a port's management QP for good if the kernel repeats a handshake's message, or
// refuses a lookup, from an address that has just been removed.
//
// The QP's state does not show that, since the kernel puts it back in RTS. So the kernel's own counts
// decide: it has sent itself three lookups, and received none. Any other device must refuse one.
func (f fabric) revive(t *testing.T, end rdmatest.End) (deaf bool) {
	t.Helper()
	sentBefore, receivedBefore := lookups(t, end)
	eventually(t, end.Device+" refuses a lookup, or is shown to be deaf", func() bool {
		route, err := resolve(context.Background(), end.Addr, at(end.Addr, 9), uverbs.UD)
		Check(t, err)
		ctx, cancel := context.WithTimeout(context.Background(), 700*time.Millisecond)
		defer cancel()
		if _, err := route.Lookup(ctx, nil); errors.Is(err, syscall.ECONNREFUSED) {
			return true
		} else if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a lookup on %s gave %v", end.Device, err)
		}
		sent, received := lookups(t, end)
		if received > receivedBefore { // It was only slow.
			sentBefore, receivedBefore = sent, received
		}
		deaf = sent-sentBefore >= 3
		return deaf
	})
	if deaf {
		f.delete(t, end)
		f.restore(t)
	}
	return deaf
}

// A lookup from an interface that is down names the cause, and fails the management QP. revive
// must tell that QP from a sound one.
func TestLookupFromADownInterface(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	f := newFabric(t)
	if f.revive(t, f.near) {
		t.Error("a new device was taken for a failed one")
	}
	route, err := resolve(t.Context(), f.near.Addr, at(f.far.Addr, 9), uverbs.UD)
	Check(t, err)
	Check(t, netlink.LinkSetDown(link(t, f.near)))
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout/3)
	defer cancel()
	if _, err := route.Lookup(ctx, nil); !portDown.explains(err) {
		t.Errorf("the cause is not named: %v", err)
	}
	f.restore(t)
	if first, second := f.revive(t, f.near), f.revive(t, f.near); !first || second {
		t.Errorf("the device was made again: %t, and then %t", first, second)
	}
}
