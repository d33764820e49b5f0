package abi

// Soft-iWARP's limits.
const (
	SIW_ABI_VERSION = 1
	SIW_MAX_SGE     = 6
	SIW_MAX_INLINE  = 80
)

// Soft-iWARP's opcodes.
const (
	SIW_OP_WRITE   = 0
	SIW_OP_READ    = 1
	SIW_OP_SEND    = 3
	SIW_OP_RECEIVE = 8
)

// The flags of a Soft-iWARP queue entry.
const (
	SIW_WQE_VALID      = 1
	SIW_WQE_INLINE     = 2
	SIW_WQE_SIGNALLED  = 4
	SIW_WQE_SOLICITED  = 8
	SIW_WQE_READ_FENCE = 16
)

// SIW_NOTIFY_ALL arms a CQ for its next completion.
const SIW_NOTIFY_ALL = 7

// Soft-iWARP's statuses.
const (
	SIW_WC_SUCCESS = iota
	SIW_WC_LOC_LEN_ERR
	SIW_WC_LOC_PROT_ERR
	SIW_WC_LOC_QP_OP_ERR
	SIW_WC_WR_FLUSH_ERR
	SIW_WC_BAD_RESP_ERR
	SIW_WC_LOC_ACCESS_ERR
	SIW_WC_REM_ACCESS_ERR
	SIW_WC_REM_INV_REQ_ERR
	SIW_WC_GENERAL_ERR
)

// SIWAllocContextResp is struct siw_uresp_alloc_ctx.
type SIWAllocContextResp struct {
	DevID uint32
	_     uint32
}

// SIWCreateCQResp is struct siw_uresp_create_cq.
type SIWCreateCQResp struct {
	CQID   uint32
	NumCQE uint32
	CQKey  uint64
}

// SIWCreateQPResp is struct siw_uresp_create_qp.
type SIWCreateQPResp struct {
	QPID   uint32
	NumSQE uint32
	NumRQE uint32
	_      uint32
	SQKey  uint64
	RQKey  uint64
}

// SIWCreateSRQResp is struct siw_uresp_create_srq.
type SIWCreateSRQResp struct {
	NumRQE uint32
	_      uint32
	SRQKey uint64
}

// SIWRegMR is struct siw_ureq_reg_mr.
type SIWRegMR struct {
	STagKey uint8
	_       [7]byte
}

// SIWRegMRResp is struct siw_uresp_reg_mr.
type SIWRegMRResp struct {
	STag uint32
	_    uint32
}

// SIWSendWQE is struct siw_sqe. Inline data takes the place of every SGE but the first.
type SIWSendWQE struct {
	ID     uint64
	Flags  uint16
	NumSGE uint8
	Opcode uint8
	RKey   uint32
	RAddr  uint64
	SGE    [SIW_MAX_SGE]SGE
}

// SIWRecvWQE is struct siw_rqe.
type SIWRecvWQE struct {
	ID     uint64
	Flags  uint16
	NumSGE uint8
	Opcode uint8
	_      uint32
	SGE    [SIW_MAX_SGE]SGE
}

// SIWCQE is struct siw_cqe.
type SIWCQE struct {
	ID     uint64
	Flags  uint8
	Opcode uint8
	Status uint16
	Bytes  uint32
	_      uint64
	QPID   uint64
}

// SIWCQControl is struct siw_cq_ctrl, which follows a CQ's entries.
type SIWCQControl struct {
	Flags uint32
	_     uint32
}
