package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// report prints the tables, the failures in full and, last, the totals.
func report(results []result, v verdict, elapsed time.Duration) {
	passes, seconds, slowest := table{}, table{}, []string{"\nslowest tests:"}
	slices.SortFunc(results, func(a, b result) int { return cmp.Compare(b.seconds, a.seconds) })
	for _, r := range results {
		for _, row := range []string{r.pkg, "(all)"} {
			if r.test == "" {
				seconds[cell{row, r.machine}] += r.seconds
			} else if r.topLevel() && r.status == passed && (r.machine != host || r.build != raced) {
				passes[cell{row, r.machine}]++
			}
		}
		if r.topLevel() && r.seconds >= 1 && len(slowest) <= 30 {
			slowest = append(slowest, fmt.Sprintf("%8.1fs %s on %s", r.seconds, r.name(), r.place()))
		}
	}
	fmt.Println(passes.format("top-level tests passed") + seconds.format("seconds") + strings.Join(slowest, "\n"))
	if *counts {
		fmt.Print(sumCounts(results).format("counts"))
	}
	for _, f := range v.failures {
		fmt.Printf("\nFAIL %s: %s\n    %s\n", f.name, f.why, strings.ReplaceAll(strings.TrimSuffix(f.output, "\n"), "\n", "\n    "))
	}
	fmt.Printf("\n%v elapsed\n", elapsed.Round(time.Second))
	if v.leftOut > 0 {
		fmt.Printf("%d left out by -short, -guest or -kernel\n", v.leftOut)
	}
	fmt.Printf("%d passed, %d failed\n", v.passed, v.failed)
}

var countLine = regexp.MustCompile(`(?m)^\s*\S+\.go:\d+: count: (\d+) (.+)$`)

// sumCounts adds up the figures that tests logged as "count: N WHAT".
func sumCounts(results []result) table {
	t := table{}
	for _, r := range results {
		for _, m := range countLine.FindAllStringSubmatch(r.output, -1) {
			n, _ := strconv.ParseFloat(m[1], 64) // The pattern admits only digits.
			t[cell{r.name() + ": " + m[2], r.machine}] += n
		}
	}
	return t
}

// A table has figures by row and column.
type table map[cell]float64

type cell struct{ row, column string }

func (t table) format(title string) string {
	rows, columns, width := map[string]bool{}, map[string]bool{}, len(title)
	for c := range t {
		rows[c.row], columns[c.column], width = true, true, max(width, len(c.row)+2)
	}
	heads := slices.Sorted(maps.Keys(columns))
	text := fmt.Sprintf("\n%-*s", width+1, title+":")
	for _, column := range heads {
		text += fmt.Sprintf("  %7s", column)
	}
	for _, row := range slices.Sorted(maps.Keys(rows)) {
		text += fmt.Sprintf("\n  %-*s", width-1, row)
		for _, column := range heads {
			figure := "-"
			if n, ok := t[cell{row, column}]; ok {
				figure = fmt.Sprintf("%.0f", n)
			}
			text += fmt.Sprintf("  %*s", max(7, len(column)), figure)
		}
	}
	return text + "\n"
}
