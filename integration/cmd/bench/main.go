// Bench measures goverbs beside rdma-core's programs. Each kernel is booted once, on a clock that
// counts instructions, and in that boot the programs of each measure take turns.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
)

func main() {
	kernels := flag.String("kernel", "6.12,6.1", "comma-separated kernel series or paths")
	pattern := flag.String("run", "", "take only the measures whose names match this `regexp`")
	rounds := flag.Int("rounds", 3, "how often each program runs")
	inside := flag.Bool("inside", false, "take the samples here and print them as JSON, as the guest does")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	chosen, err := choose(*pattern)
	switch {
	case err != nil:
	case *rounds < 1 || flag.NArg() > 0:
		err = errors.New("want at least one round, and no operands")
	case *inside:
		err = printSamples(ctx, only(chosen, false), *rounds)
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

// only returns the native measures, or the others.
func only(chosen []measure, native bool) []measure {
	return slices.DeleteFunc(slices.Clone(chosen), func(m measure) bool { return m.native != native })
}

// compare runs this program in a guest for each kernel, takes the native measures, and prints the table.
func compare(ctx context.Context, chosen []measure, kernels []string, pattern string, rounds int) error {
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := build(ctx, dir, chosen); err != nil {
		return err
	}
	var rows []row
	if len(only(chosen, false)) == 0 {
		kernels = nil
	}
	for _, name := range kernels {
		kernel, err := guest.FindKernel(ctx, name)
		if err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "Measuring on %s\n", kernel.Release())
		all, err := sampleInGuest(ctx, kernel, dir, []string{"-run", pattern, "-rounds", strconv.Itoa(rounds)})
		if err != nil {
			return fmt.Errorf("on %s: %w", name, err)
		}
		for _, m := range only(chosen, false) {
			rows = append(rows, row{m, name, all[m.name]})
		}
	}
	for _, m := range only(chosen, true) {
		s, err := m.sample(ctx, dir, rounds)
		if err != nil {
			return err
		}
		rows = append(rows, row{m, "none", s})
	}
	return printTable(os.Stdout, rows)
}

func sampleInGuest(ctx context.Context, kernel *guest.Kernel, dir string, args []string) (all map[string]samples, err error) {
	var stdout bytes.Buffer
	config := guest.Config{Kernel: kernel, CountInstructions: true, Timeout: time.Hour, Dir: dir, Stdout: &stdout, Stderr: os.Stderr}
	status, err := guest.Run(ctx, config, filepath.Join(dir, "bench"), append([]string{"-inside"}, args...)...)
	if err != nil {
		return nil, err
	}
	if status != 0 {
		return nil, fmt.Errorf("the guest's run ended with status %d", status)
	}
	err = json.Unmarshal(stdout.Bytes(), &all)
	return all, err
}
