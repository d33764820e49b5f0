package abi

// The local-service part of RDMA netlink.
const (
	RDMA_NL_LS       = 4
	RDMA_NL_GROUP_LS = 3

	RDMA_NL_LS_OP_RESOLVE     = 0
	RDMA_NL_LS_OP_SET_TIMEOUT = 1
	RDMA_NL_LS_OP_IP_RESOLVE  = 2

	RDMA_NL_LS_F_ERR     = 0x100
	RDMA_NLA_F_MANDATORY = 1 << 13

	LS_RESOLVE_PATH_USE_ALL            = 0
	LS_RESOLVE_PATH_USE_UNIDIRECTIONAL = 1
	LS_RESOLVE_PATH_USE_GMP            = 2

	LS_NLA_TYPE_PATH_RECORD = 1
	LS_NLA_TYPE_TIMEOUT     = 2
	LS_NLA_TYPE_SERVICE_ID  = 3
	LS_NLA_TYPE_DGID        = 4
	LS_NLA_TYPE_SGID        = 5
	LS_NLA_TYPE_TCLASS      = 6
	LS_NLA_TYPE_PKEY        = 7
	LS_NLA_TYPE_QOS_CLASS   = 8
	LS_NLA_TYPE_IPV4        = 9
	LS_NLA_TYPE_IPV6        = 10
)

// The flags of a [PathRecData].
const (
	IB_PATH_GMP             = 1 << 0
	IB_PATH_PRIMARY         = 1 << 1
	IB_PATH_ALTERNATE       = 1 << 2
	IB_PATH_OUTBOUND        = 1 << 3
	IB_PATH_INBOUND         = 1 << 4
	IB_PATH_INBOUND_REVERSE = 1 << 5
	IB_PATH_BIDIRECTIONAL   = IB_PATH_OUTBOUND | IB_PATH_INBOUND_REVERSE
)

// PathRecData is struct ib_path_rec_data.
type PathRecData struct {
	Flags   uint32
	_       uint32
	PathRec [64]byte
}

// LSResolveHeader is struct rdma_ls_resolve_header.
type LSResolveHeader struct {
	DeviceName [64]byte
	PortNum    uint8
	PathUse    uint8
}

// LSIPResolveHeader is struct rdma_ls_ip_resolve_header.
type LSIPResolveHeader struct {
	IfIndex uint32
}
