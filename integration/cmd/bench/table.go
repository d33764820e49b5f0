package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/goverbs/goverbs/integration/internal/rdmacore"
)

// A row is one measure on one kernel.
type row struct {
	measure
	kernel string
	samples
}

func printTable(w io.Writer, rows []row) error {
	lines := []string{"measure\tkernel\tunit\tgoverbs\tspread\tpeer\tspread\tratio\tspread\talso"}
	for _, r := range rows {
		ratio, also := median(r.Ours)/median(r.Peer), "-"
		if median(r.Ours) == median(r.Peer) { // Counts can both be zero.
			ratio = 1
		}
		if len(r.Also) > 0 {
			also = fmt.Sprintf("%s: %.2f", r.alsoName, median(r.Also))
		}
		lines = append(lines, fmt.Sprintf("%s\t%s\t%s\t%.2f\t%.1f%%\t%.2f\t%.1f%%\t%.3f\t%s\t%s", r.name, r.kernel, r.unit,
			median(r.Ours), 100*spread(r.Ours), median(r.Peer), 100*spread(r.Peer), ratio, ratioSpread(r.samples), also))
	}
	lines = append(lines, "", "The peer is rdma-core "+rdmacore.Version+". ib_write_bw is the system's perftest, on those libraries.",
		"Figures are medians. Times with a kernel count 1 ns for each instruction, and the rest are true time. The spread is the range over the median.")
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(table, strings.Join(lines, "\n")); err != nil {
		return err
	}
	return table.Flush()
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

// ratioSpread is the spread of the rounds' own ratios, which a change in the machine's speed affects less than the times.
func ratioSpread(s samples) string {
	if len(s.Ours) < 2 || len(s.Ours) != len(s.Peer) {
		return "-"
	}
	ratios := make([]float64, len(s.Ours))
	for i := range ratios {
		ratios[i] = s.Ours[i] / s.Peer[i]
	}
	return fmt.Sprintf("%.1f%%", 100*spread(ratios))
}
