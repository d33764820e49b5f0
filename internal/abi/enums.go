package abi

// Drivers.
const (
	RDMA_DRIVER_UNKNOWN    = 0
	RDMA_DRIVER_MLX5       = 1
	RDMA_DRIVER_MLX4       = 2
	RDMA_DRIVER_CXGB3      = 3
	RDMA_DRIVER_CXGB4      = 4
	RDMA_DRIVER_MTHCA      = 5
	RDMA_DRIVER_BNXT_RE    = 6
	RDMA_DRIVER_OCRDMA     = 7
	RDMA_DRIVER_NES        = 8
	RDMA_DRIVER_IRDMA      = 9
	RDMA_DRIVER_VMW_PVRDMA = 10
	RDMA_DRIVER_QEDR       = 11
	RDMA_DRIVER_HNS        = 12
	RDMA_DRIVER_USNIC      = 13
	RDMA_DRIVER_RXE        = 14
	RDMA_DRIVER_HFI1       = 15
	RDMA_DRIVER_QIB        = 16
	RDMA_DRIVER_EFA        = 17
	RDMA_DRIVER_SIW        = 18
	RDMA_DRIVER_ERDMA      = 19
	RDMA_DRIVER_MANA       = 20
)

// Device capabilities.
const (
	IB_UVERBS_DEVICE_MEM_WINDOW         = 1 << 17
	IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21
	IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23
	IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24
	IB_UVERBS_DEVICE_FLUSH_GLOBAL       = 1 << 38
	IB_UVERBS_DEVICE_FLUSH_PERSISTENT   = 1 << 39
	IB_UVERBS_DEVICE_ATOMIC_WRITE       = 1 << 40
	IB_ATOMIC_NONE                      = 0
	IB_ATOMIC_HCA                       = 1
	IB_ATOMIC_GLOB                      = 2
)

// Kinds of node.
const (
	RDMA_NODE_IB_CA       = 1
	RDMA_NODE_IB_SWITCH   = 2
	RDMA_NODE_IB_ROUTER   = 3
	RDMA_NODE_RNIC        = 4
	RDMA_NODE_USNIC       = 5
	RDMA_NODE_USNIC_UDP   = 6
	RDMA_NODE_UNSPECIFIED = 7
)

// Ports.
const (
	IB_PORT_DOWN                                   = 1
	IB_PORT_INIT                                   = 2
	IB_PORT_ARMED                                  = 3
	IB_PORT_ACTIVE                                 = 4
	IB_PORT_ACTIVE_DEFER                           = 5
	IB_PORT_PHYS_STATE_SLEEP                       = 1
	IB_PORT_PHYS_STATE_POLLING                     = 2
	IB_PORT_PHYS_STATE_DISABLED                    = 3
	IB_PORT_PHYS_STATE_PORT_CONFIGURATION_TRAINING = 4
	IB_PORT_PHYS_STATE_LINK_UP                     = 5
	IB_PORT_PHYS_STATE_LINK_ERROR_RECOVERY         = 6
	IB_PORT_PHYS_STATE_PHY_TEST                    = 7
	IB_LINK_LAYER_UNSPECIFIED                      = 0
	IB_LINK_LAYER_INFINIBAND                       = 1
	IB_LINK_LAYER_ETHERNET                         = 2
	IB_SPEED_SDR                                   = 1 << 0
	IB_SPEED_DDR                                   = 1 << 1
	IB_SPEED_QDR                                   = 1 << 2
	IB_SPEED_FDR10                                 = 1 << 3
	IB_SPEED_FDR                                   = 1 << 4
	IB_SPEED_EDR                                   = 1 << 5
	IB_SPEED_HDR                                   = 1 << 6
	IB_SPEED_NDR                                   = 1 << 7
	IB_SPEED_XDR                                   = 1 << 8
	IB_WIDTH_1X                                    = 1 << 0
	IB_WIDTH_4X                                    = 1 << 1
	IB_WIDTH_8X                                    = 1 << 2
	IB_WIDTH_12X                                   = 1 << 3
	IB_WIDTH_2X                                    = 1 << 4
	IB_MTU_256                                     = 1
	IB_MTU_4096                                    = 5
	IB_UVERBS_QPF_GRH_REQUIRED                     = 1 << 0
	IB_UVERBS_GID_TYPE_IB                          = 0
	IB_UVERBS_GID_TYPE_ROCE_V1                     = 1
	IB_UVERBS_GID_TYPE_ROCE_V2                     = 2
)

