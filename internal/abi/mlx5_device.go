package abi

// What an mlx5 adapter itself reads and writes. Every field of more than a byte is big-endian.

// The layout of a page of doorbells.
const (
	MLX5_ADAPTER_PAGE_SIZE     = 4096
	MLX5_CQ_DOORBELL           = 0x20
	MLX5_BF_OFFSET             = 0x800
	MLX5_NON_FP_BFREGS_PER_UAR = 2

	MLX5_CQ_DB_REQ_NOT_SOL = 1 << 24
)

// The operations of a send queue.
const (
	MLX5_OPCODE_SEND_INVAL     = 0x01
	MLX5_OPCODE_RDMA_WRITE     = 0x08
	MLX5_OPCODE_RDMA_WRITE_IMM = 0x09
	MLX5_OPCODE_SEND           = 0x0a
	MLX5_OPCODE_SEND_IMM       = 0x0b
	MLX5_OPCODE_RDMA_READ      = 0x10
	MLX5_OPCODE_ATOMIC_CS      = 0x11
	MLX5_OPCODE_ATOMIC_FA      = 0x12
	MLX5_OPCODE_UMR            = 0x25
)

// The units and flags of a WQE.
const (
	MLX5_SEND_WQE_DS      = 16
	MLX5_SEND_WQE_BB      = 64
	MLX5_WQE_CTRL_DS_MASK = 0x3f

	MLX5_WQE_CTRL_SOLICITED         = 1 << 1
	MLX5_WQE_CTRL_CQ_UPDATE         = 2 << 2
	MLX5_FENCE_MODE_INITIATOR_SMALL = 1 << 5
	MLX5_FENCE_MODE_SMALL_AND_FENCE = 4 << 5

	MLX5_INLINE_SEG     = 0x80000000
	MLX5_EXTENDED_UD_AV = 0x80000000
)

// What a UMR request changes in a memory key.
const (
	MLX5_UMR_TRANSLATION_OFFSET_EN = 1 << 4
	MLX5_FLAGS_CHECK_FREE          = 1 << 5
	MLX5_UMR_INLINE                = 1 << 7

	MLX5_MKEY_MASK_LEN        = 1 << 0
	MLX5_MKEY_MASK_START_ADDR = 1 << 6
	MLX5_MKEY_MASK_KEY        = 1 << 13
	MLX5_MKEY_MASK_QPN        = 1 << 14
	MLX5_MKEY_MASK_LW         = 1 << 18
	MLX5_MKEY_MASK_RR         = 1 << 19
	MLX5_MKEY_MASK_RW         = 1 << 20
	MLX5_MKEY_MASK_A          = 1 << 21
	MLX5_MKEY_MASK_FREE       = 1 << 29

	MLX5_MKEY_STATUS_FREE  = 1 << 6
	MLX5_PERM_REMOTE_READ  = 1 << 4
	MLX5_PERM_REMOTE_WRITE = 1 << 5
	MLX5_PERM_ATOMIC       = 1 << 6
)

// The kinds of CQE, in the upper half of its last byte.
const (
	MLX5_CQE_OWNER_MASK    = 1
	MLX5_CQE_REQ           = 0
	MLX5_CQE_RESP_WR_IMM   = 1
	MLX5_CQE_RESP_SEND     = 2
	MLX5_CQE_RESP_SEND_IMM = 3
	MLX5_CQE_RESP_SEND_INV = 4
	MLX5_CQE_RESIZE_CQ     = 5
	MLX5_CQE_REQ_ERR       = 13
	MLX5_CQE_RESP_ERR      = 14
	MLX5_CQE_INVALID       = 15
)

// Why a request failed.
const (
	MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR        = 0x01
	MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR         = 0x02
	MLX5_CQE_SYNDROME_LOCAL_PROT_ERR          = 0x04
	MLX5_CQE_SYNDROME_WR_FLUSH_ERR            = 0x05
	MLX5_CQE_SYNDROME_MW_BIND_ERR             = 0x06
	MLX5_CQE_SYNDROME_BAD_RESP_ERR            = 0x10
	MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR        = 0x11
	MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR    = 0x12
	MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR       = 0x13
	MLX5_CQE_SYNDROME_REMOTE_OP_ERR           = 0x14
	MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15
	MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR       = 0x16
	MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR      = 0x22
)

// Mlx5DataSeg is struct mlx5_wqe_data_seg. A window's translation has the same layout.
type Mlx5DataSeg struct {
	ByteCount uint32
	LKey      uint32
	Addr      uint64
}

// Mlx5AtomicSeg is struct mlx5_wqe_atomic_seg.
type Mlx5AtomicSeg struct {
	SwapAdd uint64
	Compare uint64
}

// Mlx5AV is struct mlx5_av, a datagram's destination. On RoCE v2, RLID is the source UDP port.
type Mlx5AV struct {
	QKey       uint32 `c:"key.qkey.qkey"`
	_          uint32
	DQPDCT     uint32
	StatRateSL uint8
	FlMlid     uint8
	RLID       uint16
	_          [4]byte
	RMAC       [6]byte
	TClass     uint8
	HopLimit   uint8
	GRHGIDFl   uint32
	RGID       [16]byte
}

// Mlx5UMRCtrlSeg is struct mlx5_wqe_umr_ctrl_seg.
type Mlx5UMRCtrlSeg struct {
	Flags        uint8
	_            [3]byte
	XltOctowords uint16
	_            uint16
	MkeyMask     uint64
	_            [32]byte
}

// Mlx5MkeySeg is struct mlx5_mkey_seg.
type Mlx5MkeySeg struct {
	Status    uint8
	_         uint8
	Flags     uint8
	_         uint8
	QPNMkey   uint32 `c:"qpn_mkey7_0"`
	_         uint64
	StartAddr uint64
	Len       uint64
	_         [32]byte
}

// Mlx5SRQNextSeg is struct mlx5_wqe_srq_next_seg, with which every slot of an SRQ begins.
type Mlx5SRQNextSeg struct {
	_            uint16
	NextWQEIndex uint16
	_            [12]byte
}

// Mlx5CQE is struct mlx5_cqe64. UserIndex and the fields from OpcodeQPN on hold for a failure too.
type Mlx5CQE struct {
	_          [17]byte
	MLPath     uint8
	_          [4]byte
	SLID       uint16
	FlagsRQPN  uint32
	_          uint32
	UserIndex  uint32 `c:"srqn"`
	Immediate  uint32
	_          uint32
	ByteCnt    uint32
	TimestampH uint32
	TimestampL uint32
	OpcodeQPN  uint32 `c:"sop_drop_qpn"`
	WQECounter uint16
	_          uint8
	OpOwn      uint8
}

// Mlx5ErrCQE is struct mlx5_err_cqe.
type Mlx5ErrCQE struct {
	_             [54]byte
	VendorErrSynd uint8
	Syndrome      uint8
	_             uint64
}

// The rates that a datagram's limit is chosen from, and what is added to one to make its code.
const (
	IB_RATE_2_5_GBPS = 2
	IB_RATE_30_GBPS  = 4
	IB_RATE_20_GBPS  = 6
	IB_RATE_60_GBPS  = 8
	IB_RATE_120_GBPS = 10
	IB_RATE_14_GBPS  = 11
	IB_RATE_56_GBPS  = 12
	IB_RATE_112_GBPS = 13
	IB_RATE_25_GBPS  = 15
	IB_RATE_100_GBPS = 16
	IB_RATE_28_GBPS  = 19
	IB_RATE_50_GBPS  = 20

	MLX5_STAT_RATE_OFFSET = 5
)
