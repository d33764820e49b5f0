package sys

import (
	"fmt"
	"unsafe"
)

// Registers is a range of a device's own memory: doorbells, or a queue that lives on the adapter.
//
// Go promises neither the width nor the order of a copy, and its atomic stores also read on amd64,
// so stores are made in assembly. Each method's stores and fences are one assembly function,
// which the runtime cannot interrupt and move to another processor halfway.
type Registers struct {
	mapping Mapping
	// words is the mapping again.
	words   []uint32
	offset  uint64
	watcher StoreWatcher
}

// StoreWatcher is a Kernel that wants to see each store to its device's memory.
type StoreWatcher interface {
	// Stored follows stores of width bytes each, in rising order, which have left data at this
	// distance into the mapping that was made at offset.
	Stored(offset uint64, at, width int, data []byte)
}

// MapRegisters maps device memory, for writing only.
func (d *Device) MapRegisters(offset uint64, length int) (*Registers, error) {
	b, err := d.kernel.Mmap(offset, length, WriteOnly)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of the device's memory: %w", length, err)
	}
	watcher, _ := d.kernel.(StoreWatcher)
	return &Registers{Mapping{b}, unsafe.Slice((*uint32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4), offset, watcher}, nil
}

// Unmap releases the mapping, if r is not nil. Nothing may store to it afterwards.
func (r *Registers) Unmap() {
	if r != nil {
		r.mapping.Unmap()
	}
}

// Store64 rings an uncached doorbell, after all earlier stores to memory. The device sees one store.
func (r *Registers) Store64(at int, value uint64) {
	_ = r.mapping.Bytes[at : at+8]
	store64(r, at, value)
}

// Flush64 is Store64 for a write-combined page: the store does not linger in the processor.
func (r *Registers) Flush64(at int, value uint64) {
	_ = r.mapping.Bytes[at : at+8]
	flush64(r, at, value)
}

// BlockSize is the unit of a Burst.
const BlockSize = 64

// Burst copies first and then second to a write-combined page, in whole words and in rising order,
// after all earlier stores and before any later one. Each slice is a whole number of blocks.
// second is for a source that wraps round a ring, and may be empty.
func (r *Registers) Burst(at int, first, second []byte) {
	length := len(first) + len(second)
	burst(unsafe.Pointer(&r.mapping.Bytes[at : at+length][0]),
		unsafe.SliceData(first), len(first)/BlockSize, unsafe.SliceData(second), len(second)/BlockSize)
	if r.watcher != nil {
		r.watcher.Stored(r.offset, at, 8, r.mapping.Bytes[at:at+length])
	}
}

// BurstBlock is Burst for one block.
func (r *Registers) BurstBlock(at int, block *[BlockSize]byte) {
	_ = r.mapping.Bytes[at : at+BlockSize]
	burstBlock(r, at, block)
}
