package mad

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sysfs"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// FuzzSysfs replaces the text of any one of a port's files. The port must still be found, and its
// state be either refused in a few words or usable.
func FuzzSysfs(f *testing.F) {
	names := []string{"link_layer", "state", "lid", "lid_mask_count", "sm_lid", "sm_sl", "gids/0"}
	for i := range names {
		for _, text := range []string{"260: X", "192.0.2.1", "fe80::1%a", strings.Repeat("\x00", sysfs.MaxAttribute), "1" + strings.Repeat(" ", sysfs.MaxAttribute)} {
			f.Add(uint8(i), text)
		}
	}
	f.Fuzz(func(t *testing.T, index uint8, text string) {
		class := fakeClass("umad0 mlx5_0 1 InfiniBand 4")
		class["infiniband/mlx5_0/ports/1/"+names[int(index)%len(names)]].Data = []byte(text)
		ports, err := findPorts(writeClass(t, class), "", 0)
		if err != nil || len(ports) != 1 {
			t.Fatal(ports, err)
		}
		local, err := ports[0].local()
		if rdmatest.CheckRefusal(t, err); err != nil || !local.GID.IsValid() {
			return
		}
		if index, err := ports[0].gidIndex(local.GID); index != 0 || err != nil || len(text) > sysfs.MaxAttribute {
			t.Errorf("%d bytes gave %+v, whose GID has index %d, %v", len(text), local, index, err)
		}
	})
}
