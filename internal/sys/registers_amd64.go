package sys

import "unsafe"

// Store32 is Store64 for four bytes. It needs no assembly: an aligned
// word is one store, and neither the compiler nor the processor moves it ahead of an earlier one.
func (r *Registers) Store32(at int, value uint32) {
	*(*uint32)(unsafe.Pointer((*[4]byte)(r.mapping.Bytes[at:]))) = value
	if r.watcher != nil {
		report32(r, at, value)
	}
}
