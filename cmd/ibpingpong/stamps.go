package main

// intervals sums up the device's clock between one receive's completion and the next.
type intervals struct {
	Samples int     `json:"samples"`
	Min     uint64  `json:"min"`
	Max     uint64  `json:"max"`
	Mean    float64 `json:"mean"`
	ClockHz uint64  `json:"clock_hz"`

	// mask is the clock's last value before it wraps.
	mask, latest, total uint64
	started             bool
}

func (v *intervals) add(stamp uint64) {
	if v.started {
		cycles := stamp - v.latest
		if stamp < v.latest {
			cycles += v.mask + 1
		}
		if v.Samples == 0 {
			v.Min = cycles
		}
		v.Samples++
		v.Min, v.Max, v.total = min(v.Min, cycles), max(v.Max, cycles), v.total+cycles
	}
	v.latest, v.started = stamp, true
}

// summary returns nil if there was no interval.
func (v *intervals) summary() *intervals {
	if v == nil || v.Samples == 0 {
		return nil
	}
	v.Mean = float64(v.total) / float64(v.Samples)
	return v
}
