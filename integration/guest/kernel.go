package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
)

// defaultSeries is what a guest boots unless told otherwise.
const defaultSeries = "6.12"

// A Kernel is a Linux kernel that a guest can boot. It is safe for concurrent use, and needs no closing.
type Kernel struct {
	release string
	image   string
	root    string // holds lib/modules/RELEASE; empty if all is built in
	series  string // set for Debian's kernels only
}

// Release returns what uname -r prints in the guest.
func (k *Kernel) Release() string { return k.release }

var seriesPattern = regexp.MustCompile(`^\d+\.\d+$`)

// FindKernel returns the kernel of that name, or for none the newest series that goverbs is
// tested on, which is 6.12.
//
// A series, such as "6.12" or "6.1", means Debian's kernel. The first use
// downloads its package with apt-get and unpacks it under rdmaguest in the
// user's cache directory. That needs no root, and installs nothing.
//
// Any other name is the path of an x86 bzImage, or of a directory that holds one
// as boot/vmlinuz-*. Its modules are in lib/modules/RELEASE under the image's
// directory or one above it.
func FindKernel(ctx context.Context, name string) (*Kernel, error) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return nil, fmt.Errorf("guest: the host must be linux/amd64, because the guest runs its programs: %w", errors.ErrUnsupported)
	}
	if name == "" {
		name = defaultSeries
	}
	path, series := name, ""
	if seriesPattern.MatchString(name) {
		var err error
		series = name
		path, err = cached(ctx, "debian-"+series, func(dir string) error { return fetchKernel(ctx, series, dir) })
		if err != nil {
			return nil, fmt.Errorf("guest: fetching kernel %s: %w", name, err)
		}
	}
	k, err := openKernel(path)
	if err != nil {
		return nil, fmt.Errorf("guest: kernel %s: %w", name, err)
	}
	k.series = series
	return k, nil
}

func openKernel(path string) (*Kernel, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("neither a series, such as 6.12, nor a path: %w", err)
	} else if info.IsDir() {
		images, err := filepath.Glob(filepath.Join(path, "boot", "vmlinuz-*"))
		if err != nil || len(images) != 1 {
			return nil, fmt.Errorf("%s holds %d files named boot/vmlinuz-*: name one image", path, len(images))
		}
		path = images[0]
	}
	image, err := readImage(path)
	if err != nil {
		return nil, err
	}
	k := &Kernel{release: image.release, image: path}
	for dir := path; dir != "/" && k.root == ""; {
		dir = filepath.Dir(dir)
		if exists(filepath.Join(dir, "lib/modules", k.release)) {
			k.root = dir
		}
	}
	return k, nil
}

func (k *Kernel) modules() string { return filepath.Join(k.root, "lib/modules", k.release) }

func fetchKernel(ctx context.Context, series, dir string) error {
	// The meta-packages name the current version, which changes often.
	for _, meta := range []string{"linux-image-" + series + "-amd64", "linux-image-amd64"} {
		packages, err := dependencies(ctx, meta, "linux-image-"+series+".")
		if err != nil {
			return err
		}
		if len(packages) == 0 {
			continue
		}
		if err := unpack(ctx, dir, packages[0]); err != nil {
			return err
		}
		if !exists(filepath.Join(dir, "lib")) { // Debian 13 has only /usr/lib
			if err := os.Symlink("usr/lib", filepath.Join(dir, "lib")); err != nil {
				return err
			}
		}
		k, err := openKernel(dir)
		if err != nil {
			return err
		}
		_, err = output(ctx, dir, nil, "depmod", "-b", dir, k.release)
		return err
	}
	return errors.New("apt knows no such kernel: run apt-get update (Debian 12 has 6.1 and 6.12, Debian 13 only 6.12), or give a kernel's path")
}

// dependencies returns the packages with one of the prefixes that pkg depends
// on, and none if apt does not know pkg.
func dependencies(ctx context.Context, pkg string, prefixes ...string) ([]string, error) {
	out, err := output(ctx, "", nil, "apt-cache", "depends", "?exact-name("+pkg+")")
	if err != nil && !strings.Contains(err.Error(), "No packages found") {
		return nil, err
	}
	var found []string
	for line := range strings.Lines(string(out)) {
		_, name, _ := strings.Cut(strings.TrimSpace(line), "Depends: ")
		for _, prefix := range prefixes {
			if strings.HasPrefix(name, prefix) {
				found = append(found, name)
			}
		}
	}
	return found, nil
}

// unpack downloads Debian packages and extracts their files into dir.
func unpack(ctx context.Context, dir string, packages ...string) error {
	if _, err := output(ctx, dir, nil, "apt-get", append([]string{"-qq", "download"}, packages...)...); err != nil {
		return fmt.Errorf("%w (apt-get update may help)", err)
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".deb" {
			continue
		}
		if _, err := output(ctx, dir, nil, "dpkg-deb", "-x", "./"+entry.Name(), "."); err != nil {
			return err
		}
		if err := os.Remove(filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}
