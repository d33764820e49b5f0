package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func wantRows(t *testing.T, table string, rows ...string) {
	t.Helper()
	lines := strings.Split(regexp.MustCompile(`(?m)^ +`).ReplaceAllString(table, ""), "\n")
	for i := range lines {
		lines[i] = regexp.MustCompile(`  +`).ReplaceAllString(lines[i], "|")
	}
	for _, row := range rows {
		if !slices.Contains(lines, row) {
			t.Errorf("no row %q in:\n%s", row, table)
		}
	}
}

func wantFields(t *testing.T, o object, want map[string]string) {
	t.Helper()
	for key, value := range want {
		if got := strings.Join(strings.Fields(o.text(key)), " "); got != value {
			t.Errorf("%s is %q, want %q", key, got, value)
		}
	}
}

func TestShowsAdapter(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	table := cmdtest.Run(t, rdmatest.Command(t, "ibinfo"), "-d", end.Device).Succeeds()
	slot, err := os.Readlink("/sys/class/infiniband/" + end.Device + "/device")
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, table, append(addressRows(t, end), "PCI address|"+filepath.Base(slot))...)
	if rdmatest.On(rdmatest.EFA) {
		wantRows(t, table, "transports|UD SRD", "max inline data|32")
	} else {
		wantRows(t, table, "transports|RC UC UD", "interface|"+end.Link, "MTU|4096 of 4096", "P_Keys|0xffff")
	}
}

// addressRows returns rows that name the guest's first device and its address.
func addressRows(t *testing.T, end rdmatest.End) []string {
	t.Helper()
	gid := cmdtest.GID(t, end.Device, end.Addr)
	rows := []string{end.Device, "driver|" + strings.TrimRight(end.Device, "_0")}
	switch {
	case rdmatest.On(rdmatest.EFA):
		return append(rows, fmt.Sprintf("GID 0|%s, InfiniBand", gid.Addr))
	case rdmatest.On(rdmatest.MLX5):
		return append(rows, "port 1|active (link up), InfiniBand", "LID|2, with the subnet manager at 1", fmt.Sprintf("GID 0|%s, InfiniBand", gid.Addr))
	}
	return append(rows, "port 1|active (link up), Ethernet", fmt.Sprintf("GID %d|%s, RoCE v2, %s", gid.Index, end.Addr, end.Link))
}

func TestShowsEveryDevice(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t) // TestShowsAdapter is its like for the others.
	rdmatest.LoadModule(t, "fakeib")
	ibinfo := rdmatest.Command(t, "ibinfo")
	table := cmdtest.Run(t, ibinfo).Succeeds()
	t.Log("\n" + table)
	wantRows(t, table,
		"rxe0", "driver|rxe", "transports|RC UC UD", "max inline data|512", "port 1|active (link up), Ethernet", "interface|rdma0",
		"MTU|4096 of 4096", "GID 1|192.0.2.1, RoCE v2, rdma0", "P_Keys|0xffff",
		"fakeib0", "driver|unknown, no provider", "LID|2, with the subnet manager at 1")
	verbose := cmdtest.Run(t, ibinfo, "-v", "-d", "rxe0").Succeeds()
	wantRows(t, verbose, "max_sge|32", "max_mr_size|0xffffffffffffffff", "gid_tbl_len|1024", "counter link_downed|0")
	if strings.Contains(verbose, "fakeib0") {
		t.Errorf("-d rxe0 showed fakeib0:\n%s", verbose)
	}
	cmdtest.Run(t, ibinfo, "-d", "mlx5_0").Fails(1, "no device mlx5_0", "fakeib0, rxe0")

	devices := ibinfoJSON(t)
	fake, rxe := devices[0], devices[1]
	wantFields(t, rxe, map[string]string{"name": "rxe0", "has_provider": "true", "max_inline_data": "512", "error": ""})
	wantFields(t, fake, map[string]string{"name": "fakeib0", "has_provider": "false", "max_inline_data": "", "max_qp": ""})
	if !strings.Contains(fake.text("error"), "no provider") {
		t.Errorf("fakeib0's error is %s", fake["error"])
	}
	p := decode[[]object](t, fake["ports"])[0]
	wantFields(t, p, map[string]string{"state": "active", "link_layer": "InfiniBand", "port_lid": "2", "sm_lid": "1", "pkeys": "[ 65535 ]"})
	wantFields(t, decode[[]object](t, p["gids"])[0], map[string]string{"gid": "fe80::1"})
	counters := decode[map[string]uint64](t, decode[[]object](t, rxe["ports"])[0]["counters"])
	if _, ok := counters["sent_pkts"]; !ok {
		t.Errorf("rxe0's counters are %v", counters)
	}
}

func TestShowsDeviceThatWillNotOpen(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t)
	cmdtest.Change(t, "chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*")
	table := cmdtest.RunAsNobody(t, rdmatest.Command(t, "ibinfo")).Succeeds()
	wantRows(t, table, addressRows(t, end)...)
	if !strings.Contains(table, "permission denied") || strings.Contains(table, "max inline") {
		t.Errorf("want the error and no limits in:\n%s", table)
	}
}

func TestEmptyRoot(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t)
	root := cmdtest.EmptyRoot(t, rdmatest.Command(t, "ibinfo"))
	inline := ibinfoJSON(t, "-d", end.Device)[0].text("max_inline_data")
	wantRows(t, cmdtest.Run(t, "chroot", root, "/ibinfo").Succeeds(), append(addressRows(t, end), "max inline data|"+inline)...)
	cmdtest.Run(t, "chroot", root, "/ibinfo", "--check").Succeeds()
}

