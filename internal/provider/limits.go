package provider

import (
	"fmt"
	"math/bits"
)

// MaxEntries is the most that a ring may have whose size the kernel chooses. The largest that a
// driver makes is Soft-iWARP's deepest CQ, of 2^22.
const MaxEntries = 1 << 23

// CeilPow2 returns the least power of two that is at least n.
func CeilPow2[T uint32 | uint64](n T) T { return 1 << bits.Len64(uint64(max(n, 1)-1)) }

// FloorPow2 returns the greatest power of two that is at most n, or zero.
func FloorPow2(n uint32) uint32 { return uint32(uint64(1) << bits.Len32(n) >> 1) }

// CheckGranted refuses a queue that the kernel has made smaller than was asked.
func CheckGranted(what string, got int, want uint32) error {
	if got < int(want) {
		return fmt.Errorf("the kernel made %s %d, and %d was asked for", what, got, want)
	}
	return nil
}
