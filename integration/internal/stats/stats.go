// Package stats summarises the benchmarks' samples.
package stats

import "slices"

// Median returns the middle figure, or the mean of the middle two.
func Median(figures []float64) float64 {
	sorted := slices.Sorted(slices.Values(figures))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Spread returns the range of the figures, divided by their median.
func Spread(figures []float64) float64 {
	if width := slices.Max(figures) - slices.Min(figures); width != 0 {
		return width / Median(figures)
	}
	return 0
}

// RatioSpread returns the Spread of each figure in ours divided by its partner in theirs.
func RatioSpread(ours, theirs []float64) float64 {
	ratios := make([]float64, len(ours))
	for i := range ratios {
		ratios[i] = ours[i] / theirs[i]
	}
	return Spread(ratios)
}
