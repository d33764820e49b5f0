package main

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

func TestSelfTest(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	ibinfo := rdmatest.Command(t, "ibinfo")
	rdmatest.LoadModule(t, "fakeib")
	cmdtest.AddDevice(t, "rxe9")

	// A device that cannot be tested does not fail the rest, and no privilege is needed.
	report := cmdtest.RunAsNobody(t, ibinfo, "--selftest", "--timeout", "1m").Succeeds()
	wantRows(t, report, "RC send|pass|1 to 65537 bytes", "UD inline data|pass|every size up to 512 bytes", "SRD QPs|not offered",
		"port 1|pass|Ethernet, 2.5 Gb/s, MTU 4096, GID index 1 (192.0.2.1, RoCE v2)", "port 1|not tested|it is down (disabled)")
	if !strings.Contains(report, "no provider") || !strings.Contains(report, " passed, 0 failed, ") {
		t.Error(report)
	}

	r := cmdtest.Run(t, ibinfo, "--selftest", "--json", "--timeout", "1m", "-d", "rxe9")
	r.Fails(1, "nothing could be tested")
	var types []string
	for line := range strings.Lines(r.Stdout) {
		types = append(types, decode[object](t, []byte(line)).text("type"))
	}
	if got := strings.Join(types, " "); got != "system device check check summary" {
		t.Errorf("the records are %s", got)
	}

	r = cmdtest.Run(t, ibinfo, "--selftest", "--timeout", "1m", "-d", "mlx5_0")
	if r.Fails(1, "1 of 1 checks failed"); !strings.Contains(r.Stdout, "no such RDMA device") {
		t.Error(r)
	}
	cmdtest.Run(t, ibinfo, "--selftest", "--check").Fails(2, "leave out --check")
	cmdtest.Run(t, ibinfo, "--timeout", "1s").Fails(2, "add --selftest")
}
