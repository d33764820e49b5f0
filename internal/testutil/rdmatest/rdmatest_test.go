package rdmatest_test

import (
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestInSeries(t *testing.T) {
	for release, want := range map[string]bool{"6.1.0-9-amd64": true, "6.1-rc2": true, "6.1": true, "6.12.1": false, "16.1.0": false} {
		if got := rdmatest.InSeries(release, "6.1"); got != want {
			t.Errorf("InSeries(%q, 6.1) = %v", release, got)
		}
	}
}

func TestNeedKernel(t *testing.T) {
	for _, series := range []string{"6.12", "6.1"} {
		t.Run(series, func(t *testing.T) {
			rdmatest.NeedKernel(t, series)
			if got := rdmatest.Run(t, "uname", "-r"); !strings.HasPrefix(got, series+".") {
				t.Errorf("running on %s", got)
			}
		})
	}
}

func TestWireCarriesTrafficAndIsUndone(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	pingpong := rdmatest.NeedProgram(t, "ibv_rc_pingpong")
	state := func() string {
		return rdmatest.Run(t, "sh", "-c", "ip rule; ls /sys/class/net /sys/class/infiniband")
	}
	before := state()
	t.Run("wired", func(t *testing.T) {
		a, b := rdmatest.Wire(t)
		const rounds = 50
		// The client retries until the server listens.
		script := `"$0" -d $1 -g 1 -e -n $3 & until "$0" -d $2 -g 1 -e -n $3 127.0.0.1; do kill -0 $! || exit; done; wait $!`
		if out, err := exec.Command("sh", "-c", script, pingpong, a.Device, b.Device, strconv.Itoa(rounds)).CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		sent := rdmatest.Run(t, "cat", "/sys/class/net/"+a.Link+"/statistics/tx_packets")
		if n, err := strconv.Atoi(strings.TrimSpace(sent)); err != nil || n < rounds {
			t.Errorf("%s sent %q packets, want at least %d", a.Link, sent, rounds)
		}
	})
	if after := state(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
}
