// Package peer connects a command to its peer. It chooses the device and GID, makes the TCP
// connection on which the ends exchange addresses, and connects the QPs.
package peer

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// AnyGID is the GIDIndex that leaves the choice open.
const AnyGID = -1

// A Choice is what the flags say about where to send from.
type Choice struct {
	Device   string // -d, or empty
	Port     int    // -i, or zero
	GIDIndex int
	// GIDFlag is the flag that sets GIDIndex, for errors to name.
	GIDFlag string
	// Check says why a device cannot do what the other flags ask on this port.
	Check func(dev *uverbs.Device, gid uverbs.GID) error
}

// Choose opens the device, and picks the GID to send from. If the flags name no device, it takes the
// one that routes to peer, which may be the zero Addr. If that one fails Check, it tries the others.
func (e *End) Choose(peer netip.Addr) error {
	c := e.Choice
	first := e.try(c, peer)
	if first == nil {
		return nil
	}
	var others []uverbs.DeviceInfo
	if c.Device == "" && e.Dev != nil {
		others, _ = uverbs.Devices() // If that fails, there are no others to try.
	}
	// The IP route to a remote peer uses the device that has just failed, so only InfiniBand can be another way there.
	routed := c.GIDIndex == AnyGID && peer.IsValid() && !peer.IsLoopback()
	for _, info := range others {
		e.Close()
		if c.Device = info.Name; e.try(c, peer) == nil && (!routed || e.GID.Type == uverbs.GIDInfiniBand) {
			return nil
		}
	}
	e.Close()
	e.Dev, e.GID = nil, uverbs.GID{}
	return first
}

// try leaves e.Dev set if the device could be opened, even if it is of no use.
func (e *End) try(c Choice, peer netip.Addr) (err error) {
	if c.GIDIndex != AnyGID {
		if e.Dev, err = uverbs.Open(c.Device); err == nil {
			e.GID, err = e.Dev.GID(cmp.Or(c.Port, 1), c.GIDIndex)
		}
	} else if e.Dev, e.GID, err = uverbs.OpenFor(c.Device, uverbs.GIDQuery{Port: c.Port, Peer: peer}); errors.Is(err, uverbs.ErrNoGID) {
		if c.Device == "" {
			c.GIDFlag = "-d and " + c.GIDFlag
		}
		return fmt.Errorf("%w; to choose one yourself, use %s", err, c.GIDFlag)
	}
	if err != nil {
		return err
	}
	return c.Check(e.Dev, e.GID)
}

// SourceIP returns the address to bind so that the connection manager uses the chosen device. The
// kernel refuses to connect to a loopback address, so use the result in place of such a peer too.
func (c Choice) SourceIP(peer netip.Addr) (netip.Addr, error) {
	e := End{Choice: c}
	if err := e.Choose(peer); err != nil {
		return netip.Addr{}, err
	}
	defer e.Close()
	return LocalIP(e.Dev, e.GID, peer)
}
