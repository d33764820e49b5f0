package guest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// SoftIWARP returns the path of siw.ko, the Soft-iWARP driver, which Debian
// leaves out of its kernels. The first use downloads Debian's linux-source
// package and builds the module from it. A kernel given by path must have the
// module among its own.
func (k *Kernel) SoftIWARP(ctx context.Context) (string, error) {
	const folder = "drivers/infiniband/sw/siw"
	if k.series == "" {
		own, err := filepath.Glob(filepath.Join(k.modules(), "kernel", folder, "siw.ko*"))
		if k.root == "" || err != nil || len(own) == 0 {
			return "", fmt.Errorf("guest: kernel %s has no siw module: build it with CONFIG_RDMA_SIW=m", k.image)
		}
		return own[0], nil
	}
	source, err := cached(ctx, "debian-"+k.series+"/siw", func(dir string) error { return k.fetchSource(ctx, folder, dir) })
	if err != nil {
		return "", fmt.Errorf("guest: fetching the source of siw for %s: %w", k.release, err)
	}
	built, err := k.BuildModule(ctx, source, "CONFIG_RDMA_SIW=m")
	if err != nil {
		return "", err
	}
	return filepath.Join(built, "siw.ko"), nil
}

// fetchSource leaves in dir the files of one folder of the kernel's source, and nothing else.
func (k *Kernel) fetchSource(ctx context.Context, folder, dir string) error {
	image, err := output(ctx, "", nil, "apt-cache", "show", "linux-image-"+k.release)
	_, rest, found := strings.Cut(string(image), "\nVersion: ")
	if err != nil || !found {
		return fmt.Errorf("apt no longer has linux-image-%s: delete %s to move to the current kernel", k.release, k.root)
	}
	version, _, _ := strings.Cut(rest, "\n")
	pkg, whole := "linux-source-"+k.series, filepath.Join(dir, "package")
	if err := os.Mkdir(whole, 0o755); err != nil {
		return err
	}
	if err := unpack(ctx, whole, pkg+"="+version); err != nil {
		return err
	}
	_, err = output(ctx, dir, nil, "tar", "-xf", filepath.Join(whole, "usr/src", pkg+".tar.xz"), "--no-same-owner",
		fmt.Sprint("--strip-components=", 2+strings.Count(folder, "/")), pkg+"/"+folder)
	if err != nil {
		return err
	}
	return os.RemoveAll(whole)
}
