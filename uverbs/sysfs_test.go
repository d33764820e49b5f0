package uverbs

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sysfs"
)

// adapterFiles is a PCI adapter's sysfs in miniature.
func adapterFiles() map[string]string {
	const device, pci = "infiniband/mlx5_0/", "pci0/0000:3b:00.0/"
	const port, ipoib = device + "ports/1/", "00:00:10:49:fe:80:00:00:00:00:00:00:0c:42:a1:03:00:01:00:"
	return map[string]string{
		pci + "numa_node": "1", pci + "driver": "->../../drivers/mlx5_core", pci + "subsystem": "->../../bus/pci",
		device + "device": "->../../" + pci, device + "node_type": "1: CA", device + "fw_ver": "20.31.1014",
		device + "node_guid": "0c42:a103:0001:0002", device + "sys_image_guid": "0c42:a103:0001:0000",
		port + "state": "4: ACTIVE", port + "phys_state": "5: LinkUp", port + "rate": "200 Gb/sec (4X HDR)",
		port + "link_layer": "InfiniBand", port + "lid": "0x1a", port + "sm_lid": "0x1",
		port + "gids/0": "fe80:0000:0000:0000:0c42:a103:0001:0002", port + "gids/1": "fe80:0000:0000:0000:0000:0000:0000:0000",
		port + "gids/1023": "fec0:0000:0000:0000:0000:0000:0000:0009",
		port + "gids/2":    "fec0:0000:0000:0000:0000:0000:0000:0000",
		// The port's IPoIB interface, a P_Key child of it, and another port's.
		pci + "net/ibp59s0/address": ipoib + "02", pci + "net/ibp59s0/ifindex": "5",
		pci + "net/blue/address": ipoib + "02", pci + "net/blue/ifindex": "12",
		pci + "net/ibp59s0d1/address": ipoib + "03", pci + "net/ibp59s0d1/ifindex": "4",
		port + "gid_attrs/types/0": "IB/RoCE v1",
		port + "pkeys/0":           "0xffff", port + "pkeys/1": "0x0000", port + "pkeys/2": "0x8005", port + "pkeys/10": "0x0000",
		port + "counters/port_rcv_errors": "3", port + "counters/symbol_error": "N/A (no PMA)",
		port + "hw_counters/out_of_buffer": "18446744073709551615", port + "hw_counters/lifespan": "10",
		"infiniband_verbs/uverbs3/ibdev": "mlx5_0", "infiniband_verbs/uverbs3/dev": "231:195", "infiniband_verbs/uverbs3/abi_version": "1",
	}
}

func writeAdapter(t testing.TB) (root string) {
	root = t.TempDir()
	for name, content := range adapterFiles() {
		path := filepath.Join(root, name)
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if target, ok := strings.CutPrefix(content, "->"); ok && err == nil {
			err = os.Symlink(target, path)
		} else if err == nil {
			err = os.WriteFile(path, []byte(content+"\n"), 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestSysfsOfAnAdapter(t *testing.T) {
	root := writeAdapter(t)
	class := sysfs.At(root)
	infos, err := listBySysfs(class)
	if err != nil || len(infos) != 1 {
		t.Fatal(infos, err)
	}
	infos[0].describe(class)
	want := DeviceInfo{
		Name: "mlx5_0", Driver: "mlx5", Type: NodeAdapter, Firmware: "20.31.1014", NodeGUID: 0x0c42a10300010002, SystemImageGUID: 0x0c42a10300010000,
		PCIAddress: "0000:3b:00.0", NUMANode: 1, DevicePath: "/dev/infiniband/uverbs3", driver: abi.RDMA_DRIVER_MLX5, abi: 1, number: infos[0].number,
		Ports: []PortInfo{{
			Device: "mlx5_0", Number: 1, State: PortActive, PhysicalState: LinkUp, LinkLayer: InfiniBand, Rate: 200e9, LID: 26, SMLID: 1,
			GIDs:      []GID{{Port: 1, Addr: netip.MustParseAddr("fe80::c42:a103:1:2")}, {Port: 1, Index: 1023, Addr: netip.MustParseAddr("fec0::9")}},
			Interface: "ibp59s0",
		}},
	}
	if diff := cmp.Diff(want, infos[0], cmp.AllowUnexported(want), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
		t.Error(diff)
	}
	port := class.Port("mlx5_0", 1)
	if diff := cmp.Diff(map[string]uint64{"port_rcv_errors": 3, "out_of_buffer": 1<<64 - 1}, readCounters(port)); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff([]PKey{0xffff, 0, 0x8005}, readPKeys(port)); diff != "" {
		t.Error(diff)
	}
}
