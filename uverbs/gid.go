package uverbs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/sys"
)

// GID is an entry of a port's GID table: one of the port's own addresses.
//
// As the Source in a config, the zero GID leaves the choice to the library. A GID with only Port
// and Index selects whatever that entry holds. A GID with an Addr is refused if its entry has changed.
type GID struct {
	Port, Index int
	// Addr is an IPv4 address if the entry is IPv4-mapped.
	Addr netip.Addr
	Type GIDType
	// Interface is the network interface that the entry comes from, if any. On InfiniBand, where
	// several may share an entry, only [Device.SelectGID] sets it.
	Interface string
}

func (g GID) String() string {
	s := fmt.Sprintf("index %d", g.Index)
	if g.Addr.IsValid() {
		s += fmt.Sprintf(" (%s, %s)", g.Addr, g.Type)
	}
	return s
}

// GIDType is the protocol that a GID selects.
type GIDType uint8

// The types of GID.
const (
	GIDInfiniBand GIDType = abi.IB_UVERBS_GID_TYPE_IB // also iWARP and EFA
	GIDRoCEv1     GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V1
	GIDRoCEv2     GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V2
)

func (t GIDType) String() string {
	return enumName(map[GIDType]string{GIDInfiniBand: "InfiniBand", GIDRoCEv1: "RoCE v1", GIDRoCEv2: "RoCE v2"}, "GID type", t)
}

// emptyGID reports whether an entry is unused: all zeros, or a subnet's prefix with no GUID.
func emptyGID(addr netip.Addr, layer LinkLayer) bool {
	noGUID := subnetOf(addr).Addr() == addr
	return addr.IsUnspecified() || noGUID && (layer == InfiniBand || addr.IsLinkLocalUnicast())
}

// subnetOf returns the subnet of an InfiniBand GID.
func subnetOf(gid netip.Addr) netip.Prefix { return netip.PrefixFrom(gid, 64).Masked() }

func gidOf(e *abi.GIDEntry) GID {
	return GID{Port: int(e.PortNum), Index: int(e.GIDIndex), Addr: netip.AddrFrom16(e.GID).Unmap(), Type: GIDType(e.GIDType)}
}

func namedGID(e *abi.GIDEntry) (gid GID, err error) {
	if gid = gidOf(e); e.NetdevIfindex != 0 {
		gid.Interface, err = ifaddr.InterfaceName(e.NetdevIfindex)
	}
	return gid, err
}

// GIDs returns the entries in use of a port's GID table.
func (d *Device) GIDs(port int) ([]GID, error) {
	return query(d, "list the GIDs of", func() ([]GID, error) { return d.gids(port) })
}

// GID returns one entry of a port's GID table. If it is not in use, the error lists those that are.
func (d *Device) GID(port, index int) (GID, error) {
	return query(d, "query a GID of", func() (GID, error) {
		entry, err := d.gidEntry(port, index)
		if err != nil {
			return GID{}, err
		}
		return namedGID(&entry)
	})
}

func (d *Device) gids(port int) ([]GID, error) {
	fixed, err := d.lastPort(port)
	if err != nil {
		return nil, err
	}
	var entries []abi.GIDEntry
	awaitFirstGID(fixed.LinkLayer, func() bool {
		entries, err = command.QueryGIDs(d.node)
		return err != nil || slices.ContainsFunc(entries, func(e abi.GIDEntry) bool { return int(e.PortNum) == port && e.GIDIndex == 0 })
	})
	var gids []GID
	for i := range entries {
		if int(entries[i].PortNum) == port && !emptyGID(gidOf(&entries[i]).Addr, fixed.LinkLayer) {
			gid, err := namedGID(&entries[i])
			if err != nil {
				return nil, err
			}
			gids = append(gids, gid)
		}
	}
	return gids, err
}

func (d *Device) gidEntry(port, index int) (entry abi.GIDEntry, err error) {
	fixed, err := d.lastPort(port)
	if err != nil {
		return entry, err
	}
	if index >= 0 && index < fixed.GIDTableSize {
		awaitFirstGID(fixed.LinkLayer, func() bool {
			entry, err = command.QueryGID(d.node, uint8(port), uint32(index))
			return index != 0 || !errors.Is(err, sys.ENODATA)
		})
		if unused := errors.Is(err, sys.ENODATA) || err == nil && emptyGID(gidOf(&entry).Addr, fixed.LinkLayer); !unused {
			return entry, err
		}
	}
	gids, err := d.gids(port)
	if err != nil {
		return entry, errs.Explain(ErrNoGID, "port %d has no GID at index %d", port, index)
	}
	return entry, errs.Explain(ErrNoGID, "port %d has no GID at index %d; %s", port, index, choices(gids))
}

// awaitFirstGID repeats a query until it succeeds. An InfiniBand port always has its first GID,
// but in Linux 6.1 and 6.12, add_modify_gid removes it for a moment whenever the kernel rereads the table.
func awaitFirstGID(layer LinkLayer, found func() bool) {
	const pause, maxPauses = time.Millisecond, 200
	for n := 0; !found() && layer == InfiniBand && n < maxPauses; n++ {
		time.Sleep(pause)
	}
}

func choices(gids []GID) string {
	if len(gids) == 0 {
		return "it has none at all, so give its network interface an address"
	}
	return "choose from " + list(gids)
}

// currentGID checks a caller's GID against the table, since an entry changes when its address is removed.
func (d *Device) currentGID(given GID) (GID, error) {
	query := func() (GID, error) {
		entry, err := d.gidEntry(given.Port, given.Index)
		return gidOf(&entry), err
	}
	want := given.Addr.Unmap()
	now, err := d.gidEntries.get(d.now(), [2]int{given.Port, given.Index}, query)
	if err == nil && want.IsValid() && want != now.Addr { // The caller's GID may be newer than the cache's.
		now, err = query()
	}
	switch {
	case err != nil:
		return GID{}, err
	case want.IsValid() && want != now.Addr:
		return GID{}, errs.Explain(ErrNoGID, "the GID at %s has become %s; select it again", given, now.Addr)
	}
	now.Interface = given.Interface
	return now, nil
}
