package rdmatest

import (
	"os"
	"runtime"
	"syscall"
	"testing"
	"unsafe"
)

// NewDMABuf has the guest's udmabuf driver export new memory, and returns the dma-buf and that memory.
func NewDMABuf(t testing.TB, size int) (file *os.File, memory []byte) {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("making a dma-buf: %v", err)
		}
	}
	driver, err := os.OpenFile("/dev/udmabuf", os.O_RDWR, 0)
	if os.IsNotExist(err) && OnKernel("6.1") {
		t.Skip("needs a kernel with udmabuf")
	}
	check(err)
	defer driver.Close()
	// Package syscall lacks these, from <linux/memfd.h> and <linux/fcntl.h>.
	const closeOnExec, allowSealing, addSeals, sealShrink = 1, 2, 1033, 2
	memfdCreate := map[string]uintptr{"amd64": 319, "arm64": 279}[runtime.GOARCH]
	result := func(r, _ uintptr, errno syscall.Errno) uintptr {
		t.Helper()
		if errno != 0 {
			check(errno)
		}
		return r
	}
	pages := int(result(syscall.Syscall(memfdCreate, uintptr(unsafe.Pointer(new(byte))), closeOnExec|allowSealing, 0)))
	defer syscall.Close(pages)
	check(syscall.Ftruncate(pages, int64(size)))
	result(syscall.Syscall(syscall.SYS_FCNTL, uintptr(pages), addSeals, sealShrink))
	memory, err = syscall.Mmap(pages, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	check(err)
	t.Cleanup(func() { check(syscall.Munmap(memory)) })

	// These are from <linux/udmabuf.h>, whose flag for closing on exec is the same.
	const create = 0x40187542
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(pages), closeOnExec, 0, uint64(size)}
	fd := result(syscall.Syscall(syscall.SYS_IOCTL, driver.Fd(), create, uintptr(unsafe.Pointer(&request))))
	file = os.NewFile(fd, "dma-buf")
	t.Cleanup(func() { _ = file.Close() }) // The test may have closed it.
	return file, memory
}
