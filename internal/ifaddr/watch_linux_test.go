package ifaddr

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// watchFor starts a Watcher whose first two lists fail. The function waits until it reports addr.
func watchFor(t *testing.T, addr netip.Addr) (*Watcher, func()) {
	t.Helper()
	reported := make(chan struct{})
	report := sync.OnceFunc(func() { close(reported) })
	var lists atomic.Int32
	w, err := watch(func(lost Test) {
		if lost(addr) {
			report()
		}
	}, func() {}, func() ([]assignment, error) {
		if lists.Add(1) <= 2 {
			return nil, netlink.ErrInterrupted
		}
		return list()
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = w.Close() })
	return w, func() {
		t.Helper()
		select {
		case <-reported:
		case <-time.After(time.Minute):
			t.Fatalf("the loss of %s was never reported", addr)
		}
		if n := lists.Load(); n != 3 {
			t.Errorf("it was reported after %d lists, want 3", n)
		}
	}
}

func TestALookThatFailsIsRepeated(t *testing.T) {
	absent := netip.MustParseAddr("203.0.113.213")
	w, await := watchFor(t, absent)
	if w.Missing()(absent) {
		t.Error("an address was missing from a list that could not be read")
	}
	await()
	if missing := w.Missing(); !missing(absent) || missing(netip.MustParseAddr("127.0.0.1")) {
		t.Error("a list that could be read was not used")
	}
}

func TestARemovalOutlivesItsDroppedNotice(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	addr := netip.MustParseAddr("203.0.113.1")
	rdmatest.Run(t, "ip", "addr", "add", addr.String()+"/32", "dev", "lo")
	w, await := watchFor(t, addr)
	if err := unix.SetsockoptInt(w.conn.FD, unix.SOL_SOCKET, unix.SO_RCVBUF, 0); err != nil {
		t.Fatal(err)
	}
	func() {
		w.mu.Lock() // Nothing is read, so the queue overflows.
		defer w.mu.Unlock()
		rdmatest.Run(t, "sh", "-c", fmt.Sprintf(`{
			for i in $(seq 20); do echo "addr add 203.0.113.2/32 dev lo"; echo "addr del 203.0.113.2/32 dev lo"; done
			echo "addr del %s/32 dev lo"
		} | ip -batch -`, addr))
	}()
	await()
}
