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
// package and builds the module from it, with one race closed. A kernel given by path must have the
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
	mended, err := cached(ctx, "debian-"+k.series+"/siw-mended", func(dir string) error { return closeAcceptRace(source, dir) })
	if err != nil {
		return "", fmt.Errorf("guest: preparing the source of siw for %s: %w", k.release, err)
	}
	built, err := k.BuildModule(ctx, mended, "CONFIG_RDMA_SIW=m")
	if err != nil {
		return "", err
	}
	return filepath.Join(built, "siw.ko"), nil
}

// closeAcceptRace copies the driver's source into dir, with one statement added. The driver sends
// its acceptance and only then starts to watch the socket, so a first message that comes in between
// lies unread. That gap is a few instructions wide, but a busy host can stop a guest's CPU in it.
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
