package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/sys"
)

// GIDQuery narrows the choice of a GID. Every field is optional.
type GIDQuery struct {
	// Port is the port to choose on. Zero means any active one.
	Port int
	// Peer selects the GID from which the kernel would route to this address through the port's
	// own interfaces. A loopback address means a peer on this machine.
	Peer netip.Addr
	// Addr selects the GID with this local address, which on InfiniBand may be an IPoIB interface's.
	Addr netip.Addr
	// Interface selects among the GIDs of this network interface.
	Interface string
}

// SelectGID chooses the GID to send from. Among those that fit the query, it prefers a GID of this
// network namespace, then RoCE v2, then IPv4. It takes a link-local RoCE GID only if the query requires
// one, because such a GID usually makes connections time out.
//
// On InfiniBand, IP addresses and interfaces are those of IPoIB, and the result's Interface is the
// one that fits the query. If no IPoIB interface routes to Peer, Peer is ignored: verbs need no IP route.
func (d *Device) SelectGID(q GIDQuery) (GID, error) {
	return query(d, "select a GID on", func() (GID, error) {
		if q.Peer.IsValid() && q.Port == 0 && d.attr.Ports > 1 { // Prefer the port that the kernel routes through.
			if gid, err := d.selectGID(q, mainRoute); err == nil || sys.IsShortage(err) {
				return gid, err
			}
		}
		return d.selectGID(q, anyRoute)
	})
}

// OpenFor opens a device, and chooses the GID to send from as [Device.SelectGID] does. With "" for a
// name it takes the first active device that has such a GID. If the query names a Peer, that is the
// device through which the kernel routes to it, or failing that one that needs no IP route.
func OpenFor(deviceName string, q GIDQuery) (*Device, GID, error) {
	if deviceName == "" {
		return openAnyFor(q)
	}
	d, err := Open(deviceName)
	if err != nil {
		return nil, GID{}, err
	}
	gid, err := d.SelectGID(q)
	if err != nil {
		_ = d.Close() // It holds nothing yet.
		return nil, GID{}, err
	}
	return d, gid, nil
}

func openAnyFor(q GIDQuery) (*Device, GID, error) {
	var gid GID
	try := func(routes routeKind) (*Device, error) {
		return openFirst(func(d *Device) (err error) {
			if err = d.enter(); err != nil {
				return err
			}
			defer d.leave()
			gid, err = d.selectGID(q, routes)
			return err
		})
	}
	if !q.Peer.IsValid() {
		d, err := try(mainRouteOrNone)
		return d, gid, fail("open", "a device", err)
	}
	d, err := try(mainRoute)
	if err != nil && !sys.IsShortage(err) {
		d, err = try(mainRouteOrNone)
	}
	return d, gid, fail("open", "a device for "+q.Peer.String(), err)
}

// routeKind says which ways of reaching a peer count.
type routeKind uint8

const (
	mainRoute       routeKind = iota // only the route that the kernel would choose by itself
	mainRouteOrNone                  // that, or a port that does not route by IP
	anyRoute                         // those, or a route through one of the port's interfaces
)

func (d *Device) selectGID(q GIDQuery, routes routeKind) (GID, error) {
	first, last := q.Port, q.Port
	if q.Port == 0 {
		first, last = 1, max(d.attr.Ports, 1)
	}
	var failure error
	for port := first; port <= last; port++ {
		gid, err := d.selectOnPort(port, q, routes)
		if err == nil || sys.IsShortage(err) {
			return gid, err
		}
		failure = cmp.Or(failure, err)
	}
	return GID{}, failure
}

func (d *Device) selectOnPort(port int, q GIDQuery, routes routeKind) (GID, error) {
	attr, err := d.cachedLivePort(port)
	if err != nil {
		return GID{}, err
	}
	all, err := d.gids(port)
	if err != nil {
		return GID{}, err
	}
	return chooseGID(port, all, q, routes, attr.LinkLayer == InfiniBand)
}

// chooseGID is pickGID with the kernel's routes, and if asked with its IPoIB interfaces.
func chooseGID(port int, all []GID, q GIDQuery, routes routeKind, ipoib bool) (GID, error) {
	for _, addr := range []*netip.Addr{&q.Peer, &q.Addr} {
		if index, notNumber := strconv.ParseUint(addr.Zone(), 10, 32); notNumber == nil {
			zone, err := ifaddr.InterfaceName(uint32(index))
			if err != nil {
				return GID{}, err
			}
			*addr = addr.WithZone(cmp.Or(zone, addr.Zone()))
		}
	}
	var shortage error
	route := func(peer netip.Addr, via string) (netip.Addr, error) {
		source, err := ifaddr.SourceAddress(peer, via)
		if sys.IsShortage(err) {
			shortage = fmt.Errorf("find the route to %s: %w", peer, err)
		}
		return source, err
	}
	if ipoib {
		if gid, err := pickByIPoIB(all, q, route); gid.Port != 0 || err != nil {
			return gid, cmp.Or(err, shortage)
		}
	}
	gid, missing := pickGID(all, q, routes, route)
	if shortage != nil {
		return GID{}, shortage
	}
	if missing != "" {
		return GID{}, errs.Explain(ErrNoGID, "port %d has no GID %s; %s", port, missing, choices(all))
	}
	return gid, nil
}

