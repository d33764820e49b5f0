//go:build linux

package selftest

import (
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/fakedev"
	"github.com/goverbs/goverbs/internal/provider/efa/efatest"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

func TestSoftIWARP(t *testing.T) {
	wantAll(t, rdmatest.NeedSIW(t).Device, 17, map[outcome][]string{notOffered: {
		"UC QPs", "UD QPs", "SRD QPs", "RC send with immediate", "RC write with immediate", "RC compare-and-swap", "RC fetch-and-add",
		"RC atomic write", "RC flush", "RC persistent flush", "RC bind", "RC local invalidate", "RC send with invalidate",
		"RC timestamps", "RC resize CQ", "RC zero-based region", "RC reregister",
	}})
}

func TestMLX5(t *testing.T) {
	for name, c := range map[string]struct {
		model  fakedev.MLX5
		passes int
	}{"InfiniBand": {fakedev.MLX5{}, 52}, "RoCE": {fakedev.MLX5{RoCE: true, NoBlueFlame: true}, 49}} {
		t.Run(name, func(t *testing.T) {
			mlx5test.Install(t, "mlx5_9", c.model)
			wantAll(t, "mlx5_9", c.passes, map[outcome][]string{
				notOffered: {"SRD QPs", "RC atomic write", "RC flush", "RC persistent flush", "RC reregister"},
				notTested:  {"RC rdma_cm"},
			})
		})
	}
}

func installEFA(t *testing.T, model fakedev.EFA) *efatest.Adapter {
	adapter := efatest.New(model, 1)
	t.Cleanup(adapter.Install("efa_9"))
	return adapter
}

func TestEFA(t *testing.T) {
	for name, c := range map[string]struct {
		model fakedev.EFA
		lacks []string
	}{"newest": {efatest.Full, nil}, "oldest": {fakedev.EFA{}, []string{"SRD read", "SRD write", "SRD write with immediate", "SRD refused access"}}} {
		t.Run(name, func(t *testing.T) {
			adapter := installEFA(t, c.model)
			wantAll(t, "efa_9", 20-len(c.lacks), map[outcome][]string{notOffered: append(c.lacks,
				"RC QPs", "UC QPs", "UD unsignalled sends", "SRD unsignalled sends", "UD drain", "SRD drain", "UD reply address",
				"UD SRQ", "UD SRQ limit", "UD solicited events", "UD timestamps", "UD resize CQ", "UD reregister",
			)})
			if err := adapter.Check(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestDeviceThatAnswersNothing(t *testing.T) {
	installEFA(t, efatest.Full).Hold(true)
	all, err := results(t, Config{Device: "efa_9", Timeout: time.Second})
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
