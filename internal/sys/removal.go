package sys

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// ErrRemoved is matched by the error of any command to a device that has gone.
var ErrRemoved = errors.New("the device was removed")

// ErrFatal matches ErrRemoved too.
var ErrFatal error = fatalError{}

type fatalError struct{}

func (fatalError) Unwrap() error { return ErrRemoved }
func (fatalError) Error() string {
	return "the device had a fatal error, and counts as removed; see the kernel's log, and open it again once its driver has recovered it"
}

// explainLoss gives the cause of a command's failure, if that is the loss of the device.
func (d *Device) explainLoss(err error) error {
	switch {
	case errors.Is(err, syscall.ENOLINK): // mlx5 gives it for every command after a fatal error.
		return fmt.Errorf("%w (%w)", ErrFatal, err)
	case errors.Is(err, syscall.EIO) && d.disassociated():
		return fmt.Errorf("%w (%w)", ErrRemoved, err)
	}
	return err
}

// disassociated tells the kernel's EIO from a firmware's, by a command that the firmware never sees.
func (d *Device) disassociated() bool {
	var entry abi.GIDEntry
	return errors.Is(d.call(Method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_ENTRY}, false, []Attr{
		Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT, 1), Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, 0),
		Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0), Out(abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, abi.Bytes(&entry)),
	}), syscall.EIO)
}
