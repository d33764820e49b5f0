package provider_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/provider"
)

// deepOne returns 1, and needs more stack than its caller has used.
//
//go:noinline
func deepOne(i int) int {
	frame := [64]int{1}
	return frame[i]
}

// borrowAt writes to a borrowed array this many frames down the stack, and reports whether the write reached it.
//
//go:noinline
func borrowAt(depth int) bool {
	if depth > 0 {
		return borrowAt(depth - 1)
	}
	var words [1]int
	borrowed := provider.Borrow(words[:])
	borrowed[0] = deepOne(0)
	return words[0] == 1
}

// At some depth, any call inside Borrow or after it moves the stack. With -race, the compiler adds calls.
func TestBorrowSurvivesTheStackMoving(t *testing.T) {
	for depth := range 2000 {
		reached := make(chan bool)
		go func() { reached <- borrowAt(depth) }()
		if !<-reached {
			t.Fatalf("at a depth of %d, Borrow returned a slice of the old stack", depth)
		}
	}
}
