package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

func cachePath(name string) (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("finding a cache directory for kernels: %w", err)
	}
	return filepath.Join(dir, "rdmaguest", name), nil
}

// cached returns the cache's directory of that name, calling fill to make it if
// it is missing. The directory appears whole or not at all, and of several
// processes that want it one fills it while the others wait.
func cached(ctx context.Context, name string, fill func(dir string) error) (string, error) {
	dir, err := cachePath(name)
	if err != nil || exists(dir) {
		return dir, err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	held, err := lock(ctx, dir+".lock")
	if err != nil {
		return "", err
	}
	defer held.Close()
	if exists(dir) {
		return dir, nil
	}
	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	if err := os.Mkdir(partial, 0o755); err != nil {
		return "", err
	}
	if err := fill(partial); err != nil {
		return "", errors.Join(err, os.RemoveAll(partial))
	}
	return dir, os.Rename(partial, dir)
}

// lock returns a file whose closing releases the lock.
func lock(ctx context.Context, path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o644)
	if err != nil {
		return nil, err
	}
	for {
		err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			return f, nil
		}
		if errors.Is(err, syscall.EWOULDBLOCK) {
			select {
			case <-time.After(100 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		return nil, errors.Join(fmt.Errorf("locking %s: %w", path, err), f.Close())
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// packageOf names the Debian package of each program that is not in a package
// of its own name.
var packageOf = map[string]string{
	"apt-cache": "apt", "apt-get": "apt", "busybox": "busybox-static", "depmod": "kmod", "devlink": "iproute2", "dpkg-deb": "dpkg",
	"ip": "iproute2", "modprobe": "kmod", qemu: "qemu-system-x86", "rdma": "iproute2", "xz": "xz-utils",
}

// findProgram also looks in the directories that only root has on its PATH.
func findProgram(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	pkg, ok := packageOf[name]
	if !ok {
		pkg = name
	}
	return "", fmt.Errorf("%w: %s (Debian has it in the package %s)", exec.ErrNotFound, name, pkg)
}

// output runs a program in dir and returns its standard output.
func output(ctx context.Context, dir string, stdin []byte, name string, args ...string) ([]byte, error) {
	path, err := findProgram(name)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, bytes.NewReader(stdin), &stderr
	cmd.Env = append(cmd.Environ(), "LC_ALL=C", "MAKEFLAGS=")
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %s", name, strings.Join(args, " "), cmp.Or(ctx.Err(), err), bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
