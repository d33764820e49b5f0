package uverbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/linkloss"
)

// Diagnose checks whether err came about because this side lost its device, its link or its address.
// Such a loss often shows only as a flushed request, a timeout or an error from the peer.
// gid is the source GID that was in use.
//
// If there is a loss, the result names it first, and matches both err and one of [ErrRemoved],
// [ErrPortDown] and syscall.EADDRNOTAVAIL. Otherwise Diagnose returns err. It queries the port, so
// keep it off the data path.
func (d *Device) Diagnose(gid GID, err error) error {
	if !d.ok() {
		return errors.Join(d.Err(), err)
	}
	if err == nil || errors.Is(err, context.Canceled) || linkloss.IsPort(err) {
		return err
	}
	var local netip.Addr
	// A link-local GID may come from the port's hardware address, and be on no interface.
	if gid.Type == GIDRoCEv2 && gid.Interface != "" && !gid.Addr.IsLinkLocalUnicast() && !errors.Is(err, syscall.EADDRNOTAVAIL) {
		local = gid.Addr
	}
	loss := linkloss.Cause(func() error {
		port, err := d.Port(gid.Port)
		if err != nil {
			return err
		}
		return linkloss.PortError(d.name, gid.Port, uint8(port.State))
	}, local)
	if loss != nil {
		return fmt.Errorf("%w (%w)", loss, err)
	}
	return err
}
