package cmdtest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/errtest"
)

// What follows changes the system, so a test calls rdmatest.NeedDevice first, or NeedSoftRoCE to add or remove devices.

// Shell runs a script that must succeed.
func Shell(t testing.TB, script string) {
	t.Helper()
	if r := Run(t, "sh", "-ec", script); r.Status != 0 {
		t.Fatal(r)
	}
}

// Change runs a script now, and another at clean-up.
func Change(t testing.TB, do, undo string) {
	t.Helper()
	Shell(t, do)
	t.Cleanup(func() { Shell(t, undo) })
}

// RunAsNobody runs a program with no privileges. It runs a copy, since the original's directory may be private.
func RunAsNobody(t testing.TB, program string, args ...string) Result {
	t.Helper()
	return Run(t, "setpriv", append([]string{"--reuid=65534", "--regid=65534", "--clear-groups", PublicCopy(t, program)}, args...)...)
}

// PublicCopy copies a program to a new directory, where it is alone and anyone can run it.
func PublicCopy(t testing.TB, program string) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "public")
	errtest.Check(t, err)
	t.Cleanup(func() { errtest.Check(t, os.RemoveAll(dir)) })
	code, err := os.ReadFile(program)
	errtest.Check(t, err)
	path := filepath.Join(dir, filepath.Base(program))
	errtest.Check(t, os.WriteFile(path, code, 0o755))
	errtest.Check(t, os.Chmod(dir, 0o755))
	return path
}

// EmptyRoot returns a directory for chroot that holds only the program, at its top, and the RDMA device nodes.
func EmptyRoot(t testing.TB, program string) string {
	t.Helper()
	root := filepath.Dir(PublicCopy(t, program))
	Shell(t, "mkdir "+root+"/dev; cp -a /dev/infiniband "+root+"/dev")
	return root
}

// AddDevice adds a Soft-RoCE device, NAME, on a new dummy link, NAME-link, which is down and has no address.
func AddDevice(t testing.TB, name string) (link string) {
	t.Helper()
	link = name + "-link"
	Change(t, "ip link add "+link+" type dummy; rdma link add "+name+" type rxe netdev "+link,
		"rdma link delete "+name+"; ip link delete "+link)
	return link
}

// Activate brings a device's link up, and waits for its port to follow.
func Activate(t testing.TB, device, link string) {
	t.Helper()
	Shell(t, "ip link set "+link+" up; until grep -q ACTIVE /sys/class/infiniband/"+device+"/ports/1/state; do :; done")
}

// RemoveDevice deletes rxe0 until clean-up.
func RemoveDevice(t testing.TB) {
	t.Helper()
	Change(t, "rdma link delete rxe0",
		"rdma link add rxe0 type rxe netdev rdma0; chmod 666 /dev/infiniband/uverbs0 /dev/infiniband/rdma_cm")
}

// Unload removes a module and all that use it until clean-up, and keeps the kernel from loading any by itself.
func Unload(t testing.TB, module string) {
	t.Helper()
	const loader = "/proc/sys/kernel/modprobe"
	old, err := os.ReadFile(loader)
	errtest.Check(t, err)
	errtest.Check(t, os.WriteFile(loader, []byte("\n"), 0))
	t.Cleanup(func() { errtest.Check(t, os.WriteFile(loader, old, 0)) })
	modules := usersFirst(t, nil, module)
	// modprobe cannot find a module that was built outside the kernel's tree. The next test that needs one loads it.
	own := slices.DeleteFunc(slices.Clone(modules), func(name string) bool {
		taint, err := os.ReadFile("/sys/module/" + name + "/taint")
		errtest.Check(t, err)
		return slices.Contains(taint, 'O')
	})
	undo := "modprobe -a " + strings.Join(own, " ") + "; [ ! -e /dev/infiniband/rdma_cm ] || chmod 666 /dev/infiniband/rdma_cm"
	if slices.Contains(modules, "madfix") { // No test loads this one, which is the guest's own.
		undo += `; . /.guest/job/settings; [ -e /sys/module/madfix ] || insmod "$madfix"`
	}
	// The undoing is arranged first, so that a failure half way spoils no later test.
	t.Cleanup(func() { Shell(t, undo) })
	Shell(t, "rmmod "+strings.Join(modules, " "))
}

func usersFirst(t testing.TB, order []string, module string) []string {
	if slices.Contains(order, module) {
		return order
	}
	users, err := os.ReadDir("/sys/module/" + module + "/holders")
	errtest.Check(t, err)
	for _, user := range users {
		order = usersFirst(t, order, user.Name())
	}
	return append(order, module)
}
