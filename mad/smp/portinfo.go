package smp

import (
	"fmt"
	"strings"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// PortInfo gives a port's addresses, state and link settings. A switch has
// its addresses and capabilities on port 0 only.
type PortInfo struct {
	MKey                         uint64               `wire:"0,64"`
	GIDPrefix                    uint64               `wire:"64,64"`
	LID                          uverbs.LID           `wire:"128,16"`
	MasterSMLID                  uverbs.LID           `wire:"144,16"`
	CapabilityMask               uint32               `wire:"160,32"`
	DiagCode                     uint16               `wire:"192,16"`
	MKeyLeasePeriod              uint16               `wire:"208,16"` // in seconds
	LocalPortNum                 uint8                `wire:"224,8"`  // by which the query arrived
	LinkWidthEnabled             Width                `wire:"232,8"`
	LinkWidthSupported           Width                `wire:"240,8"`
	LinkWidthActive              Width                `wire:"248,8"`
	LinkSpeedSupported           Speed                `wire:"256,4"`
	PortState                    uverbs.PortState     `wire:"260,4"`
	PortPhysicalState            uverbs.PhysicalState `wire:"264,4"`
	LinkDownDefaultState         uverbs.PhysicalState `wire:"268,4"`
	MKeyProtectBits              uint8                `wire:"272,2"`
	LMC                          uint8                `wire:"277,3"`
	LinkSpeedActive              Speed                `wire:"280,4"`
	LinkSpeedEnabled             Speed                `wire:"284,4"`
	NeighborMTU                  mad.MTUCode          `wire:"288,4"`
	MasterSMSL                   uint8                `wire:"292,4"`
	VLCap                        VLs                  `wire:"296,4"`
	InitType                     uint8                `wire:"300,4"`
	VLHighLimit                  uint8                `wire:"304,8"`
	VLArbitrationHighCap         uint8                `wire:"312,8"`
	VLArbitrationLowCap          uint8                `wire:"320,8"`
	InitTypeReply                uint8                `wire:"328,4"`
	MTUCap                       mad.MTUCode          `wire:"332,4"`
	VLStallCount                 uint8                `wire:"336,3"`
	HOQLife                      mad.TimeCode         `wire:"339,5"`
	OperationalVLs               VLs                  `wire:"344,4"`
	PartitionEnforcementInbound  bool                 `wire:"348,1"`
	PartitionEnforcementOutbound bool                 `wire:"349,1"`
	FilterRawInbound             bool                 `wire:"350,1"`
	FilterRawOutbound            bool                 `wire:"351,1"`
	MKeyViolations               uint16               `wire:"352,16"`
	PKeyViolations               uint16               `wire:"368,16"`
	QKeyViolations               uint16               `wire:"384,16"`
	GUIDCap                      uint8                `wire:"400,8"`
	ClientReregister             bool                 `wire:"408,1"`
	MulticastPKeyTrapSuppression uint8                `wire:"409,2"`
	SubnetTimeOut                mad.TimeCode         `wire:"411,5"`
	RespTimeValue                mad.TimeCode         `wire:"419,5"`
	LocalPhyErrors               uint8                `wire:"424,4"`
	OverrunErrors                uint8                `wire:"428,4"`
	MaxCreditHint                uint16               `wire:"432,16"`
	LinkRoundTripLatency         uint32               `wire:"456,24"`
	CapabilityMask2              uint16               `wire:"480,16"`
	LinkSpeedExtActive           ExtSpeed             `wire:"496,4"`
	LinkSpeedExtSupported        ExtSpeed             `wire:"500,4"`
	LinkSpeedExtEnabled          ExtSpeed             `wire:"507,5"`
}

var portInfoLayout = wire.New[PortInfo](64)

// MarshalBinary returns the attribute's 64 bytes.
func (p PortInfo) MarshalBinary() ([]byte, error) { return portInfoLayout.Marshal(&p) }

// UnmarshalBinary decodes exactly 64 bytes.
func (p *PortInfo) UnmarshalBinary(b []byte) error { return portInfoLayout.Unmarshal(b, p) }

// Link describes the active width and speed, as in "4x EDR".
func (p PortInfo) Link() string {
	if p.LinkSpeedExtActive != 0 {
		return fmt.Sprintf("%v %v", p.LinkWidthActive, p.LinkSpeedExtActive)
	}
	return fmt.Sprintf("%v %v", p.LinkWidthActive, p.LinkSpeedActive)
}

// VLs is the wire's code for a number of data virtual lanes: 1, 2, 4, 8 and 15
// have the codes 1 to 5.
type VLs uint8

func (v VLs) String() string { return wire.Enum(v, "", "VL0", "VL0-1", "VL0-3", "VL0-7", "VL0-14") }

// Width is a set of link widths.
type Width uint8

// The widths.
const (
	Width1x Width = 1 << iota
	Width4x
	Width8x
	Width12x
	Width2x
)

func (w Width) String() string { return set(w, "1x", "4x", "8x", "12x", "2x") }

// Speed is a set of the original lane speeds.
type Speed uint8

// The speeds: 2.5, 5 and 10 Gb/s a lane.
const (
	SDR Speed = 1 << iota
	DDR
	QDR
)

func (s Speed) String() string { return set(s, "SDR", "DDR", "QDR") }

// ExtSpeed is a set of extended lane speeds. An active one overrides [Speed].
type ExtSpeed uint8

// The extended speeds: 14, 25, 50 and 100 Gb/s a lane.
const (
	FDR ExtSpeed = 1 << iota
	EDR
	HDR
	NDR
)

func (s ExtSpeed) String() string { return set(s, "FDR", "EDR", "HDR", "NDR") }

func set[T ~uint8](v T, names ...string) string {
	if v == 0 {
		return "none"
	}
	var members []string
	for i, name := range names {
		if v>>i&1 != 0 {
			members = append(members, name)
		}
	}
	if unknown := uint8(v) >> len(names) << len(names); unknown != 0 {
		members = append(members, fmt.Sprintf("%#x", unknown))
	}
	return strings.Join(members, "|")
}
