package timing

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func histogramOf(samples ...time.Duration) *Histogram {
	h := new(Histogram)
	for _, d := range samples {
		h.Add(d)
	}
	return h
}

func TestLatencyFigures(t *testing.T) {
	var thousand []time.Duration
	for d := time.Duration(1000); d > 0; d-- {
		thousand = append(thousand, d)
	}
	textbook := []time.Duration{900, 200, 400, 400, 400, 500, 500, 700}
	for _, c := range []struct {
		name    string
		samples []time.Duration
		halve   bool
		want    Summary
	}{
		{"whole", textbook, false, Summary{Min: 0.2, Max: 0.9, Mean: 0.5, Stdev: 0.2, P50: 0.4, P90: 0.9, P99: 0.9, P999: 0.9, P9999: 0.9}},
		{"halved", textbook, true, Summary{Min: 0.1, Max: 0.45, Mean: 0.25, Stdev: 0.1, P50: 0.2, P90: 0.45, P99: 0.45, P999: 0.45, P9999: 0.45}},
		{"1 to 1000", thousand, false, Summary{Min: 0.001, Max: 1, Mean: 0.5005, Stdev: 0.2886749902572095, P50: 0.5, P90: 0.9, P99: 0.99, P999: 0.999, P9999: 1}},
		{"one", []time.Duration{3001}, true, Summary{Min: 1.5005, Max: 1.5005, Mean: 1.5005, P50: 1.5005, P90: 1.5005, P99: 1.5005, P999: 1.5005, P9999: 1.5005}},
		{"below the clock's step", []time.Duration{0, 0}, false, Summary{}},
	} {
		if diff := cmp.Diff(c.want, histogramOf(c.samples...).Summary(c.halve), cmpopts.EquateApprox(1e-9, 0)); diff != "" {
			t.Errorf("%s: %s", c.name, diff)
		}
	}
}

func TestPercentilesAgainstSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	samples := []time.Duration{0, 2047, 2048, math.MaxInt64}
	for len(samples) < 10000 {
		samples = append(samples, time.Duration(random.Int64()>>random.IntN(63)))
	}
	h := histogramOf(samples...)
	slices.Sort(samples)
	for rank := 1; rank <= len(samples); rank += 11 {
		got, want := h.percentile(int64(rank)), samples[rank-1]
		if (got - want).Abs() > want/2048 {
			t.Fatalf("sample %d is %d, want %d", rank, got, want)
		}
	}
}
