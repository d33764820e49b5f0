package main

import (
	"strings"
	"testing"
)

func TestTable(t *testing.T) {
	var out strings.Builder
	err := printTable(&out, []row{
		{measure{name: "time", unit: "µs", goal: 1.05}, "6.1", samples{Ours: []float64{60, 50, 55}, Peer: []float64{50}}},
		{measure{name: "rate", unit: "MB/s", goal: 0.97, moreIsBetter: true}, "6.12", samples{Ours: []float64{12, 8}, Peer: []float64{8}, Cgo: []float64{7}}},
		{measure{name: "ah", unit: "commands", goal: 1}, "6.12", samples{Ours: []float64{0}, Peer: []float64{0}}},
		{measure{name: "ah", unit: "commands", goal: 1}, "6.12", samples{Ours: []float64{5}, Peer: []float64{0}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(out.String(), "\n")
	for i, want := range []string{
		"time 6.1 µs 55.00 18.2% 50.00 0.0% - 1.100 at most 1.05: MISSED",
		"rate 6.12 MB/s 10.00 40.0% 8.00 0.0% 7.00 1.250 at least 0.97: met",
		"ah 6.12 commands 0.00 0.0% 0.00 0.0% - 1.000 at most 1.00: met",
		"ah 6.12 commands 5.00 0.0% 0.00 0.0% - +Inf at most 1.00: MISSED",
	} {
		if got := strings.Join(strings.Fields(lines[i+1]), " "); got != want {
			t.Errorf("row %d is %q, want %q", i, got, want)
		}
	}
}