// wantFindings checks a run of --check against one pattern for each finding, which spans its two lines.
func wantFindings(t *testing.T, r cmdtest.Result, patterns ...string) {
	t.Helper()
	r.Fails(1, "problem")
	found := strings.Split(strings.TrimSpace(strings.ReplaceAll(r.Stdout, "\n  fix: ", " => ")), "\n")
	if !slices.EqualFunc(found, patterns, func(f, p string) bool { return regexp.MustCompile("^" + p).MatchString(f) }) {
		t.Errorf("want %q from %s", patterns, r)
	}
}

func TestCheck(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t)
	ibinfo := rdmatest.Command(t, "ibinfo")
	check := func(t *testing.T) cmdtest.Result { return cmdtest.Run(t, ibinfo, "--check") }
	node := ibinfoJSON(t, "-d", end.Device)[0].text("device_path")
	nodes := " /dev/infiniband/rdma_cm " + node

	t.Run("permission", func(t *testing.T) {
		cmdtest.Change(t, "chmod 600"+nodes, "chmod 666"+nodes)
		wantFindings(t, cmdtest.RunAsNobody(t, ibinfo, "--check"), `permission: .*rdma_cm => run chmod`, `permission: .*`+node+` => run chmod`)
	})
	t.Run("nodes", func(t *testing.T) {
		cmdtest.Change(t, "mv /dev/infiniband /dev/hidden", "mv /dev/hidden /dev/infiniband")
		want := []string{`node: .*rdma_cm is missing => .*--device`, `node: ` + node + ` is missing => .*--device`}
		if rdmatest.On(rdmatest.EFA) { // It has no use for rdma_cm.
			want = want[1:]
		}
		wantFindings(t, cmdtest.Run(t, ibinfo, "--check", "-d", end.Device), want...)
	})
	t.Run("memlock", func(t *testing.T) {
		wantFindings(t, cmdtest.Run(t, "prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock", ibinfo, "--check"),
			`memlock: .* 64 KiB => .*ulimit -l`)
		cmdtest.Run(t, "prlimit", "--memlock=65536", ibinfo, "--check").Succeeds() // with CAP_IPC_LOCK
	})
	t.Run("an adapter's port", func(t *testing.T) {
		rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
		fix := "run ip link set eth1 up"
		if rdmatest.On(rdmatest.MLX5) {
			fix = "check the cable"
		}
		down := downDevice(t)
		wantFindings(t, check(t), `port: `+down+` port 1 is down .*=> `+fix)
		cmdtest.Run(t, ibinfo, "--check", "-d", end.Device).Succeeds()
	})
	t.Run("an adapter's GID", func(t *testing.T) {
		rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
		cmdtest.RemoveAddresses(t, end)
		if rdmatest.On(rdmatest.MLX5) { // InfiniBand works without IP.
			check(t).Succeeds()
		} else {
			wantFindings(t, check(t), `gid: `+end.Device+` port 1 has no routable GID => .*ip addr add .* dev `+end.Link)
		}
	})
	t.Run("port and GID", func(t *testing.T) {
		rdmatest.NeedSoftRoCE(t)
		link := cmdtest.AddDevice(t, "rxe9")
		wantFindings(t, check(t), `port: rxe9 port 1 is down .*=> run ip link set rxe9-link up`)
		cmdtest.Run(t, ibinfo, "--check", "-d", "rxe0").Succeeds()
		cmdtest.Activate(t, "rxe9", link)
		wantFindings(t, check(t), `gid: rxe9 port 1 has no routable GID => .*ip addr add .* dev rxe9-link`)
	})
	t.Run("provider", func(t *testing.T) {
		rdmatest.LoadModule(t, "fakeib")
		r := cmdtest.Run(t, ibinfo, "--check", "--json")
		r.Fails(1, "found 1 problem")
		found := decode[[]object](t, []byte(r.Stdout))
		if len(found) != 1 || found[0].text("check") != "provider" || !strings.Contains(found[0].text("problem"), "fakeib0") || found[0].text("fix") == "" {
			t.Error(r)
		}
	})
	t.Run("modules", func(t *testing.T) {
		rdmatest.NeedSoftRoCE(t) // It takes every device away.
		cmdtest.RemoveDevice(t)
		wantFindings(t, check(t), `device: there is no RDMA device => .*rdma link add`)
		cmdtest.Run(t, ibinfo).Fails(1, "no RDMA device", "rdma link add")
		cmdtest.Run(t, ibinfo, "--json", "-d", "rxe0").Fails(1, "no RDMA device", "rdma link add")
		if devices := ibinfoJSON(t); devices == nil || len(devices) > 0 {
			t.Errorf("want an empty array, not %v", devices)
		}
		wantNoRDMA(t)
		cmdtest.Unload(t, "ib_uverbs")
		wantNoRDMA(t)
		wantFindings(t, check(t), `modules: ib_uverbs .*=> run modprobe ib_uverbs`, `modules: rdma_ucm .*=> run modprobe rdma_ucm`, `device: `)
		cmdtest.Unload(t, "ib_core")
		wantNoRDMA(t)
		wantFindings(t, check(t), `modules: the kernel has no RDMA .*=> run modprobe`)
		cmdtest.Run(t, ibinfo).Fails(1, "no RDMA support", "modprobe")
	})
	if out := cmdtest.RunAsNobody(t, ibinfo, "--check").Succeeds(); !strings.HasPrefix(out, "Nothing") {
		t.Errorf("with all restored, --check says %q", out)
	}
}

// No port in a guest is without its subnet manager.
func TestAdviceForPortWithNoSubnetManager(t *testing.T) {
	found := checkPort(&uverbs.PortInfo{Device: "mlx5_0", Number: 1, LinkLayer: uverbs.InfiniBand, State: uverbs.PortInit})
	if len(found) != 1 || !strings.Contains(found[0].Fix, "subnet manager") {
		t.Errorf("got %v", found)
	}
}
