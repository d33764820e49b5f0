// Package sys makes the system calls on a uverbs device: ioctl, write, mmap, and waiting on an fd.
package sys

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"syscall"
)

// ErrPlatform is what opening anything gives where the library does not run.
var ErrPlatform = NoRDMA(fmt.Errorf("RDMA needs Linux on amd64 or arm64, not %s/%s: %w", runtime.GOOS, runtime.GOARCH, errors.ErrUnsupported))

// ENODATA is the errno for an empty GID table entry. Package syscall lacks it on some systems.
const ENODATA = syscall.Errno(61)

// Kernel is the kernel's side of a uverbs device node. Tests supply their own.
type Kernel interface {
	// Ioctl runs one RDMA_VERBS_IOCTL. The addresses in cmd are valid until it returns.
	Ioctl(cmd []byte) error
	// Mmap returns a mapping that the caller will unmap.
	Mmap(offset uint64, length int, access Protection) ([]byte, error)
	Close() error
}

// Protection says what may be done with a mapping. Its values are mmap's.
type Protection int

// The protections.
const (
	ReadOnly Protection = 1 + iota
	WriteOnly
	ReadWrite
)

// DriverID is one of the abi.RDMA_DRIVER constants.
type DriverID uint32

// Device is an open uverbs device node. The caller ensures that Close races with nothing.
type Device struct {
	kernel Kernel
	driver DriverID
	fd     int
	// ioctlOnly is set once write has been refused, and for a fake Kernel.
	ioctlOnly atomic.Bool
	scratch   atomic.Pointer[Mapping]
}

// NewDevice returns a device that sends every command to kernel.
func NewDevice(kernel Kernel, driver DriverID) *Device {
	d := &Device{kernel: kernel, driver: driver, fd: -1}
	d.ioctlOnly.Store(true)
	return d
}

// Close closes the node. The kernel frees the context once its mappings are gone too.
func (d *Device) Close() error { return d.kernel.Close() }
