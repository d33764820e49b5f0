package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// Address says how to reach a peer's port.
type Address struct {
	// GID is the peer's GID, which for RoCE v2 is its IP address. Within an InfiniBand subnet it
	// may be left out, and packets then carry no routing header.
	GID netip.Addr
	// LID is the peer's LID, on InfiniBand.
	LID LID
	// GRHOptional means that the peer's InfiniBand port accepts packets with no routing header (GRH).
	// Packets then carry no GID, TrafficClass, FlowLabel or HopLimit. They still have a header if the
	// peer is in another subnet, the local port needs one, or Source is not the port's first GID.
	GRHOptional bool
	// Port is the local port. Zero means the port of Source, or else the first active port.
	Port int
	// Source is the local GID. Zero means the one that routes to the peer.
	Source GID
	// TrafficClass is the IP header's DSCP and ECN byte, on RoCE v2.
	TrafficClass uint8
	// FlowLabel has 20 bits. Adapters derive the UDP source port from it; Soft-RoCE ignores it.
	FlowLabel uint32
	// HopLimit is 64 if zero. On RoCE v2 the kernel replaces it with the route's hop limit.
	HopLimit uint8
	// ServiceLevel, from 0 to 15, selects InfiniBand's virtual lane or Ethernet's priority.
	ServiceLevel uint8
	// PathBits selects one of the local port's LIDs, if it has several.
	PathBits uint8
	// StaticRate throttles the path, as a path record's rate code. Zero means the port's rate.
	StaticRate uint8
}

const (
	defaultHopLimit = 64
	maxFlowLabel    = 1<<20 - 1
	maxServiceLevel = 15

	firstMulticastLID, permissiveLID LID = 0xc000, 0xffff
)

// resolve checks an address and fills in its defaults.
func (d *Device) resolve(a Address) (Address, error) {
	err := cmp.Or(
		bounded("FlowLabel", count(a.FlowLabel), maxFlowLabel),
		bounded("ServiceLevel", int(a.ServiceLevel), maxServiceLevel))
	if err != nil {
		return a, err
	}
	if a.Port, err = d.choosePort(a.Port, a.Source); err != nil {
		return a, err
	}
	fixed, err := d.lastPort(a.Port)
	if err != nil {
		return a, err
	}
	if a.GID = a.GID.Unmap(); a.GID.IsUnspecified() {
		a.GID = netip.Addr{}
	}
	switch {
	case a.LID == 0 && fixed.LinkLayer == InfiniBand:
		return a, errs.Invalid("port %d is on InfiniBand, and the peer's address has no LID", a.Port)
	case !a.GID.IsValid() && fixed.NeedsGRH:
		return a, errs.Invalid("port %d addresses peers by GID, and the peer's address has none", a.Port)
	case !a.GID.IsValid() && a.LID >= firstMulticastLID && a.LID != permissiveLID:
		return a, errs.Invalid("LID %#x is a multicast group's, and the address lacks the group's GID", uint16(a.LID))
	case !a.GID.IsValid():
		return a, nil
	}
	if a.Source, err = d.sourceGID(a.Port, a.Source, a.GID); err != nil {
		return a, err
	}
	// Both ends of a connection must agree on whether there is a GRH, or a QP may drop the other's
	// packets (hfi1_ruc_check_hdr). So the choice depends only on the two endpoints.
	if a.GRHOptional && grhOptional(fixed.NeedsGRH, a.Source) && subnetOf(a.Source.Addr).Contains(a.GID.WithZone("")) {
		a.GID, a.TrafficClass, a.FlowLabel, a.HopLimit = netip.Addr{}, 0, 0, 0
		return a, nil
	}
	a.HopLimit = cmp.Or(a.HopLimit, defaultHopLimit)
	if a.Source.Type == GIDRoCEv2 && a.Source.Addr.Is4() != a.GID.Is4() {
		return a, errs.Explain(ErrNoGID, "the local GID at %s and the peer's, %s, are of different IP versions; select GIDs of one version on both sides", a.Source, a.GID)
	}
	return a, bounded("the Source GID's Index", a.Source.Index, math.MaxUint8)
}

// grhOptional reports whether a LID is enough to address this GID. It is not on a virtual
// port, which may share its LID (rdma_is_grh_required), nor for any GID but the port's first.
func grhOptional(needsGRH bool, gid GID) bool { return !needsGRH && gid.Index == 0 }

// explainUnreachable adds the likely cause when the kernel could not find a resolved address's next hop.
func (a *Address) explainUnreachable(err error) error {
	for _, errno := range []error{syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENXIO, syscall.EADDRNOTAVAIL} {
		if errors.Is(err, errno) {
			return fmt.Errorf("%w: the peer's address, %s, did not resolve from the GID at %s; check that the peer is up and that this GID routes to it", err, a.GID, a.Source)
		}
	}
	return err
}

func (a *Address) qpDest() abi.QPDest {
	dest := abi.QPDest{DLID: uint16(a.LID), SL: a.ServiceLevel, SrcPathBits: a.PathBits, StaticRate: a.StaticRate, PortNum: uint8(a.Port)}
	if a.GID.IsValid() {
		dest.IsGlobal, dest.DGID, dest.SGIDIndex = 1, a.GID.As16(), uint8(a.Source.Index)
		dest.FlowLabel, dest.HopLimit, dest.TrafficClass = a.FlowLabel, a.HopLimit, a.TrafficClass
	}
	return dest
}

func (a *Address) ahAttr() abi.AHAttr {
	d := a.qpDest()
	return abi.AHAttr{
		GRH:  abi.GlobalRoute{DGID: d.DGID, FlowLabel: d.FlowLabel, SGIDIndex: d.SGIDIndex, HopLimit: d.HopLimit, TrafficClass: d.TrafficClass},
		DLID: d.DLID, SL: d.SL, SrcPathBits: d.SrcPathBits, StaticRate: d.StaticRate, IsGlobal: d.IsGlobal, PortNum: d.PortNum,
	}
}

// addressOf is the reverse of qpDest.
func (d *Device) addressOf(dest *abi.QPDest) (a Address, err error) {
	a = Address{LID: LID(dest.DLID), Port: int(dest.PortNum), ServiceLevel: dest.SL, PathBits: dest.SrcPathBits, StaticRate: dest.StaticRate}
	if gid := netip.AddrFrom16(dest.DGID); dest.IsGlobal != 0 && !gid.IsUnspecified() {
		a.GID, a.FlowLabel, a.HopLimit, a.TrafficClass = gid.Unmap(), dest.FlowLabel, dest.HopLimit, dest.TrafficClass
		a.Source = GID{Port: a.Port, Index: int(dest.SGIDIndex)}
		if entry, gone := d.gidEntry(a.Port, a.Source.Index); gone == nil {
			a.Source, err = namedGID(&entry)
		}
	}
	return a, err
}
