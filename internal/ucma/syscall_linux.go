package ucma

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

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

// blockSignals keeps signals from the calling thread, which must be locked, until release is called.
// It lets through the real-time ones, by which a change of credentials reaches every thread.
func blockSignals() (release func()) {
	var held, before unix.Sigset_t
	held.Val[0] = 1<<31 - 1
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &held, &before) // Both fail only on a bad argument.
	return func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }
}

func write(fd int, how mode, command []byte) error {
	// Credentials belong to a thread, so the probe below must run where the command did.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if how&waitsForTCP != 0 {
		// In Linux 6.1 and 6.12, any signal, and the runtime sends its own, makes siw_connect drop its new TCP
		// connection and start again. A connection dropped that early can make a Soft-iWARP peer's
		// siw_accept_newconn destroy its listener.
		defer blockSignals()()
	}
	var errno unix.Errno
	if how&quick != 0 {
		_, _, errno = unix.RawSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&command[0])), uintptr(len(command)))
	} else {
		_, _, errno = unix.Syscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&command[0])), uintptr(len(command)))
	}
	switch errno {
	case 0:
		return nil
	case unix.EACCES: // A command may have its own reason for this, but a one-byte write has only one.
		if _, probe := unix.Write(fd, command[:1]); errors.Is(probe, unix.EACCES) {
			return errStale
		}
	}
	return errno
}
