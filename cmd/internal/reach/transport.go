package reach

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/uverbs"
)

// CheckTransport says which flags to use if dev has no such QPs, or cannot connect them as asked.
// flag selects a transport from among choices, and cm is -R.
func CheckTransport(dev *uverbs.Device, transport uverbs.Transport, flag string, choices []uverbs.Transport, cm bool) error {
	offered := slices.DeleteFunc(dev.Transports(), func(t uverbs.Transport) bool { return !slices.Contains(choices, t) })
	if !slices.Contains(offered, transport) {
		var names string
		for i, t := range offered {
			if i > 0 && i == len(offered)-1 {
				names += " or "
			} else if i > 0 {
				names += ", "
			}
			names += strings.ToLower(t.String())
		}
		return fmt.Errorf("%s has no %s QPs; use %s %s", dev, transport, flag, names)
	}
	if !cm && dev.Attr().IWARP {
		return fmt.Errorf("%s is an iWARP device, which connects only through rdma_cm; add -R at both ends", dev)
	}
	return nil
}

// LocalIP returns the IP address by which the connection manager knows one of dev's GIDs. It is the
// zero Addr if there is none, as on InfiniBand.
func LocalIP(dev *uverbs.Device, gid uverbs.GID) netip.Addr {
	switch {
	case gid.Type != uverbs.GIDInfiniBand:
		return zoned(gid.Addr, gid.Interface)
	case !dev.Attr().IWARP:
		return netip.Addr{}
	case gid.Interface != "": // An iWARP port's GID is a hardware address.
		return interfaceIP(gid.Interface)
	}
	// Older kernels do not say whose it is. If discovery fails too, there is no address to use.
	infos, _ := uverbs.Devices()
	for _, info := range infos {
		for _, port := range info.Ports {
			if port.Device == dev.Name() && port.Number == gid.Port {
				return interfaceIP(port.Interface)
			}
		}
	}
	return netip.Addr{}
}

func zoned(ip netip.Addr, link string) netip.Addr {
	if ip.IsLinkLocalUnicast() {
		return ip.WithZone(link)
	}
	return ip
}

// interfaceIP returns an interface's first address, but a link-local one only for want of another.
func interfaceIP(name string) (best netip.Addr) {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return best
	}
	addrs, _ := link.Addrs() // If they cannot be read, there are none to use.
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil && (!best.IsValid() || best.IsLinkLocalUnicast()) {
			best = zoned(p.Addr(), name)
		}
	}
	return best
}
