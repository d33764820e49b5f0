package uverbs

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
)

// IPAddrs returns the IP addresses by which the connection manager knows a GID, the best first:
// routable ones, then IPv4. A link-local one has its zone. On RoCE the only address is the GID.
// On InfiniBand and iWARP they are the addresses of the GID's Interface or, if that is empty, of all
// the port's interfaces that are up. An EFA has no IP address, nor has an InfiniBand port without IPoIB.
func (d *Device) IPAddrs(gid GID) ([]netip.Addr, error) {
	return query(d, "list the IP addresses of", func() ([]netip.Addr, error) { return d.ipAddrs(gid) })
}

func (d *Device) ipAddrs(given GID) (addrs []netip.Addr, err error) {
	if given.Port == 0 {
		return nil, errs.Invalid("the GID has no Port; take it from SelectGID or GID")
	}
	gid, err := d.currentGID(given)
	if err != nil {
		return nil, err
	}
	if d.caps.IWARP && gid.Interface == "" { // In Linux 6.1, config_non_roce_gid_cache records no interface.
		port, err := nldev.Port{}, errors.ErrUnsupported
		if d.index != nil {
			port, err = nldev.QueryPort(*d.index, gid.Port)
		}
		if err != nil {
			return nil, fmt.Errorf("find the interface of port %d: %w", gid.Port, err)
		}
		gid.Interface = port.Interface
	}
	aliases := []GID{gid}
	if gid.Type == GIDInfiniBand {
		links, err := ifaddr.Links()
		if err != nil {
			return nil, err
		}
		aliases = ipAliases(aliases, slices.DeleteFunc(links, func(l ifaddr.Link) bool {
			return !l.Up || gid.Interface != "" && l.Name != gid.Interface
		}), d.caps.IWARP)
	}
	slices.SortStableFunc(aliases, func(a, b GID) int { return cmp.Compare(rank(a, true), rank(b, true)) })
	for _, a := range aliases {
		if linkLocal(a) {
			a.Addr = a.Addr.WithZone(a.Interface)
		}
		if a.Addr.IsValid() {
			addrs = append(addrs, a.Addr)
		}
	}
	return addrs, nil
}

// ipoibAddressSize is the length of an IPoIB interface's hardware address: flags, a QP number and
// the port's GID (ipoib_parent_init). A P_Key child has its parent's GID, and a bond its active link's.
const ipoibAddressSize = 20

// ipAliases builds a RoCE-style GID table for InfiniBand or iWARP, whose GIDs are not IP addresses.
// Each address of a GID's interfaces becomes an entry with that GID's index. An interface that has no
// address gets one entry with a zero Addr.
func ipAliases(gids []GID, links []ifaddr.Link, iwarp bool) (aliases []GID) {
	for _, gid := range gids {
		raw := gid.Addr.As16()
		for _, link := range links {
			hw := link.Hardware
			ours := len(hw) == ipoibAddressSize && bytes.HasSuffix(hw, raw[:])
			if iwarp {
				ours = link.Name == gid.Interface
			}
			if !ours {
				continue
			}
			if link.Addrs == nil {
				link.Addrs = []netip.Addr{{}}
			}
			for _, addr := range link.Addrs {
				aliases = append(aliases, GID{Port: gid.Port, Index: gid.Index, Addr: addr, Type: GIDRoCEv2, Interface: link.Name})
			}
		}
	}
	return aliases
}

// pickByIPoIB chooses among an InfiniBand port's GIDs by the IPoIB interface that fits the
// query. It returns the zero GID if there is none.
func pickByIPoIB(gids []GID, q GIDQuery, route router) (GID, error) {
	if q.Peer.IsLoopback() {
		q.Peer = netip.Addr{}
	}
	isGID := slices.ContainsFunc(gids, func(g GID) bool { return g.Addr == q.Addr.WithZone("") })
	if isGID {
		gids = slices.DeleteFunc(slices.Clone(gids), func(g GID) bool { return g.Addr != q.Addr.WithZone("") })
		q.Addr, q.Peer = netip.Addr{}, netip.Addr{}
	}
	if !q.Peer.IsValid() && !q.Addr.IsValid() && q.Interface == "" {
		return GID{}, nil
	}
	links, err := ifaddr.Links()
	if sys.IsShortage(err) { // If netlink is forbidden, treat the port as having no IPoIB.
		return GID{}, err
	}
	if q.Interface = cmp.Or(q.Interface, q.Addr.Zone()); q.Interface != "" {
		q.Peer = netip.Addr{} // Every address of an interface has the same GID.
	}
	alias, missing := pickGID(ipAliases(gids, links, false), q, mainRoute, route)
	if missing != "" {
		return GID{}, nil
	}
	gid := gids[slices.IndexFunc(gids, func(g GID) bool { return g.Index == alias.Index })]
	gid.Interface = alias.Interface
	return gid, nil
}
