package abi

// The connection manager's commands.
const (
	RDMA_USER_CM_CMD_CREATE_ID     = 0
	RDMA_USER_CM_CMD_DESTROY_ID    = 1
	RDMA_USER_CM_CMD_RESOLVE_ROUTE = 4
	RDMA_USER_CM_CMD_CONNECT       = 6
	RDMA_USER_CM_CMD_LISTEN        = 7
	RDMA_USER_CM_CMD_ACCEPT        = 8
	RDMA_USER_CM_CMD_REJECT        = 9
	RDMA_USER_CM_CMD_DISCONNECT    = 10
	RDMA_USER_CM_CMD_INIT_QP_ATTR  = 11
	RDMA_USER_CM_CMD_GET_EVENT     = 12
	RDMA_USER_CM_CMD_SET_OPTION    = 14
	RDMA_USER_CM_CMD_MIGRATE_ID    = 18
	RDMA_USER_CM_CMD_QUERY         = 19
	RDMA_USER_CM_CMD_BIND          = 20
	RDMA_USER_CM_CMD_RESOLVE_ADDR  = 21
	RDMA_USER_CM_CMD_JOIN_MCAST    = 22
)

// Its events.
const (
	RDMA_CM_EVENT_ADDR_RESOLVED    = 0
	RDMA_CM_EVENT_ADDR_ERROR       = 1
	RDMA_CM_EVENT_ROUTE_RESOLVED   = 2
	RDMA_CM_EVENT_CONNECT_REQUEST  = 4
	RDMA_CM_EVENT_CONNECT_RESPONSE = 5
	RDMA_CM_EVENT_UNREACHABLE      = 7
	RDMA_CM_EVENT_REJECTED         = 8
	RDMA_CM_EVENT_ESTABLISHED      = 9
	RDMA_CM_EVENT_DISCONNECTED     = 10
	RDMA_CM_EVENT_DEVICE_REMOVAL   = 11
	RDMA_CM_EVENT_MULTICAST_JOIN   = 12
	RDMA_CM_EVENT_MULTICAST_ERROR  = 13
	RDMA_CM_EVENT_ADDR_CHANGE      = 14
	RDMA_CM_EVENT_TIMEWAIT_EXIT    = 15
)

// Its options, queries and kinds of membership.
const (
	RDMA_OPTION_ID             = 0
	RDMA_OPTION_ID_TOS         = 0
	RDMA_OPTION_ID_REUSEADDR   = 1
	RDMA_OPTION_ID_AFONLY      = 2
	RDMA_OPTION_ID_ACK_TIMEOUT = 3
	RDMA_OPTION_IB             = 1
	RDMA_OPTION_IB_PATH        = 1

	RDMA_USER_CM_QUERY_ADDR = 0
	RDMA_USER_CM_QUERY_PATH = 1

	RDMA_MC_JOIN_FLAG_FULLMEMBER          = 0
	RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1
)

// Its address families and port spaces.
const (
	AF_INET  = 2
	AF_INET6 = 10
	AF_IB    = 27

	RDMA_PS_TCP = 0x0106
	RDMA_PS_UDP = 0x0111
	RDMA_PS_IB  = 0x013F

	RDMA_UDP_QKEY = 0x01234567
)

// How much private data each of InfiniBand's messages carries.
const (
	IB_CM_REQ_PRIVATE_DATA_SIZE      = 92
	IB_CM_REP_PRIVATE_DATA_SIZE      = 196
	IB_CM_REJ_PRIVATE_DATA_SIZE      = 148
	IB_CM_SIDR_REQ_PRIVATE_DATA_SIZE = 216
	IB_CM_SIDR_REP_PRIVATE_DATA_SIZE = 136
)

// SockaddrStorage holds any of the three kinds of address.
type SockaddrStorage [128]byte

// SockaddrIn is struct sockaddr_in. Its byte arrays are big-endian.
type SockaddrIn struct {
	Family uint16  `c:"sin_family"`
	Port   [2]byte `c:"sin_port"`
	Addr   [4]byte `c:"sin_addr"`
	_      [8]byte
}

// SockaddrIn6 is struct sockaddr_in6. Its byte arrays are big-endian.
type SockaddrIn6 struct {
	Family  uint16  `c:"sin6_family"`
	Port    [2]byte `c:"sin6_port"`
	_       uint32
	Addr    [16]byte `c:"sin6_addr"`
	ScopeID uint32   `c:"sin6_scope_id"`
}

// SockaddrIB is struct sockaddr_ib. Its byte arrays are big-endian.
type SockaddrIB struct {
	Family  uint16  `c:"sib_family"`
	PKey    [2]byte `c:"sib_pkey"`
	_       uint32
	Addr    [16]byte `c:"sib_addr"`
	SID     [8]byte  `c:"sib_sid"`
	SIDMask uint64   `c:"sib_sid_mask"`
	_       uint64
}

// UCMCmdHdr is struct rdma_ucm_cmd_hdr.
type UCMCmdHdr struct {
	Cmd     uint32
	In, Out uint16
}

// UCMCreateID is struct rdma_ucm_create_id.
type UCMCreateID struct {
	UID, Response uint64
	PS            uint16
	QPType        uint8
	_             [5]byte
}

