package main

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/timing"
)

// A stopwatch times round trips: from a send to the next message on the same lane.
type stopwatch struct {
	epoch time.Time
	// started is when each lane's send was posted, or negative if it has had its answer.
	started []time.Duration
	times   timing.Histogram
}

func newStopwatch(lanes int) *stopwatch {
	return &stopwatch{epoch: time.Now(), started: slices.Repeat([]time.Duration{-1}, lanes)}
}

func (w *stopwatch) start(lane int) { w.started[lane] = time.Since(w.epoch) }

func (w *stopwatch) stop(lane int) {
	if started := w.started[lane]; started >= 0 {
		w.times.Add(time.Since(w.epoch) - started)
		w.started[lane] = -1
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
