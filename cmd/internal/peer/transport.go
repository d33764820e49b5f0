package peer

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/uverbs"
)

// CheckTransport says what to do if dev has no such QPs, or cannot connect them from gid as asked.
// flag selects a transport from among choices, and cm is -R.
func CheckTransport(dev *uverbs.Device, gid uverbs.GID, transport uverbs.Transport, flag string, choices []uverbs.Transport, cm bool) error {
	offered := slices.DeleteFunc(dev.Transports(), func(t uverbs.Transport) bool { return !slices.Contains(choices, t) })
	if !slices.Contains(offered, transport) {
		var names []string
		for _, t := range offered {
			names = append(names, strings.ToLower(t.String()))
		}
		if n := len(names) - 1; n > 0 {
			names = []string{strings.Join(names[:n], ", "), names[n]}
		}
		return fmt.Errorf("%s has no %s QPs; use %s %s", dev, transport, flag, strings.Join(names, " or "))
	}
	if cm {
		_, err := LocalIP(dev, gid, netip.Addr{})
		return err
	}
	if dev.Attr().IWARP {
		return fmt.Errorf("%s is an iWARP device, which connects only through rdma_cm; add -R at both ends", dev)
	}
	return nil
}

// LocalIP returns an IP address by which the connection manager knows one of dev's GIDs. If there is
// a choice, it is one that can reach peer, which may be the zero Addr.
func LocalIP(dev *uverbs.Device, gid uverbs.GID, peer netip.Addr) (netip.Addr, error) {
	addrs, err := dev.IPAddrs(gid)
	switch {
	case err != nil:
		return netip.Addr{}, err
	case len(addrs) == 0 && dev.Attr().IWARP:
		return netip.Addr{}, fmt.Errorf("%s port %d has no IP address; give its network interface one", dev, gid.Port)
	case len(addrs) == 0:
		return netip.Addr{}, fmt.Errorf("%s port %d has no IP address; load ib_ipoib, and bring its interface up with one", dev, gid.Port)
	}
	like := slices.IndexFunc(addrs, func(a netip.Addr) bool {
		return a.BitLen() == peer.BitLen() && a.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast()
	})
	return addrs[max(like, 0)], nil
}
