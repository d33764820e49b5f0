//go:build linux

// Adapters times the mlx5 and EFA providers beside the newest packaged libmlx5 and libefa, on the fake kernel.
//
//	adapters [-run REGEXP] [-layouts N] [-passes N] [-dir DIR] [-v] [-cpuprofile FILE]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime/pprof"
	"slices"
	"text/tabwriter"

	"github.com/goverbs/goverbs/integration/internal/rdmacore"
	"github.com/goverbs/goverbs/integration/internal/stats"
	"github.com/goverbs/goverbs/integration/internal/vendors"
)

func main() {
	pattern := flag.String("run", "", "time only the rows whose names match this `regexp`")
	timing := vendors.Timing{SingleThreaded: true}
	flag.IntVar(&timing.Layouts, "layouts", 5, "how many copies of each side to time, each at other addresses")
	flag.IntVar(&timing.Passes, "passes", 60, "how many turns each copy has at each row")
	dir := flag.String("dir", "", "build the C program in this `directory`, and keep it for the next run")
	verbose := flag.Bool("v", false, "print each layout's times")
	profile := flag.String("cpuprofile", "", "write a profile of goverbs's side to this `file`")
	flag.Parse()
	if err := run(context.Background(), timing, *pattern, *dir, *profile, *verbose); err != nil {
		fmt.Fprintln(os.Stderr, "adapters:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, timing vendors.Timing, pattern, dir, profile string, verbose bool) error {
	chosen, err := regexp.Compile(pattern)
	if err != nil {
		return err
	}
	if timing.Layouts < 1 || timing.Passes < 1 || flag.NArg() > 0 {
		return errors.New("want at least one layout and one pass, and no operands")
	}
	if dir == "" {
		if dir, err = os.MkdirTemp("", "adapters"); err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
	} else if dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	prefix, err := rdmacore.Prefix(ctx)
	if err != nil {
		return err
	}
	if timing.Library, err = vendors.Build(ctx, dir); err != nil {
		return err
	}
	if timing.Library, err = timing.Library.At(prefix); err != nil {
		return err
	}
	if profile != "" {
		file, err := os.Create(profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintf(table, "ns\tgoverbs\t%s\tby\tsingle-threaded\tratio\tspread\n", timing.Library) // Flush reports a failure.
	for _, timing.Model = range vendors.Models {
		rows := slices.DeleteFunc(vendors.Rows(timing.Model), func(r vendors.Row) bool { return !chosen.MatchString(r.Name) })
		if len(rows) == 0 {
			continue
		}
		results, err := timing.Run(ctx, rows)
		if err != nil {
			return err
		}
		for i, r := range results {
			ours, c := stats.Median(r.Ours), stats.Median(r.C)
			_, _ = fmt.Fprintf(table, "%s\t%.2f\t%.2f\t%s\t%.2f\t%.3f\t%.1f%%\n", rows[i].Name, ours, c, r.Call, stats.Median(r.SingleThreaded), ours/c, 100*stats.RatioSpread(r.Ours, r.C))
			if verbose {
				fmt.Fprintf(os.Stderr, "%s\n  goverbs %.1f\n  C       %.1f\n", rows[i].Name, r.Ours, r.C)
			}
		}
	}
	return table.Flush()
}
