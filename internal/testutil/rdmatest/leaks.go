package rdmatest

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Holdings counts, by name, what RDMA could leak: the process's files, goroutines, mappings of
// queues and pinned memory, and in the guest the kernel's objects on each device, whoever owns them.
type Holdings map[string]int

// Held counts what is held now. It starts no program.
func Held(t testing.TB) Holdings {
	t.Helper()
	h := Holdings{"goroutines": runtime.NumGoroutine()}
	if runtime.GOOS != "linux" {
		return h
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("counting what is held: %v", err)
		}
	}
	if inGuest() {
		check(countKernelObjects(h))
	}
	mappings, err := os.ReadFile("/proc/self/maps") // Opening a file also starts the runtime's poller.
	check(err)
	for line := range strings.Lines(string(mappings)) {
		switch f := strings.Fields(line); {
		case strings.Contains(line, "infiniband") || strings.Contains(line, "fakedev"):
			h["mappings of a device"]++
		case len(f) == 5 && f[1] == "r--p": // Only a retired ring is anonymous and read-only.
			h["retired rings"]++
		}
	}
	status, err := os.ReadFile("/proc/self/status")
	check(err)
	if _, after, ok := strings.Cut(string(status), "VmPin:"); ok {
		h["pinned KiB"], err = strconv.Atoi(strings.Fields(after)[0])
		check(err)
	}
	files, err := os.ReadDir("/proc/self/fd")
	check(err)
	h["files"] = len(files)
	return h
}

// WantRestored waits until no more is held than h counts, and fails the test if that does not
// happen. It ignores devices that have come or gone since.
//
// The collector closes a forgotten [os.File], so it is run only if retired rings, which wait for
// it, are all that is left.
func (h Holdings) WantRestored(t testing.TB) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		extra := h.exceededBy(Held(t))
		switch {
		case len(extra) == 0:
			return
		case time.Now().After(deadline):
			t.Fatalf("left behind:\n\t%s\nfiles:\n%s\n%s", strings.Join(extra, "\n\t"), openFiles(), Stacks())
		case len(extra) == 1 && strings.HasPrefix(extra[0], "retired rings"):
			runtime.GC()
		}
		time.Sleep(pause)
	}
}

// NoLeaks counts what is held now, and checks it at clean-up unless the test has failed. Call it
// after adding the test's devices, and before opening anything.
func NoLeaks(t testing.TB) {
	t.Helper()
	before := Held(t)
	t.Cleanup(func() {
		if !t.Failed() {
			before.WantRestored(t)
		}
	})
}

func (h Holdings) exceededBy(now Holdings) (extra []string) {
	for _, name := range slices.Sorted(maps.Keys(now)) {
		before, known := h[name]
		if newDevice := !known && strings.Contains(name, " on "); now[name] > before && !newDevice {
			extra = append(extra, fmt.Sprintf("%s: %d, from %d", name, now[name], before))
		}
	}
	return extra
}

func openFiles() string {
	var list strings.Builder
	files, _ := os.ReadDir("/proc/self/fd")
	for _, file := range files {
		if target, err := os.Readlink("/proc/self/fd/" + file.Name()); err == nil {
			fmt.Fprintf(&list, "\t%s %s\n", file.Name(), target)
		}
	}
	return list.String()
}

// Stacks returns the stack of every goroutine.
func Stacks() string {
	buf := make([]byte, 4<<20)
	return string(buf[:runtime.Stack(buf, true)])
}

// Parked counts the goroutines that wait on the poller and have this text in their stack.
func Parked(text string) (n int) {
	for stack := range strings.SplitSeq(Stacks(), "\n\n") {
		if strings.Contains(stack, "[IO wait") && strings.Contains(stack, text) {
			n++
		}
	}
	return n
}
