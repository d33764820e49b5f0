package guest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript string

// bootModules go into the initial file system unpacked, which is much quicker
// than modprobe under emulation. The kernel loads others on demand.
var bootModules = []string{"virtio_pci", "9pnet_virtio", "9p", "overlay", "dummy", "rdma_ucm", "ib_umad"}

// crcModule is a module that rdma_rxe needs but does not declare. Not every
// kernel has it.
const crcModule = "crc32_generic"

// bootFiles returns the kernel image and the initial file system to boot, which also loads these drivers.
func (k *Kernel) bootFiles(ctx context.Context, drivers []string) (image, initrd string, err error) {
	sum := sha256.Sum256([]byte(k.identity()))
	dir, err := cached(ctx, fmt.Sprintf("image-%x", sum[:8]), func(dir string) error {
		if vmlinux := k.uncompressed(ctx); vmlinux != nil {
			if err := os.WriteFile(filepath.Join(dir, "vmlinux"), vmlinux, 0o644); err != nil {
				return err
			}
		}
		return ctx.Err() // Cancellation may be why there is no vmlinux, and that result must not be cached.
	})
	if err != nil {
		return "", "", err
	}
	if image = filepath.Join(dir, "vmlinux"); !exists(image) {
		image = k.image
	}
	modules := slices.Concat(bootModules, drivers)
	sum = sha256.Sum256(fmt.Append(nil, k.identity(), initScript, modules))
	dir, err = cached(ctx, fmt.Sprintf("initrd-%x", sum[:8]), func(dir string) error {
		archive, err := k.initrd(ctx, modules)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, "initrd"), archive, 0o644)
	})
	return image, filepath.Join(dir, "initrd"), err
}

// uncompressed returns the kernel as an ELF file that QEMU can enter directly,
// which saves the emulated CPU seconds of unpacking. It returns nil if there
// is no such form; the image then boots as it is.
func (k *Kernel) uncompressed(ctx context.Context) []byte {
	image, err := readImage(k.image)
	if err != nil || len(image.payload) < 4 {
		return nil
	}
	vmlinux, err := decompress(ctx, image.payload[:len(image.payload)-4]) // less the appended size
	if err != nil {
		return nil
	}
	file, err := elf.NewFile(bytes.NewReader(vmlinux))
	if err != nil || file.Section(".notes") == nil {
		return nil
	}
	const pvhEntryNote = "\x12\x00\x00\x00Xen\x00"
	if notes, err := file.Section(".notes").Data(); err != nil || !bytes.Contains(notes, []byte(pvhEntryNote)) {
		return nil
	}
	return vmlinux
}

func decompress(ctx context.Context, data []byte) ([]byte, error) {
	for magic, program := range map[string]string{"\xfd7zXZ": "xz", "\x28\xb5\x2f\xfd": "zstd", "\x1f\x8b": "gzip"} {
		if bytes.HasPrefix(data, []byte(magic)) {
			return output(ctx, "", data, program, "-dc")
		}
	}
	return data, nil
}

func (k *Kernel) initrd(ctx context.Context, modules []string) ([]byte, error) {
	busybox, err := staticBusybox()
	if err != nil {
		return nil, err
	}
	var archive cpio
	archive.add("init", cpioProgram, []byte(initScript))
	archive.add("busybox", cpioProgram, busybox)
	archive.add("modules", cpioDirectory, nil)
	if k.root != "" {
		list := func(modules ...string) ([]byte, error) {
			return output(ctx, "", nil, "modprobe",
				append([]string{"-C", os.DevNull, "-d", k.root, "-S", k.release, "--show-depends", "-a"}, modules...)...)
		}
		out, err := list(append([]string{crcModule}, modules...)...)
		if err != nil {
			out, err = list(modules...)
		}
		if err != nil {
			return nil, err
		}
		var seen []string
		for line := range strings.Lines(string(out)) {
			path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod ")
			if !ok || slices.Contains(seen, path) {
				continue
			}
			seen = append(seen, path)
			module, err := os.ReadFile(path)
			if err != nil {
				return nil, err
			}
			if module, err = decompress(ctx, module); err != nil {
				return nil, err
			}
			name, _, _ := strings.Cut(filepath.Base(path), ".")
			archive.add(fmt.Sprintf("modules/%03d-%s.ko", len(seen), name), cpioProgram, module)
		}
	}
	archive.add("TRAILER!!!", 0, nil)
	return archive, nil
}

func staticBusybox() ([]byte, error) {
	path, err := findProgram("busybox")
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if file, err := elf.NewFile(bytes.NewReader(data)); err != nil || file.Section(".interp") != nil {
		return nil, fmt.Errorf("%s is not a static program (Debian has one in the package busybox-static)", path)
	}
	return data, nil
}

// A cpio is an archive in the "newc" format.
type cpio []byte

const (
	cpioDirectory = 0o040755
	cpioProgram   = 0o100755
)

func (c *cpio) add(name string, mode int, data []byte) {
	*c = append(*c, "070701"...)
	// Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
	for _, field := range []int{len(*c), mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		*c = fmt.Appendf(*c, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		*c = append(*c, part...)
		*c = append(*c, make([]byte, -len(*c)&3)...)
	}
}
