package reach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

var errAddressRemoved = errors.New("was removed")

func addressRemoved(gid uverbs.GID) error {
	return fmt.Errorf("the local address %s %w", gid.Addr, errAddressRemoved)
}

// IsOwnLoss reports whether an error says that this end has lost its device, its link or its address.
func IsOwnLoss(err error) bool {
	return lostPort(err) || errors.Is(err, errAddressRemoved) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

func lostPort(err error) bool {
	return errors.Is(err, uverbs.ErrRemoved) || errors.Is(err, uverbs.ErrPortDown)
}

// Blame names this end's device, link or address as the cause of an error if it is down or gone,
// since all that shows of that may be silence, a flush or the peer's failure. The link comes before
// the address, because one that goes down loses its IPv6 addresses. The result still matches err.
func Blame(dev *uverbs.Device, gid uverbs.GID, err error) error {
	if err == nil || errors.Is(err, context.Canceled) || lostPort(err) {
		return err
	}
	// A query waits for a change to the interface to finish, but tells the state from before it.
	_, _ = dev.Port(gid.Port)
	switch now, portErr := dev.Port(gid.Port); {
	case errors.Is(portErr, uverbs.ErrRemoved):
		return fmt.Errorf("%s: %w (%w)", dev, uverbs.ErrRemoved, err)
	case portErr == nil && now.State == uverbs.PortDown:
		return fmt.Errorf("%w: the link of %s went down (%w)", uverbs.ErrPortDown, dev, err)
	case !IsOwnLoss(err) && stripped(gid):
		return fmt.Errorf("%w (%w)", addressRemoved(gid), err)
	}
	return err
}

// stripped asks the interface, which loses an address before the GID table does. A link-local GID
// may be the port's own, which no interface need have.
func stripped(gid uverbs.GID) bool {
	if gid.Type != uverbs.GIDRoCEv2 || gid.Addr.IsLinkLocalUnicast() {
		return false
	}
	link, err := net.InterfaceByName(gid.Interface)
	if err != nil {
		return false
	}
	holds := func(a net.Addr) bool {
		p, err := netip.ParsePrefix(a.String())
		return err == nil && p.Addr() == gid.Addr
	}
	for range 3 { // A list can skip an address while others come and go.
		if addrs, err := link.Addrs(); err != nil || slices.ContainsFunc(addrs, holds) {
			return false
		}
	}
	return true
}
