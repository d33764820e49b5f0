package abi

// The EFA driver's constants.
const (
	EFA_UVERBS_ABI_VERSION = 1

	EFA_ALLOC_UCONTEXT_CMD_COMP_TX_BATCH  = 1 << 0
	EFA_ALLOC_UCONTEXT_CMD_COMP_MIN_SQ_WR = 1 << 1

	EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE = 1 << 0
	EFA_USER_CMDS_SUPP_UDATA_CREATE_AH    = 1 << 1

	EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL = 1 << 0
	EFA_CREATE_CQ_WITH_SGID               = 1 << 1
	EFA_CREATE_CQ_RESP_DB_OFF             = 1 << 0

	EFA_QP_DRIVER_TYPE_SRD = 0

	EFA_QUERY_DEVICE_CAPS_RDMA_READ        = 1 << 0
	EFA_QUERY_DEVICE_CAPS_RNR_RETRY        = 1 << 1
	EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS = 1 << 2
	EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID     = 1 << 3
	EFA_QUERY_DEVICE_CAPS_RDMA_WRITE       = 1 << 5
)

// EFAAllocContext is struct efa_ibv_alloc_ucontext_cmd.
type EFAAllocContext struct {
	CompMask uint32
	_        [4]byte
}

// EFAAllocContextResp is struct efa_ibv_alloc_ucontext_resp.
type EFAAllocContextResp struct {
	CompMask          uint32
	CmdsSuppUdataMask uint32
	SubCQsPerCQ       uint16
	InlineBufSize     uint16
	MaxLLQSize        uint32
	MaxTxBatch        uint16
	MinSQWR           uint16
	_                 [4]byte
}

// EFAQueryDeviceResp is struct efa_ibv_ex_query_device_resp.
type EFAQueryDeviceResp struct {
	CompMask    uint32
	MaxSQWR     uint32
	MaxRQWR     uint32
	MaxSQSGE    uint16
	MaxRQSGE    uint16
	MaxRDMASize uint32
	DeviceCaps  uint32
}

// EFAAllocPDResp is struct efa_ibv_alloc_pd_resp.
type EFAAllocPDResp struct {
	CompMask uint32
	PDN      uint16
	_        [2]byte
}

// EFACreateCQ is struct efa_ibv_create_cq.
type EFACreateCQ struct {
	CompMask    uint32
	CQEntrySize uint32
	NumSubCQs   uint16
	Flags       uint8
	_           [5]byte
}

// EFACreateCQResp is struct efa_ibv_create_cq_resp.
type EFACreateCQResp struct {
	CompMask  uint32
	_         [4]byte
	QMmapKey  uint64
	QMmapSize uint64
	CQIdx     uint16
	_         [2]byte
	DBOff     uint32
	DBMmapKey uint64
}

// EFACreateQP is struct efa_ibv_create_qp. Linux 6.1 knows only the first 16 bytes, and accepts more if they are zero.
type EFACreateQP struct {
	CompMask     uint32
	RQRingSize   uint32
	SQRingSize   uint32
	DriverQPType uint32
	Flags        uint16
	_            [6]byte
}

// EFACreateQPResp is struct efa_ibv_create_qp_resp.
type EFACreateQPResp struct {
	CompMask       uint32
	RQDBOffset     uint32
	SQDBOffset     uint32
	LLQDescOffset  uint32
	RQMmapKey      uint64
	RQMmapSize     uint64
	RQDBMmapKey    uint64
	SQDBMmapKey    uint64
	LLQDescMmapKey uint64
	SendSubCQIdx   uint16
	RecvSubCQIdx   uint16
	_              [4]byte
}

// EFACreateAHResp is struct efa_ibv_create_ah_resp.
type EFACreateAHResp struct {
	CompMask         uint32
	EFAAddressHandle uint16
	_                [2]byte
}

// IB_WC_REM_INV_RD_REQ_ERR is the status by which EFA reports a destination QP that does not exist.
const IB_WC_REM_INV_RD_REQ_ERR = 15
