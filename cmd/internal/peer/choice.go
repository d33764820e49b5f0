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
	// Check, if set, says why a device cannot do what the other flags ask on this port.
	Check func(dev *uverbs.Device, gid uverbs.GID) error
}

// Open opens the chosen device, and picks the GID to send from. If the flags name no device, it takes
// the one that routes to peer, which may be the zero Addr. If that one fails Check, it tries the others.
func (c Choice) Open(peer netip.Addr) (*uverbs.Device, uverbs.GID, error) {
	dev, gid, err := c.open(peer)
	if err == nil || c.Device != "" || !errors.As(err, new(unsuitableError)) {
		return dev, gid, err
	}
	// The IP route to a remote peer uses the device that has just failed, so only InfiniBand can be another way there.
	routed := c.GIDIndex == AnyGID && peer.IsValid() && !peer.IsLoopback()
	infos, _ := uverbs.Devices() // If that fails, there are no others to try.
	for _, info := range infos {
		c.Device = info.Name
		if dev, gid, err := c.open(peer); err == nil && (!routed || gid.Type == uverbs.GIDInfiniBand) {
			return dev, gid, nil
		} else if err == nil {
			_ = dev.Close() // It holds nothing yet.
		}
	}
	return nil, uverbs.GID{}, err
}

func (c Choice) open(peer netip.Addr) (*uverbs.Device, uverbs.GID, error) {
	if c.GIDIndex == AnyGID {
		dev, gid, err := uverbs.OpenFor(c.Device, uverbs.GIDQuery{Port: c.Port, Peer: peer})
		if errors.Is(err, uverbs.ErrNoGID) {
			if c.Device == "" {
				c.GIDFlag = "-d and " + c.GIDFlag
			}
			err = fmt.Errorf("%w; to choose one yourself, use %s", err, c.GIDFlag)
		}
		if err != nil {
			return nil, uverbs.GID{}, err
		}
		return c.check(dev, gid, nil)
	}
	dev, err := uverbs.Open(c.Device)
	if err != nil {
		return nil, uverbs.GID{}, err
	}
	gid, err := dev.GID(cmp.Or(c.Port, 1), c.GIDIndex)
	return c.check(dev, gid, err)
}

// An unsuitableError says why a device that could be opened cannot be used.
type unsuitableError struct{ error }

func (e unsuitableError) Unwrap() error { return e.error }

// check returns an open device if err is nil and it passes Check, and otherwise closes it.
func (c Choice) check(dev *uverbs.Device, gid uverbs.GID, err error) (*uverbs.Device, uverbs.GID, error) {
	if err == nil && c.Check != nil {
		err = c.Check(dev, gid)
	}
	if err != nil {
		_ = dev.Close() // It holds nothing yet.
		return nil, uverbs.GID{}, unsuitableError{err}
	}
	return dev, gid, nil
}

// SourceIP returns the address to bind so that the connection manager uses the chosen device. The
// kernel refuses to connect to a loopback address, so use the result in place of such a peer too.
func (c Choice) SourceIP(peer netip.Addr) (netip.Addr, error) {
	dev, gid, err := c.Open(peer)
	if err != nil {
		return netip.Addr{}, err
	}
	defer dev.Close()
	return LocalIP(dev, gid, peer)
}
