package mlx5

import (
	"math/rand/v2"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// addressHandle is copied into each datagram's WQE. Only on RoCE does it have a kernel object,
// because there the kernel must resolve the peer's MAC address.
type addressHandle struct {
	vector abi.Mlx5AV
	kernel *command.Object
}

func (ah *addressHandle) Destroy() error {
	if ah.kernel == nil {
		return nil
	}
	return ah.kernel.Destroy()
}

func (d *device) NewAH(pd provider.Object, attr abi.AHAttr, gidType uint8) (provider.AH, error) {
	ah, route := new(addressHandle), &attr.GRH
	v := &ah.vector
	v.StatRateSL = rateCode(attr.StaticRate) << 4
	if attr.IsGlobal != 0 {
		v.RGID, v.TClass, v.HopLimit = route.DGID, route.TrafficClass, route.HopLimit
		v.GRHGIDFl = be32(uint32(route.SGIDIndex)<<flowLabelBits | route.FlowLabel&(1<<flowLabelBits-1))
	}
	if gidType == abi.IB_UVERBS_GID_TYPE_IB {
		const hasGRH = 1 << 30 // On RoCE every packet has one, and the bit is reserved.
		if attr.IsGlobal != 0 {
			v.GRHGIDFl |= be32(hasGRH)
		}
		v.StatRateSL |= attr.SL & 0xf
		v.FlMlid, v.RLID = attr.SrcPathBits&pathBitsMask, be16(attr.DLID)
		return ah, nil
	}
	v.StatRateSL |= attr.SL & 7 << 1 // Ethernet's priority
	if gidType == abi.IB_UVERBS_GID_TYPE_ROCE_V2 {
		v.RLID = be16(sourcePort(route.FlowLabel))
	}
	var resp abi.Mlx5CreateAHResp
	object, err := command.NewAH(d.Dev, pd.Handle(), attr, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	ah.kernel, v.RMAC = &object, resp.DMAC
	return ah, nil
}

const (
	flowLabelBits = 20
	pathBitsMask  = 0x7f
)

// sourcePort returns the UDP port by which switches spread RoCE v2 flows over their paths. It is
// derived from the flow label, as in the kernel's rdma_flow_label_to_udp_sport, or else is random.
func sourcePort(flowLabel uint32) uint16 {
	const first, width = 0xc000, 14
	if flowLabel == 0 {
		flowLabel = rand.Uint32N(1 << width)
	}
	return first | uint16(flowLabel^flowLabel>>width)
}

// rateCode turns a path's rate into a datagram's limit. The adapter has codes for InfiniBand's first
// nine rates. A newer rate is rounded up to one of those, or else has no limit.
func rateCode(rate uint8) uint8 {
	switch rate {
	case abi.IB_RATE_14_GBPS:
		rate = abi.IB_RATE_20_GBPS
	case abi.IB_RATE_25_GBPS, abi.IB_RATE_28_GBPS:
		rate = abi.IB_RATE_30_GBPS
	case abi.IB_RATE_50_GBPS, abi.IB_RATE_56_GBPS:
		rate = abi.IB_RATE_60_GBPS
	case abi.IB_RATE_100_GBPS, abi.IB_RATE_112_GBPS:
		rate = abi.IB_RATE_120_GBPS
	}
	if rate < abi.IB_RATE_2_5_GBPS || rate > abi.IB_RATE_120_GBPS {
		return 0
	}
	return rate + abi.MLX5_STAT_RATE_OFFSET
}

// putDestination writes a datagram's address. One that is posted only to be flushed has no handle.
func putDestination(first unsafe.Pointer, handle provider.AH, qp work.QPN, qkey work.QKey) {
	to := (*abi.Mlx5AV)(unsafe.Add(first, segmentSize))
	if ah, ok := handle.(*addressHandle); ok {
		*to = ah.vector
	} else {
		*to = abi.Mlx5AV{}
	}
	to.QKey, to.DQPDCT = be32(uint32(qkey)), be32(uint32(qp)|abi.MLX5_EXTENDED_UD_AV)
}
