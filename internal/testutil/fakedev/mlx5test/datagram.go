//go:build linux

package mlx5test

import (
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
)

const (
	grhSize     = 40
	vectorSize  = 48
	multicastQP = 1<<24 - 1
	// portLID is the LID of the port.
	portLID = 0x11
)

func (qp *queuePair) sendDatagram(r *request) outcome {
	if r.opcode != abi.MLX5_OPCODE_SEND && r.opcode != abi.MLX5_OPCODE_SEND_IMM {
		return abi.MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR
	}
	vector := r.take(vectorSize)
	data, ok := qp.data(r.rest, false)
	if !ok {
		return abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR
	}
	a := qp.context.adapter
	qkey, dest, gid := be.Uint32(vector), be.Uint32(vector[8:])&multicastQP, [16]byte(vector[32:])
	if qkey>>31 != 0 { // This asks for the QP's own.
		qkey = qp.Attr.QKey
	}
	result := qp.arrival(r, grhSize+data.length())
	if dest != multicastQP && be.Uint16(vector[14:]) != portLID {
		return success
	}
	result.SourceQP, result.SourceLID = qp.Number, portLID
	var header [grhSize]byte
	for number, peer := range a.qps {
		addressed := number == dest || dest == multicastQP && slices.Contains(peer.Groups, gid)
		if !addressed || peer.Type != abi.IB_UVERBS_QPT_UD || !peer.receives() || peer.Attr.QKey != qkey {
			continue
		}
		if recv, ok := peer.NextRecv(); ok {
			peer.finishRecv(recv, peer.place(recv, append(pieces{header[:]}, data...)), result)
		}
	}
	return success
}
