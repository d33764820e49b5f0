package rdmatest

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// Wire adds rxea (198.51.100.1, link wa) and rxeb (198.51.100.2, link wb) on
// the two ends of a veth pair with MTU 4200, and removes them at clean-up. It
// returns once both ports are active and have a GID for their address.
//
// Traffic from a device to itself never reaches a link. Traffic between these
// two does, so netem and packet capture apply to it. An rdma_cm client must
// bind its source address.
func Wire(t testing.TB) (a, b End) {
	t.Helper()
	NeedSoftRoCE(t)
	a = End{Device: "rxea", Link: "wa", Addr: netip.MustParseAddr("198.51.100.1")}
	b = End{Device: "rxeb", Link: "wb", Addr: netip.MustParseAddr("198.51.100.2")}

	// Both addresses are local, so the local table must yield to the rules
	// that send each one's traffic over the link.
	setup := []string{
		"link add wa mtu 4200 type veth peer name wb mtu 4200",
		"rule add pref 100 lookup local",
		"rule del pref 0",
	}
	undo := []string{"rule add pref 0 lookup local protocol kernel", "rule del pref 100"}
	for i, ends := range [][2]End{{a, b}, {b, a}} {
		own, peer, table := ends[0], ends[1], 101+i
		setup = append(setup,
			fmt.Sprintf("addr add %s/24 dev %s", own.Addr, own.Link),
			fmt.Sprintf("link set %s up", own.Link),
			fmt.Sprintf("rule add pref 10 iif %s lookup local", own.Link),
			fmt.Sprintf("rule add pref 20 from %s to %s lookup %d", own.Addr, peer.Addr, table),
			fmt.Sprintf("route add %s dev %s table %d", peer.Addr, own.Link, table))
		undo = append(undo, "rule del pref 10", "rule del pref 20")
	}
	batch(t, "ip", setup)
	t.Cleanup(func() {
		// The test may have deleted a device or the link itself.
		for _, end := range []End{a, b} {
			if _, err := os.Stat("/sys/class/infiniband/" + end.Device); err == nil {
				out, err := exec.Command("rdma", "link", "delete", end.Device).CombinedOutput()
				if err != nil && !eventually(func() bool { return read("/sys/class/infiniband", end.Device, "node_type") == "" }) {
					t.Errorf("deleting %s: %v\n%s", end.Device, err, out)
				}
			}
		}
		if _, err := os.Stat("/sys/class/net/wa"); err == nil {
			undo = append(undo, "link del wa")
		}
		batch(t, "ip", undo)
	})

	for _, end := range []End{a, b} {
		if err := os.WriteFile("/proc/sys/net/ipv4/conf/"+end.Link+"/accept_local", []byte("1"), 0); err != nil {
			t.Fatal(err)
		}
	}
	batch(t, "rdma", []string{"link add rxea type rxe netdev wa", "link add rxeb type rxe netdev wb"})
	for _, end := range []End{a, b} {
		if !eventually(end.ready) {
			t.Fatalf("%s did not become active with a GID for %s", end.Device, end.Addr)
		}
	}
	return a, b
}

func (e End) ready() bool {
	port := "/sys/class/infiniband/" + e.Device + "/ports/1"
	if !strings.HasSuffix(read(port, "state"), "ACTIVE") {
		return false
	}
	for i := range 8 {
		if gid, err := netip.ParseAddr(read(port, "gids", fmt.Sprint(i))); err == nil && gid.Unmap() == e.Addr {
			return true
		}
	}
	return false
}

// read returns a sysfs attribute, or nothing if it cannot be read.
func read(path ...string) string {
	text, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(text))
}

func eventually(done func() bool) bool {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if done() {
			return true
		}
	}
	return false
}

// batch runs iproute2 commands in one process, which is slow to start under
// emulation.
func batch(t testing.TB, program string, commands []string) {
	t.Helper()
	script := strings.Join(commands, "\n") + "\n"
	cmd := exec.Command(program, "-b", "-")
	cmd.Stdin = strings.NewReader(script)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s\nin:\n%s", program, err, out, script)
	}
}
