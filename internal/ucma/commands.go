package ucma

import (
	"encoding/binary"
	"math"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
)

// MaxPrivateData is the most that a command can carry.
const MaxPrivateData = math.MaxUint8

func milliseconds(d time.Duration) uint32 {
	return uint32(min((d-1)/time.Millisecond+1, math.MaxInt32))
}

func (id *ID) setOption(level, name uint32, value []byte) error {
	cmd := abi.UCMSetOption{ID: id.number, Level: level, OptName: name, OptLen: uint32(len(value))}
	return id.do(abi.RDMA_USER_CM_CMD_SET_OPTION, 0, abi.Bytes(&cmd), &cmd.OptVal, value)
}

// SetTOS must come before ResolveRoute.
func (id *ID) SetTOS(tos uint8) error {
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_TOS, []byte{tos})
}

// SetACKTimeout reaches a RoCE peer only if it comes before ResolveRoute.
func (id *ID) SetACKTimeout(code uint8) error {
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_ACK_TIMEOUT, []byte{code})
}

// ReuseAddr must come before Bind.
func (id *ID) ReuseAddr() error {
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_REUSEADDR, binary.NativeEndian.AppendUint32(nil, 1))
}

// SetAFOnly makes a wildcard take requests of its own address family only. It must come before Bind.
func (id *ID) SetAFOnly() error {
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_AFONLY, binary.NativeEndian.AppendUint32(nil, 1))
}

// SetPath takes the place of ResolveRoute, and raises the same event.
func (id *ID) SetPath(record []byte) error {
	path := abi.PathRecData{Flags: abi.IB_PATH_GMP | abi.IB_PATH_PRIMARY | abi.IB_PATH_BIDIRECTIONAL}
	copy(path.PathRec[:], record)
	return id.setOption(abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH, abi.Bytes(&path))
}

// Bind gives the ID a local address, which is a sockaddr.
func (id *ID) Bind(addr []byte) error {
	cmd := abi.UCMBind{ID: id.number}
	cmd.AddrSize = uint16(copy(cmd.Addr[:], addr))
	return id.do(abi.RDMA_USER_CM_CMD_BIND, 0, abi.Bytes(&cmd), nil, nil)
}

// ResolveAddr starts to find the device that reaches a sockaddr.
func (id *ID) ResolveAddr(addr []byte, timeout time.Duration) error {
	cmd := abi.UCMResolveAddr{ID: id.number, TimeoutMS: milliseconds(timeout)}
	cmd.DstSize = uint16(copy(cmd.DstAddr[:], addr))
	return id.do(abi.RDMA_USER_CM_CMD_RESOLVE_ADDR, 0, abi.Bytes(&cmd), nil, nil)
}

// ResolveRoute starts to find the path.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	return id.do(abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, quick, abi.Bytes(&abi.UCMResolveRoute{ID: id.number, TimeoutMS: milliseconds(timeout)}), nil, nil)
}

// Addresses returns the ID's two addresses, its device and its port.
func (id *ID) Addresses() (resp abi.UCMQueryAddrResp, err error) {
	cmd := abi.UCMQuery{ID: id.number, Option: abi.RDMA_USER_CM_QUERY_ADDR}
	err = id.do(abi.RDMA_USER_CM_CMD_QUERY, quick, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(&resp))
	return resp, err
}

// Path returns the record of the primary path, and whether there is one.
func (id *ID) Path() (record [len(abi.PathRecData{}.PathRec)]byte, ok bool, err error) {
	var resp struct {
		abi.UCMQueryPathResp
		first abi.PathRecData
	}
	cmd := abi.UCMQuery{ID: id.number, Option: abi.RDMA_USER_CM_QUERY_PATH}
	err = id.do(abi.RDMA_USER_CM_CMD_QUERY, quick, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(&resp))
	return resp.first.PathRec, err == nil && resp.NumPaths > 0, err
}

// QPAttr returns the attributes with which a QP should enter a state.
func (id *ID) QPAttr(state uint32) (resp abi.UCMQPAttr, err error) {
	cmd := abi.UCMInitQPAttr{ID: id.number, QPState: state}
	err = id.do(abi.RDMA_USER_CM_CMD_INIT_QP_ATTR, quick, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(&resp))
	return resp, err
}

// Listen makes requests arrive as events. Those beyond backlog in the ID's queue are rejected.
func (id *ID) Listen(backlog int) error {
	id.mu.Lock()
	id.backlog = backlog
	id.mu.Unlock()
	// The kernel's own backlog holds only what has not been read yet. Ask for its largest.
	return id.do(abi.RDMA_USER_CM_CMD_LISTEN, 0, abi.Bytes(&abi.UCMListen{ID: id.number}), nil, nil)
}

func withData(p abi.UCMConnParam, data []byte) abi.UCMConnParam {
	p.Valid, p.PrivateDataLen = 1, uint8(copy(p.PrivateData[:MaxPrivateData], data))
	return p
}

// Connect sends a request. On InfiniBand and RoCE the kernel only queues a MAD, while on iWARP
// the driver may wait until TCP has connected.
func (id *ID) Connect(p abi.UCMConnParam, data []byte, iwarp bool) error {
	how := transmits | quick
	if iwarp {
		how = transmits | waitsForTCP
	}
	return id.do(abi.RDMA_USER_CM_CMD_CONNECT, how, abi.Bytes(&abi.UCMConnect{ID: id.number, ConnParam: withData(p, data)}), nil, nil)
}

// Accept replies to a request. The request's ID gets no events until then.
func (id *ID) Accept(p abi.UCMConnParam, data []byte, iwarp bool) error {
	how := transmits | quick
	if iwarp {
		how = transmits
	}
	return id.do(abi.RDMA_USER_CM_CMD_ACCEPT, how, abi.Bytes(&abi.UCMAccept{UID: id.uid, ID: id.number, ConnParam: withData(p, data)}), nil, nil)
}

// Confirm accepts a reply, by sending the RTU. iWARP has no such step.
func (id *ID) Confirm() error {
	return id.do(abi.RDMA_USER_CM_CMD_ACCEPT, transmits|quick, abi.Bytes(&abi.UCMAccept{ID: id.number}), nil, nil)
}

// Reject refuses a request or a reply.
func (id *ID) Reject(data []byte) error {
	cmd := abi.UCMReject{ID: id.number}
	cmd.PrivateDataLen = uint8(copy(cmd.PrivateData[:MaxPrivateData], data))
	return id.do(abi.RDMA_USER_CM_CMD_REJECT, transmits, abi.Bytes(&cmd), nil, nil)
}

// Disconnect starts a disconnection, or answers the peer's.
func (id *ID) Disconnect() error {
	return id.do(abi.RDMA_USER_CM_CMD_DISCONNECT, transmits, abi.Bytes(&abi.UCMDisconnect{ID: id.number}), nil, nil)
}

// Join starts to join the group at a sockaddr. Close leaves it.
func (id *ID) Join(group []byte, sendOnly bool) error {
	cmd := abi.UCMJoinMcast{UID: id.uid, ID: id.number, JoinFlags: abi.RDMA_MC_JOIN_FLAG_FULLMEMBER}
	if sendOnly {
		cmd.JoinFlags = abi.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
	}
	cmd.AddrSize = uint16(copy(cmd.Addr[:], group))
	return id.do(abi.RDMA_USER_CM_CMD_JOIN_MCAST, 0, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(new(abi.UCMCreateIDResp)))
}
