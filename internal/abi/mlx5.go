package abi

// The mlx5 driver's part of the commands.

// MLX5_IB_UVERBS_ABI_VERSION is the only version of the driver's ABI.
const MLX5_IB_UVERBS_ABI_VERSION = 1

// What a context is asked for, and what it answers.
const (
	MLX5_LIB_CAP_4K_UAR  = 1 << 0
	MLX5_LIB_CAP_DYN_UAR = 1 << 1

	MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE = 1 << 2
)

// The flags of a new CQ or QP.
const (
	MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX = 1 << 1
	MLX5_QP_FLAG_SCATTER_CQE               = 1 << 1
	MLX5_QP_FLAG_UAR_PAGE_INDEX            = 1 << 10
)

// The object that stands for a page of doorbells.
const (
	MLX5_IB_OBJECT_UAR             = 0x1008
	MLX5_IB_METHOD_UAR_OBJ_ALLOC   = 0x1000
	MLX5_IB_METHOD_UAR_OBJ_DESTROY = 0x1001

	MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE      = 0x1000
	MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE        = 0x1001
	MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET = 0x1002
	MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH = 0x1003
	MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID     = 0x1004
	MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE    = 0x1000

	MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF = 0
	MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC = 1

	MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX = 0x1002
)

// Mlx5AllocUcontextReq is struct mlx5_ib_alloc_ucontext_req_v2.
type Mlx5AllocUcontextReq struct {
	TotalNumBfregs      uint32
	NumLowLatencyBfregs uint32
	Flags               uint32
	CompMask            uint32
	MaxCQEVersion       uint8
	_                   [7]byte
	LibCaps             uint64
}

// Mlx5AllocUcontextResp is struct mlx5_ib_alloc_ucontext_resp.
type Mlx5AllocUcontextResp struct {
	QPTabSize       uint32
	BFRegSize       uint32
	TotBfregs       uint32
	CacheLineSize   uint32
	MaxSQDescSz     uint16
	MaxRQDescSz     uint16
	MaxSendWQEBB    uint32
	MaxRecvWR       uint32
	MaxSRQRecvWR    uint32
	NumPorts        uint16
	FlowActionFlags uint16
	CompMask        uint32
	ResponseLength  uint32
	CQEVersion      uint8
	_               [15]byte
	NumUARsPerPage  uint32
	_               uint64
}

// Mlx5AllocPDResp is struct mlx5_ib_alloc_pd_resp.
type Mlx5AllocPDResp struct {
	PDN uint32
}

// Mlx5CreateCQ is struct mlx5_ib_create_cq.
type Mlx5CreateCQ struct {
	BufAddr      uint64
	DBAddr       uint64
	CQESize      uint32
	_            uint16
	Flags        uint16
	UARPageIndex uint16
	_            [6]byte
}

// Mlx5CreateCQResp is struct mlx5_ib_create_cq_resp.
type Mlx5CreateCQResp struct {
	CQN uint32
	_   uint32
}

// Mlx5ResizeCQ is struct mlx5_ib_resize_cq.
type Mlx5ResizeCQ struct {
	BufAddr uint64
	CQESize uint16
	_       [6]byte
}

// Mlx5CreateSRQ is struct mlx5_ib_create_srq.
type Mlx5CreateSRQ struct {
	BufAddr uint64
	DBAddr  uint64
	Flags   uint32
	_       uint32
	UIdx    uint32
	_       uint32
}

// Mlx5CreateSRQResp is struct mlx5_ib_create_srq_resp.
type Mlx5CreateSRQResp struct {
	SRQN uint32
	_    uint32
}

// Mlx5CreateQP is struct mlx5_ib_create_qp.
type Mlx5CreateQP struct {
	BufAddr    uint64
	DBAddr     uint64
	SQWQECount uint32
	RQWQECount uint32
	RQWQEShift uint32
	Flags      uint32
	UIdx       uint32
	BfregIndex uint32
	SQBufAddr  uint64
	ECEOptions uint32
	_          uint32
}

// Mlx5CreateQPResp is struct mlx5_ib_create_qp_resp.
type Mlx5CreateQPResp struct {
	BfregIndex uint32
	ECEOptions uint32
	CompMask   uint32
	_          [5]uint32
	_          uint64
}

// Mlx5CreateAHResp is struct mlx5_ib_create_ah_resp.
type Mlx5CreateAHResp struct {
	ResponseLength uint32
	DMAC           [6]byte
	_              [6]byte
}
