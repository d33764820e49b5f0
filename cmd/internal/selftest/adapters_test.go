package selftest

import (
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestSoftIWARP(t *testing.T) {
	rdmatest.Slow(t)
	wantAll(t, rdmatest.NeedSIW(t).Device, 17, map[outcome][]string{notOffered: {
		"UC QPs", "UD QPs", "SRD QPs", "RC send with immediate", "RC write with immediate", "RC compare-and-swap", "RC fetch-and-add",
		"RC atomic write", "RC flush", "RC persistent flush", "RC bind", "RC local invalidate", "RC send with invalidate",
		"RC timestamps", "RC resize CQ", "RC zero-based region", "RC reregister",
	}})
}

func TestMLX5(t *testing.T) {
	rdmatest.Slow(t)
	end, passes := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE), 51
	if rdmatest.On(rdmatest.MLX5) {
		passes += 3 // the routing header, on each transport
	}
	wantAll(t, end.Device, passes, map[outcome][]string{
		notOffered: {"SRD QPs", "RC atomic write", "RC flush", "RC persistent flush"},
	})
}

func TestConnectionManagerOnInfiniBand(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	check := func(device string) checkRecord {
		all, err := results(t, Config{Device: device, Timeout: cmdtest.Timeout, only: func(_ uverbs.Transport, name string) bool { return name == "rdma_cm" }})
		if err != nil {
			t.Error(err)
		}
		return all["RC rdma_cm"]
	}
	for _, device := range []string{a.Device, b.Device} {
		if r := check(device); r.Outcome != passed {
			t.Errorf("got %+v", r)
		}
	}
	t.Run("with no address", func(t *testing.T) {
		rdmatest.Slow(t)
		cmdtest.RemoveAddresses(t, a)
		if r := check(a.Device); r.Outcome != notTested || !strings.Contains(r.Detail, "no IP address; load ib_ipoib") {
			t.Errorf("got %+v", r)
		}
	})
}

func TestEFA(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.EFA)
	wantAll(t, end.Device, 20, map[outcome][]string{notOffered: {
		"RC QPs", "UC QPs", "UD unsignalled sends", "SRD unsignalled sends", "UD drain", "SRD drain", "UD reply address",
		"UD SRQ", "UD SRQ limit", "UD solicited events", "UD timestamps", "UD resize CQ", "UD reregister",
	}})
}

func TestDeviceThatAnswersNothing(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.EFA)
	rdmatest.Control(t, end).Hold()
	all, err := results(t, Config{Device: end.Device, Timeout: time.Second})
	if err == nil {
		t.Error("the run passed")
	}
	// Two checks wait in full, and the rest are hurried.
	for name, wait := range map[string]string{"UD send": "in 1s", "UD send with immediate": "in 1s", "SRD send": "in 100ms", "SRD read": "in 100ms"} {
		if r := all[name]; r.Outcome != failed || !strings.Contains(r.Detail, "got no completion") || !strings.Contains(r.Detail, wait) {
			t.Errorf("%s: got %+v, want no completion %s", name, r, wait)
		}
	}
}
