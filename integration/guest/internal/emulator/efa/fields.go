package efa

import (
	"math/bits"
	"unsafe"
)

//go:generate sh -c "CPATH=$KERNEL_TREE/drivers/infiniband/hw/efa:$KERNEL_TREE/include go tool cgo -godefs layout.go | grep -v '^// cgo ' | gofmt >layout_gen.go; rm -r _obj _cgo_*.o"

// as views memory as one of the driver's structures. Both the adapter and the host are little-endian.
func as[T any](b []byte) *T {
	var t T
	return (*T)(unsafe.Pointer(&b[:unsafe.Sizeof(t):len(b)][0]))
}

func get(word, mask uint32) uint32  { return word & mask >> bits.TrailingZeros32(mask) }
func put(value, mask uint32) uint32 { return value << bits.TrailingZeros32(mask) & mask }

func (a address) value() uint64 { return uint64(a.Addr_high)<<32 | uint64(a.Addr_low) }
