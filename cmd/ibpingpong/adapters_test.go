package main

import (
	"io"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestTimestampsOnMLX5(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	for _, args := range []string{"", "-e -s 64 --lockstep", "--transport uc", "-e --transport ud", "--srq -q 3"} {
		r := decodeReport(t, loopback(t, "-t --json -n 100 "+args))
		if v := r.Intervals; v == nil || v.Samples != 99 || v.ClockHz != 156_250_000 || v.Max == 0 || float64(v.Min) > v.Mean || v.Mean > float64(v.Max) {
			t.Errorf("%s: got %+v", args, v)
		}
	}
	lines := regexp.MustCompile(`usec/iter\nMax receive completion clock cycles = \d+\nMin receive completion clock cycles = \d+\n` +
		`Average receive completion clock cycles = \d+\.\d{6}\n$`)
	if out := loopback(t, "-t -n 3"); !lines.MatchString(out) {
		t.Errorf("want ibv_rc_pingpong's lines in:\n%s", out)
	}
}

func TestEFA(t *testing.T) {
	end := rdmatest.NeedDevice(t, rdmatest.EFA)
	device := "-d " + end.Device
	for args, transport := range map[string]string{
		"srd": "SRD", "srd -e -s 32 -r 1": "SRD", "srd -s 8928 --lockstep": "SRD", "ud -e": "UD",
	} {
		r := decodeReport(t, loopback(t, device+" --json -n 100 --transport "+args))
		if r.Transport != transport || r.Latency.Samples != 100 || r.Inline != (r.Size <= 32) {
			t.Errorf("%s: got %+v", args, r)
		}
	}
	wantRefusal(t, device, "no RC QPs; use --transport ud or srd")
	wantRefusal(t, device+" --transport srd -s 8929", "use -s 8928 or less")
	wantRefusal(t, device+" --transport srd -t", "leave out -t")
}

func TestSoftIWARP(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedSIW(t)
	for _, args := range []string{"-e -s 64 -r 1", "-e -s 100000 -n 20", "-e --srq -q 3 -r 3", "--lockstep -n 10"} {
		if r := decodeReport(t, loopback(t, "-R --json -n 100 -d "+end.Device+" "+args)); r.Device != end.Device || r.Remote[0].GID != end.Addr {
			t.Errorf("%s: got %+v", args, r)
		}
	}
	wantRefusal(t, "-d "+end.Device, "add -R at both ends")

	// With no -d, the address leads both ends past rxe0.
	server, client := pairHere(t, "-R", "-R "+end.Addr.String())
	wantDevice(t, "-R", end.Device, server, client)
	ours(t).run(t, end.Addr.String()).Fails(1, "iWARP", "add -R")
}

// The kernel destroys a killed process's objects newest first. A QP that outlived its memory would
// refuse the peer's next message, which would not look like a peer that has gone.
func TestMemoryIsOlderThanTheQPs(t *testing.T) {
	rdmatest.NeedRC(t)
	build := func(args string) (*side, error) {
		o, err := parseOptions(strings.Fields("--srq -q 3 "+args), io.Discard)
		Check(t, err)
		s := newSide(o)
		t.Cleanup(func() { Check(t, s.Dev.Close()) })
		return s, s.Open(netip.Addr{})
	}
	// The kernel's own have no pid.
	regions := func() int { return strings.Count(rdmatest.Run(t, "rdma", "resource", "show", "mr"), " pid ") }
	// The first QP is refused, which shows what is made before it.
	if s, err := build("--inline 100000"); err == nil || !strings.Contains(err.Error(), "MaxInline") || len(s.QPs) != 0 || regions() != 2 {
		t.Errorf("got %v, with %d QPs and %d of the 2 regions", err, len(s.QPs), regions())
	}
	if s, err := build("--inline 0"); err != nil || len(s.QPs) != 3 || regions() != 4 {
		t.Errorf("got %v, with %d QPs and %d regions; want 3, and 2 more", err, len(s.QPs), regions())
	}
}
