package umad

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
)

// Supported reports whether this system can have umad devices.
const Supported = true

const nonblock = unix.O_NONBLOCK

func register(fd uintptr, req *abi.UserMADRegReq2) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, abi.IB_USER_MAD_REGISTER_AGENT2, uintptr(unsafe.Pointer(req))); errno != 0 {
		return errno
	}
	return nil
}

// write needs no count: the device takes a whole message or none of it.
func write(fd uintptr, b []byte) error {
	for {
		if _, err := unix.Write(int(fd), b); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
