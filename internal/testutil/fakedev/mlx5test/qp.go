//go:build linux

package mlx5test

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

var be = binary.BigEndian

// outcome is a request's syndrome, or one of these.
type outcome uint8

const (
	success outcome = 0
	// later means that the peer is not ready, and nothing has been done.
	later outcome = 0xff
)

// vendorError is the adapter's own code for every failure.
const vendorError = 0x51

type queuePair struct {
	*fakedev.QP
	context *context
	// waiting is a send that has been taken from the ring but not carried out.
	waiting   *fakedev.Send
	scattered [fakedev.MaxScattered]byte
}

func (qp *queuePair) state() uint8 { return qp.Attr.QPState }

func (qp *queuePair) modified() {
	if qp.state() == abi.IB_QPS_RESET {
		qp.waiting = nil
		return
	}
	qp.run()
}

func (qp *queuePair) fail() {
	qp.Attr.QPState = abi.IB_QPS_ERR
	if qp.SRQ != nil {
		qp.context.kernel.Raise(abi.IB_EVENT_QP_LAST_WQE_REACHED, qp.UserHandle)
	}
}

func (qp *queuePair) result(o outcome, length int) fakedev.Result {
	return fakedev.Result{Status: uint8(o), VendorError: vendorError, Length: uint32(length)}
}

// run does all that can be done with the QP's queues.
func (qp *queuePair) run() {
	for qp.state() == abi.IB_QPS_RTS || qp.state() == abi.IB_QPS_ERR {
		if qp.waiting == nil {
			s, ok := qp.NextSend()
			if !ok {
				break
			}
			qp.waiting = &s
		}
		s, o, length := *qp.waiting, outcome(abi.MLX5_CQE_SYNDROME_WR_FLUSH_ERR), 0
		if qp.state() == abi.IB_QPS_RTS {
			if o, length = qp.execute(s.WQE); o == later {
				break
			}
		}
		qp.waiting = nil
		if s.Signaled || o != success {
			qp.CompleteSend(s, qp.result(o, length))
		}
		if o != success && qp.state() != abi.IB_QPS_ERR {
			qp.fail()
		}
	}
	for qp.state() == abi.IB_QPS_ERR && qp.SRQ == nil {
		r, ok := qp.NextRecv()
		if !ok {
			break
		}
		qp.CompleteRecv(r, qp.result(abi.MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0))
	}
}

// request is a send's header, and what follows it.
type request struct {
	opcode    uint8
	solicited bool
	word      uint32
	rest      []byte
}

func (r *request) take(length int) []byte {
	taken := r.rest[:length]
	r.rest = r.rest[length:]
	return taken
}

// execute returns what became of a request, and how many bytes it fetched.
func (qp *queuePair) execute(wqe []byte) (outcome, int) {
	r := &request{opcode: wqe[3], solicited: wqe[11]&abi.MLX5_WQE_CTRL_SOLICITED != 0, word: be.Uint32(wqe[12:]), rest: wqe[segmentSize:]}
	switch {
	case qp.Type == abi.IB_UVERBS_QPT_UD:
		return qp.sendDatagram(r), 0
	case r.opcode == abi.MLX5_OPCODE_UMR:
		return qp.changeWindow(r), 0
	}
	o, length := qp.sendConnected(r)
	if qp.Type == abi.IB_UVERBS_QPT_UC && o != abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR {
		return success, 0 // Nothing comes back from the peer.
	}
	return o, length
}

func (qp *queuePair) receives() bool {
	return qp.state() >= abi.IB_QPS_RTR && qp.state() != abi.IB_QPS_ERR
}

