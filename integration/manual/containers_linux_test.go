package manual

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// These tests show what docs/containers.md says, with the kernel's features that a runtime uses.

// expect runs a script, and wants it to succeed or not, and to print all the phrases.
func expect(t *testing.T, script string, success bool, phrases ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "sh", "-ec", script).CombinedOutput()
	if (err == nil) != success || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(string(out), p) }) {
		t.Errorf("%s\nwant success %v and %q, got %v and:\n%s", script, success, phrases, err, out)
	}
}

const pingPong = " --loopback -ec -n 5 --timeout 2m"

func TestAnImageFromScratch(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	image := t.TempDir()
	rdmatest.Run(t, "cp", rdmatest.Command(t, "ibpingpong"), rdmatest.Command(t, "ibquery"), image)
	rdmatest.Run(t, "sh", "-ec", "cd "+image+"; mkdir dev sys proc; cp -a /dev/infiniband dev; chmod -R a+rX .")
	nobody := "prlimit --memlock=1048576 chroot --userspec=65534:65534 " + image
	mounted := func(command string) string {
		return "unshare --mount sh -ec 'mount -o bind,ro /sys " + image + "/sys; mount -t proc none " + image + "/proc; " + command + "'"
	}

	expect(t, nobody+" /ibpingpong -R"+pingPong, true, "5 iters")
	expect(t, mounted(nobody+" /ibpingpong -R"+pingPong), true, "5 iters")
	expect(t, nobody+" /ibpingpong -s 2000000"+pingPong, false, "RLIMIT_MEMLOCK is 1048576 bytes")

	expect(t, "chroot "+image+" /ibquery node", false, "no management port", "/sys")
	expect(t, mounted("chroot "+image+" /ibquery node"), false, "RoCE has no subnet manager")

	Check(t, os.Remove(image+"/dev/infiniband/rdma_cm"))
	expect(t, nobody+" /ibpingpong"+pingPong, true, "5 iters")
	Check(t, os.Rename(image+"/dev/infiniband/uverbs0", image+"/dev/infiniband/uverbs7"))
	expect(t, nobody+" /ibpingpong"+pingPong, false, "--device /dev/infiniband/uverbs0")
}

func TestOnlyTheHostsCapabilityLiftsMemlock(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	large := rdmatest.Command(t, "ibpingpong") + " -s 70000" + pingPong
	expect(t, "prlimit --memlock=65536 "+large, true, "5 iters")
	expect(t, "prlimit --memlock=65536 unshare --map-root-user "+large, false, "RLIMIT_MEMLOCK is 65536 bytes")
}

func TestANetworkNamespace(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	rdmatest.Run(t, "ip", "netns", "add", "pod")
	t.Cleanup(func() { rdmatest.Run(t, "ip", "netns", "delete", "pod") })
	const inPod = "ip netns exec pod "
	ibinfo := inPod + rdmatest.Command(t, "ibinfo") + " --check -d rxe0"
	expect(t, ibinfo, false, "gid: rxe0 port 1 has no address in this network namespace")
	expect(t, inPod+rdmatest.Command(t, "ibpingpong")+" -R"+pingPong, false, "check that 192.0.2.1 is this machine's")

	rdmatest.Run(t, "ip", "link", "add", "net1", "link", "rdma0", "netns", "pod", "type", "macvlan")
	t.Cleanup(func() { rdmatest.Run(t, "ip", "-n", "pod", "link", "delete", "net1") })
	rdmatest.Run(t, "sh", "-ec", "ip -n pod addr add 192.0.2.9/24 dev net1; ip -n pod link set net1 up; ip -n pod link set lo up")
	dev, err := uverbs.Open("rxe0")
	Check(t, err)
	defer dev.Close()
	host, pod := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.9")
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if _, err := dev.SelectGID(uverbs.GIDQuery{Addr: pod}); err == nil {
			break
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
	expect(t, ibinfo, true)
	for _, query := range []uverbs.GIDQuery{{}, {Peer: netip.MustParseAddr("192.0.2.77")}} {
		if gid, err := dev.SelectGID(query); err != nil || gid.Addr != host {
			t.Errorf("on the host, %+v chose %v, %v", query, gid, err)
		}
		inNamespace(t, "pod", func() {
			if gid, err := dev.SelectGID(query); err != nil || gid.Addr != pod {
				t.Errorf("in the pod, %+v chose %v, %v", query, gid, err)
			}
		})
	}
}

// inNamespace calls f on a thread that is in a named network namespace.
func inNamespace(t *testing.T, name string, f func()) {
	t.Helper()
	runtime.LockOSThread()
	home, homeErr := os.Open("/proc/thread-self/ns/net")
	away, awayErr := os.Open("/run/netns/" + name)
	Check(t, errors.Join(homeErr, awayErr))
	defer home.Close()
	defer away.Close()
	Check(t, unix.Setns(int(away.Fd()), unix.CLONE_NEWNET))
	f()
	Check(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	runtime.UnlockOSThread()
}
