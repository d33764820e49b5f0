package mad

import (
	"net/netip"

	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// AttrClassPortInfo is the ID of [ClassPortInfo], in every class that has it.
const AttrClassPortInfo AttrID = 0x0001

// ClassPortInfo tells what a class's agent supports, where it wants requests
// sent, and where it sends traps.
type ClassPortInfo struct {
	BaseVersion     uint8       `wire:"0,8"`
	ClassVersion    uint8       `wire:"8,8"`
	CapabilityMask  uint16      `wire:"16,16"`
	CapabilityMask2 uint32      `wire:"32,27"`
	RespTimeValue   TimeCode    `wire:"59,5"`
	RedirectGID     netip.Addr  `wire:"64,128"`
	RedirectTC      uint8       `wire:"192,8"`
	RedirectSL      uint8       `wire:"200,4"`
	RedirectFL      uint32      `wire:"204,20"`
	RedirectLID     uverbs.LID  `wire:"224,16"`
	RedirectPKey    uverbs.PKey `wire:"240,16"`
	RedirectQP      work.QPN    `wire:"264,24"`
	RedirectQKey    work.QKey   `wire:"288,32"`
	TrapGID         netip.Addr  `wire:"320,128"`
	TrapTC          uint8       `wire:"448,8"`
	TrapSL          uint8       `wire:"456,4"`
	TrapFL          uint32      `wire:"460,20"`
	TrapLID         uverbs.LID  `wire:"480,16"`
	TrapPKey        uverbs.PKey `wire:"496,16"`
	TrapHL          uint8       `wire:"512,8"`
	TrapQP          work.QPN    `wire:"520,24"`
	TrapQKey        work.QKey   `wire:"544,32"`
}

var classPortInfoLayout = wire.New[ClassPortInfo](72)

// MarshalBinary returns the attribute's 72 bytes.
func (c ClassPortInfo) MarshalBinary() ([]byte, error) { return classPortInfoLayout.Marshal(&c) }

// UnmarshalBinary decodes exactly 72 bytes.
func (c *ClassPortInfo) UnmarshalBinary(b []byte) error { return classPortInfoLayout.Unmarshal(b, c) }
