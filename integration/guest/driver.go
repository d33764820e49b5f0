package guest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// A driver is one that Debian leaves out of its kernels.
type driver struct{ name, dir, option string }

var (
	siwDriver = driver{"siw", "drivers/infiniband/sw/siw", "CONFIG_RDMA_SIW=m"}
	efaDriver = driver{"efa", "drivers/infiniband/hw/efa", "CONFIG_INFINIBAND_EFA=m"}
)

// SoftIWARP returns the path of siw.ko, the Soft-iWARP driver, which Debian
// leaves out of its kernels. The first use downloads Debian's linux-source
// package and builds the module from it, with one race closed. A kernel
// given by path must have the module among its own.
func (k *Kernel) SoftIWARP(ctx context.Context) (string, error) {
	return k.driver(ctx, siwDriver, closeAcceptRace)
}

// driver returns the path of a driver's module. If patch is not nil, it copies and changes the source before the build.
func (k *Kernel) driver(ctx context.Context, d driver, patch func(source, dir string) error) (string, error) {
	if k.series == "" {
		own, err := filepath.Glob(filepath.Join(k.modules(), "kernel", d.dir, d.name+".ko*"))
		if k.root == "" || err != nil || len(own) == 0 {
			return "", fmt.Errorf("guest: kernel %s has no %s module: build it with %s", k.image, d.name, d.option)
		}
		return own[0], nil
	}
	tree, err := k.source(ctx)
	if err != nil {
		return "", err
	}
	source := filepath.Join(tree, d.dir)
	if patch != nil {
		patched, err := cached(ctx, "debian-"+k.series+"/"+d.name+"-patched", func(dir string) error { return patch(source, dir) })
		if err != nil {
			return "", fmt.Errorf("guest: preparing the source of %s for %s: %w", d.name, k.release, err)
		}
		source = patched
	}
	built, err := k.BuildModule(ctx, source, d.option)
	if err != nil {
		return "", err
	}
	return filepath.Join(built, d.name+".ko"), nil
}

// source returns a kernel tree that has only those drivers, and the headers that the emulator's layouts come from.
func (k *Kernel) source(ctx context.Context) (string, error) {
	tree, err := cached(ctx, "debian-"+k.series+"/source", func(dir string) error {
		return k.fetchSource(ctx, dir, siwDriver.dir, efaDriver.dir, "include/linux/mlx5", "include/linux/bitfield.h")
	})
	if err != nil {
		return "", fmt.Errorf("guest: fetching the source of %s: %w", k.release, err)
	}
	return tree, nil
}

// closeAcceptRace copies the driver's source into dir, with one statement added. In Linux 6.12,
// siw_accept sends its MPA reply before it attaches the QP to the socket, so a message that arrives in
// between lies unread. That gap is a few instructions wide, but a busy host can stop a guest's CPU in it.
// Source that no longer has this form is left as it is.
func closeAcceptRace(source, dir string) error {
	if err := os.CopyFS(dir, os.DirFS(source)); err != nil {
		return err
	}
	path := filepath.Join(dir, "siw_cm.c")
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	const accept, watch = "rv = siw_send_mpareqrep(cep, params->private_data,\n", "if (!wait_for_peer_rts) siw_qp_socket_assoc(cep, qp);\n\t"
	return os.WriteFile(path, []byte(strings.Replace(string(text), accept, watch+accept, 1)), 0o644)
}

// fetchSource leaves in dir these paths of the kernel's source, and nothing else.
func (k *Kernel) fetchSource(ctx context.Context, dir string, paths ...string) error {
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
	args := []string{"-xf", filepath.Join(whole, "usr/src", pkg+".tar.xz"), "--no-same-owner", "--strip-components=1"}
	for _, path := range paths {
		args = append(args, pkg+"/"+path)
	}
	if _, err := output(ctx, dir, nil, "tar", args...); err != nil {
		return err
	}
	return os.RemoveAll(whole)
}
