//go:build !amd64 || race

package sys

import "sync/atomic"

// Publish32 stores a value, so that whoever loads it atomically sees all that was written before.
func Publish32(p *uint32, value uint32) { atomic.StoreUint32(p, value) }

// Publish64 is like Publish32.
func Publish64(p *uint64, value uint64) { atomic.StoreUint64(p, value) }
