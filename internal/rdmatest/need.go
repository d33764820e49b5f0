// Package rdmatest holds what tests share: ways to say what a test needs, and
// to set up programs, modules and devices in the guest.
//
// A Need function skips the test where its need is not met. The test driver,
// integration/cmd/testall, reads the reason and runs the test again in a guest
// that meets it.
package rdmatest

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// A Need is what a skipped test lacked. The zero value stands for a skip that
// did not come from this package.
type Need struct {
	Guest   bool
	Race    bool
	Kernel  string // a series such as "6.12"; empty for every kernel
	Program string
}

// String returns the reason given for the skip.
func (n Need) String() string {
	const how = " (make test provides it)"
	switch {
	case n.Program != "":
		return "needs the program " + n.Program + how
	case n.Kernel != "":
		return "needs the guest with kernel " + n.Kernel + how
	case n.Race:
		return "needs the guest with the race detector" + how
	case n.Guest:
		return "needs the guest with its Soft-RoCE device" + how
	}
	return "needs nothing"
}

var needPattern = regexp.MustCompile(
	`needs the (?:program (\S+)|guest with (?:kernel (\S+)|(the race detector)|its Soft-RoCE device)) \(make test provides it\)`)

// ParseNeed finds the reason for a skip in a test's output.
func ParseNeed(output string) Need {
	m := needPattern.FindStringSubmatch(output)
	if m == nil {
		return Need{}
	}
	return Need{Guest: m[1] == "", Program: m[1], Kernel: m[2], Race: m[3] != ""}
}

// InSeries reports whether a kernel release, such as "6.1.0-9-amd64", belongs
// to a series, such as "6.1".
func InSeries(release, series string) bool {
	return release == series || strings.HasPrefix(release, series+".") || strings.HasPrefix(release, series+"-")
}

// NeedKernel is [NeedSoftRoCE] for one kernel series, such as "6.12".
func NeedKernel(t testing.TB, series string) {
	t.Helper()
	if !On(SoftRoCE) || !OnKernel(series) {
		t.Skip(Need{Guest: true, Kernel: series})
	}
}

// OnKernel reports whether the running kernel belongs to the series, for a
// test that runs on every kernel and expects something different of each.
func OnKernel(series string) bool {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	return err == nil && InSeries(strings.TrimSpace(string(release)), series)
}

// NeedRace skips the test unless it runs in a guest, in a build with the race detector.
func NeedRace(t testing.TB) {
	t.Helper()
	if !inGuest() || !Race {
		t.Skip(Need{Guest: true, Race: true})
	}
}

// NeedProgram skips the test unless the program is installed, and returns its
// path.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name), filepath.Join("/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Skip(Need{Program: name})
	return ""
}

// NeedNoCover skips a test of cost in a build with coverage counters, which change what it measures.
func NeedNoCover(t testing.TB) {
	t.Helper()
	if testing.CoverMode() != "" {
		t.Skip("needs a build without coverage")
	}
}

// Slow marks a test that the quick tier leaves out.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("is slow, and left to make test-all")
	}
}
