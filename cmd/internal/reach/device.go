// Package reach is how the commands that run at two ends get to their peer: the device and GID to
// send from, and the TCP connection on which the ends meet.
package reach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/rdmacm"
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

// Open opens the chosen device, and picks the GID to send from. If none was chosen, it is the one
// that leads to peer, which may be the zero Addr, or if that will not do the first other that will.
func (c Choice) Open(peer netip.Addr) (*uverbs.Device, uverbs.GID, error) {
	dev, gid, err := c.open(peer)
	if err == nil || c.Device != "" || !errors.As(err, new(unfitError)) {
		return dev, gid, err
	}
	// The route to such a peer leaves by no other device, so only one that does not route by IP can reach it.
	routed := c.GIDIndex == AnyGID && peer.IsValid() && !peer.IsLoopback()
	infos, _ := uverbs.Devices() // If that fails, there is no other.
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
		if err != nil {
			return nil, uverbs.GID{}, c.advise(err)
		}
		return c.admit(dev, gid, nil)
	}
	dev, err := uverbs.Open(c.Device)
	if err != nil {
		return nil, uverbs.GID{}, err
	}
	gid, err := dev.GID(cmp.Or(c.Port, 1), c.GIDIndex)
	return c.admit(dev, gid, err)
}

// An unfitError says why a device that has been opened will not do.
type unfitError struct{ error }

func (e unfitError) Unwrap() error { return e.error }

// admit returns an open device if err is nil and it passes Check, and otherwise closes it.
func (c Choice) admit(dev *uverbs.Device, gid uverbs.GID, err error) (*uverbs.Device, uverbs.GID, error) {
	if err == nil && c.Check != nil {
		err = c.Check(dev, gid)
	}
	if err != nil {
		_ = dev.Close() // It holds nothing yet.
		return nil, uverbs.GID{}, unfitError{err}
	}
	return dev, gid, nil
}

// SourceIP returns the address from which to reach peer through the connection manager, which has no
// other way to be told the device. The kernel refuses a request for a loopback address, so for a peer
// on this machine the result stands for both ends.
func (c Choice) SourceIP(peer netip.Addr) (netip.Addr, error) {
	dev, gid, err := c.Open(peer)
	if err != nil {
		return netip.Addr{}, err
	}
	defer dev.Close()
	return LocalIP(dev, gid, peer)
}

// OpenLink opens the device that the connection manager chose, unless the flags name another.
func (c Choice) OpenLink(link *rdmacm.Link) (*uverbs.Device, uverbs.GID, error) {
	if cmp.Or(c.Device, link.Device) != link.Device || cmp.Or(c.Port, link.Port) != link.Port {
		return nil, uverbs.GID{}, fmt.Errorf("-R reaches %s through %s port %d; leave out -d and -i, or use another address",
			link.Remote.IP, link.Device, link.Port)
	}
	dev, gid, err := uverbs.OpenFor(link.Device, uverbs.GIDQuery{Port: link.Port, Addr: link.Path.SGID})
	if err != nil {
		return nil, uverbs.GID{}, err
	}
	return c.admit(dev, gid, nil)
}

func (c Choice) advise(err error) error {
	switch {
	case !errors.Is(err, uverbs.ErrNoGID):
		return err
	case c.Device == "":
		return fmt.Errorf("%w; to choose one yourself, use -d and %s", err, c.GIDFlag)
	}
	return fmt.Errorf("%w; to choose one yourself, use %s", err, c.GIDFlag)
}
