// Package abi holds the kernel's RDMA structs and constants.
//
// The package's test compiles every declaration against the kernel's own
// headers, so declarations follow these conventions:
//
//   - A constant has the kernel's name.
//   - A struct's comment contains "is struct NAME", naming its C twin.
//   - A field matches the C member whose name is the same but for case and
//     underscores. A tag such as `c:"wr.rdma.rkey"` names any other member,
//     or one arm of a union. Blank fields are padding, or members that nothing uses.
//   - The struct's size, and each named field's offset and size, must match.
//
// Structs hold no Go pointers. An address is a uint64, and whoever fills it in
// keeps the memory pinned for as long as the kernel may use it.
package abi

import "unsafe"

// Bytes returns the memory of v, which must hold no pointers.
func Bytes[T any](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}
