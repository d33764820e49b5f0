//go:build linux

package shortage

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A resource is something that can run short.
type resource struct {
	// restrict leaves room for only n more, until lift is called.
	restrict func(t *testing.T, n int) (lift func())
	// A failure must match one of the errnos, and contain the words.
	errnos []syscall.Errno
	words  string
	// minFailures is how many failures a round must have, or else the limit has no effect.
	minFailures int
}

// scenarios returns those of verbs, and the others unless the device is an EFA, which has no
// connection manager and no MADs.
func scenarios(others ...func(*sweeper)) []func(*sweeper) {
	if onEFA {
		return []func(*sweeper){byHand}
	}
	return append(others, byHand)
}

// minFailures returns how many failures a round must have, which is fewer on an EFA, since it has fewer steps.
func minFailures(usual, efa int) int {
	if onEFA {
		return efa
	}
	return usual
}

func TestOutOfFiles(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.SlowOn(t, rdmatest.MLX5)
	sweepAll(t, resource{restrictFiles, []syscall.Errno{syscall.EMFILE}, "too many open files", minFailures(30, 10)},
		append(scenarios(connections, datagrams, sockets, management, localService), queries)...)
}

func TestOutOfMemlock(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	if inChildWithoutIPCLock(t) {
		// The kernel gives EPERM if the limit is zero.
		sweepAll(t, resource{restrictMemlock, []syscall.Errno{syscall.ENOMEM, syscall.EPERM}, "RLIMIT_MEMLOCK", minFailures(10, 3)}, scenarios(sockets)...)
	}
}

func TestOutOfObjects(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	enterCgroup(t, "rdma")
	sweepAll(t, resource{restrictCgroup("hca_object"), []syscall.Errno{syscall.EAGAIN}, "hca_object in rdma.max", minFailures(20, 8)}, scenarios(sockets)...)
}

func TestOutOfContexts(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.Slow(t)
	enterCgroup(t, "rdma")
	sweepAll(t, resource{restrictCgroup("hca_handle"), []syscall.Errno{syscall.EAGAIN}, "hca_handle", minFailures(3, 2)}, scenarios(sockets)...)
}

// The kernel would kill the process as it pinned the second region.
func TestOutOfCgroupMemory(t *testing.T) {
	dev := Must(uverbs.Open(rdmatest.NeedSoftRoCE(t).Device))
	defer dev.Close()
	const limit = 128 << 20
	enterCgroup(t, "memory")
	writeFile(t, cgroup+"/memory.max", strconv.Itoa(limit))
	pd := Must(dev.NewPD())
	Must(pd.Alloc(2<<20, uverbs.MRConfig{}))
	if _, err := pd.Alloc(limit-1<<20, uverbs.MRConfig{}); !errors.Is(err, syscall.ENOMEM) || !strings.Contains(err.Error(), "cgroup's limit") {
		t.Errorf("got %v", err)
	}
	Must(pd.Alloc(2<<20, uverbs.MRConfig{}))
}

// The firmware has either no room, or all that is needed.
func TestOutOfFirmwareResources(t *testing.T) {
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.EFA))
	rdmatest.Slow(t)
	restrict := func(_ *testing.T, n int) func() {
		if n > 0 {
			return func() {}
		}
		adapter.Exhaust()
		return adapter.Restore
	}
	sweepAll(t, resource{restrict, []syscall.Errno{syscall.EAGAIN, syscall.ENOMEM}, "rdma resource show", 7}, byHand)
}

// restrictFiles counts unused descriptor numbers, because RLIMIT_NOFILE limits the highest number.
func restrictFiles(t *testing.T, n int) func() {
	for fd := uintptr(0); ; fd++ {
		if _, err := unix.FcntlInt(fd, unix.F_GETFD, 0); err != nil {
			if n--; n < 0 {
				return rdmatest.SetLimit(t, syscall.RLIMIT_NOFILE, uint64(fd))
			}
		}
	}
}

func restrictMemlock(t *testing.T, pages int) func() {
	return rdmatest.SetLimit(t, unix.RLIMIT_MEMLOCK, uint64(rdmatest.Held(t)["pinned KiB"]<<10+pages*os.Getpagesize()))
}

// inChildWithoutIPCLock reports whether this process lacks the capability. If not, it runs the
// test in one that does.
func inChildWithoutIPCLock(t *testing.T) bool {
	runtime.LockOSThread() // In the parent, the thread that drops the capability ends with the test.
	// The child must not drop it again: that would give one thread credentials of its own.
	if Must(unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_IPC_LOCK, 0, 0, 0)) != 0 {
		Check(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_IPC_LOCK, 0, 0, 0))
	}
	if !rdmatest.InChild(t) {
		return false
	}
	runtime.UnlockOSThread()
	return true
}

const (
	cgroups = "/sys/fs/cgroup"
	cgroup  = cgroups + "/shortage"
)

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	Check(t, os.WriteFile(path, []byte(text), 0))
}

func enterCgroup(t *testing.T, controller string) {
	own, err := os.ReadFile("/proc/self/cgroup")
	Check(t, err)
	writeFile(t, cgroups+"/cgroup.subtree_control", "+"+controller)
	Check(t, os.Mkdir(cgroup, 0o755))
	writeFile(t, cgroup+"/cgroup.procs", "0")
	t.Cleanup(func() {
		writeFile(t, cgroups+strings.TrimPrefix(strings.TrimSpace(string(own)), "0::")+"/cgroup.procs", "0")
		Check(t, os.Remove(cgroup))
		writeFile(t, cgroups+"/cgroup.subtree_control", "-"+controller)
	})
}

// restrictCgroup limits every device, since opening any device would pass over one that has no room.
func restrictCgroup(limit string) func(*testing.T, int) func() {
	current := regexp.MustCompile(`(\S+) .*` + limit + `=(\d+)`)
	return func(t *testing.T, n int) func() {
		devices := current.FindAllStringSubmatch(string(Must(os.ReadFile(cgroup+"/rdma.current"))), -1)
		for _, d := range devices {
			writeFile(t, cgroup+"/rdma.max", fmt.Sprintf("%s %s=%d", d[1], limit, Must(strconv.Atoi(d[2]))+n))
		}
		return func() {
			for _, d := range devices {
				writeFile(t, cgroup+"/rdma.max", fmt.Sprintf("%s %s=max", d[1], limit))
			}
		}
	}
}
