package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// openDevice opens the device that the flags name, or else the one that leads to peer, and chooses
// the GID to send from. peer is the zero Addr if it is not known.
func openDevice(o *options, peer netip.Addr) (*uverbs.Device, uverbs.GID, error) {
	if peer.IsValid() && o.device == "" && o.port == 0 && o.gidIndex == automatic {
		dev, gid, err := uverbs.OpenFor(peer)
		return dev, gid, adviseOnGID(err, "-d and -g")
	}
	dev, err := uverbs.Open(o.device)
	if err != nil {
		return nil, uverbs.GID{}, err
	}
	var gid uverbs.GID
	if o.gidIndex == automatic {
		gid, err = dev.SelectGID(uverbs.GIDQuery{Port: o.port, Peer: peer})
		err = adviseOnGID(err, "-g")
	} else {
		gid, err = dev.GID(cmp.Or(o.port, 1), o.gidIndex)
	}
	if err != nil {
		_ = dev.Close() // It holds nothing yet.
		return nil, uverbs.GID{}, err
	}
	return dev, gid, nil
}

func adviseOnGID(err error, flags string) error {
	if errors.Is(err, uverbs.ErrNoGID) {
		return fmt.Errorf("%w; to choose one yourself, use %s", err, flags)
	}
	return err
}
