package main

import (
	"slices"
	"time"
)

// maxSamples bounds a stopwatch's memory. A longer run has its exchanges timed at even intervals.
const maxSamples = 1 << 20

// A stopwatch times round trips: from a send to the next message on the same lane.
type stopwatch struct {
	epoch time.Time
	// started is when each lane's send was posted, or negative if that one is not being timed.
	started      []time.Duration
	stride, skip int
	samples      []time.Duration
}

func newStopwatch(lanes, iters int) *stopwatch {
	return &stopwatch{
		epoch: time.Now(), started: slices.Repeat([]time.Duration{-1}, lanes),
		stride: (iters + maxSamples - 1) / maxSamples, samples: make([]time.Duration, 0, min(iters, maxSamples)),
	}
}

func (w *stopwatch) start(lane int) {
	if w.skip == 0 {
		w.started[lane], w.skip = time.Since(w.epoch), w.stride
	}
	w.skip--
}

func (w *stopwatch) stop(lane int) {
	if started := w.started[lane]; started >= 0 {
		w.samples = append(w.samples, time.Since(w.epoch)-started)
		w.started[lane] = -1
	}
}

// latency sums up round trips, in microseconds.
type latency struct {
	Samples int     `json:"samples"`
	Min     float64 `json:"min"`
	P50     float64 `json:"p50"`
	P90     float64 `json:"p90"`
	P99     float64 `json:"p99"`
	P999    float64 `json:"p99_9"`
	Max     float64 `json:"max"`
}

// summary returns nil if nothing was timed.
func (w *stopwatch) summary() *latency {
	if w == nil || len(w.samples) == 0 {
		return nil
	}
	slices.Sort(w.samples)
	n := len(w.samples)
	// A percentile is the smallest sample that so many in a thousand do not exceed.
	at := func(perMille int) float64 { return microseconds(w.samples[max((n*perMille+999)/1000, 1)-1]) }
	return &latency{Samples: n, Min: at(0), P50: at(500), P90: at(900), P99: at(990), P999: at(999), Max: at(1000)}
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
