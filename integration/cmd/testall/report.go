package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// report prints the tables, the failures in full and, last, the totals.
func (d *driver) report(v verdict, elapsed time.Duration) {
	type timing struct {
		name    string
		seconds float64
	}
	var tests []timing
	passes, seconds := table{}, table{}
	for id, results := range d.ledger.results {
		for where, r := range results {
			if id.name == "" {
				seconds.add(id.pkg, where.machine, r.seconds)
			} else if id.topLevel() && r.status == passed && where != (place{host, raced}) {
				passes.add(id.pkg, where.machine, 1)
			}
			if id.topLevel() && r.seconds >= 1 {
				tests = append(tests, timing{fmt.Sprint(id, " on ", where), r.seconds})
			}
		}
	}
	passes.print(os.Stdout, "top-level tests passed", true)
	seconds.print(os.Stdout, "seconds", true)
	fmt.Println("\nslowest tests:")
	slices.SortFunc(tests, func(a, b timing) int { return cmp.Compare(b.seconds, a.seconds) })
	for _, t := range tests[:min(len(tests), 30)] {
		fmt.Printf("  %6.1fs %s\n", t.seconds, t.name)
	}
	if d.counts {
		d.ledger.counts().print(os.Stdout, "counts", false)
	}
	for _, f := range v.failures {
		fmt.Printf("\nFAIL %v: %s\n", f.id, f.why)
		for line := range strings.Lines(f.output) {
			fmt.Println("    " + strings.TrimSuffix(line, "\n"))
		}
	}
	fmt.Printf("\n%v elapsed\n", elapsed.Round(time.Second))
	if v.leftOut > 0 {
		fmt.Printf("%d left out by -short, -guest or -kernel\n", v.leftOut)
	}
	fmt.Printf("%d passed, %d failed\n", v.passed, v.failed)
}

var countLine = regexp.MustCompile(`(?m)^\s*\S+\.go:\d+: count: (\d+) (.+)$`)

// counts sums the figures that tests logged as "count: N WHAT".
func (l *ledger) counts() table {
	t := table{}
	for id, results := range l.results {
		for where, r := range results {
			for _, m := range countLine.FindAllStringSubmatch(r.output, -1) {
				n, _ := strconv.ParseFloat(m[1], 64) // The pattern admits only digits.
				t.add(fmt.Sprint(id, ": ", m[2]), where.machine, n)
			}
		}
	}
	return t
}

// A table has figures by row and column.
type table map[string]map[string]float64

func (t table) add(row, column string, n float64) {
	if t[row] == nil {
		t[row] = map[string]float64{}
	}
	t[row][column] += n
}

func (t table) print(w io.Writer, title string, withSums bool) {
	sums := map[string]float64{}
	for _, row := range t {
		for column, n := range row {
			sums[column] += n
		}
	}
	columns := slices.Sorted(maps.Keys(sums))
	text := fmt.Sprintf("\n%s:\t%s", title, strings.Join(columns, "\t"))
	line := func(name string, row map[string]float64) {
		text += "\n  " + name
		for _, column := range columns {
			if n, ok := row[column]; ok {
				text += fmt.Sprintf("\t%.0f", n)
			} else {
				text += "\t-"
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t)) {
		line(name, t[name])
	}
	if withSums {
		line("in all", sums)
	}
	aligned := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(aligned, text)
	_ = aligned.Flush()
}
