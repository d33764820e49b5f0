package rdmacm

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// The kernel has no path to a loopback address. On InfiniBand and RoCE it treats a listener on one as
// a wildcard (cma_any_addr). So a route to this machine goes from one of a device's addresses to itself,
// and such a listener accepts only the requests that have come that way.

func (a Addr) isLocalHost() bool {
	ip := a.IP.Unmap()
	return !a.native() && (ip.IsUnspecified() || ip.IsLoopback())
}

// resolveLocal is resolve for a wildcard or a loopback address. It leaves in c the Source that it used.
func resolveLocal(ctx context.Context, remote Addr, c *RouteConfig) (*endpoint, error) {
	ip, source := remote.IP.Unmap(), c.Source.IP.Unmap()
	if ip == netip.IPv6Unspecified() && source.Is4() {
		ip = netip.IPv4Unspecified()
	}
	if remote.IP = netip.IPv6Loopback(); ip.Is4() {
		remote.IP = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	_, err := remote.sockaddr()
	if err = cmp.Or(err, c.check(remote), ctx.Err()); err != nil {
		return nil, err
	}
	id, err := newID(remote, c.Transport) // This fails if no ID can be made, and keeps the file open for the others.
	if err != nil {
		return nil, err
	}
	defer id.Close()
	choices := []netip.Addr{source}
	if !source.IsValid() || c.Source.isLocalHost() {
		if choices, err = localAddrs(); err != nil {
			return nil, err
		}
	}
	eitherFamily := ip == netip.IPv6Unspecified() && !source.IsValid()
	for _, own := range choices {
		if own.Is4() != ip.Is4() && !eitherFamily {
			continue
		}
		config := *c
		remote.IP, config.Source.IP = own, own
		e, failure := resolve(ctx, remote, &config, nil)
		if failure == nil {
			*c = config
			return e, nil
		}
		err = cmp.Or(err, failure)
	}
	return nil, cmp.Or(ctx.Err(), err, errs.Explain(syscall.ENODEV, "it is reached through an RDMA device's own address, and no interface that is up has one of that family"))
}

// localAddrs lists the addresses at which the machine can reach itself, best first. An iWARP device's
// are last, since they lead to no loopback listener.
func localAddrs() ([]netip.Addr, error) {
	links, err := ifaddr.Links()
	if err != nil {
		return nil, err
	}
	var usual, linkLocal, iwarp []netip.Addr
	for _, link := range links {
		for _, ip := range link.Addrs {
			if !link.Running || ip.IsLoopback() {
				continue
			}
			list := &usual
			if ip.Is6() && ip.IsLinkLocalUnicast() {
				ip, list = ip.WithZone(link.Name), &linkLocal
			}
			at, err := locate(ip)
			if sys.IsShortage(err) {
				return nil, err
			} else if at.iwarp {
				list = &iwarp
			}
			if err == nil {
				*list = append(*list, ip)
			}
		}
	}
	slices.SortStableFunc(usual, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return slices.Concat(usual, linkLocal, iwarp), nil
}

// checkLoopback refuses a loopback address on which a listener would be open to others, or out of reach.
func checkLoopback(local Addr, transport uverbs.Transport) error {
	if transport == uverbs.UD {
		return errs.Unsupported("a lookup does not show where it came from, so a listener for them cannot be kept to this machine")
	} else if local.native() {
		return nil
	}
	e, err := resolveLocal(context.Background(), local, &RouteConfig{Transport: transport})
	if err != nil {
		return err
	}
	_ = e.id.Close() // It was only a test.
	if e.iwarp {
		return errs.Explain(syscall.ENODEV, "iWARP cannot reach a listener on a loopback address; use an IP address of the device's interface")
	}
	return nil
}

// fromThisMachine reports whether a request's connection would stay within its port. The peer supplies
// both ends of the path, so the far end is compared with the kernel's own record of this port.
func (e *endpoint) fromThisMachine() bool {
	local := e.link.Local.host().WithZone("")
	switch {
	case e.iwarp:
		return local.IsLoopback()
	case e.link.Remote.host().WithZone("") != local:
		return false
	case e.roce:
		return e.link.Path.DGID.Unmap().WithZone("") == local
	}
	found, err := e.id.Addresses()
	if err != nil {
		return false
	}
	var port nldev.Port
	err = kernel.Do(func() (err error) { port, err = nldev.QueryPort(found.IBDevIndex, e.link.Port); return err })
	return err == nil && uint32(e.link.Path.DLID) == port.LID
}
