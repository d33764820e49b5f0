package uverbs

import (
	"maps"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sysfs"
)

// FuzzSysfs replaces the text of any one of an adapter's files. The device must still be listed, and
// each number must be the one that was written or else zero, never what is left of a larger one.
func FuzzSysfs(f *testing.F) {
	files := adapterFiles()
	maps.DeleteFunc(files, func(_, text string) bool { return strings.HasPrefix(text, "->") })
	names := slices.Sorted(maps.Keys(files))
	for i := range names {
		for _, text := range []string{"260: X", "0x1ffff", "1" + strings.Repeat("0", 20), "-1", "NaN Gb", "192.0.2.1", "fe80::1%a", strings.Repeat("1", sysfs.MaxAttribute+1)} {
			f.Add(uint8(i), text)
		}
	}
	root := writeAdapter(f)
	f.Fuzz(func(t *testing.T, index uint8, text string) {
		name := names[int(index)%len(names)]
		write := func(text string) {
			if err := os.WriteFile(filepath.Join(root, name), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		write(text)
		defer write(files[name])
		class := sysfs.At(root)
		infos, err := listBySysfs(class)
		if err != nil || len(infos) != 1 {
			t.Fatal(infos, err)
		}
		info := &infos[0]
		if info.describe(class); len(info.Ports) != 1 {
			t.Fatal(info)
		}
		port, tables := &info.Ports[0], class.Port(info.Name, 1)
		if len(readCounters(tables)) > 3 || len(info.Firmware) > sysfs.MaxAttribute || info.NUMANode < None || port.Rate < 0 {
			t.Errorf("%s gave %.500v", name, *info)
		}
		for _, gid := range port.GIDs {
			if gid.Addr.Zone() != "" || gid.Addr.Is4() && !strings.Contains(text, ":") {
				t.Errorf("%s gave the GID %v", name, gid)
			}
		}

		digits, _, _ := strings.Cut(strings.TrimSpace(text), ":")
		written, _ := new(big.Int).SetString(digits[:min(len(digits), sysfs.MaxAttribute)], 0)
		if strings.HasSuffix(name, "guid") {
			written, _ = new(big.Int).SetString(strings.ReplaceAll(strings.TrimSpace(text), ":", ""), 16)
		}
		got := map[string]uint64{
			"node_type": uint64(info.Type), "abi_version": info.abi, "node_guid": uint64(info.NodeGUID), "sys_image_guid": uint64(info.SystemImageGUID),
			"state": uint64(port.State), "phys_state": uint64(port.PhysicalState), "lid": uint64(port.LID), "sm_lid": uint64(port.SMLID),
		}[filepath.Base(name)]
		if strings.HasSuffix(name, "pkeys/0") {
			got = uint64(readPKeys(tables)[0])
		}
		if got != 0 && (written == nil || written.Cmp(new(big.Int).SetUint64(got)) != 0) {
			t.Errorf("%s gave %d", name, got)
		}
	})
}
