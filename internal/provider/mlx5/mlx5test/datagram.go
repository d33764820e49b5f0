//go:build linux

package mlx5test

import (
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/sys"
)

const (
	grhSize     = 40
	vectorSize  = 48
	multicastQP = 1<<24 - 1
	// portLID is the LID of the port, on InfiniBand.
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
	qkey, dest, route, gid := be.Uint32(vector), be.Uint32(vector[8:])&multicastQP, be.Uint32(vector[28:]), [16]byte(vector[32:])
	if qkey>>31 != 0 { // This asks for the QP's own.
		qkey = qp.Attr.QKey
	}
	result := qp.arrival(r, grhSize+data.length())
	result.SourceQP, result.GRH = qp.Number, a.model.RoCE || route>>30&1 != 0
	if !a.model.RoCE {
		if dest != multicastQP && be.Uint16(vector[14:]) != portLID {
			return success
		}
		result.SourceLID, result.ServiceLevel = portLID, vector[12]&0xf
	}
	var header [grhSize]byte
	if result.GRH {
		header = qp.context.routingHeader(route, vector[26], gid)
	}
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

// routingHeader returns a GRH, or on RoCE v2 the IP header that takes its place.
func (c *context) routingHeader(route uint32, class uint8, dest [16]byte) (h [grhSize]byte) {
	const udp, infiniBand = 17, 0x1b
	source := c.gids[uint8(route>>20)]
	if overUDP := source.GIDType == abi.IB_UVERBS_GID_TYPE_ROCE_V2; overUDP && netip.AddrFrom16(dest).Is4In6() {
		h[20], h[21], h[29] = 0x45, class, udp
		copy(h[32:], source.GID[12:])
		copy(h[36:], dest[12:])
		return h
	} else if h[6] = infiniBand; overUDP {
		h[6] = udp
	}
	be.PutUint32(h[:], 6<<28|uint32(class)<<20|route&(1<<20-1))
	copy(h[8:], source.GID[:])
	copy(h[24:], dest[:])
	return h
}

// readGIDs asks a kernel of its own for the port's table.
func readGIDs(kernel sys.Kernel) (table map[uint8]abi.GIDEntry, err error) {
	dev := sys.NewDevice(kernel, abi.RDMA_DRIVER_MLX5)
	defer dev.Close()
	req := abi.Mlx5AllocUcontextReq{TotalNumBfregs: 2, LibCaps: abi.MLX5_LIB_CAP_DYN_UAR}
	var resp abi.Mlx5AllocUcontextResp
	if _, err := command.GetContext(dev, command.Driver{In: abi.Bytes(&req), Out: abi.Bytes(&resp)}); err != nil {
		return nil, err
	}
	entries, err := command.QueryGIDs(dev)
	table = map[uint8]abi.GIDEntry{}
	for _, entry := range entries {
		table[uint8(entry.GIDIndex)] = entry
	}
	return table, err
}
