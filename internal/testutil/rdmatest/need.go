// Package rdmatest holds what tests share: ways to say what a test needs, and
// to set up programs, modules and devices in the guest.
//
// A Need function skips the test where its need is not met. The test driver,
// integration/cmd/testall, runs it again in each guest.
package rdmatest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A Skip is a reason for skipping that the test driver acts on.
type Skip string

// The driver gives a test the build that it asks for, and fails one that lacks a program.
const (
	SkipRace    Skip = "needs a guest, and the race detector"
	SkipCover   Skip = "needs a build without coverage"
	SkipSlow    Skip = "is slow, and left to make test-all"
	SkipProgram Skip = "needs the program"
)

// InSeries reports whether a kernel release, such as "6.1.0-9-amd64", belongs
// to a series, such as "6.1".
func InSeries(release, series string) bool {
	return release == series || strings.HasPrefix(release, series+".") || strings.HasPrefix(release, series+"-")
}

// NeedKernel is [NeedSoftRoCE] for one kernel series, such as "6.12".
func NeedKernel(t testing.TB, series string) {
	t.Helper()
	if !On(SoftRoCE) || !OnKernel(series) {
		t.Skip("needs a guest with Soft-RoCE on kernel", series)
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
		t.Skip(SkipRace)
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
	t.Skip(SkipProgram, name)
	return ""
}

// NeedNoCover skips a test of cost in a build with coverage counters, which change what it measures.
func NeedNoCover(t testing.TB) {
	t.Helper()
	if testing.CoverMode() != "" {
		t.Skip(SkipCover)
	}
}

// Slow marks a test that the quick tier leaves out.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip(SkipSlow)
	}
}

// SlowOn is [Slow] for a test that is not about the link layer. Of the two guests with mlx5, only
// this one runs it, except in a soak.
func SlowOn(t testing.TB, mlx5 Kind) {
	t.Helper()
	if Slow(t); On(MLX5, MLX5RoCE) && !On(mlx5) && !Soaking() {
		t.Skipf("is left to %s outside a soak", mlx5)
	}
}