// Memory regions and windows.
const (
	IB_UVERBS_ACCESS_LOCAL_WRITE      = 1 << 0
	IB_UVERBS_ACCESS_REMOTE_WRITE     = 1 << 1
	IB_UVERBS_ACCESS_REMOTE_READ      = 1 << 2
	IB_UVERBS_ACCESS_REMOTE_ATOMIC    = 1 << 3
	IB_UVERBS_ACCESS_MW_BIND          = 1 << 4
	IB_UVERBS_ACCESS_FLUSH_GLOBAL     = 1 << 8
	IB_UVERBS_ACCESS_FLUSH_PERSISTENT = 1 << 9
	IB_UVERBS_ACCESS_RELAXED_ORDERING = 1 << 20
	IB_MR_REREG_TRANS                 = 1 << 0
	IB_MR_REREG_PD                    = 1 << 1
	IB_MR_REREG_ACCESS                = 1 << 2
	IB_MW_TYPE_1                      = 1
	IB_MW_TYPE_2                      = 2
)

// Queue pairs and shared receive queues.
const (
	IB_UVERBS_QPT_RC     = 2
	IB_UVERBS_QPT_UC     = 3
	IB_UVERBS_QPT_UD     = 4
	IB_UVERBS_QPT_DRIVER = 0xff
	IB_QPS_RESET         = 0
	IB_QPS_INIT          = 1
	IB_QPS_RTR           = 2
	IB_QPS_RTS           = 3
	IB_QPS_SQD           = 4
	IB_QPS_SQE           = 5
	IB_QPS_ERR           = 6
	IB_MIG_MIGRATED      = 0
	IB_MIG_REARM         = 1
	IB_MIG_ARMED         = 2
	IB_UVERBS_SRQT_BASIC = 0
	IB_SRQ_LIMIT         = 1 << 1
)

// A queue pair's attributes.
const (
	IB_QP_STATE               = 1 << 0
	IB_QP_CUR_STATE           = 1 << 1
	IB_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2
	IB_QP_ACCESS_FLAGS        = 1 << 3
	IB_QP_PKEY_INDEX          = 1 << 4
	IB_QP_PORT                = 1 << 5
	IB_QP_QKEY                = 1 << 6
	IB_QP_AV                  = 1 << 7
	IB_QP_PATH_MTU            = 1 << 8
	IB_QP_TIMEOUT             = 1 << 9
	IB_QP_RETRY_CNT           = 1 << 10
	IB_QP_RNR_RETRY           = 1 << 11
	IB_QP_RQ_PSN              = 1 << 12
	IB_QP_MAX_QP_RD_ATOMIC    = 1 << 13
	IB_QP_ALT_PATH            = 1 << 14
	IB_QP_MIN_RNR_TIMER       = 1 << 15
	IB_QP_SQ_PSN              = 1 << 16
	IB_QP_MAX_DEST_RD_ATOMIC  = 1 << 17
	IB_QP_PATH_MIG_STATE      = 1 << 18
	IB_QP_DEST_QPN            = 1 << 20
)

