package uverbs

import (
	"encoding/binary"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// DeviceAttr is an open device's identity and limits.
type DeviceAttr struct {
	NodeGUID, SystemImageGUID               GUID
	VendorID, VendorPartID, HardwareVersion uint32
	Ports, CompletionVectors                int
	// Capabilities holds the kernel's IB_UVERBS_DEVICE flags. [Device.Supports] answers the usual questions.
	Capabilities uint64
	Atomicity    Atomicity
	// PageSizes has a bit set for each page size that the device can map.
	PageSizes uint64
	MaxMRSize uint64

	// How many objects of each kind there may be.
	MaxPDs, MaxMRs, MaxMWs, MaxAHs, MaxCQs, MaxQPs, MaxSRQs, MaxPKeys int
	// How large a queue may be. [Device.QPLimits] gives the limits for a particular QP.
	MaxCQDepth, MaxQPDepth, MaxSGE, MaxReadSGE, MaxSRQDepth, MaxSRQSGE int
	// How many reads and atomics a QP may issue, a QP may serve, and all QPs together may serve.
	MaxInitiatorDepth, MaxResponderResources, MaxTotalResponderResources int
	// How many multicast groups there may be, with how many QPs in each and in all.
	MaxMulticastGroups, MaxMulticastQPs, MaxTotalMulticastQPs int
	// ACKDelay is the longest that the device delays an acknowledgement: 4.096 µs times a power of two.
	ACKDelay time.Duration
	// ClockHz is the rate of the clock that stamps completions, or zero if none does. The clock
	// wraps round to zero after ClockMask.
	ClockHz, ClockMask uint64
	// Unsignaled reports whether sends may be [work.Unsignaled].
	Unsignaled bool
	// IWARP reports whether the device is an iWARP one, whose QPs only package rdmacm can connect.
	IWARP bool
}

// Atomicity is the scope within which a device's atomic operations are atomic.
type Atomicity uint8

// The kinds of atomicity.
const (
	AtomicNone   Atomicity = abi.IB_ATOMIC_NONE // the device has no atomics
	AtomicDevice Atomicity = abi.IB_ATOMIC_HCA  // among the device's own atomics
	AtomicGlobal Atomicity = abi.IB_ATOMIC_GLOB // among those, and the accesses of CPUs and other devices
)

func (a Atomicity) String() string {
	return enumName(map[Atomicity]string{AtomicNone: "none", AtomicDevice: "device", AtomicGlobal: "global"}, "atomicity", a)
}

// count converts one of the kernel's limits, which some drivers report as all ones.
func count(n uint32) int { return int(min(n, math.MaxInt32)) }

func newDeviceAttr(caps *provider.Capabilities) DeviceAttr {
	a := &caps.Device.Base
	attr := DeviceAttr{
		NodeGUID: GUID(binary.BigEndian.Uint64(a.NodeGUID[:])), SystemImageGUID: GUID(binary.BigEndian.Uint64(a.SysImageGUID[:])),
		VendorID: a.VendorID, VendorPartID: a.VendorPartID, HardwareVersion: a.HWVer,
		Ports: int(a.PhysPortCnt), CompletionVectors: caps.Vectors,
		Capabilities: caps.Device.DeviceCapFlagsEx | uint64(a.DeviceCapFlags), Atomicity: Atomicity(a.AtomicCap),
		PageSizes: a.PageSizeCap, MaxMRSize: a.MaxMRSize,
		MaxPDs: count(a.MaxPD), MaxMRs: count(a.MaxMR), MaxMWs: count(a.MaxMW), MaxAHs: count(a.MaxAH),
		MaxCQs: count(a.MaxCQ), MaxQPs: count(a.MaxQP), MaxSRQs: count(a.MaxSRQ), MaxPKeys: int(a.MaxPKeys),
		MaxCQDepth: count(a.MaxCQE), MaxQPDepth: count(a.MaxQPWR), MaxSGE: count(a.MaxSGE), MaxReadSGE: count(a.MaxSGERd),
		MaxSRQDepth: count(a.MaxSRQWR), MaxSRQSGE: count(a.MaxSRQSGE),
		MaxInitiatorDepth: count(a.MaxQPInitRdAtom), MaxResponderResources: count(a.MaxQPRdAtom),
		MaxTotalResponderResources: count(a.MaxResRdAtom),
		MaxMulticastGroups:         count(a.MaxMcastGrp), MaxMulticastQPs: count(a.MaxMcastQPAttach),
		MaxTotalMulticastQPs: count(a.MaxTotalMcastQPAttach),
		ACKDelay:             ibtime.Span(a.LocalCAACKDelay),
		Unsignaled:           caps.Unsignaled, IWARP: caps.IWARP,
	}
	if caps.Timestamps {
		attr.ClockHz, attr.ClockMask = 1000*caps.Device.HCACoreClock, caps.Device.TimestampMask
	}
	return attr
}

// Attr returns the device's identity and limits.
func (d *Device) Attr() DeviceAttr { return orZero(d).attr }

// Transport is a QP's type of service. More may be added.
type Transport uint8

// The transports.
const (
	RC Transport = iota // reliable, connected to one peer
	UC                  // unreliable, connected to one peer; no reads or atomics
	UD                  // unreliable datagrams of at most one MTU, to any peer
	// SRD is EFA's reliable datagrams, to any peer, which may arrive and complete out of order. A
	// message is at most the port's MaxMessageSize, and a receive buffer needs no room for a GRH. Reads
	// and writes name a destination as sends do, and need no InitiatorDepth.
	SRD
)

var (
	transportNames = map[Transport]string{RC: "RC", UC: "UC", UD: "UD", SRD: "SRD"}
	transportTypes = []uint8{RC: abi.IB_UVERBS_QPT_RC, UC: abi.IB_UVERBS_QPT_UC, UD: abi.IB_UVERBS_QPT_UD, SRD: abi.IB_UVERBS_QPT_DRIVER}
)

func (t Transport) String() string { return enumName(transportNames, "transport", t) }

// Transports lists the transports that the device offers.
func (d *Device) Transports() []Transport {
	var offered []Transport
	for t := range transportTypes {
		if d.findTransport(Transport(t)) != nil {
			offered = append(offered, Transport(t))
		}
	}
	return offered
}

// Supports reports whether the device can carry out an operation on a transport.
func (d *Device) Supports(t Transport, op work.Op) bool {
	found := d.findTransport(t)
	return found != nil && found.Ops.Has(op)
}

func (d *Device) findTransport(t Transport) *provider.Transport {
	if !d.ok() || int(t) >= len(transportTypes) {
		return nil
	}
	for i := range d.caps.Transports {
		if d.caps.Transports[i].Type == transportTypes[t] {
			return &d.caps.Transports[i]
		}
	}
	return nil
}

func (d *Device) transport(t Transport) (*provider.Transport, error) {
	if found := d.findTransport(t); found != nil {
		return found, nil
	}
	return nil, errs.Unsupported("the device has no %s; it offers %s", t, list(d.Transports()))
}

func list[T fmt.Stringer](items []T) string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = item.String()
	}
	return strings.Join(names, ", ")
}
