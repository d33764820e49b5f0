//go:build !race

package rdmatest

// Race tells whether this build has the race detector.
const Race = false
