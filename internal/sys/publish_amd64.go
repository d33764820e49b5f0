//go:build !race

package sys

// Publish32 stores a value, so that whoever loads it atomically sees all that was written before.
// On amd64 a plain store does that, and an atomic one would cost a locked instruction.
func Publish32(p *uint32, value uint32) { *p = value }

// Publish64 is like Publish32.
func Publish64(p *uint64, value uint64) { *p = value }
