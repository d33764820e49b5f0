package sys

import (
	"fmt"
	"os"
	"runtime"
	"unsafe"
)

// Address returns where b begins. It stays valid only for memory that is pinned or outside Go's heap.
func Address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Mapping is memory shared with a device.
type Mapping struct {
	Bytes []byte
}

// Map maps one of the device's rings.
func (d *Device) Map(offset uint64, length int, access Protection) (*Mapping, error) {
	b, err := d.kernel.Mmap(offset, length, access)
	if err != nil {
		return nil, fmt.Errorf("map a queue of %d bytes (each queue counts against vm.max_map_count): %w", length, err)
	}
	return &Mapping{Bytes: b}, nil
}

// Unmap releases the mapping. Nothing may touch it afterwards.
func (m *Mapping) Unmap() { munmap(m.Bytes) }

// UnmapBoth is Unmap for two mappings, either of which may be nil. Two that were made one after
// the other usually lie side by side, and then take one call.
func UnmapBoth(first, second *Mapping) {
	if first != nil && second != nil {
		page := uint64(os.Getpagesize())
		if span := (uint64(len(second.Bytes)) + page - 1) / page * page; Address(second.Bytes)+span == Address(first.Bytes) {
			munmap(unsafe.Slice(&second.Bytes[0], int(span)+len(first.Bytes)))
			return
		}
	}
	for _, m := range [...]*Mapping{first, second} {
		if m != nil {
			m.Unmap()
		}
	}
}

// Retire unmaps the device's memory although a lock-free reader may still access the range.
// The range reads as zeros until m is unreachable, so such a reader must keep m alive.
func (m *Mapping) Retire() {
	// If this fails the device's memory stays mapped a little longer, which is just as safe.
	_ = mapZeros(m.Bytes)
	runtime.AddCleanup(m, munmap, m.Bytes)
}
