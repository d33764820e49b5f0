// Package linkloss finds out whether this side has lost its device, its port or its address.
//
// The kernel removes each of these in several steps. A call or a request that comes between two
// steps fails with whatever error it meets, often one that suggests that the peer has gone.
package linkloss

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
)

// Is reports whether err says that this side has lost its device, its port or its address.
func Is(err error) bool { return IsPort(err) || errors.As(err, new(*ifaddr.Error)) }

// IsPort reports whether err says that this side has lost its device or its port.
func IsPort(err error) bool {
	return errors.Is(err, errs.ErrRemoved) || errors.Is(err, errs.ErrPortDown)
}

// Cause returns the error for what this side has lost, or nil if it finds no loss. queryPort returns
// the error of a port query, or else that of PortError. local is the address in use, or zero.
// The port is checked first, because an interface that goes down loses its IPv6 addresses.
func Cause(queryPort func() error, local netip.Addr) error {
	// In Linux 6.12, rxe_notify fails the QPs before it marks the port down. In 6.1 and 6.12,
	// rxe_query_port copies the port's state, and only then waits for the RTNL lock, which is held
	// throughout such a change. So only the second answer is current.
	_ = queryPort()
	if err := queryPort(); IsPort(err) {
		return err
	}
	if local.IsValid() && !local.IsLoopback() && !local.IsUnspecified() && ifaddr.Missing()(local) {
		return &ifaddr.Error{Addr: local}
	}
	return nil
}

// PortError returns an error that matches ErrPortDown, unless the state is active.
func PortError(device string, port int, state uint8) error {
	switch {
	case state >= abi.IB_PORT_ACTIVE:
		return nil
	case state == abi.IB_PORT_DOWN:
		return errs.Explain(errs.ErrPortDown, "the link of %s went down on port %d", device, port)
	}
	return errs.Explain(errs.ErrPortDown, "port %d of %s has a link, but is not active; start a subnet manager, such as opensm", port, device)
}

// Fatal returns sys.ErrFatal if a device has had a fatal error, and nil otherwise. The kernel sends an
// event for that only to those who have the device open, so the rest must ask. Fatal asks netlink
// by the device's index, or sysfs by its name if index is nil. It costs several firmware commands.
func Fatal(device string, index *uint32, port int) (err error) {
	if index != nil {
		_, err = nldev.QueryPort(*index, port)
	} else {
		_, err = os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/state", device, port))
	}
	if sys.IsFatal(err) {
		return sys.ErrFatal
	}
	return nil
}

// QueryPort is a query for Cause that goes through netlink, and so needs no open device.
func QueryPort(index uint32, number int) error {
	port, portErr := nldev.QueryPort(index, number)
	devices, err := nldev.List()
	i := slices.IndexFunc(devices, func(d nldev.Device) bool { return d.Index == index })
	switch {
	case i < 0, errors.Is(portErr, syscall.ENODEV): // In Linux 6.12, rxe_query_port and siw_query_port give this just before removal.
		return cmp.Or(err, errs.ErrRemoved)
	case sys.IsFatal(portErr):
		return sys.ErrFatal
	}
	return cmp.Or(portErr, PortError(devices[i].Name, number, port.State))
}
