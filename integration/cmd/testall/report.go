package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
)

// short drops the module's path from the front of a name.
func (d *driver) short(name string) string { return strings.TrimPrefix(name, d.module+"/") }

// report prints the times, the tables asked for, the failures in full and, last, the totals.
func (d *driver) report(v verdict, elapsed time.Duration) {
	type timing struct {
		name    string
		elapsed time.Duration
	}
	var tests []timing
	fmt.Println("\npackages:")
	for _, id := range d.ledger.ids() {
		var times []string
		for where, r := range d.ledger.results[id] {
			times = append(times, fmt.Sprintf("%v %.1fs", where, r.elapsed.Seconds()))
			if _, sub := id.parent(); id.name != "" && !sub && r.elapsed >= time.Second {
				tests = append(tests, timing{fmt.Sprint(d.short(id.String()), " on ", where), r.elapsed})
			}
		}
		if id.name == "" {
			slices.Sort(times)
			fmt.Printf("  %-28s %s\n", d.short(id.pkg), strings.Join(times, ", "))
		}
	}
	if len(tests) > 0 {
		fmt.Println("slowest tests:")
	}
	slices.SortFunc(tests, func(a, b timing) int { return cmp.Compare(b.elapsed, a.elapsed) })
	for _, t := range tests[:min(len(tests), 20)] {
		fmt.Printf("  %6.1fs %s\n", t.elapsed.Seconds(), t.name)
	}
	if d.showCounts {
		d.printCounts(os.Stdout)
	}
	if d.counts(usual) {
		d.printCoverage(os.Stdout)
	}
	for _, f := range v.failures {
		fmt.Printf("\nFAIL %s: %s\n", d.short(f.id.String()), f.why)
		for line := range strings.Lines(f.output) {
			fmt.Println("    " + strings.TrimSuffix(line, "\n"))
		}
	}
	fmt.Printf("\n%v elapsed, %v of CPU time\n", elapsed.Round(time.Second), childrenTime().Round(time.Second))
	if v.leftOut > 0 {
		fmt.Printf("%d left out by -kernel\n", v.leftOut)
	}
	fmt.Printf("%d passed, %d failed\n", v.passed, v.failed)
}

// childrenTime returns the CPU time of every build, test and guest that has ended.
func childrenTime() time.Duration {
	var usage syscall.Rusage
	if syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage) != nil {
		return 0
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

var countLine = regexp.MustCompile(`(?m)^\s*\S+\.go:\d+: count: (\d+) (.+)$`)

// printCounts prints the figures that tests logged as "count: N WHAT", with a
// column for each kernel that has any.
func (d *driver) printCounts(w io.Writer) {
	type row struct {
		id   testID
		what string
	}
	var rows []row
	sums, places := map[row]map[string]uint64{}, map[string]bool{}
	for _, id := range d.ledger.ids() {
		first := len(rows)
		for where, r := range d.ledger.results[id] {
			for _, m := range countLine.FindAllStringSubmatch(r.output, -1) {
				n, err := strconv.ParseUint(m[1], 10, 64)
				if err != nil {
					continue
				}
				at, column := row{id, m[2]}, place{kernel: where.kernel}.String()
				if sums[at] == nil {
					rows, sums[at] = append(rows, at), map[string]uint64{}
				}
				sums[at][column] += n
				places[column] = true
			}
		}
		slices.SortFunc(rows[first:], func(a, b row) int { return cmp.Compare(a.what, b.what) })
	}
	columns := slices.Sorted(maps.Keys(places))
	lines := []string{"counts:\t\t" + strings.Join(columns, "\t")}
	for i, at := range rows {
		cells := []string{"", at.what}
		if i == 0 || rows[i-1].id != at.id {
			cells[0] = "  " + path.Base(at.id.pkg) + " " + at.id.name
		}
		for _, column := range columns {
			cell := "-"
			if n, ok := sums[at][column]; ok {
				cell = strconv.FormatUint(n, 10)
			}
			cells = append(cells, cell)
		}
		lines = append(lines, strings.Join(cells, "\t"))
	}
	printTable(w, lines)
}

// printTable aligns lines whose cells are parted by tabs.
func printTable(w io.Writer, lines []string) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(lines, "\n"))
	_ = table.Flush()
}
