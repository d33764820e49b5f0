package guest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
)

// Headers returns the directory that modules for the kernel are built against,
// as in make -C DIRECTORY. For Debian's kernels the first use downloads it; for
// others it is lib/modules/RELEASE/build.
func (k *Kernel) Headers(ctx context.Context) (string, error) {
	if k.series == "" {
		dir := filepath.Join(k.modules(), "build")
		if k.root == "" || !exists(dir) {
			return "", fmt.Errorf("guest: kernel %s has no headers in lib/modules/%s/build", k.image, k.release)
		}
		return dir, nil
	}
	pkg := "linux-headers-" + k.release
	dir, err := cached(ctx, "debian-"+k.series+"/headers", func(dir string) error {
		more, err := dependencies(ctx, pkg, "linux-headers-", "linux-kbuild-")
		if err != nil {
			return err
		}
		if len(more) == 0 {
			return fmt.Errorf("apt no longer has %s: delete %s to move to the current kernel", pkg, k.root)
		}
		if err := unpack(ctx, dir, append(more, pkg)...); err != nil {
			return err
		}
		// The Makefile includes the common one by the path it is installed at.
		path := filepath.Join(dir, "usr/src", pkg, "Makefile")
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return os.WriteFile(path, bytes.ReplaceAll(text, []byte("/usr/src/"), []byte(k.root+"/headers/usr/src/")), 0o644)
	})
	if err != nil {
		return "", fmt.Errorf("guest: fetching the headers of %s: %w", k.release, err)
	}
	return filepath.Join(dir, "usr/src", pkg), nil
}

// BuildModule builds the out-of-tree module whose source and Kbuild file are
// in the directory source, passing makeArgs to make. It returns a directory in the
// cache that holds the .ko file, and leaves source as it was.
func (k *Kernel) BuildModule(ctx context.Context, source string, makeArgs ...string) (string, error) {
	return k.build(ctx, source, os.DirFS(source), makeArgs)
}

// A workaround is a module that keeps a guest from failing now and then; its source says why.
type workaround string

const (
	int3fix workaround = "int3fix"
	madfix  workaround = "madfix"
)

//go:embed int3fix madfix
var workaroundSources embed.FS

// buildWorkaround returns the path of the module.
func (k *Kernel) buildWorkaround(ctx context.Context, c workaround) (string, error) {
	for _, name := range []string{"make", "gcc"} {
		if _, err := findProgram(name); err != nil {
			return "", err
		}
	}
	files, err := fs.Sub(workaroundSources, string(c))
	if err != nil {
		return "", err
	}
	dir, err := k.build(ctx, string(c), files, nil)
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, string(c)+".ko"), nil
}

func (k *Kernel) build(ctx context.Context, source string, files fs.FS, makeArgs []string) (string, error) {
	headers, err := k.Headers(ctx)
	if err != nil {
		return "", err
	}
	sum := sha256.New()
	sum.Write(fmt.Appendf(nil, "%s %q\n", k.identity(), makeArgs))
	err = fs.WalkDir(files, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(files, path)
		sum.Write(fmt.Appendf(nil, "%q %d\n%s", path, len(data), data))
		return err
	})
	if err != nil {
		return "", fmt.Errorf("guest: reading the module in %s: %w", source, err)
	}
	dir, err := cached(ctx, fmt.Sprintf("module-%x", sum.Sum(nil)[:8]), func(dir string) error {
		if err := os.CopyFS(dir, files); err != nil {
			return err
		}
		const noBTF = "CONFIG_DEBUG_INFO_BTF_MODULES=" // it would take pahole
		args := []string{"-s", fmt.Sprint("-j", runtime.NumCPU()), "-C", headers, "M=" + dir, noBTF, "modules"}
		_, err := output(ctx, dir, nil, "make", append(args, makeArgs...)...)
		return err
	})
	if err != nil {
		return "", fmt.Errorf("guest: building %s for %s: %w", source, k.release, err)
	}
	return dir, nil
}

// identity changes whenever the kernel is rebuilt.
func (k *Kernel) identity() string {
	id := k.image + " " + k.root
	if info, err := os.Stat(k.image); err == nil {
		id += fmt.Sprint(" ", info.Size(), info.ModTime().UnixNano())
	}
	return id
}