// Work requests.
const (
	IB_UVERBS_WR_RDMA_WRITE           = 0
	IB_UVERBS_WR_RDMA_WRITE_WITH_IMM  = 1
	IB_UVERBS_WR_SEND                 = 2
	IB_UVERBS_WR_SEND_WITH_IMM        = 3
	IB_UVERBS_WR_RDMA_READ            = 4
	IB_UVERBS_WR_ATOMIC_CMP_AND_SWP   = 5
	IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD = 6
	IB_UVERBS_WR_LOCAL_INV            = 7
	IB_UVERBS_WR_BIND_MW              = 8
	IB_UVERBS_WR_SEND_WITH_INV        = 9
	IB_UVERBS_WR_FLUSH                = 14
	IB_UVERBS_WR_ATOMIC_WRITE         = 15
	IB_SEND_FENCE                     = 1 << 0
	IB_SEND_SIGNALED                  = 1 << 1
	IB_SEND_SOLICITED                 = 1 << 2
	IB_SEND_INLINE                    = 1 << 3
	IB_FLUSH_GLOBAL                   = 1 << 0
	IB_FLUSH_PERSISTENT               = 1 << 1
	IB_FLUSH_RANGE                    = 0
	IB_FLUSH_MR                       = 1
)

// A completion's opcode and flags.
const (
	IB_WC_SEND               = 0
	IB_WC_RDMA_WRITE         = 1
	IB_WC_RDMA_READ          = 2
	IB_WC_COMP_SWAP          = 3
	IB_WC_FETCH_ADD          = 4
	IB_WC_BIND_MW            = 5
	IB_WC_LOCAL_INV          = 6
	IB_WC_FLUSH              = 8
	IB_WC_ATOMIC_WRITE       = 9
	IB_WC_RECV               = 128
	IB_WC_RECV_RDMA_WITH_IMM = 129
	IB_WC_GRH                = 1 << 0
	IB_WC_WITH_IMM           = 1 << 1
	IB_WC_WITH_INVALIDATE    = 1 << 2
)

// A completion's status.
const (
	IB_WC_SUCCESS           = 0
	IB_WC_LOC_LEN_ERR       = 1
	IB_WC_LOC_QP_OP_ERR     = 2
	IB_WC_LOC_PROT_ERR      = 4
	IB_WC_WR_FLUSH_ERR      = 5
	IB_WC_MW_BIND_ERR       = 6
	IB_WC_BAD_RESP_ERR      = 7
	IB_WC_LOC_ACCESS_ERR    = 8
	IB_WC_REM_INV_REQ_ERR   = 9
	IB_WC_REM_ACCESS_ERR    = 10
	IB_WC_REM_OP_ERR        = 11
	IB_WC_RETRY_EXC_ERR     = 12
	IB_WC_RNR_RETRY_EXC_ERR = 13
	IB_WC_REM_ABORT_ERR     = 16
	IB_WC_FATAL_ERR         = 19
	IB_WC_RESP_TIMEOUT_ERR  = 20
	IB_WC_GENERAL_ERR       = 21
)

// Asynchronous events.
const (
	IB_EVENT_CQ_ERR              = 0
	IB_EVENT_QP_FATAL            = 1
	IB_EVENT_QP_REQ_ERR          = 2
	IB_EVENT_QP_ACCESS_ERR       = 3
	IB_EVENT_COMM_EST            = 4
	IB_EVENT_SQ_DRAINED          = 5
	IB_EVENT_PATH_MIG            = 6
	IB_EVENT_PATH_MIG_ERR        = 7
	IB_EVENT_DEVICE_FATAL        = 8
	IB_EVENT_PORT_ACTIVE         = 9
	IB_EVENT_PORT_ERR            = 10
	IB_EVENT_LID_CHANGE          = 11
	IB_EVENT_PKEY_CHANGE         = 12
	IB_EVENT_SM_CHANGE           = 13
	IB_EVENT_SRQ_ERR             = 14
	IB_EVENT_SRQ_LIMIT_REACHED   = 15
	IB_EVENT_QP_LAST_WQE_REACHED = 16
	IB_EVENT_CLIENT_REREGISTER   = 17
	IB_EVENT_GID_CHANGE          = 18
)
