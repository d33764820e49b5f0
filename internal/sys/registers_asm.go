//go:build amd64 || arm64

package sys

import (
	"encoding/binary"
	"unsafe"
)

//go:noescape
func store64(r *Registers, at int, value uint64)

//go:noescape
func flush64(r *Registers, at int, value uint64)

//go:noescape
func burst(to unsafe.Pointer, first *byte, firstBlocks int, second *byte, secondBlocks int)

//go:noescape
func burstBlock(r *Registers, at int, from *[BlockSize]byte)

// If there is a watcher, the assembly ends by jumping to one of these with its own arguments. With
// the test made there, the methods that call it are small enough to be inlined.
// A word is not read back, because a doorbell may be shared and have been stored to again.

//go:noinline
func report32(r *Registers, at int, value uint32) {
	r.watcher.Stored(r.offset, at, 4, binary.LittleEndian.AppendUint32(nil, value))
}

//nolint:unused // The assembly calls it.
func report64(r *Registers, at int, value uint64) {
	r.watcher.Stored(r.offset, at, 8, binary.LittleEndian.AppendUint64(nil, value))
}

//nolint:unused // The assembly calls it.
func reportBlock(r *Registers, at int, _ *[BlockSize]byte) {
	r.watcher.Stored(r.offset, at, 8, r.mapping.Bytes[at:at+BlockSize])
}
