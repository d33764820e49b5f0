//go:build !amd64 && !arm64

package sys

import "unsafe"

// No device can be opened on this platform, so these are never called.

func store32(unsafe.Pointer, uint32)               {}
func store64(unsafe.Pointer, uint64)               {}
func flush64(unsafe.Pointer, uint64)               {}
func burst(unsafe.Pointer, *byte, int, *byte, int) {}
func burstBlock(_, _ *[BlockSize]byte)             {}

// ToDevice does nothing on this platform.
func ToDevice() {}

// FromDevice does nothing on this platform.
func FromDevice() {}
