//go:build linux

package mlx5test

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

const segmentSize = abi.MLX5_SEND_WQE_DS

// pieces is memory that a list of SGEs names.
type pieces [][]byte

func (p pieces) length() (total int) {
	for _, piece := range p {
		total += len(piece)
	}
	return total
}

// fill copies all of from, which must fit. The race detector does not see an adapter's accesses, nor
// the completion that orders them, so it must not see these.
//
//go:norace
func (p pieces) fill(from pieces) {
	var to []byte
	for _, piece := range from {
		for len(piece) > 0 {
			for len(to) == 0 {
				to, p = p[0], p[1:]
			}
			n := min(len(to), len(piece))
			for i := range n { // The copy built in would tell the detector.
				to[i] = piece[i]
			}
			to, piece = to[n:], piece[n:]
		}
	}
}

// localMemory returns what SGEs name, unless one is not wholly in a region that allows the access.
func (qp *queuePair) localMemory(sgl []abi.SGE, writes bool) (p pieces, ok bool) {
	for _, sge := range sgl {
		r := qp.context.kernel.Regions[sge.LKey]
		if r == nil || r.PD != qp.PD || writes && r.Access&abi.IB_UVERBS_ACCESS_LOCAL_WRITE == 0 {
			return nil, false
		}
		if sge.Length == 0 {
			sge.Length = 1 << 31
		}
		piece := r.Slice(sge.Addr, sge.Length)
		if piece == nil {
			return nil, false
		}
		p = append(p, piece)
	}
	return p, true
}

// data decodes the segments that end a send.
func (qp *queuePair) data(segments []byte, writes bool) (pieces, bool) {
	var sgl []abi.SGE
	for ; len(segments) > 0; segments = segments[segmentSize:] {
		length := be.Uint32(segments)
		if length&abi.MLX5_INLINE_SEG != 0 {
			return pieces{segments[4:][:length&^abi.MLX5_INLINE_SEG]}, !writes
		}
		sgl = append(sgl, abi.SGE{Length: length, LKey: be.Uint32(segments[4:]), Addr: be.Uint64(segments[8:])})
	}
	return qp.localMemory(sgl, writes)
}

// place puts a message in a receive's memory.
func (qp *queuePair) place(recv fakedev.Recv, data pieces) outcome {
	room, ok := qp.localMemory(recv.SGL, true)
	switch {
	case !ok:
		return abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR
	case room.length() < data.length():
		return abi.MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
	}
	room.fill(data)
	return success
}

// window is the binding of a window.
type window struct {
	key, qp, access uint32
	addr            uint64
	// memory is nil while it is not bound.
	memory []byte
}

// findWindow returns the window that a key belongs to, whatever its low byte.
func (qp *queuePair) findWindow(key uint32) *window {
	c := qp.context
	for _, r := range c.kernel.Regions {
		if r.WindowType != 0 && r.Key>>8 == key>>8 && r.PD == qp.PD {
			if c.windows[r] == nil {
				c.windows[r] = &window{key: r.Key}
			}
			return c.windows[r]
		}
	}
	return nil
}

// remoteMemory returns what a peer's request names, unless it may not have it.
func (qp *queuePair) remoteMemory(key uint32, addr uint64, length int, access uint32) ([]byte, bool) {
	if qp.Attr.QPAccessFlags&access == 0 {
		return nil, false
	}
	if length == 0 {
		return nil, true
	}
	r := qp.context.kernel.Regions[key]
	if w := qp.findWindow(key); w != nil && w.key == key && (w.qp == multicastQP || w.qp == qp.Number) {
		r = &fakedev.Region{PD: qp.PD, IOVA: w.addr, Bytes: w.memory, Access: w.access}
	}
	if r == nil || r.PD != qp.PD || r.Access&access == 0 {
		return nil, false
	}
	memory := r.Slice(addr, uint32(length))
	return memory, memory != nil
}

// invalidate revokes a window of type 2 that is bound to this QP.
func (qp *queuePair) invalidate(key uint32) bool {
	w := qp.findWindow(key)
	if w == nil || w.key != key || w.qp != qp.Number || w.memory == nil {
		return false
	}
	w.memory = nil
	return true
}

var permissions = map[uint8]uint32{
	abi.MLX5_PERM_REMOTE_READ:  abi.IB_UVERBS_ACCESS_REMOTE_READ,
	abi.MLX5_PERM_REMOTE_WRITE: abi.IB_UVERBS_ACCESS_REMOTE_WRITE,
	abi.MLX5_PERM_ATOMIC:       abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC,
}

// changeWindow carries out a UMR request.
func (qp *queuePair) changeWindow(r *request) outcome {
	const checkQP = 1 << 3
	control, values := r.take(3*segmentSize), r.take(4*segmentSize)
	w := qp.findWindow(r.word)
	switch {
	case w == nil,
		control[0]&abi.MLX5_FLAGS_CHECK_FREE != 0 && w.memory != nil,
		control[0]&checkQP != 0 && w.qp != qp.Number:
		return abi.MLX5_CQE_SYNDROME_MW_BIND_ERR
	}
	owner := be.Uint32(values[4:])
	next := window{key: w.key&^0xff | owner&0xff, qp: owner >> 8}
	if values[0]&abi.MLX5_MKEY_STATUS_FREE == 0 {
		target, ok := qp.data(r.take(segmentSize), false)
		if !ok || uint64(target.length()) != be.Uint64(values[24:]) {
			return abi.MLX5_CQE_SYNDROME_MW_BIND_ERR
		}
		next.addr, next.memory = be.Uint64(values[16:]), target[0]
		for bit, access := range permissions {
			if values[2]&bit != 0 {
				next.access |= access
			}
		}
	}
	*w = next
	return success
}
