package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
)

// A row is one measure on one kernel.
type row struct {
	measure
	kernel string
	samples
}

func printTable(w io.Writer, rows []row) error {
	lines := []string{"measure\tkernel\tunit\tgoverbs\tspread\tpeer\tspread\tcgo\tratio\tgoal"}
	for _, r := range rows {
		ratio, cgo := median(r.Ours)/median(r.Peer), "-"
		if median(r.Ours) == median(r.Peer) { // Counts can both be zero.
			ratio = 1
		}
		if len(r.Cgo) > 0 {
			cgo = fmt.Sprintf("%.2f", median(r.Cgo))
		}
		lines = append(lines, fmt.Sprintf("%s\t%s\t%s\t%.2f\t%.1f%%\t%.2f\t%.1f%%\t%s\t%.3f\t%s", r.name, r.kernel, r.unit,
			median(r.Ours), 100*spread(r.Ours), median(r.Peer), 100*spread(r.Peer), cgo, ratio, r.verdict(ratio)))
	}
	lines = append(lines, "", "Figures are medians. Times with a kernel count 1 ns for each instruction, and the rest are true time. The spread is the range over the median.")
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(table, strings.Join(lines, "\n")); err != nil {
		return err
	}
	return table.Flush()
}

func (r row) verdict(ratio float64) string {
	if r.goal == 0 || r.goalKernel != "" && r.goalKernel != r.kernel {
		return "-"
	}
	bound, met := "at most", ratio <= r.goal
	if r.moreIsBetter {
		bound, met = "at least", ratio >= r.goal
	}
	if met {
		return fmt.Sprintf("%s %.2f: met", bound, r.goal)
	}
	return fmt.Sprintf("%s %.2f: MISSED", bound, r.goal)
}

func median(figures []float64) float64 {
	sorted := slices.Sorted(slices.Values(figures))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func spread(figures []float64) float64 {
	if width := slices.Max(figures) - slices.Min(figures); width != 0 {
		return width / median(figures)
	}
	return 0
}
