//go:build !amd64 && !arm64

package sys

import "unsafe"

// No device can be opened on this platform, so these are never called.

func store64(*Registers, int, uint64)              {}
func flush64(*Registers, int, uint64)              {}
func burst(unsafe.Pointer, *byte, int, *byte, int) {}
func burstBlock(*Registers, int, *[BlockSize]byte) {}

// ToDevice does nothing on this platform.
func ToDevice() {}

// FromDevice does nothing on this platform.
func FromDevice() {}

// Store32 does nothing on this platform.
func (*Registers) Store32(int, uint32) {}
