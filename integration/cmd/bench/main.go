// Bench measures goverbs beside the newest packaged rdma-core. Each kernel is booted once with each
// device, on a clock that counts instructions, and in that boot the programs of each measure take turns.
package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/integration/internal/rdmacore"
)

func main() {
	kernels := flag.String("kernel", "6.12,6.1", "comma-separated kernel series or paths; adapters run on the first")
	pattern := flag.String("run", "", "take only the measures whose names match this `regexp`")
	rounds := flag.Int("rounds", 3, "how often each program runs")
	inside := flag.Bool("inside", false, "take the samples here and print them as JSON, as the guest does")
	adapter := flag.String("adapter", "", "with -inside, the guest's adapter")
	prefix := flag.String("prefix", "", "with -inside, where rdma-core is")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	chosen, err := choose(*pattern)
	switch {
	case err != nil:
	case *rounds < 1 || flag.NArg() > 0:
		err = errors.New("want at least one round, and no operands")
	case *inside:
		err = printSamples(ctx, on(chosen, guest.Adapter(*adapter)), *prefix, *rounds)
	default:
		err = compare(ctx, chosen, strings.Split(*kernels, ","), *pattern, *rounds)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func choose(pattern string) ([]measure, error) {
	re, err := regexp.Compile(pattern)
	if err != nil {
		return nil, err
	}
	chosen := slices.DeleteFunc(slices.Clone(measures), func(m measure) bool { return !re.MatchString(m.name) })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no measure matches %q", pattern)
	}
	return chosen, nil
}

// on returns the measures for a guest with this adapter, or with none.
func on(chosen []measure, adapter guest.Adapter) []measure {
	return slices.DeleteFunc(slices.Clone(chosen), func(m measure) bool { return m.native || m.adapter != adapter })
}

// compare runs this program in a guest for each kernel and device, takes the native measures, and prints the table.
func compare(ctx context.Context, chosen []measure, kernels []string, pattern string, rounds int) error {
	prefix, err := rdmacore.Prefix(ctx)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := build(ctx, dir, prefix, chosen); err != nil {
		return err
	}
	rows, err := sampleInGuests(ctx, chosen, kernels, dir, []string{"-prefix", prefix, "-run", pattern, "-rounds", strconv.Itoa(rounds)})
	if err != nil {
		return err
	}
	native := slices.DeleteFunc(chosen, func(m measure) bool { return !m.native })
	all, err := sampleAll(ctx, native, dir, prefix, rounds)
	if err != nil {
		return errors.Join(err, printTable(os.Stdout, rows))
	}
	for _, m := range native {
		rows = append(rows, row{m, "none", all[m.name]})
	}
	return printTable(os.Stdout, rows)
}

// sampleInGuests runs a guest on each CPU at once, which does not disturb their counting clocks.
func sampleInGuests(ctx context.Context, chosen []measure, kernels []string, dir string, args []string) ([]row, error) {
	type boot struct {
		kernel  string
		adapter guest.Adapter
		rows    []row
	}
	var boots []*boot
	for _, kernel := range kernels {
		boots = append(boots, &boot{kernel: kernel})
	}
	// An adapter's data path does not go through the kernel, so one kernel is enough.
	for _, adapter := range []guest.Adapter{guest.MLX5, guest.MLX5RoCE, guest.EFA} {
		boots = append(boots, &boot{kernel: kernels[0], adapter: adapter})
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var running sync.WaitGroup
	cpus := make(chan struct{}, runtime.NumCPU())
	for _, b := range boots {
		here := on(chosen, b.adapter)
		if len(here) == 0 {
			continue
		}
		cpus <- struct{}{}
		running.Go(func() {
			defer func() { <-cpus }()
			all, err := sampleInGuest(ctx, b.kernel, b.adapter, dir, args)
			if err != nil {
				fail(fmt.Errorf("on %s: %w", b.kernel, err))
			}
			for _, m := range here {
				b.rows = append(b.rows, row{m, b.kernel, all[m.name]})
			}
		})
	}
	running.Wait()
	var rows []row
	for _, b := range boots {
		rows = append(rows, b.rows...)
	}
	return rows, context.Cause(ctx)
}

func sampleInGuest(ctx context.Context, kernelName string, adapter guest.Adapter, dir string, args []string) (all map[string]samples, err error) {
	kernel, err := guest.FindKernel(ctx, kernelName)
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(os.Stderr, "Measuring %s on %s\n", cmp.Or(adapter, "Soft-RoCE"), kernel.Release())
	var stdout bytes.Buffer
	config := guest.Config{Kernel: kernel, CountInstructions: true, Timeout: time.Hour, Dir: dir, Stdout: &stdout, Stderr: os.Stderr}
	if adapter != "" {
		config.Adapters = []guest.Adapter{adapter}
	}
	status, err := guest.Run(ctx, config, filepath.Join(dir, "bench"), append([]string{"-inside", "-adapter", string(adapter)}, args...)...)
	if err != nil {
		return nil, err
	}
	if status != 0 {
		return nil, fmt.Errorf("the guest's run ended with status %d", status)
	}
	err = json.Unmarshal(stdout.Bytes(), &all)
	return all, err
}
