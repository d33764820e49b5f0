// Package walk tests the public API by a seeded random walk, misuse included, in which several
// goroutines share every object.
package walk
