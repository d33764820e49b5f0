package mlx5

import (
	"fmt"
	"math/bits"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
)

const (
	// A WQE is made of 16-byte segments. A send WQE takes a whole number of 64-byte blocks (WQEBBs).
	segmentSize = abi.MLX5_SEND_WQE_DS
	blockSize   = abi.MLX5_SEND_WQE_BB
	// largestSend is as many segments as a send's header can count.
	largestSend = abi.MLX5_WQE_CTRL_DS_MASK * segmentSize
	// inlineHeader is the length word before inline data.
	inlineHeader = 4
	// longestRing keeps a full ring distinct from an empty one in the adapter's counters of 16 bits.
	longestRing = 1 << 15
)

// limits is what the adapter allows a QP.
type limits struct {
	sendSize, recvSize uint32 // of one request, in bytes
	blocks, recvs      uint32 // in one ring
	sendSGEs           uint32
}

func newLimits(resp *abi.Mlx5AllocUcontextResp, attr *abi.QueryDeviceResp) (limits, error) {
	l := limits{
		sendSize: min(uint32(resp.MaxSQDescSz), largestSend+segmentSize) / blockSize * blockSize,
		recvSize: provider.FloorPow2(uint32(resp.MaxRQDescSz)),
		blocks:   provider.FloorPow2(min(resp.MaxSendWQEBB, longestRing)),
		recvs:    provider.FloorPow2(min(resp.MaxRecvWR, longestRing)),
		sendSGEs: attr.MaxSGE,
	}
	if l.sendSize <= bindSize || l.blocks*blockSize < l.sendSize || l.recvSize < segmentSize || l.recvs*segmentSize < blockSize {
		return l, fmt.Errorf("the kernel reported queues too small to use: %d blocks for sends of %d bytes, and %d receives of %d bytes",
			resp.MaxSendWQEBB, resp.MaxSQDescSz, resp.MaxRecvWR, resp.MaxRQDescSz)
	}
	return l, nil
}

// sendOverhead is the most that a send needs apart from its data: an address, or a whole binding.
func sendOverhead(qpType uint8) uint64 {
	if qpType == abi.IB_UVERBS_QPT_UD {
		return blockSize
	}
	return bindSize
}

// dataSize returns how many bytes of SGEs or inline data the largest send has.
func dataSize(want *abi.QPCap) uint64 {
	return max(uint64(want.MaxSendSGE)*segmentSize, inlineHeader+uint64(want.MaxInlineData))
}

// sendRoom returns how much of the ring is set aside for each send.
func sendRoom(qpType uint8, want *abi.QPCap) uint64 {
	return (sendOverhead(qpType) + dataSize(want) + blockSize - 1) &^ (blockSize - 1)
}

// dataRoom returns how many bytes of SGEs or inline data fit a send with this much room.
func dataRoom(qpType uint8, room uint64) uint32 {
	if qpType == abi.IB_UVERBS_QPT_UD { // Only a datagram can use all of its room.
		room = min(room, largestSend)
	}
	return uint32(room - min(room, sendOverhead(qpType)))
}

func (d *device) QPLimits(qpType uint8, want abi.QPCap) abi.QPCap {
	l := &d.limits
	room := min(l.sendSize, l.blocks/max(want.MaxSendWR, 1)*blockSize)
	return abi.QPCap{
		MaxSendWR:  uint32(uint64(l.blocks) * blockSize / sendRoom(qpType, &want)),
		MaxRecvWR:  l.recvs,
		MaxSendSGE: min(l.sendSGEs, dataRoom(qpType, uint64(room))/segmentSize),
		MaxRecvSGE: l.recvSize / segmentSize,
	}
}

// qpShape is the layout of a QP's ring, which holds its receives and then its sends.
type qpShape struct {
	granted   abi.QPCap
	blocks    uint32
	recvShift uint32
}

func (s *qpShape) recvBytes() int { return int(s.granted.MaxRecvWR) << s.recvShift }
func (s *qpShape) sendBytes() int { return int(s.blocks) * blockSize }

// shapeQP gives EINVAL if the adapter cannot have such a QP.
func (l *limits) shapeQP(qpType uint8, want *abi.QPCap, hasSRQ bool) (s qpShape, err error) {
	if dataSize(want) > uint64(dataRoom(qpType, uint64(l.sendSize))) {
		return s, fmt.Errorf("a send with %d SGEs or %d bytes inline is too large: %w", want.MaxSendSGE, want.MaxInlineData, syscall.EINVAL)
	}
	room := sendRoom(qpType, want)
	size := provider.CeilPow2(uint64(max(want.MaxSendWR, 1)) * room)
	if size > uint64(l.blocks)*blockSize {
		return s, fmt.Errorf("%d sends of %d bytes do not fit a queue of %d: %w", want.MaxSendWR, room, l.blocks*blockSize, syscall.EINVAL)
	}
	s.blocks = uint32(size / blockSize)
	s.granted = abi.QPCap{
		MaxSendWR: uint32(size / room), MaxSendSGE: want.MaxSendSGE, MaxInlineData: dataRoom(qpType, room) - inlineHeader,
	}
	if hasSRQ || want.MaxRecvWR == 0 {
		return s, nil
	}
	slot := provider.CeilPow2(uint64(want.MaxRecvSGE)) * segmentSize
	if slot > uint64(l.recvSize) || want.MaxRecvWR > l.recvs {
		return s, fmt.Errorf("a queue of %d receives with %d SGEs is too large: %w", want.MaxRecvWR, want.MaxRecvSGE, syscall.EINVAL)
	}
	s.recvShift = uint32(bits.TrailingZeros64(slot))
	s.granted.MaxRecvSGE = uint32(slot / segmentSize)
	s.granted.MaxRecvWR = uint32(max(provider.CeilPow2(uint64(want.MaxRecvWR)), blockSize/slot)) // Sends begin on a block.
	return s, nil
}
