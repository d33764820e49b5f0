package rdmatest

import (
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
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
	pages, err := unix.MemfdCreate("dma-buf", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	check(err)
	defer unix.Close(pages)
	check(unix.Ftruncate(pages, int64(size)))
	_, err = unix.FcntlInt(uintptr(pages), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	check(err)
	memory, err = unix.Mmap(pages, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(err)
	t.Cleanup(func() { check(unix.Munmap(memory)) })

	// These are from <linux/udmabuf.h>.
	const create, closeOnExec = 0x40187542, 1
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(pages), closeOnExec, 0, uint64(size)}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, driver.Fd(), create, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		check(errno)
	}
	file = os.NewFile(fd, "dma-buf")
	t.Cleanup(func() { _ = file.Close() }) // The test may have closed it.
	return file, memory
}
