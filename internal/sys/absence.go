package sys

import (
	"errors"
	"io/fs"

	"github.com/goverbs/goverbs/internal/errs"
)

// ErrNoDevices is the error for a kernel that has RDMA and no device.
var ErrNoDevices = NoRDMA(errs.Explain(errs.ErrNoDevice,
	"there is no RDMA device; load the adapter's driver, or add a software one: rdma link add rxe0 type rxe netdev eth0"))

// NoRDMA returns an error with err's words, which matches both it and errs.ErrNoRDMA.
func NoRDMA(err error) error { return errs.Match(err, errs.ErrNoRDMA) }

// IsOutOfReach reports whether a device could not be opened for a reason that trying again will not
// mend: its file is missing or forbidden, or the library cannot drive it.
func IsOutOfReach(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, errors.ErrUnsupported)
}
