package ucma

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

func openNode() (int, error) {
	if !sys.Supported {
		return 0, sys.ErrPlatform
	}
	fd, err := unix.Open(nodePath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		return fd, nil
	}
	err = &fs.PathError{Op: "open", Path: nodePath, Err: err}
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w; load the module rdma_ucm, or pass the node into the container", err)
	}
	if sys.IsUnavailable(err) {
		err = sys.NoRDMA(err)
	}
	return 0, err
}

// holdSignals keeps signals from the calling thread, which must be locked, until release is called.
// It lets through the real-time ones, by which a change of credentials reaches every thread.
func holdSignals() (release func()) {
	var held, before unix.Sigset_t
	held.Val[0] = 1<<31 - 1
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &held, &before) // Both fail only on a bad argument.
	return func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }
}

func write(fd int, op uint32, command []byte) error {
	if brief(op) {
		switch _, _, errno := unix.RawSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&command[0])), uintptr(len(command))); errno {
		case 0:
			return nil
		case unix.EACCES: // A brief command has no reason of its own for this.
			return errStale
		default:
			return errno
		}
	}
	// Credentials belong to a thread, so the probe must run where the command did.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if op == abi.RDMA_USER_CM_CMD_CONNECT {
		// Any signal, and the runtime sends its own, makes Soft-iWARP drop its new TCP connection and
		// start again. A connection dropped that early can destroy a Soft-iWARP peer's listener.
		defer holdSignals()()
	}
	_, err := unix.Write(fd, command)
	if errors.Is(err, unix.EACCES) {
		// A command has its own reasons for EACCES, but a runt is refused for only one.
		if _, probe := unix.Write(fd, command[:1]); errors.Is(probe, unix.EACCES) {
			return errStale
		}
	}
	return err
}
