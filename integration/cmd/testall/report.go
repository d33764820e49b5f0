package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// short drops the module's path from the front of a name.
func (d *driver) short(name string) string { return strings.TrimPrefix(name, d.module+"/") }

// report prints the times, the failures in full and, last, the counts.
func (d *driver) report(v verdict) {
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
	for _, t := range tests[:min(len(tests), 8)] {
		fmt.Printf("  %6.1fs %s\n", t.elapsed.Seconds(), t.name)
	}
	for _, f := range v.failures {
		fmt.Printf("\nFAIL %s: %s\n", d.short(f.id.String()), f.why)
		for line := range strings.Lines(f.output) {
			fmt.Println("    " + strings.TrimSuffix(line, "\n"))
		}
	}
	fmt.Println()
	if v.leftOut > 0 {
		fmt.Printf("%d left out by -kernel\n", v.leftOut)
	}
	fmt.Printf("%d passed, %d failed\n", v.passed, v.failed)
}
