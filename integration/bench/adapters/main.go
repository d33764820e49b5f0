//go:build linux

// Adapters times the mlx5 or EFA provider, or the vendor's C library, on the fake kernel.
//
//	adapters [-c] [-cpuprofile FILE] mlx5|efa MEASURE
//
// With -c it builds the C program under the working folder, unless it is there already.
package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"

	"github.com/goverbs/goverbs/integration/internal/vendors"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

var models = map[string]fakedev.Model{"mlx5": fakedev.MLX5{}, "efa": fakedev.EFA{Read: true, Events: true}}

func post(t vendors.Times) float64 { return t.Post }
func poll(t vendors.Times) float64 { return t.Poll }

var measures = map[string]struct {
	work   vendors.Work
	batch  int
	figure func(vendors.Times) float64
}{
	"post-send":       {vendors.Send, 1, post},
	"post-inline":     {vendors.SendInline, 1, post},
	"post-send-batch": {vendors.Send, 16, post},
	"post-recv":       {vendors.Recv, 1, post},
	"post-recv-batch": {vendors.Recv, 16, post},
	"poll-send":       {vendors.Send, 16, poll},
	"poll-recv":       {vendors.Recv, 16, poll},
	"poll-empty":      {vendors.Recv, 16, func(t vendors.Times) float64 { return t.PollEmpty }},
}

func main() {
	inC := flag.Bool("c", false, "time the C library")
	laps := flag.Int("laps", 4000, "how many laps of 256 requests to take the median of")
	profile := flag.String("cpuprofile", "", "write a profile to this `file`")
	flag.Parse()
	model, m := models[flag.Arg(0)], measures[flag.Arg(1)]
	if model == nil || m.figure == nil || flag.NArg() != 2 {
		fmt.Fprintf(os.Stderr, "adapters: want mlx5 or efa, and one of %v\n", slices.Sorted(maps.Keys(measures)))
		os.Exit(2)
	}
	times, err := take(vendors.Timing{Model: model, Work: m.work, Batch: m.batch, Laps: *laps}, *inC, *profile)
	if err != nil {
		fmt.Fprintln(os.Stderr, "adapters:", err)
		os.Exit(1)
	}
	fmt.Printf("figure %f\n", m.figure(times))
}

func take(timing vendors.Timing, inC bool, profile string) (vendors.Times, error) {
	if inC {
		dir, err := filepath.Abs("vendors-peer")
		if err != nil {
			return vendors.Times{}, err
		}
		library, err := vendors.Build(context.Background(), dir)
		if err != nil {
			return vendors.Times{}, err
		}
		return timing.Theirs(context.Background(), library)
	}
	if profile != "" {
		file, err := os.Create(profile)
		if err != nil {
			return vendors.Times{}, err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return vendors.Times{}, err
		}
		defer pprof.StopCPUProfile()
	}
	return timing.Ours()
}
