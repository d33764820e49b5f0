package abi

// The user MAD device's constants.
const (
	IB_USER_MAD_ABI_VERSION     = 5
	IB_USER_MAD_REGISTER_AGENT2 = 0xc0281b04
)

// UserMADHdr is struct ib_user_mad_hdr. Its byte arrays are big-endian.
type UserMADHdr struct {
	ID           uint32
	Status       uint32
	TimeoutMS    uint32
	Retries      uint32
	Length       uint32
	QPN          [4]byte
	QKey         [4]byte
	LID          [2]byte
	SL           uint8
	PathBits     uint8
	GRHPresent   uint8
	GIDIndex     uint8
	HopLimit     uint8
	TrafficClass uint8
	GID          [16]byte
	FlowLabel    [4]byte
	PKeyIndex    uint16
	_            [6]byte
}

// UserMADRegReq2 is struct ib_user_mad_reg_req2.
type UserMADRegReq2 struct {
	ID               uint32
	QPN              uint32
	MgmtClass        uint8
	MgmtClassVersion uint8
	_                uint16
	Flags            uint32
	MethodMask       [2]uint64
	OUI              uint32
	RMPPVersion      uint8
	_                [3]byte
}
