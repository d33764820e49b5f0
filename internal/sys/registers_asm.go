//go:build amd64 || arm64

package sys

import "unsafe"

//go:noescape
func store32(register unsafe.Pointer, value uint32)

//go:noescape
func store64(register unsafe.Pointer, value uint64)

//go:noescape
func flush64(register unsafe.Pointer, value uint64)

//go:noescape
func burst(to unsafe.Pointer, first *byte, firstBlocks int, second *byte, secondBlocks int)

//go:noescape
func burstBlock(to, from *[BlockSize]byte)

// ToDevice makes a device see earlier stores to ordinary memory before later ones: a request
// before the record that announces it.
func ToDevice()

// FromDevice keeps later loads and stores behind earlier loads: an entry's body behind the bit that
// says it is valid, and the record that frees the entry behind its body.
func FromDevice()
