package sa

import (
	"net/netip"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ClassVersion is the version of the class that this package speaks.
const ClassVersion = 2

// The records' IDs.
const (
	AttrNodeRecord     mad.AttrID = 0x0011
	AttrPathRecord     mad.AttrID = 0x0035
	AttrMCMemberRecord mad.AttrID = 0x0038
)

// HeaderSize is the length of an encoded [Header].
const HeaderSize = 20

// A Header starts the data of every message of the class. Records follow it.
type Header struct {
	SMKey uint64 `wire:"0,64"`
	// AttributeOffset is the distance between a table's records, in 8-byte words.
	AttributeOffset uint16 `wire:"64,16"`
	ComponentMask   uint64 `wire:"96,64"`
}

var headerLayout = wire.New[Header](HeaderSize)

// MarshalBinary returns the header's 20 bytes.
func (h Header) MarshalBinary() ([]byte, error) { return headerLayout.Marshal(&h) }

// UnmarshalBinary decodes exactly 20 bytes.
func (h *Header) UnmarshalBinary(b []byte) error { return headerLayout.Unmarshal(b, h) }

// A PathMask says which fields of a [mad.PathRecord] a query sets.
type PathMask uint64

// The components of a path record. The last three include their selectors.
const (
	PathServiceID      PathMask = 3 << 0
	PathDGID           PathMask = 1 << 2
	PathSGID           PathMask = 1 << 3
	PathDLID           PathMask = 1 << 4
	PathSLID           PathMask = 1 << 5
	PathRawTraffic     PathMask = 1 << 6
	PathFlowLabel      PathMask = 1 << 8
	PathHopLimit       PathMask = 1 << 9
	PathTClass         PathMask = 1 << 10
	PathReversible     PathMask = 1 << 11
	PathNumbPath       PathMask = 1 << 12
	PathPKey           PathMask = 1 << 13
	PathQoSClass       PathMask = 1 << 14
	PathSL             PathMask = 1 << 15
	PathMTU            PathMask = 3 << 16
	PathRate           PathMask = 3 << 18
	PathPacketLifeTime PathMask = 3 << 20
)

// A NodeRecord describes a node as seen through one of its ports.
type NodeRecord struct {
	LID             uverbs.LID          `wire:"0,16"`
	NodeInfo        smp.NodeInfo        `wire:"32,320"`
	NodeDescription smp.NodeDescription `wire:"352,512"`
}

var nodeLayout = wire.New[NodeRecord](108)

// MarshalBinary returns the record's 108 bytes.
func (n NodeRecord) MarshalBinary() ([]byte, error) { return nodeLayout.Marshal(&n) }

// UnmarshalBinary decodes exactly 108 bytes.
func (n *NodeRecord) UnmarshalBinary(b []byte) error { return nodeLayout.Unmarshal(b, n) }

// A NodeMask says which fields of a [NodeRecord] a query sets.
type NodeMask uint64

// The components of a node record.
const (
	NodeLID NodeMask = 1 << iota
	_
	NodeBaseVersion
	NodeClassVersion
	NodeType
	NodeNumPorts
	NodeSystemImageGUID
	NodeGUID
	NodePortGUID
	NodePartitionCap
	NodeDeviceID
	NodeRevision
	NodeLocalPortNum
	NodeVendorID
	NodeDescription
)

// An MCMemberRecord describes a multicast group, or a port's membership of one.
type MCMemberRecord struct {
	MGID                   netip.Addr   `wire:"0,128"`
	PortGID                netip.Addr   `wire:"128,128"`
	QKey                   work.QKey    `wire:"256,32"`
	MLID                   uverbs.LID   `wire:"288,16"`
	MTUSelector            mad.Selector `wire:"304,2"`
	MTU                    mad.MTUCode  `wire:"306,6"`
	TClass                 uint8        `wire:"312,8"`
	PKey                   uverbs.PKey  `wire:"320,16"`
	RateSelector           mad.Selector `wire:"336,2"`
	Rate                   mad.RateCode `wire:"338,6"`
	PacketLifeTimeSelector mad.Selector `wire:"344,2"`
	PacketLifeTime         mad.TimeCode `wire:"346,6"`
	SL                     uint8        `wire:"352,4"`
	FlowLabel              uint32       `wire:"356,20"`
	HopLimit               uint8        `wire:"376,8"`
	Scope                  uint8        `wire:"384,4"`
	JoinState              uint8        `wire:"388,4"`
	ProxyJoin              bool         `wire:"392,1"`
}

var mcMemberLayout = wire.New[MCMemberRecord](52)

// MarshalBinary returns the record's 52 bytes.
func (m MCMemberRecord) MarshalBinary() ([]byte, error) { return mcMemberLayout.Marshal(&m) }

// UnmarshalBinary decodes exactly 52 bytes.
func (m *MCMemberRecord) UnmarshalBinary(b []byte) error { return mcMemberLayout.Unmarshal(b, m) }

// An MCMemberMask says which fields of an [MCMemberRecord] a query sets.
type MCMemberMask uint64

// The components of a membership record. The MTU, the rate and the lifetime
// include their selectors.
const (
	MCMemberMGID           MCMemberMask = 1 << 0
	MCMemberPortGID        MCMemberMask = 1 << 1
	MCMemberQKey           MCMemberMask = 1 << 2
	MCMemberMLID           MCMemberMask = 1 << 3
	MCMemberMTU            MCMemberMask = 3 << 4
	MCMemberTClass         MCMemberMask = 1 << 6
	MCMemberPKey           MCMemberMask = 1 << 7
	MCMemberRate           MCMemberMask = 3 << 8
	MCMemberPacketLifeTime MCMemberMask = 3 << 10
	MCMemberSL             MCMemberMask = 1 << 12
	MCMemberFlowLabel      MCMemberMask = 1 << 13
	MCMemberHopLimit       MCMemberMask = 1 << 14
	MCMemberScope          MCMemberMask = 1 << 15
	MCMemberJoinState      MCMemberMask = 1 << 16
	MCMemberProxyJoin      MCMemberMask = 1 << 17
)
