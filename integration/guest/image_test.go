package guest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func imageOf(release, payload string) []byte {
	data := make([]byte, 1024)
	data[0x1f1] = 1
	copy(data[0x202:], "HdrS")
	binary.LittleEndian.PutUint16(data[0x20e:], 0x100)
	binary.LittleEndian.PutUint32(data[0x24c:], uint32(len(payload)))
	copy(data[0x300:], release+" (built here)")
	return append(data, payload...)
}

func TestReadImage(t *testing.T) {
	path := filepath.Join(t.TempDir(), "vmlinuz")
	read := func(data []byte, size int64) (bzImage, error) {
		if err := errors.Join(os.WriteFile(path, data, 0o644), os.Truncate(path, size)); err != nil {
			t.Fatal(err)
		}
		return readImage(path)
	}
	good := imageOf("6.12.1", "vmlinux")
	if image, err := read(good, int64(len(good))); err != nil || image.release != "6.12.1" || string(image.payload) != "vmlinux" {
		t.Errorf("got %q and %v", image, err)
	}
	if _, err := read(good, int64(len(good)-1)); !errors.Is(err, errNoImage) {
		t.Errorf("an image that is cut short gave %v", err)
	}
	if _, err := read(good, largestImage+1); !errors.Is(err, errNoImage) {
		t.Errorf("an image beyond the limit gave %v", err)
	}
	if _, ok := parseImage(imageOf(strings.Repeat("6", longestRelease+1), "")); ok {
		t.Error("a release beyond the limit was taken")
	}
}

func FuzzParseImage(f *testing.F) {
	f.Add(imageOf("6.12.1", "vmlinux"))
	f.Fuzz(func(t *testing.T, data []byte) {
		image, ok := parseImage(data)
		if ok && (image.release == "" || len(image.release) > longestRelease || !bytes.Contains(data, image.payload)) {
			t.Errorf("got %q", image)
		}
	})
}
