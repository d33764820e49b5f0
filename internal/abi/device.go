package abi

// QueryDeviceResp is struct ib_uverbs_query_device_resp.
type QueryDeviceResp struct {
	FWVer                 uint64
	NodeGUID              [8]byte
	SysImageGUID          [8]byte
	MaxMRSize             uint64
	PageSizeCap           uint64
	VendorID              uint32
	VendorPartID          uint32
	HWVer                 uint32
	MaxQP                 uint32
	MaxQPWR               uint32
	DeviceCapFlags        uint32
	MaxSGE                uint32
	MaxSGERd              uint32
	MaxCQ                 uint32
	MaxCQE                uint32
	MaxMR                 uint32
	MaxPD                 uint32
	MaxQPRdAtom           uint32
	MaxEeRdAtom           uint32
	MaxResRdAtom          uint32
	MaxQPInitRdAtom       uint32
	MaxEeInitRdAtom       uint32
	AtomicCap             uint32
	_                     [2]uint32
	MaxMW                 uint32
	_                     [2]uint32
	MaxMcastGrp           uint32
	MaxMcastQPAttach      uint32
	MaxTotalMcastQPAttach uint32
	MaxAH                 uint32
	_                     [2]uint32
	MaxSRQ                uint32
	MaxSRQWR              uint32
	MaxSRQSGE             uint32
	MaxPKeys              uint16
	LocalCAACKDelay       uint8
	PhysPortCnt           uint8
	_                     [4]byte
}

// ExQueryDevice is struct ib_uverbs_ex_query_device.
type ExQueryDevice struct {
	CompMask uint32
	_        uint32
}

// QueryPortResp is struct ib_uverbs_query_port_resp.
type QueryPortResp struct {
	PortCapFlags  uint32
	MaxMsgSz      uint32
	BadPKeyCntr   uint32
	QKeyViolCntr  uint32
	GIDTblLen     uint32
	PKeyTblLen    uint16
	LID           uint16
	SMLID         uint16
	State         uint8
	MaxMTU        uint8
	ActiveMTU     uint8
	LMC           uint8
	MaxVLNum      uint8
	SMSL          uint8
	SubnetTimeout uint8
	InitTypeReply uint8
	ActiveWidth   uint8
	ActiveSpeed   uint8
	PhysState     uint8
	LinkLayer     uint8
	Flags         uint8
	_             uint8
}

// QueryPortRespEx is struct ib_uverbs_query_port_resp_ex.
type QueryPortRespEx struct {
	LegacyResp    QueryPortResp
	PortCapFlags2 uint16
	_             [2]byte
	ActiveSpeedEx uint32
}

// AsyncEventDesc is struct ib_uverbs_async_event_desc.
type AsyncEventDesc struct {
	Element   uint64
	EventType uint32
	_         uint32
}

// CmdHdr is struct ib_uverbs_cmd_hdr.
type CmdHdr struct {
	Command  uint32
	InWords  uint16
	OutWords uint16
}

// ExQueryDeviceResp is struct ib_uverbs_ex_query_device_resp.
type ExQueryDeviceResp struct {
	Base             QueryDeviceResp
	CompMask         uint32
	ResponseLength   uint32
	_                [24]byte
	TimestampMask    uint64
	HCACoreClock     uint64
	DeviceCapFlagsEx uint64
	_                [72]byte
}

// GIDEntry is struct ib_uverbs_gid_entry.
type GIDEntry struct {
	GID           [16]byte
	GIDIndex      uint32
	PortNum       uint32
	GIDType       uint32
	NetdevIfindex uint32
}
