//go:build amd64 || arm64

package sys

import (
	"fmt"
	"io/fs"
	"math"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
)

// Supported reports whether the library runs on this platform.
const Supported = true

// OpenDevice opens a uverbs node, and checks that it is the character device with this number.
func OpenDevice(path string, number uint64, driver DriverID) (*Device, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	var st unix.Stat_t
	err = unix.Fstat(fd, &st)
	if err == nil && (st.Mode&unix.S_IFMT != unix.S_IFCHR || st.Rdev != number) {
		err = fmt.Errorf("it is not character device %d:%d; make the node again: %w", unix.Major(number), unix.Minor(number), unix.ENXIO)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &Device{kernel: node(fd), driver: driver, fd: fd}, nil
}

// DeviceNumber joins a major and a minor number.
func DeviceNumber(major, minor uint32) uint64 { return unix.Mkdev(major, minor) }

// node is the real kernel.
type node int

func (n node) Ioctl(cmd []byte) error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(n), abi.RDMA_VERBS_IOCTL, uintptr(unsafe.Pointer(&cmd[0])))
		if errno != unix.EINTR {
			return errnoErr(errno)
		}
	}
}

func (n node) Mmap(offset uint64, length int, access Protection) ([]byte, error) {
	return mmap(int(n), int64(offset), nil, length, int(access), unix.MAP_SHARED)
}

func (n node) Close() error { return unix.Close(int(n)) }

func mmap(fd int, offset int64, at unsafe.Pointer, length, prot, flags int) ([]byte, error) {
	p, err := unix.MmapPtr(fd, offset, at, uintptr(length), prot, flags)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(p), length), nil
}

// MapAnonymous returns zeroed pages outside Go's heap.
func MapAnonymous(length int) (*Mapping, error) {
	b, err := mmap(-1, 0, nil, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", length, err)
	}
	return &Mapping{Bytes: b}, nil
}

func mapZeros(b []byte) error {
	_, err := mmap(-1, 0, unsafe.Pointer(&b[0]), len(b), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	return err
}

func munmap(b []byte) {
	_ = unix.MunmapPtr(unsafe.Pointer(&b[0]), uintptr(len(b))) // Only a bad range fails.
}

// AdviseHugePages asks for b, which must be page-aligned, to be backed by transparent huge pages.
func AdviseHugePages(b []byte) error { return unix.Madvise(b, unix.MADV_HUGEPAGE) }

// MemlockLimit returns RLIMIT_MEMLOCK, or false if there is none.
func MemlockLimit() (uint64, bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == math.MaxUint64 {
		return 0, false
	}
	return limit.Cur, true
}

// PhysicalMemory returns the size of the machine's memory. Swap does not count, since a pinned page cannot go there.
func PhysicalMemory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxUint64
	}
	return info.Totalram * uint64(info.Unit)
}

// KernelAtLeast reports whether the running kernel is this version or later.
func KernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	var haveMajor, haveMinor int
	if unix.Uname(&name) != nil {
		return false
	}
	if _, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &haveMajor, &haveMinor); err != nil {
		return false
	}
	return haveMajor > major || haveMajor == major && haveMinor >= minor
}

func write(fd int, p unsafe.Pointer, size uintptr, brief bool) (errno syscall.Errno) {
	if brief {
		_, _, errno = syscall.RawSyscall6(unix.SYS_WRITE, uintptr(fd), uintptr(p), size, 0, 0, 0)
	} else {
		_, _, errno = syscall.Syscall(unix.SYS_WRITE, uintptr(fd), uintptr(p), size)
	}
	return errno
}

func rawIoctl(fd int, cmd []byte) syscall.Errno {
	for {
		_, _, errno := syscall.RawSyscall6(unix.SYS_IOCTL, uintptr(fd), abi.RDMA_VERBS_IOCTL, uintptr(unsafe.Pointer(&cmd[0])), 0, 0, 0)
		if errno != unix.EINTR {
			return errno
		}
	}
}

func readNow(fd uintptr, b []byte) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), 0, 0, 0)
	return int(n), errno
}

func setNonblock(fd int) error { return unix.SetNonblock(fd, true) }

// newTimer returns an fd that becomes readable once in each period.
func newTimer(period time.Duration) (int, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	each := unix.NsecToTimespec(int64(period))
	if err = unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: each, Value: each}, nil); err != nil {
		_ = unix.Close(fd)
	}
	return fd, err
}
