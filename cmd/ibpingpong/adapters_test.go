//go:build linux

package main

import (
	"io"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/fakedev"
	"github.com/goverbs/goverbs/internal/provider/efa/efatest"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

func wantRefusal(t *testing.T, args, want string) {
	t.Helper()
	if err := run(t.Context(), strings.Fields("--loopback "+args), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want %q", args, err, want)
	}
}

func TestTimestampsOnMLX5(t *testing.T) {
	mlx5test.Install(t, "mlx5_9", fakedev.MLX5{})
	for _, args := range []string{"", "-e -s 64 --lockstep", "--transport uc", "-e --transport ud", "--srq -q 3"} {
		r := decodeReport(t, loopback(t, "-d mlx5_9 -t --json -n 300 "+args))
		if v := r.Intervals; v == nil || v.Samples != 299 || v.ClockHz != 156_250_000 || v.Max == 0 || float64(v.Min) > v.Mean || v.Mean > float64(v.Max) {
			t.Errorf("%s: got %+v", args, v)
		}
	}
	lines := regexp.MustCompile(`usec/iter\nMax receive completion clock cycles = \d+\nMin receive completion clock cycles = \d+\n` +
		`Average receive completion clock cycles = \d+\.\d{6}\n$`)
	if out := loopback(t, "-d mlx5_9 -t -n 3"); !lines.MatchString(out) {
		t.Errorf("want ibv_rc_pingpong's lines in:\n%s", out)
	}
}

func TestEFA(t *testing.T) {
	for name, model := range map[string]fakedev.EFA{"newest": efatest.Full, "with no events": {}} {
		t.Run(name, func(t *testing.T) {
			adapter := efatest.New(model, 1)
			defer adapter.Install("efa_9")()
			for args, transport := range map[string]string{
				"srd": "SRD", "srd -e -s 32 -r 1": "SRD", "srd -s 8928 --lockstep": "SRD", "ud -e": "UD",
			} {
				r := decodeReport(t, loopback(t, "-d efa_9 --json -n 200 --transport "+args))
				if r.Transport != transport || r.Latency.Samples != 200 || r.Inline != (r.Size <= 32) {
					t.Errorf("%s: got %+v", args, r)
				}
			}
			wantRefusal(t, "-d efa_9", "no RC QPs; use --transport ud or srd")
			wantRefusal(t, "-d efa_9 --transport srd -s 8929", "use -s 8928 or less")
			wantRefusal(t, "-d efa_9 --transport srd -t", "leave out -t")
			if err := adapter.Check(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestSoftIWARP(t *testing.T) {
	end := rdmatest.NeedSIW(t)
	for _, args := range []string{"-e -s 64 -r 1", "-e -s 100000 -n 20", "-e --srq -q 3 -r 3", "--lockstep -n 10"} {
		if r := decodeReport(t, loopback(t, "-R --json -n 100 -d "+end.Device+" "+args)); r.Device != end.Device || r.Remote[0].GID != end.Addr {
			t.Errorf("%s: got %+v", args, r)
		}
	}
	wantRefusal(t, "-d "+end.Device, "add -R at both ends")

	// With no -d, the address leads both ends past rxe0.
	us := ours(t).with("--json -ec -n 20")
	server, client := pair(t, us, us, end.Addr.String(), "-R")
	for _, out := range []string{server, client} {
		if r := decodeReport(t, out); r.Device != end.Device {
			t.Errorf("the %s used %s", r.Role, r.Device)
		}
	}
	us.run(t, end.Addr.String()).Fails(1, "iWARP", "add -R")
}

// The kernel destroys a killed process's objects newest first. A QP that outlived its memory would
// refuse the peer's next message, which would not look like a peer that has gone.
func TestMemoryIsOlderThanTheQPs(t *testing.T) {
	k := fakedev.New(fakedev.MLX5{})
	defer k.Install("mlx5_9")()
	qps := 0
	k.Called = func(c fakedev.Call) {
		if c.Name != "create QP" {
			return
		}
		if qps++; len(k.Regions) != 2 {
			t.Errorf("QP %d was made with %d of the 2 regions registered", qps, len(k.Regions))
		}
	}
	o, err := parseOptions(strings.Fields("-d mlx5_9 --srq -q 3 --inline 0"), io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	s, err := openSide(o, netip.Addr{})
	if err != nil {
		t.Fatal(err)
	}
	if err := s.Close(); err != nil || qps != 3 {
		t.Errorf("made %d QPs, want 3; Close gave %v", qps, err)
	}
}
