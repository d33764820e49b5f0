//go:build linux

package sysfs

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

func write(t *testing.T, files map[string]string) string {
	root, tree := t.TempDir(), fstest.MapFS{}
	for name, text := range files {
		tree[name] = &fstest.MapFile{Data: []byte(text)}
	}
	Check(t, os.CopyFS(root, tree))
	return root
}

func TestAttributeSizeLimit(t *testing.T) {
	longest := strings.Repeat("1", MaxAttribute-1)
	if d := At(write(t, map[string]string{"a": longest + "\n"})); d.Text("a") != longest || d.First != nil {
		t.Errorf("the longest file gave %d bytes and %v", len(d.Text("a")), d.First)
	}
	if d := At("/dev"); d.Text("zero") != "" || d.First == nil || !strings.Contains(d.First.Error(), "more than 4096 bytes") {
		t.Errorf("an endless file gave %v", d.First)
	}
}

func TestReadTable(t *testing.T) {
	const gids = "infiniband/a/ports/1/gids/"
	root := write(t, map[string]string{
		gids + "0": "fe80::1\n", gids + "1": "::", gids + "3": "", gids + "10": "192.0.2.1", gids + "other": "",
		"infiniband/a/ports/1/gid_attrs/types/0": "RoCE v2\n",
	})
	port := At(root).Port("a", 1)
	if got := port.Indices("gids", ""); !slices.Equal(got, []int{0, 1, 3, 10}) {
		t.Errorf("got the indices %v", got)
	}
	if port.GID(0) != netip.MustParseAddr("fe80::1") || !port.IsRoCEv2(0) || port.GID(1).IsValid() || !port.Exists() || port.First != nil {
		t.Errorf("got %v and %v, with %v", port.GID(0), port.GID(1), port.First)
	}
	for index, missing := range map[int]bool{2: true, 3: false, 10: false} {
		port := At(root).Port("a", 1)
		if port.GID(index).IsValid() || port.First == nil || errors.Is(port.First, fs.ErrNotExist) != missing || port.Shortage != nil {
			t.Errorf("entry %d gave %+v", index, port.Errors)
		}
	}
	if gone := At(root).Port("a", 2); gone.Indices("gids", "") != nil || gone.GID(0).IsValid() || gone.Exists() || !errors.Is(gone.First, fs.ErrNotExist) {
		t.Errorf("a missing port gave %v", gone.First)
	}
}

func TestNumbersAndLinks(t *testing.T) {
	d := At(write(t, map[string]string{"state": "4: ACTIVE\n", "lid": "0x100\n"}))
	Check(t, os.Symlink("../drivers/efa", d.Sub("driver").Path))
	if Number[uint8](d, "state") != 4 || Number[uint16](d, "lid") != 256 || d.Link("driver") != "efa" || d.First != nil {
		t.Errorf("good files gave %v", d.First)
	}
	if Number[uint8](d, "lid") != 0 || d.First == nil || d.Link("lid") != "" {
		t.Error("256 was read into 8 bits, or as a link")
	}
}

func TestAShortageIsKeptBehindAnotherError(t *testing.T) {
	var e Errors
	e.record(syscall.ENOENT)
	e.record(syscall.EMFILE)
	if !errors.Is(e.First, syscall.ENOENT) || !errors.Is(e.Shortage, syscall.EMFILE) {
		t.Errorf("got %+v", e)
	}
}
