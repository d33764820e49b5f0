// Package rdmacore fetches the newest packaged rdma-core, which the benchmarks
// compare with. The tests use Debian's.
package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// Version is the release that [Prefix] installs.
const Version = "65"

// Prefix returns the directory that holds the bin, include and lib of
// conda-forge's rdma-core. The first call installs it in the guests' cache.
func Prefix(ctx context.Context) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("finding a cache directory for rdma-core: %w", err)
	}
	prefix := filepath.Join(cache, "rdmaguest", "rdma-core-"+Version)
	if err := os.MkdirAll(filepath.Dir(prefix), 0o755); err != nil {
		return "", err
	}
	lock, err := os.Create(prefix + ".lock")
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", fmt.Errorf("locking %s: %w", lock.Name(), err)
	}
	// The prefix is written into the libraries, so it cannot be filled under another name and then renamed.
	complete := filepath.Join(prefix, ".complete")
	if _, err := os.Stat(complete); err == nil {
		return prefix, nil
	}
	if err := os.RemoveAll(prefix); err != nil {
		return "", err
	}
	out, err := exec.CommandContext(ctx, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge", "rdma-core="+Version).CombinedOutput()
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return "", fmt.Errorf("the benchmarks compare with rdma-core %s from conda-forge, so install micromamba to fetch it: %w", Version, err)
	case err != nil:
		return "", fmt.Errorf("fetching rdma-core %s with micromamba: %w\n%s", Version, err, out)
	}
	return prefix, os.WriteFile(complete, nil, 0o644)
}

// CompilerFlags make cc build a program against the rdma-core in prefix, and the program load it.
func CompilerFlags(prefix string) []string {
	lib := filepath.Join(prefix, "lib")
	return []string{"-isystem", filepath.Join(prefix, "include"), "-L" + lib, "-Wl,-rpath," + lib}
}
