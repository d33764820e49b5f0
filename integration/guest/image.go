package guest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// A bzImage is what we need of an x86 kernel image.
type bzImage struct {
	release string
	payload []byte // the compressed vmlinux
}

const (
	largestImage   = 256 << 20
	longestRelease = 64 // as in uname
)

var errNoImage = errors.New("is not an x86 bzImage")

func readImage(path string) (bzImage, error) {
	file, err := os.Open(path)
	if err != nil {
		return bzImage{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return bzImage{}, err
	}
	if info.Size() > largestImage {
		return bzImage{}, fmt.Errorf("%s %w: it has %d bytes, and the limit is %d", path, errNoImage, info.Size(), largestImage)
	}
	data := make([]byte, info.Size())
	if _, err := io.ReadFull(file, data); err != nil {
		return bzImage{}, fmt.Errorf("read %s: %w", path, err)
	}
	image, ok := parseImage(data)
	if !ok {
		return bzImage{}, fmt.Errorf("%s %w", path, errNoImage)
	}
	return image, nil
}

// parseImage follows the kernel's Documentation/arch/x86/boot.rst.
func parseImage(data []byte) (image bzImage, ok bool) {
	const (
		sector                                     = 512
		setupSectors, magic, version, payload, end = 0x1f1, 0x202, 0x20e, 0x248, 0x250
	)
	if len(data) < end || !bytes.HasPrefix(data[magic:], []byte("HdrS")) {
		return bzImage{}, false
	}
	le := binary.LittleEndian
	text := sector + int64(le.Uint16(data[version:]))
	start := (int64(data[setupSectors])+1)*sector + int64(le.Uint32(data[payload:]))
	stop := start + int64(le.Uint32(data[payload+4:]))
	if max(text, stop) > int64(len(data)) {
		return bzImage{}, false
	}
	release, _, _ := bytes.Cut(data[text:], []byte(" "))
	if len(release) == 0 || len(release) > longestRelease {
		return bzImage{}, false
	}
	return bzImage{string(release), data[start:stop]}, true
}
