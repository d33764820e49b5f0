//go:build !linux || !(amd64 || arm64)

package sys

import (
	"syscall"
	"time"
	"unsafe"
)

// Supported reports whether the library runs on this platform.
const Supported = false

// OpenDevice fails on this platform.
func OpenDevice(string, uint64, DriverID) (*Device, error) { return nil, ErrPlatform }

// DeviceNumber has no meaning on this platform.
func DeviceNumber(_, _ uint32) uint64 { return 0 }

// MapAnonymous fails on this platform.
func MapAnonymous(int) (*Mapping, error) { return nil, ErrPlatform }

// AdviseHugePages fails on this platform.
func AdviseHugePages([]byte) error { return ErrPlatform }

// MemlockLimit reports no limit on this platform.
func MemlockLimit() (uint64, bool) { return 0, false }

// PhysicalMemory has no meaning on this platform.
func PhysicalMemory() uint64 { return 0 }

// KernelAtLeast is false on this platform.
func KernelAtLeast(_, _ int) bool { return false }

func mapZeros([]byte) error                                  { return ErrPlatform }
func munmap([]byte)                                          {}
func write(int, unsafe.Pointer, uintptr, bool) syscall.Errno { return syscall.ENOSYS }
func readNow(uintptr, []byte) (int, syscall.Errno)           { return 0, syscall.ENOSYS }
func rawIoctl(int, []byte) syscall.Errno                     { return syscall.ENOSYS }
func setNonblock(int) error                                  { return ErrPlatform }
func newTimer(time.Duration) (int, error)                    { return 0, ErrPlatform }
