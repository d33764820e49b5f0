package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// The kernel takes a device, a link or an address away step by step. A call that comes between two
// steps fails with whatever errno it meets, often one that would mean that the peer has left. This
// file finds the true cause.

// assigned returns the IP address that must stay on an interface for a to be of use, if there is one.
func (a Addr) assigned() netip.Addr {
	if ip := a.IP.Unmap(); !a.native() && !ip.IsUnspecified() && !ip.IsLoopback() {
		return ip
	}
	return netip.Addr{}
}

// plainCauses need no second look.
var plainCauses = []error{
	context.Canceled, context.DeadlineExceeded, errors.ErrUnsupported, ErrDisconnected, syscall.ECONNREFUSED,
	uverbs.ErrInvalid, uverbs.ErrClosed, uverbs.ErrRemoved,
}

// blame puts this side's loss, if it has had one, in the place of the error that followed from it.
// The result still matches that error. id may be nil.
func blame(id *ucma.ID, err error) error {
	if err == nil || id == nil || slices.ContainsFunc(plainCauses, func(plain error) bool { return errors.Is(err, plain) }) {
		return err
	}
	if cause := localLoss(id); cause != nil {
		return errs.Explain(err, "%w", cause)
	}
	return err
}

// localLoss returns nil if the ID's device, port and address are all there, or if it cannot tell.
func localLoss(id *ucma.ID) error {
	ended := id.Err()
	if !ucma.IsLocalLoss(ended) {
		ended = nil
	}
	if errors.Is(ended, uverbs.ErrRemoved) {
		return ended
	}
	found, err := id.Addresses()
	if errors.Is(err, uverbs.ErrRemoved) {
		return uverbs.ErrRemoved
	} else if err != nil || found.PortNum == 0 {
		return ended // It has no device yet.
	}
	// An IPoIB interface is part of its device, and may lose its address before the ID hears of a removal.
	err = kernel.Do(func() error { return portLoss(found.IBDevIndex, int(found.PortNum)) })
	if errors.Is(err, uverbs.ErrRemoved) || ended == nil && ucma.IsLocalLoss(err) {
		return err
	}
	if device, _ := deviceAt(found.IBDevIndex); ended != nil || device.Protocol == "ib" {
		return ended // A path on InfiniBand outlives the address that led to it.
	}
	if local := addrOf(&found.SrcAddr).assigned(); local.IsValid() && ifaddr.Missing()(local) {
		return &ifaddr.Error{Addr: local}
	}
	return nil
}

// portCheckInterval is how often a wait for the peer looks at the port. When Soft-RoCE's link goes
// down, Linux 6.12 flushes the handshake's message, and then gives no event at all, not even a timeout.
const portCheckInterval = 3 * time.Second

// portDown returns an error only if the ID's port is down, or gone.
func portDown(id *ucma.ID) error {
	if found, err := id.Addresses(); err == nil && found.PortNum != 0 {
		port := portKey{found.IBDevIndex, int(found.PortNum)}
		if latelyWell(port, func() error { return kernel.Do(func() error { return portLoss(port.index, port.number) }) }) {
			return nil
		}
	}
	if loss := localLoss(id); errors.Is(loss, uverbs.ErrPortDown) || errors.Is(loss, uverbs.ErrRemoved) {
		return loss
	}
	return nil
}

// awaitPeer is await for an answer from the peer. It gives up if it finds the port down.
func awaitPeer(ctx context.Context, id *ucma.ID, want uint32) (*ucma.Event, error) {
	return checking(ctx, func(ctx context.Context) (*ucma.Event, error) { return await(ctx, id, want) }, func() error { return portDown(id) })
}

// checking waits for an event, and gives up if one of its regular checks fails.
func checking(ctx context.Context, wait func(context.Context) (*ucma.Event, error), check func() error) (*ucma.Event, error) {
	for ctx.Err() == nil {
		interval, cancel := context.WithTimeout(ctx, portCheckInterval)
		e, err := wait(interval)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return e, err
		}
		if ctx.Err() == nil {
			if err := check(); err != nil {
				return e, err
			}
		}
	}
	return new(ucma.Event), ctx.Err()
}

// errFatal stands for ENOLINK from a port, since mlx5 then refuses every command (mlx5_internal_err_ret_value).
var errFatal = errs.Explain(uverbs.ErrRemoved, "the device had a fatal error, and counts as removed; see the kernel's log")

// hadFatalError asks the firmware about one port, once. It is false if it cannot tell.
func hadFatalError(index uint32, number int) bool {
	_, err := askPort(index, number)
	return errors.Is(err, syscall.ENOLINK)
}

func portLoss(index uint32, number int) error {
	conn, err := nldev.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	// The port comes first, because the answer waits for a change to its interface to finish. It
	// tells the state from before that, so only a second answer is sure.
	_, _ = conn.Port(index, number)
	port, portErr := conn.Port(index, number)
	devices, err := conn.Devices()
	switch i := slices.IndexFunc(devices, func(d nldev.Device) bool { return d.Index == index }); {
	case err != nil:
		return err
	case i < 0 || errors.Is(portErr, syscall.ENODEV): // A software device's interface goes before it does.
		return uverbs.ErrRemoved
	case errors.Is(portErr, syscall.ENOLINK):
		return errFatal
	case portErr == nil && port.State == abi.IB_PORT_DOWN:
		return errs.Explain(uverbs.ErrPortDown, "port %d of %s is down", number, devices[i].Name)
	case portErr == nil && port.State < abi.IB_PORT_ACTIVE:
		return errs.Explain(uverbs.ErrPortDown, "port %d of %s has a link, but is not active; start a subnet manager, such as opensm", number, devices[i].Name)
	}
	return portErr
}
