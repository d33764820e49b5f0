package main

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/timing"
)

// A stopwatch times round trips: from a send to the next message on the same QP.
type stopwatch struct {
	epoch time.Time
	// started is when each QP's send was posted, or negative if it has had its answer.
	started []time.Duration
	times   timing.Histogram
}

func newStopwatch(qps int) *stopwatch {
	return &stopwatch{epoch: time.Now(), started: slices.Repeat([]time.Duration{-1}, qps)}
}

func (w *stopwatch) start(qp int) { w.started[qp] = time.Since(w.epoch) }

func (w *stopwatch) stop(qp int) {
	if started := w.started[qp]; started >= 0 {
		w.times.Add(time.Since(w.epoch) - started)
		w.started[qp] = -1
	}
}

type latency struct {
	Samples int64 `json:"samples"`
	timing.Summary
}

// summary returns nil if nothing was timed.
func (w *stopwatch) summary() *latency {
	if w == nil || w.times.Count() == 0 {
		return nil
	}
	return &latency{w.times.Count(), w.times.Summary(false)}
}
