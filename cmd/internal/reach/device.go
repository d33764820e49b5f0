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
}

// Open opens the chosen device, or else the one that leads to peer, and picks the GID to send from.
// If peer is the zero Addr, the first device that has a usable GID serves.
func (c Choice) Open(peer netip.Addr) (*uverbs.Device, uverbs.GID, error) {
	if c.GIDIndex == AnyGID {
		dev, gid, err := uverbs.OpenFor(c.Device, uverbs.GIDQuery{Port: c.Port, Peer: peer})
		return dev, gid, c.advise(err)
	}
	dev, err := uverbs.Open(c.Device)
	if err != nil {
		return nil, uverbs.GID{}, err
	}
	gid, err := dev.GID(cmp.Or(c.Port, 1), c.GIDIndex)
	if err != nil {
		_ = dev.Close() // It holds nothing yet.
		return nil, uverbs.GID{}, err
	}
	return dev, gid, nil
}

// OpenLink opens the device that the connection manager chose, unless the flags name another.
func (c Choice) OpenLink(link *rdmacm.Link) (*uverbs.Device, uverbs.GID, error) {
	if cmp.Or(c.Device, link.Device) != link.Device || cmp.Or(c.Port, link.Port) != link.Port {
		return nil, uverbs.GID{}, fmt.Errorf("-R reaches %s through %s port %d; leave out -d and -i, or use another address",
			link.Remote.IP, link.Device, link.Port)
	}
	return uverbs.OpenFor(link.Device, uverbs.GIDQuery{Port: link.Port, Addr: link.Path.SGID})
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
