package mad

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/uverbs"
)

// fakeClass builds /sys/class from lines of the form "umad0 mlx5_0 1 InfiniBand 4".
func fakeClass(ports ...string) fstest.MapFS {
	class := make(fstest.MapFS)
	for _, line := range ports {
		f := strings.Fields(line)
		umad, port := "infiniband_mad/"+f[0]+"/", "infiniband/"+f[1]+"/ports/"+f[2]+"/"
		for name, text := range map[string]string{
			umad + "ibdev": f[1], umad + "port": f[2], port + "link_layer": f[3], port + "state": f[4] + ": NAME",
			port + "lid": "0x1c", port + "lid_mask_count": "2", port + "sm_lid": "0x3", port + "sm_sl": "5",
			port + "gids/0": "fe80:0000:0000:0000:0002:c903:0000:1491",
		} {
			class[name] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
	}
	return class
}

func writeClass(t *testing.T, class fstest.MapFS) string {
	dir := t.TempDir()
	Check(t, os.CopyFS(dir, class))
	return dir
}

func TestFindPorts(t *testing.T) {
	class := fakeClass("umad0 roce 1 Ethernet 1", "umad1 roce 2 Ethernet 4", "umad2 a 1 InfiniBand 1", "umad3 a 2 InfiniBand 2",
		"umad9 b 2 InfiniBand 4", "umad10 c 2 InfiniBand 4")
	for _, c := range []struct {
		device string
		port   int
		want   string
	}{
		{"", 0, "[b port 2 c port 2]"},
		{"a", 0, "[a port 2]"},
		{"", 1, "[a port 1]"},
		{"roce", 0, "[roce port 2]"},
		{"roce", 1, "[roce port 1]"},
	} {
		if got, err := findPorts(writeClass(t, class), c.device, c.port); err != nil || fmt.Sprint(got) != c.want {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
	if _, err := findPorts(writeClass(t, class), "b", 1); !errors.Is(err, uverbs.ErrNoDevice) || !strings.Contains(err.Error(), "b port 1: this host has roce port 1, ") {
		t.Errorf("a missing port: %v", err)
	}
	if _, err := findPorts(writeClass(t, fakeClass()), "", 0); !errors.Is(err, uverbs.ErrNoDevice) || !strings.Contains(err.Error(), "modprobe ib_umad") {
		t.Errorf("no ports: %v", err)
	}
}

func TestLocal(t *testing.T) {
	class := fakeClass("umad0 a 1 InfiniBand 4")
	f := portFile{writeClass(t, class), "umad0", "a", 1}
	want := Local{Device: "a", Port: 1, Active: true, LID: 28, LMC: 2, SMLID: 3, SMServiceLevel: 5, GID: netip.MustParseAddr("fe80::2:c903:0:1491")}
	if got, err := f.local(); err != nil || got != want {
		t.Errorf("got %#v, %v", got, err)
	}
	if got, err := want.SubnetManager(); err != nil || got != (Addr{LID: 3, ServiceLevel: 5}) {
		t.Errorf("got the manager %#v, %v", got, err)
	}
	class["infiniband/a/ports/1/lid"].Data = []byte("0x10000\n")
	f.class = writeClass(t, class)
	if _, err := f.local(); err == nil {
		t.Error("a 17-bit LID was accepted")
	}
}

func TestGIDIndexPrefersRoCEv2(t *testing.T) {
	class := fakeClass("umad0 a 1 Ethernet 4")
	for index, kind := range map[string]string{"4": "IB/RoCE v1", "5": "RoCE v2"} {
		class["infiniband/a/ports/1/gids/"+index] = &fstest.MapFile{Data: []byte("0000:0000:0000:0000:0000:ffff:c000:0201\n")}
		class["infiniband/a/ports/1/gid_attrs/types/"+index] = &fstest.MapFile{Data: []byte(kind + "\n")}
	}
	f := portFile{writeClass(t, class), "umad0", "a", 1}
	if got, err := f.gidIndex(netip.MustParseAddr("192.0.2.1")); err != nil || got != 5 {
		t.Errorf("got %d, %v; want 5", got, err)
	}
	for _, gid := range []netip.Addr{{}, netip.MustParseAddr("192.0.2.2")} {
		if got, err := f.gidIndex(gid); err == nil {
			t.Errorf("%v has the index %d", gid, got)
		}
	}
}
