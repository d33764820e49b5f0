package sys

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
)

// ErrNoDevices is the error for a kernel that has RDMA and no device.
var ErrNoDevices = NoRDMA(errs.Explain(errs.ErrNoDevice,
	"there is no RDMA device; load the adapter's driver, or add a software one: rdma link add rxe0 type rxe netdev eth0"))

// NoRDMA returns an error with err's text, which matches both it and errs.ErrNoRDMA.
func NoRDMA(err error) error { return errs.Match(err, errs.ErrNoRDMA) }

// IsUnavailable reports whether a device could not be opened for a reason that a retry will not
// fix: its file is missing or forbidden, or the library cannot drive it.
func IsUnavailable(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, errors.ErrUnsupported)
}

// IsShortage reports whether a call failed for lack of file descriptors or memory. Such a failure
// says nothing about the device or address that was queried, so the caller must pass it on.
func IsShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOBUFS)
}
