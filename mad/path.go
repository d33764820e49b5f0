package mad

import (
	"net/netip"

	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// PathRecordSize is the length of an encoded [PathRecord].
const PathRecordSize = 64

// A PathRecord describes a path from one port to another. It is an attribute
// of the subnet administrator (package sa), and also what the connection
// manager and the kernel's local service exchange.
type PathRecord struct {
	ServiceID              uint64      `wire:"0,64"`
	DGID                   netip.Addr  `wire:"64,128"`
	SGID                   netip.Addr  `wire:"192,128"`
	DLID                   uverbs.LID  `wire:"320,16"`
	SLID                   uverbs.LID  `wire:"336,16"`
	RawTraffic             bool        `wire:"352,1"`
	FlowLabel              uint32      `wire:"356,20"`
	HopLimit               uint8       `wire:"376,8"`
	TClass                 uint8       `wire:"384,8"`
	Reversible             bool        `wire:"392,1"`
	NumbPath               uint8       `wire:"393,7"` // in a query, the most paths wanted for each pair of ports
	PKey                   uverbs.PKey `wire:"400,16"`
	QoSClass               uint16      `wire:"416,12"`
	SL                     uint8       `wire:"428,4"`
	MTUSelector            Selector    `wire:"432,2"`
	MTU                    MTUCode     `wire:"434,6"`
	RateSelector           Selector    `wire:"440,2"`
	Rate                   RateCode    `wire:"442,6"`
	PacketLifeTimeSelector Selector    `wire:"448,2"`
	PacketLifeTime         TimeCode    `wire:"450,6"`
	Preference             uint8       `wire:"456,8"` // lower is better
}

var pathLayout = wire.New[PathRecord](PathRecordSize)

// MarshalBinary returns the record's 64 bytes.
func (p PathRecord) MarshalBinary() ([]byte, error) { return pathLayout.Marshal(&p) }

// UnmarshalBinary decodes exactly 64 bytes.
func (p *PathRecord) UnmarshalBinary(b []byte) error { return pathLayout.Unmarshal(b, p) }

// Reverse returns the record with its source and destination exchanged. That
// is a usable path only if the record is Reversible.
func (p PathRecord) Reverse() PathRecord {
	p.SGID, p.DGID = p.DGID, p.SGID
	p.SLID, p.DLID = p.DLID, p.SLID
	return p
}
