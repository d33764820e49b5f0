//go:build linux

package main

import (
	"regexp"

	"github.com/goverbs/goverbs/integration/internal/vendors"
)

// The providers for adapters, beside libmlx5 and libefa, on the fake kernel. One program times both
// libraries, since they must take turns faster than the machine's speed changes. It times every row
// in one run, so that each row's passes are spread over longer than a busy spell of the host lasts.
func init() {
	recipes["adapters"] = `go build -o "$OUT" ./integration/bench/adapters`
	for _, model := range vendors.Models {
		for _, row := range vendors.Rows(model) {
			measures = append(measures, measure{name: row.Name + ", natively", unit: "ns", native: true, alsoName: "single-threaded", ours: program{
				name: "adapters", args: []string{"-dir", "vendors", "-passes", "200"}, shared: true,
				figure: regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(row.Name) + ` +([0-9.]+) +([0-9.]+) +ibv_\S+ +([0-9.]+)`),
			}})
		}
	}
}
