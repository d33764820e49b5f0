package sys

import (
	"errors"
	"io/fs"
)

// ErrNoRDMA is matched by the error of any package's first call where this process can use no RDMA.
var ErrNoRDMA = errors.New("no RDMA is available")

// ErrNoDevice is matched by the error for a device that is not there.
var ErrNoDevice = errors.New("no such RDMA device")

// ErrNoDevices is the error for a kernel that has RDMA and no device. It matches both of the above.
var ErrNoDevices = NoRDMA(noDevices{})

type noDevices struct{}

func (noDevices) Unwrap() error { return ErrNoDevice }
func (noDevices) Error() string {
	return "there is no RDMA device; load the adapter's driver, or add a software one: rdma link add rxe0 type rxe netdev eth0"
}

// NoRDMA returns an error with err's words, which matches both it and ErrNoRDMA.
func NoRDMA(err error) error { return absence{err} }

type absence struct{ error }

func (a absence) Unwrap() []error { return []error{ErrNoRDMA, a.error} }

// IsOutOfReach reports whether a device could not be opened for a reason that trying again will not
// mend: its file is missing or forbidden, or the library cannot drive it.
func IsOutOfReach(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, errors.ErrUnsupported)
}
