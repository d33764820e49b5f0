//go:build linux

package rsocket_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

func pinnedKiB(t *testing.T) (n int) {
	status, err := os.ReadFile("/proc/self/status")
	Check(t, err)
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	Check(t, ErrOf(fmt.Sscan(rest, &n)))
	return n
}

func TestLockedMemory(t *testing.T) {
	rdmatest.Slow(t)
	on := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5)
	if !rdmatest.InChild(t) {
		return
	}
	if rdmatest.On(rdmatest.SoftRoCE) {
		fitsLockedMemory(t, on, 260, 36)
	} else {
		fitsLockedMemory(t, on, 360, 52)
	}
}

func TestLockedMemoryOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedKernel(t, "6.12")
	if rdmatest.InChild(t) {
		fitsLockedMemory(t, rdmatest.NeedSIW(t), 268, 44)
	}
}

// fitsLockedMemory is given what a large end and a small one pin, in KiB.
func fitsLockedMemory(t *testing.T, on rdmatest.End, large, small int) {
	noLeaks(t)
	limit := func(bytes uint64) {
		Check(t, syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &syscall.Rlimit{Cur: bytes, Max: 8 << 20}))
	}
	limit(8 << 20)
	ln := listen(t, on, rsocket.ListenConfig{Config: usual})
	var ends []*rsocket.Conn
	open := func(want int) {
		t.Helper()
		before := pinnedKiB(t)
		client, server := connect(t, rsocket.Dialer{Config: usual}, ln)
		// On mlx5, each 16 ends share a page of doorbell records.
		if got := pinnedKiB(t) - before; got != 2*want && got != 2*want+4 {
			t.Fatalf("after %d ends, two more pinned %d KiB, want %d each", len(ends), got, want)
		}
		ends = append(ends, client, server)
	}
	closeAll := func(conns []*rsocket.Conn) {
		for _, c := range conns {
			Check(t, c.Close())
		}
	}

	for range 3 { // The limit does not bind root.
		open(large)
	}
	closeAll(ends)
	ends = nil

	const nobody = 65534
	Check(t, syscall.Seteuid(nobody))
	defer func() { Check(t, syscall.Seteuid(0)) }()
	open(large)
	open(large)
	for len(ends) < 100 {
		open(small)
	}
	closeAll(ends[:2])
	open(large)
	open(small)
	client, server := ends[len(ends)-2], ends[len(ends)-1]
	const total = 100_000
	echoed := background(func() error { return ErrOf(io.CopyN(server, server, total)) })
	wrote := background(func() error { return produce(client, total, 700) })
	Check(t, errors.Join(consume(client, total, 7000, 0), wrote(), echoed()))
	// Each writes what only a large end holds, before it reads.
	exchange := func(c *rsocket.Conn) error { return cmp.Or(produce(c, total, 5000), consume(c, total, 7000, 0)) }
	exchanged := background(func() error { return exchange(client) })
	Check(t, errors.Join(exchange(server), exchanged()))
	closeAll(ends[2:])

	// Where large buffers are due and do not fit, small ones serve.
	limit(128 << 10)
	open(small)
	closeAll(ends[len(ends)-2:])
}
