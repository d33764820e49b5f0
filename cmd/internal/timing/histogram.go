// Package timing sums up the round trips that the commands measure.
package timing

import (
	"math"
	"math/bits"
	"time"
)

// Each doubling of time is split into 1<<fineBits buckets. So a percentile is exact up to 2047 ns,
// and within 0.05% beyond.
const fineBits = 10

// A Histogram sums up any number of round trips in a fixed space, and leaves none out.
type Histogram struct {
	count    int64
	min, max time.Duration
	// mean and squares, the sum of squared deviations, are kept by Welford's method.
	mean, squares float64
	buckets       [(64 - fineBits) << fineBits]int64
}

// Add records a time, which must not be negative.
func (h *Histogram) Add(d time.Duration) {
	if h.count == 0 {
		h.min = d
	}
	h.count++
	h.min, h.max = min(h.min, d), max(h.max, d)
	delta := float64(d) - h.mean
	h.mean += delta / float64(h.count)
	h.squares += delta * (float64(d) - h.mean)
	shift := max(bits.Len64(uint64(d))-fineBits-1, 0)
	h.buckets[shift<<fineBits+int(d>>shift)]++
}

// percentile returns the least time that so many samples in ten thousand do not exceed.
func (h *Histogram) percentile(perMyriad int64) time.Duration {
	rank := (h.count*perMyriad + 9999) / 10000
	if rank == h.count {
		return h.max
	}
	i := 0
	for ; rank > h.buckets[i]; i++ {
		rank -= h.buckets[i]
	}
	shift := max(i>>fineBits-1, 0)
	middle := time.Duration(i-shift<<fineBits)<<shift + 1<<shift>>1
	return min(max(middle, h.min), h.max)
}

// Count returns how many times have been added.
func (h *Histogram) Count() int64 { return h.count }

// A Summary holds a histogram's figures, in microseconds. Only the percentiles are approximate.
type Summary struct {
	Min   float64 `json:"min"`
	Max   float64 `json:"max"`
	Mean  float64 `json:"mean"`
	Stdev float64 `json:"stdev"`
	P50   float64 `json:"p50"`
	P90   float64 `json:"p90"`
	P99   float64 `json:"p99"`
	P999  float64 `json:"p99_9"`
	P9999 float64 `json:"p99_99"`
}

// Summary returns the figures, halved if each time was of two messages and one's is wanted.
func (h *Histogram) Summary(halve bool) Summary {
	unit := float64(time.Microsecond)
	if halve {
		unit *= 2
	}
	at := func(perMyriad int64) float64 { return float64(h.percentile(perMyriad)) / unit }
	return Summary{
		Min: float64(h.min) / unit, Max: float64(h.max) / unit,
		Mean: h.mean / unit, Stdev: math.Sqrt(h.squares/float64(max(h.count, 1))) / unit,
		P50: at(5000), P90: at(9000), P99: at(9900), P999: at(9990), P9999: at(9999),
	}
}
