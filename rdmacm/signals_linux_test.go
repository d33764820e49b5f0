package rdmacm_test

import (
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// The runtime sends SIGURG to preempt a goroutine. If that interrupts Soft-iWARP's TCP connect, the
// driver drops the connection unused, which can make the peer's driver free its listener.
func TestSignalsLeaveIWARPHandshakesAlone(t *testing.T) {
	rdmatest.Slow(t)
	siw := iwarp{t, rdmatest.NeedSIW(t), start(t)}
	var (
		stop  atomic.Bool
		storm sync.WaitGroup
	)
	storm.Go(func() {
		for !stop.Load() {
			threads, _ := os.ReadDir("/proc/self/task")
			for range 20 {
				for _, thread := range threads {
					if id, err := strconv.Atoi(thread.Name()); err == nil && id != unix.Gettid() {
						_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // The thread may have ended.
					}
				}
				runtime.Gosched()
			}
		}
	})
	defer storm.Wait()
	defer stop.Store(true)

	const connections = 15
	before := tcpOpens(t)
	for range connections {
		siw.pair()
	}
	if opened := tcpOpens(t) - before; opened != connections {
		t.Errorf("%d handshakes began %d TCP connections", connections, opened)
	}
}

// tcpOpens returns how many connections this machine has begun.
func tcpOpens(t *testing.T) int {
	t.Helper()
	text, err := os.ReadFile("/proc/net/snmp")
	Check(t, err)
	_, values, _ := strings.Cut(string(text), "\nTcp: 1 ")
	n, err := strconv.Atoi(strings.Fields(values)[3]) // RtoMin, RtoMax, MaxConn, ActiveOpens
	Check(t, err)
	return n
}
