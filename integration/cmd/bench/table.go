package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/goverbs/goverbs/integration/internal/rdmacore"
	"github.com/goverbs/goverbs/integration/internal/stats"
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
		ratio, also := stats.Median(r.Ours)/stats.Median(r.Peer), "-"
		if stats.Median(r.Ours) == stats.Median(r.Peer) { // Counts can both be zero.
			ratio = 1
		}
		if len(r.Also) > 0 {
			also = fmt.Sprintf("%s: %.2f", r.alsoName, stats.Median(r.Also))
		}
		lines = append(lines, fmt.Sprintf("%s\t%s\t%s\t%.2f\t%.1f%%\t%.2f\t%.1f%%\t%.3f\t%s\t%s", r.name, r.kernel, r.unit,
			stats.Median(r.Ours), 100*stats.Spread(r.Ours), stats.Median(r.Peer), 100*stats.Spread(r.Peer), ratio, ratioSpread(r.samples), also))
	}
	lines = append(lines, "", "The peer is rdma-core "+rdmacore.Version+". ib_write_bw is the system's perftest, on those libraries.",
		"Figures are medians. Times with a kernel count 1 ns for each instruction, and the rest are true time. The spread is the range over the median.")
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(table, strings.Join(lines, "\n")); err != nil {
		return err
	}
	return table.Flush()
}

// ratioSpread is the spread of the rounds' own ratios, which a change in the machine's speed affects less than the times.
func ratioSpread(s samples) string {
	if len(s.Ours) < 2 || len(s.Ours) != len(s.Peer) {
		return "-"
	}
	return fmt.Sprintf("%.1f%%", 100*stats.RatioSpread(s.Ours, s.Peer))
}
