package cm

import (
	"net/netip"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A REQ requests a connection. "Local" is the sender, here and in every message.
type REQ struct {
	LocalCommID             uint32        `wire:"0,32"`
	VendorID                uint32        `wire:"40,24"` // for enhanced connection establishment
	ServiceID               uint64        `wire:"64,64"`
	LocalCAGUID             uverbs.GUID   `wire:"128,64"`
	LocalQKey               work.QKey     `wire:"224,32"`
	LocalQPN                work.QPN      `wire:"256,24"`
	ResponderResources      uint8         `wire:"280,8"`
	LocalEECN               uint32        `wire:"288,24"`
	InitiatorDepth          uint8         `wire:"312,8"`
	RemoteEECN              uint32        `wire:"320,24"`
	RemoteCMResponseTimeout mad.TimeCode  `wire:"344,5"`
	TransportServiceType    TransportType `wire:"349,2"`
	EndToEndFlowControl     bool          `wire:"351,1"`
	StartingPSN             uverbs.PSN    `wire:"352,24"`
	LocalCMResponseTimeout  mad.TimeCode  `wire:"376,5"`
	RetryCount              uint8         `wire:"381,3"`
	PartitionKey            uverbs.PKey   `wire:"384,16"`
	PathPacketPayloadMTU    mad.MTUCode   `wire:"400,4"`
	RDCExists               bool          `wire:"404,1"`
	RNRRetryCount           uint8         `wire:"405,3"`
	MaxCMRetries            uint8         `wire:"408,4"`
	SRQ                     bool          `wire:"412,1"`
	ExtendedTransportType   uint8         `wire:"413,3"`
	Primary                 Path          `wire:"416,352"`
	Alternate               Path          `wire:"768,352"`
	PrivateData             [92]byte      `wire:"1120,736"`
}

// A Path is the primary or the alternate path of a [REQ].
type Path struct {
	LocalPortLID    uverbs.LID   `wire:"0,16"`
	RemotePortLID   uverbs.LID   `wire:"16,16"`
	LocalPortGID    netip.Addr   `wire:"32,128"`
	RemotePortGID   netip.Addr   `wire:"160,128"`
	FlowLabel       uint32       `wire:"288,20"`
	PacketRate      mad.RateCode `wire:"314,6"`
	TrafficClass    uint8        `wire:"320,8"`
	HopLimit        uint8        `wire:"328,8"`
	SL              uint8        `wire:"336,4"`
	SubnetLocal     bool         `wire:"340,1"`
	LocalACKTimeout mad.TimeCode `wire:"344,5"`
}

// An MRA acknowledges a message whose answer will take longer than usual.
type MRA struct {
	LocalCommID    uint32       `wire:"0,32"`
	RemoteCommID   uint32       `wire:"32,32"`
	MessageMRAed   Subject      `wire:"64,2"`
	ServiceTimeout mad.TimeCode `wire:"72,5"`
	PrivateData    [222]byte    `wire:"80,1776"`
}

// A REJ rejects a connection.
type REJ struct {
	LocalCommID      uint32    `wire:"0,32"`
	RemoteCommID     uint32    `wire:"32,32"`
	MessageRejected  Subject   `wire:"64,2"`
	RejectInfoLength uint8     `wire:"72,7"` // how much of ARI is used; never more than it holds
	Reason           Reason    `wire:"80,16"`
	ARI              [72]byte  `wire:"96,576"` // additional reject information
	PrivateData      [148]byte `wire:"672,1184"`
}

// A REP accepts a connection.
type REP struct {
	LocalCommID         uint32       `wire:"0,32"`
	RemoteCommID        uint32       `wire:"32,32"`
	LocalQKey           work.QKey    `wire:"64,32"`
	LocalQPN            work.QPN     `wire:"96,24"`
	VendorIDHigh        uint8        `wire:"120,8"`
	LocalEECN           uint32       `wire:"128,24"`
	VendorIDMiddle      uint8        `wire:"152,8"`
	StartingPSN         uverbs.PSN   `wire:"160,24"`
	VendorIDLow         uint8        `wire:"184,8"`
	ResponderResources  uint8        `wire:"192,8"`
	InitiatorDepth      uint8        `wire:"200,8"`
	TargetACKDelay      mad.TimeCode `wire:"208,5"`
	FailoverAccepted    uint8        `wire:"213,2"`
	EndToEndFlowControl bool         `wire:"215,1"`
	RNRRetryCount       uint8        `wire:"216,3"`
	SRQ                 bool         `wire:"219,1"`
	LocalCAGUID         uverbs.GUID  `wire:"224,64"`
	PrivateData         [196]byte    `wire:"288,1568"`
}

// An RTU says that a connection is ready to use.
type RTU struct {
	LocalCommID  uint32    `wire:"0,32"`
	RemoteCommID uint32    `wire:"32,32"`
	PrivateData  [224]byte `wire:"64,1792"`
}

// A DREQ requests a disconnection.
type DREQ struct {
	LocalCommID  uint32    `wire:"0,32"`
	RemoteCommID uint32    `wire:"32,32"`
	RemoteQPN    work.QPN  `wire:"64,24"` // or EECN
	PrivateData  [220]byte `wire:"96,1760"`
}

// A DREP answers a [DREQ].
type DREP struct {
	LocalCommID  uint32    `wire:"0,32"`
	RemoteCommID uint32    `wire:"32,32"`
	PrivateData  [224]byte `wire:"64,1792"`
}

// A SIDRREQ asks which datagram QP offers a service.
type SIDRREQ struct {
	RequestID    uint32      `wire:"0,32"`
	PartitionKey uverbs.PKey `wire:"32,16"`
	ServiceID    uint64      `wire:"64,64"`
	PrivateData  [216]byte   `wire:"128,1728"`
}

// A SIDRREP answers a [SIDRREQ].
type SIDRREP struct {
	RequestID                   uint32     `wire:"0,32"`
	Status                      SIDRStatus `wire:"32,8"`
	AdditionalInformationLength uint8      `wire:"40,8"` // never more than AdditionalInformation holds
	VendorIDHigh                uint16     `wire:"48,16"`
	QPN                         work.QPN   `wire:"64,24"`
	VendorIDLow                 uint8      `wire:"88,8"`
	ServiceID                   uint64     `wire:"96,64"`
	QKey                        work.QKey  `wire:"160,32"`
	AdditionalInformation       [72]byte   `wire:"192,576"`
	PrivateData                 [136]byte  `wire:"768,1088"`
}
