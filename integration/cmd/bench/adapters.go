//go:build linux

package main

import (
	"regexp"

	"github.com/goverbs/goverbs/integration/internal/vendors"
)

// The providers for adapters, beside libmlx5 and libefa, on the fake kernel. One program times both
// libraries, since they must take turns faster than the machine's speed changes.
func init() {
	recipes["adapters"] = `go build -o "$OUT" ./integration/bench/adapters`
	figures := regexp.MustCompile(`([0-9.]+) +([0-9.]+) +ibv_\S+ +([0-9.]+)`)
	for _, model := range vendors.Models {
		for _, row := range vendors.Rows(model) {
			measures = append(measures, measure{name: row.Name + ", natively", unit: "ns", native: true, alsoName: "single-threaded", ours: program{
				name: "adapters", args: []string{"-dir", "vendors", "-passes", "150", "-run", "^" + regexp.QuoteMeta(row.Name) + "$"}, figure: figures,
			}})
		}
	}
}