func (qp *queuePair) sendConnected(r *request) (outcome, int) {
	var addr uint64
	var key uint32
	var operands []byte
	isAtomic := r.opcode == abi.MLX5_OPCODE_ATOMIC_CS || r.opcode == abi.MLX5_OPCODE_ATOMIC_FA
	fetches := isAtomic || r.opcode == abi.MLX5_OPCODE_RDMA_READ
	writes := r.opcode == abi.MLX5_OPCODE_RDMA_WRITE || r.opcode == abi.MLX5_OPCODE_RDMA_WRITE_IMM
	if fetches || writes {
		remote := r.take(segmentSize)
		addr, key = be.Uint64(remote), be.Uint32(remote[8:])
	}
	if isAtomic {
		operands = r.take(segmentSize)
	}
	local, ok := qp.data(r.rest, fetches)
	if !ok {
		return abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, 0
	}
	peer := qp.context.adapter.qps[qp.Attr.DestQPNum]
	switch {
	case peer != nil && peer.state() == abi.IB_QPS_INIT:
		return later, 0
	case peer == nil || !peer.receives() || peer.Attr.DestQPNum != qp.Number:
		return abi.MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, 0
	case !fetches && !writes:
		return qp.deliver(peer, r, local, nil), 0
	}
	access := uint32(abi.IB_UVERBS_ACCESS_REMOTE_READ)
	if writes {
		access = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	} else if isAtomic {
		access = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
	}
	target, ok := peer.remoteMemory(key, addr, local.length(), access)
	switch {
	case !ok:
		if qp.Type == abi.IB_UVERBS_QPT_RC {
			peer.context.kernel.Raise(abi.IB_EVENT_QP_ACCESS_ERR, peer.UserHandle)
			peer.fail()
		}
		return abi.MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, 0
	case r.opcode == abi.MLX5_OPCODE_RDMA_WRITE_IMM:
		return qp.deliver(peer, r, local, target), 0
	case writes:
		pieces{target}.fill(local)
		return success, 0
	}
	local.fill(pieces{target})
	if isAtomic {
		applyAtomic(r.opcode, target, operands)
	}
	return success, len(target)
}

// applyAtomic works in the host's byte order, as Linux sets an adapter up to.
func applyAtomic(opcode uint8, target, operands []byte) {
	var old [8]byte
	pieces{old[:]}.fill(pieces{target})
	value := binary.NativeEndian.Uint64(old[:])
	if opcode == abi.MLX5_OPCODE_ATOMIC_FA {
		value += be.Uint64(operands)
	} else if value == be.Uint64(operands[8:]) {
		value = be.Uint64(operands)
	}
	pieces{target}.fill(pieces{binary.NativeEndian.AppendUint64(nil, value)})
}

var arrivals = map[uint8]fakedev.Arrival{
	abi.MLX5_OPCODE_SEND: fakedev.Message, abi.MLX5_OPCODE_SEND_IMM: fakedev.MessageImm,
	abi.MLX5_OPCODE_SEND_INVAL: fakedev.MessageInvalidate, abi.MLX5_OPCODE_RDMA_WRITE_IMM: fakedev.WriteImm,
}

func (qp *queuePair) arrival(r *request, length int) fakedev.Result {
	result := qp.result(success, length)
	result.Arrival, result.Imm, result.Solicited = arrivals[r.opcode], r.word, r.solicited
	return result
}

// deliver uses up one of a connected peer's receives. A write's data goes to target instead.
func (qp *queuePair) deliver(peer *queuePair, r *request, data pieces, target []byte) outcome {
	const endlessRetries = 7
	if _, known := arrivals[r.opcode]; !known {
		return abi.MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR
	}
	recv, ok := peer.NextRecv()
	if !ok && qp.Attr.RNRRetry == endlessRetries {
		return later
	} else if !ok {
		return abi.MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR
	}
	o, result := success, qp.arrival(r, data.length())
	switch {
	case r.opcode == abi.MLX5_OPCODE_RDMA_WRITE_IMM:
		pieces{target}.fill(data)
	case r.opcode == abi.MLX5_OPCODE_SEND_INVAL && !peer.invalidate(r.word):
		o = abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR
	case peer.Scatters && data.length() <= fakedev.MaxScattered && data.length() > 0:
		// It checks nothing of the receive, since an adapter need not.
		result.Scattered = peer.scattered[:data.length()]
		pieces{result.Scattered}.fill(data)
	default:
		o = peer.place(recv, data)
	}
	peer.finishRecv(recv, o, result)
	switch o {
	case success:
		return success
	case abi.MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR:
		return abi.MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
	}
	return abi.MLX5_CQE_SYNDROME_REMOTE_OP_ERR
}

func (qp *queuePair) finishRecv(recv fakedev.Recv, o outcome, result fakedev.Result) {
	result.Status = uint8(o)
	qp.CompleteRecv(recv, result)
	if o != success {
		qp.fail()
	}
}