// router returns the source address of the route to peer, through an interface unless that is empty.
type router func(peer netip.Addr, via string) (netip.Addr, error)

// pickGID chooses from one port's GIDs, or else describes the GID that the port is missing.
func pickGID(all []GID, q GIDQuery, routes routeKind, route router) (gid GID, missing string) {
	peer, addr := q.Peer.Unmap(), q.Addr.Unmap().WithZone("")
	gids := slices.DeleteFunc(slices.Clone(all), func(g GID) bool {
		return addr.IsValid() && g.Addr != addr || q.Interface != "" && g.Interface != q.Interface
	})
	wantIPv4 := !peer.Is6()
	slices.SortStableFunc(gids, func(a, b GID) int { return cmp.Compare(rank(a, wantIPv4), rank(b, wantIPv4)) })
	switch {
	case len(gids) == 0 && addr.IsValid():
		return GID{}, "with the address " + addr.String()
	case len(gids) == 0 && q.Interface != "":
		return GID{}, "on " + q.Interface
	case len(gids) == 0:
		return GID{}, "in use"
	case addr.IsValid(), gids[0].Type == GIDInfiniBand && routes != mainRoute:
		return gids[0], ""
	case peer.IsValid() && !peer.IsLoopback():
		return routedGID(gids, peer, routes, route)
	case gids[0].Type == GIDInfiniBand || linkLocal(gids[0]) && q.Interface == "":
		return GID{}, "with a routable address (give its network interface one)"
	}
	return ownGID(gids, route), ""
}

// ownGID returns the first routable GID whose address is in this network namespace, or failing that
// the first. A shared device has the GIDs of the host and of every container.
func ownGID(gids []GID, route router) GID {
	for _, g := range gids {
		if linkLocal(g) {
			break // They are ranked last.
		}
		if source, err := route(g.Addr, g.Interface); err == nil && source == g.Addr {
			return g
		}
	}
	return gids[0]
}

// linkLocal is true of the GID that every RoCE port has, whether or not it has an address.
func linkLocal(g GID) bool { return g.Addr.Is6() && g.Addr.IsLinkLocalUnicast() }

// rank orders GIDs, the best lowest.
func rank(g GID, wantIPv4 bool) (r int) {
	if g.Type == GIDInfiniBand {
		return 0
	}
	for _, worse := range []bool{linkLocal(g), g.Type != GIDRoCEv2, g.Addr.Is4() != wantIPv4} {
		r *= 2
		if worse {
			r++
		}
	}
	return r
}

func routedGID(gids []GID, peer netip.Addr, routes routeKind, route router) (gid GID, missing string) {
	zone := peer.Zone()
	peer = peer.WithZone("")
	vias := []string{zone}
	if zone == "" && (routes == anyRoute || peer.Is6() && peer.IsLinkLocalUnicast()) {
		for _, g := range gids {
			if !slices.Contains(vias, g.Interface) {
				vias = append(vias, g.Interface)
			}
		}
	}
	why := ""
	for _, via := range vias {
		source, err := route(peer, via)
		for _, g := range gids {
			if err == nil && g.Addr == source && (via == "" || via == g.Interface) {
				return g, ""
			}
		}
		switch {
		case err != nil:
			why = cmp.Or(why, err.Error())
		case source == peer && peer.Is6(): // It would get the sender's own MAC address (addr_resolve_neigh).
			why = cmp.Or(why, "that is another interface of this machine, which IPv6 reaches only by loopback; use IPv4, or another network namespace")
		default:
			why = cmp.Or(why, "the route leaves from "+source.String())
		}
	}
	return GID{}, fmt.Sprintf("that routes to %s (%s)", peer, why)
}

var errSourceHasNoPort = errs.Invalid("the Source GID has no Port; take it from SelectGID or GID")

// gidFor returns the GID from which a port reaches a peer's GID.
func (d *Device) gidFor(port int, peer netip.Addr) (GID, error) {
	if _, err := d.cachedLivePort(port); err != nil {
		return GID{}, err
	}
	choose := func(all []GID, err error) (GID, error) {
		if err != nil {
			return GID{}, err
		}
		return chooseGID(port, all, GIDQuery{Peer: peer}, anyRoute, false)
	}
	gid, err := choose(d.gidTables.get(d.now(), port, func() ([]GID, error) { return d.gids(port) }))
	if errors.Is(err, ErrNoGID) { // The route may leave from an address that is newer than the table.
		return choose(d.gids(port))
	}
	return gid, err
}

// sourceGID resolves a config's Source on a port. With no peer to route to, it takes the port's default.
func (d *Device) sourceGID(port int, given GID, peer netip.Addr) (GID, error) {
	switch {
	case given.Port != 0:
		return d.currentGID(given)
	case given != GID{}:
		return GID{}, errSourceHasNoPort
	case peer.IsValid():
		return d.gidFor(port, peer)
	}
	cache := &d.ports[port-1].defaultGID
	if last := cache.Load(); last != nil {
		if gid, err := d.currentGID(*last); err == nil {
			return gid, nil
		}
	}
	gid, err := d.selectOnPort(port, GIDQuery{}, anyRoute)
	if err == nil {
		cache.Store(new(gid))
	}
	return gid, err
}