// UCMCreateIDResp is struct rdma_ucm_create_id_resp.
type UCMCreateIDResp struct{ ID uint32 }

// UCMDestroyID is struct rdma_ucm_destroy_id.
type UCMDestroyID struct {
	Response uint64
	ID, _    uint32
}

// UCMDestroyIDResp is struct rdma_ucm_destroy_id_resp.
type UCMDestroyIDResp struct{ EventsReported uint32 }

// UCMMigrateID is struct rdma_ucm_migrate_id.
type UCMMigrateID struct {
	Response uint64
	ID, FD   uint32
}

// UCMMigrateResp is struct rdma_ucm_migrate_resp.
type UCMMigrateResp struct{ EventsReported uint32 }

// UCMBind is struct rdma_ucm_bind.
type UCMBind struct {
	ID          uint32
	AddrSize, _ uint16
	Addr        SockaddrStorage
}

// UCMResolveAddr is struct rdma_ucm_resolve_addr.
type UCMResolveAddr struct {
	ID, TimeoutMS    uint32
	SrcSize, DstSize uint16
	_                uint32
	SrcAddr, DstAddr SockaddrStorage
}

// UCMResolveRoute is struct rdma_ucm_resolve_route.
type UCMResolveRoute struct{ ID, TimeoutMS uint32 }

// UCMQuery is struct rdma_ucm_query.
type UCMQuery struct {
	Response   uint64
	ID, Option uint32
}

// UCMQueryAddrResp is struct rdma_ucm_query_addr_resp. Its byte arrays are big-endian.
type UCMQueryAddrResp struct {
	NodeGUID         [8]byte
	PortNum, _       uint8
	PKey             [2]byte
	SrcSize, DstSize uint16
	SrcAddr, DstAddr SockaddrStorage
	IBDevIndex, _    uint32
}

// UCMQueryPathResp is struct rdma_ucm_query_path_resp. The paths follow it.
type UCMQueryPathResp struct{ NumPaths, _ uint32 }

// UCMConnParam is struct rdma_ucm_conn_param.
type UCMConnParam struct {
	QPNum, QKey                        uint32
	PrivateData                        [256]byte
	PrivateDataLen, SRQ                uint8
	ResponderResources, InitiatorDepth uint8
	FlowControl                        uint8
	RetryCount, RNRRetryCount          uint8
	Valid                              uint8
}

// UCMUDParam is struct rdma_ucm_ud_param.
type UCMUDParam struct {
	QPNum, QKey    uint32
	AHAttr         AHAttr
	PrivateData    [256]byte
	PrivateDataLen uint8
	_              [7]byte
}

// UCMConnect is struct rdma_ucm_connect.
type UCMConnect struct {
	ConnParam UCMConnParam
	ID        uint32
	_         [3]uint32
}

// UCMListen is struct rdma_ucm_listen.
type UCMListen struct{ ID, Backlog uint32 }

// UCMAccept is struct rdma_ucm_accept.
type UCMAccept struct {
	UID       uint64
	ConnParam UCMConnParam
	ID        uint32
	_         [3]uint32
}

// UCMReject is struct rdma_ucm_reject.
type UCMReject struct {
	ID                     uint32
	PrivateDataLen, Reason uint8
	_                      [2]byte
	PrivateData            [256]byte
}

// UCMDisconnect is struct rdma_ucm_disconnect.
type UCMDisconnect struct{ ID uint32 }

// UCMInitQPAttr is struct rdma_ucm_init_qp_attr.
type UCMInitQPAttr struct {
	Response    uint64
	ID, QPState uint32
}

// UCMQPAttr is struct ib_uverbs_qp_attr.
type UCMQPAttr struct {
	QPAttrMask, QPState, CurQPState, PathMTU, PathMigState uint32
	QKey, RQPSN, SQPSN, DestQPNum, QPAccessFlags           uint32
	AHAttr, AltAHAttr                                      AHAttr
	_                                                      [5]uint32
	PKeyIndex, AltPKeyIndex                                uint16
	_                                                      [2]uint8
	MaxRdAtomic, MaxDestRdAtomic, MinRNRTimer, PortNum     uint8
	Timeout, RetryCnt, RNRRetry, AltPortNum, AltTimeout    uint8
	_                                                      [5]uint8
}

// UCMJoinMcast is struct rdma_ucm_join_mcast.
type UCMJoinMcast struct {
	Response, UID       uint64
	ID                  uint32
	AddrSize, JoinFlags uint16
	Addr                SockaddrStorage
}

// UCMGetEvent is struct rdma_ucm_get_event.
type UCMGetEvent struct{ Response uint64 }

// UCMEventResp is struct rdma_ucm_event_resp. Param holds a UCMConnParam or a UCMUDParam.
type UCMEventResp struct {
	UID       uint64
	ID, Event uint32
	Status    int32
	Param     [304]byte
	_         [3]uint32
}

// UCMSetOption is struct rdma_ucm_set_option.
type UCMSetOption struct {
	OptVal                     uint64
	ID, Level, OptName, OptLen uint32
}
