package smp

import (
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// The attributes' IDs.
const (
	AttrNodeDescription mad.AttrID = 0x0010
	AttrNodeInfo        mad.AttrID = 0x0011
	AttrSwitchInfo      mad.AttrID = 0x0012
	AttrPortInfo        mad.AttrID = 0x0015
)

// NodeInfo identifies a node, and the port by which the query reached it.
type NodeInfo struct {
	BaseVersion     uint8           `wire:"0,8"`
	ClassVersion    uint8           `wire:"8,8"`
	NodeType        uverbs.NodeType `wire:"16,8"`
	NumPorts        uint8           `wire:"24,8"`
	SystemImageGUID uverbs.GUID     `wire:"32,64"`
	NodeGUID        uverbs.GUID     `wire:"96,64"`
	PortGUID        uverbs.GUID     `wire:"160,64"`
	PartitionCap    uint16          `wire:"224,16"`
	DeviceID        uint16          `wire:"240,16"`
	Revision        uint32          `wire:"256,32"`
	LocalPortNum    uint8           `wire:"288,8"`
	VendorID        uint32          `wire:"296,24"`
}

var nodeInfoLayout = wire.New[NodeInfo](40)

// MarshalBinary returns the attribute's 40 bytes.
func (n NodeInfo) MarshalBinary() ([]byte, error) { return nodeInfoLayout.Marshal(&n) }

// UnmarshalBinary decodes exactly 40 bytes.
func (n *NodeInfo) UnmarshalBinary(b []byte) error { return nodeInfoLayout.Unmarshal(b, n) }

// NodeDescription is a node's name for itself.
type NodeDescription struct {
	// NodeString may hold any bytes but NUL, as the node chose them.
	NodeString string `wire:"0,512"`
}

var nodeDescriptionLayout = wire.New[NodeDescription](64)

// MarshalBinary returns the attribute's 64 bytes.
func (n NodeDescription) MarshalBinary() ([]byte, error) { return nodeDescriptionLayout.Marshal(&n) }

// UnmarshalBinary decodes exactly 64 bytes.
func (n *NodeDescription) UnmarshalBinary(b []byte) error {
	return nodeDescriptionLayout.Unmarshal(b, n)
}

// SwitchInfo gives a switch's capacities and settings.
type SwitchInfo struct {
	LinearFDBCap                      uint16       `wire:"0,16"`
	RandomFDBCap                      uint16       `wire:"16,16"`
	MulticastFDBCap                   uint16       `wire:"32,16"`
	LinearFDBTop                      uverbs.LID   `wire:"48,16"`
	DefaultPort                       uint8        `wire:"64,8"`
	DefaultMulticastPrimaryPort       uint8        `wire:"72,8"`
	DefaultMulticastNotPrimaryPort    uint8        `wire:"80,8"`
	LifeTimeValue                     mad.TimeCode `wire:"88,5"`
	PortStateChange                   bool         `wire:"93,1"`
	OptimizedSLtoVLMappingProgramming uint8        `wire:"94,2"`
	LIDsPerPort                       uint16       `wire:"96,16"`
	PartitionEnforcementCap           uint16       `wire:"112,16"`
	InboundEnforcementCap             bool         `wire:"128,1"`
	OutboundEnforcementCap            bool         `wire:"129,1"`
	FilterRawInboundCap               bool         `wire:"130,1"`
	FilterRawOutboundCap              bool         `wire:"131,1"`
	EnhancedPort0                     bool         `wire:"132,1"`
	MulticastFDBTop                   uverbs.LID   `wire:"144,16"`
}

var switchInfoLayout = wire.New[SwitchInfo](20)

// MarshalBinary returns the attribute's 20 bytes.
func (s SwitchInfo) MarshalBinary() ([]byte, error) { return switchInfoLayout.Marshal(&s) }

// UnmarshalBinary decodes exactly 20 bytes.
func (s *SwitchInfo) UnmarshalBinary(b []byte) error { return switchInfoLayout.Unmarshal(b, s) }
