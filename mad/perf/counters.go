package perf

import (
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
)

// The attributes' IDs.
const (
	AttrPortCounters         mad.AttrID = 0x0012
	AttrPortCountersExtended mad.AttrID = 0x001d
)

// PortCounters holds a port's plain counters, which stop at their largest
// value instead of wrapping. Data is counted in units of four bytes.
type PortCounters struct {
	PortSelect                   uint8  `wire:"8,8"`
	CounterSelect                uint16 `wire:"16,16"`
	SymbolErrorCounter           uint16 `wire:"32,16"`
	LinkErrorRecoveryCounter     uint8  `wire:"48,8"`
	LinkDownedCounter            uint8  `wire:"56,8"`
	PortRcvErrors                uint16 `wire:"64,16"`
	PortRcvRemotePhysicalErrors  uint16 `wire:"80,16"`
	PortRcvSwitchRelayErrors     uint16 `wire:"96,16"`
	PortXmitDiscards             uint16 `wire:"112,16"`
	PortXmitConstraintErrors     uint8  `wire:"128,8"`
	PortRcvConstraintErrors      uint8  `wire:"136,8"`
	CounterSelect2               uint8  `wire:"144,8"`
	LocalLinkIntegrityErrors     uint8  `wire:"152,4"`
	ExcessiveBufferOverrunErrors uint8  `wire:"156,4"`
	QP1Dropped                   uint16 `wire:"160,16"`
	VL15Dropped                  uint16 `wire:"176,16"`
	PortXmitData                 uint32 `wire:"192,32"`
	PortRcvData                  uint32 `wire:"224,32"`
	PortXmitPkts                 uint32 `wire:"256,32"`
	PortRcvPkts                  uint32 `wire:"288,32"`
	PortXmitWait                 uint32 `wire:"320,32"`
}

var countersLayout = wire.New[PortCounters](44)

// MarshalBinary returns the attribute's 44 bytes.
func (p PortCounters) MarshalBinary() ([]byte, error) { return countersLayout.Marshal(&p) }

// UnmarshalBinary decodes exactly 44 bytes.
func (p *PortCounters) UnmarshalBinary(b []byte) error { return countersLayout.Unmarshal(b, p) }

// PortCountersExtended holds a port's 64-bit counters. Data is counted in
// units of four bytes.
type PortCountersExtended struct {
	PortSelect            uint8  `wire:"8,8"`
	CounterSelect         uint16 `wire:"16,16"`
	CounterSelect2        uint32 `wire:"32,32"`
	PortXmitData          uint64 `wire:"64,64"`
	PortRcvData           uint64 `wire:"128,64"`
	PortXmitPkts          uint64 `wire:"192,64"`
	PortRcvPkts           uint64 `wire:"256,64"`
	PortUnicastXmitPkts   uint64 `wire:"320,64"`
	PortUnicastRcvPkts    uint64 `wire:"384,64"`
	PortMulticastXmitPkts uint64 `wire:"448,64"`
	PortMulticastRcvPkts  uint64 `wire:"512,64"`
	// Errors counts only with [Cap2ExtendedErrors].
	Errors ExtendedErrors `wire:"576,896"`
}

// ExtendedErrors is the optional part of [PortCountersExtended].
type ExtendedErrors struct {
	SymbolErrorCounter           uint64 `wire:"0,64"`
	LinkErrorRecoveryCounter     uint64 `wire:"64,64"`
	LinkDownedCounter            uint64 `wire:"128,64"`
	PortRcvErrors                uint64 `wire:"192,64"`
	PortRcvRemotePhysicalErrors  uint64 `wire:"256,64"`
	PortRcvSwitchRelayErrors     uint64 `wire:"320,64"`
	PortXmitDiscards             uint64 `wire:"384,64"`
	PortXmitConstraintErrors     uint64 `wire:"448,64"`
	PortRcvConstraintErrors      uint64 `wire:"512,64"`
	LocalLinkIntegrityErrors     uint64 `wire:"576,64"`
	ExcessiveBufferOverrunErrors uint64 `wire:"640,64"`
	VL15Dropped                  uint64 `wire:"704,64"`
	PortXmitWait                 uint64 `wire:"768,64"`
	QP1Dropped                   uint64 `wire:"832,64"`
}

var extendedLayout = wire.New[PortCountersExtended](184)

// MarshalBinary returns the attribute's 184 bytes.
func (p PortCountersExtended) MarshalBinary() ([]byte, error) { return extendedLayout.Marshal(&p) }

// UnmarshalBinary decodes exactly 184 bytes.
func (p *PortCountersExtended) UnmarshalBinary(b []byte) error { return extendedLayout.Unmarshal(b, p) }
