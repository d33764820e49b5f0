package sys

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// ErrFatal is the error of a command to a device whose driver has given up on it.
var ErrFatal = errs.Explain(errs.ErrRemoved,
	"the device had a fatal error, and counts as removed; see the kernel's log, and open it again once its driver has recovered it")

// IsFatal reports whether the error of a port query, made by any means, shows that the device has had
// a fatal error. In Linux 6.1 and 6.12, mlx5_internal_err_ret_value then fails it with ENOLINK.
func IsFatal(err error) bool { return errors.Is(err, syscall.ENOLINK) }

// explainLoss gives the cause of a command's failure, if that is the loss of the device.
func (d *Device) explainLoss(err error) error {
	switch {
	case err == nil:
	case errors.Is(err, syscall.EIO) && d.disassociated():
		return fmt.Errorf("%w (%w)", errs.ErrRemoved, err)
	case IsFatal(err), mayHideFatal(err) && d.failed():
		return fmt.Errorf("%w (%w)", ErrFatal, err)
	}
	return err
}

// After a fatal error mlx5 gives ENOLINK for what needs the firmware. But a registration that uses
// the driver's own QP gives EIO or EFAULT (mlx5r_umr_post_send_wait), and some callers make it ENOMEM.
func mayHideFatal(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EFAULT) || errors.Is(err, syscall.ENOMEM)
}

// failed reports whether the device has had a fatal error. It queries a port, which needs the firmware.
func (d *Device) failed() bool {
	var port abi.QueryPortRespEx
	return IsFatal(d.call(Method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT}, false, []Attr{
		Value(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, 1), Out(abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.Bytes(&port)),
	}))
}

// disassociated reports whether the kernel has removed the device. A firmware can give EIO too, so
// this sends a command that the firmware never sees.
func (d *Device) disassociated() bool {
	var entry abi.GIDEntry
	return errors.Is(d.call(Method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_ENTRY}, false, []Attr{
		Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT, 1), Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, 0),
		Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0), Out(abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, abi.Bytes(&entry)),
	}), syscall.EIO)
}
