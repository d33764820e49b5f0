package main

import "time"

// peakWindow is the shortest stretch over which a peak is taken. Completions come in bursts, so a
// shorter one would show rates that the link never carried.
const peakWindow = 100 * time.Millisecond

// A meter follows a growing count of messages, for its average and peak rates.
type meter struct {
	elapsed, windowStart time.Duration
	count, windowCount   int64
	peak                 float64
}

// mark notes that count messages in all had completed by elapsed.
func (m *meter) mark(elapsed time.Duration, count int64) {
	m.elapsed, m.count = elapsed, count
	if span := elapsed - m.windowStart; span >= peakWindow {
		m.peak = max(m.peak, perSecond(count-m.windowCount, span))
		m.windowStart, m.windowCount = elapsed, count
	}
}

func (m *meter) summary(size int) *bandwidth {
	rate := perSecond(m.count, m.elapsed)
	return &bandwidth{Messages: rate, Average: rate * float64(size), Peak: max(m.peak, rate) * float64(size)}
}

func perSecond(count int64, span time.Duration) float64 {
	return float64(count) / max(span, time.Nanosecond).Seconds()
}
