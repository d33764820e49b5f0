package main

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// No privilege is needed, and a device that cannot be tested does not fail the rest.
func TestSelfTest(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	ibinfo := rdmatest.Command(t, "ibinfo")
	down := downDevice(t)
	if rdmatest.On(rdmatest.SoftRoCE) {
		rdmatest.LoadModule(t, "fakeib")
	}
	report := cmdtest.RunAsNobody(t, ibinfo, "--selftest", "--timeout", "1m").Succeeds()
	wantRows(t, report, "RC send|pass|1 to 65537 bytes", "RC rdma_cm|pass", "SRD QPs|not offered")
	if !strings.Contains(report, "not tested  it is down") || !strings.Contains(report, " passed, 0 failed, ") {
		t.Error(report)
	}
	if rdmatest.On(rdmatest.SoftRoCE) {
		wantRows(t, report, "UD inline data|pass|every size up to 512 bytes",
			"port 1|pass|Ethernet, 2.5 Gb/s, MTU 4096, GID index 1 (192.0.2.1, RoCE v2)", "port 1|not tested|it is down (disabled)")
		if !strings.Contains(report, "no provider") {
			t.Error(report)
		}
	}

	r := cmdtest.Run(t, ibinfo, "--selftest", "--json", "--timeout", "1m", "-d", down)
	r.Fails(1, "nothing could be tested")
	var types []string
	for line := range strings.Lines(r.Stdout) {
		types = append(types, decode[object](t, []byte(line)).text("type"))
	}
	if got := strings.Join(types, " "); got != "system device check check summary" {
		t.Errorf("the records are %s", got)
	}

	r = cmdtest.Run(t, ibinfo, "--selftest", "--timeout", "1m", "-d", "absent0")
	if r.Fails(1, "1 of 1 checks failed"); !strings.Contains(r.Stdout, "no such RDMA device") {
		t.Error(r)
	}
	cmdtest.Run(t, ibinfo, "--selftest", "--check").Fails(2, "leave out --check")
	cmdtest.Run(t, ibinfo, "--timeout", "1s").Fails(2, "add --selftest")
}

func TestSelfTestOnEFA(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.EFA)
	report := cmdtest.RunAsNobody(t, rdmatest.Command(t, "ibinfo"), "--selftest", "--timeout", "1m", "-d", end.Device).Succeeds()
	wantRows(t, report, "RC QPs|not offered", "SRD send|pass|1 to 8928 bytes", "UD inline data|pass|every size up to 32 bytes")
}
