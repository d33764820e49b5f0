package mlx5

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sendQueue is a ring of blocks. Each request takes only as many as it needs, but the depth is such
// that the largest would always fit.
type sendQueue struct {
	ring   sendRing
	record *record
	// notes has an entry for each block, which is valid if a pending request begins there.
	notes []sendNote
	bell  doorbell
	progress
	depth uint32
	// head counts the blocks posted.
	head uint32
	// fence is what the next request needs because of the one before.
	fence    uint8
	datagram bool
}

// sendNote is what a completion needs that the adapter does not report.
type sendNote struct {
	id uint64
	// posted is the queue's count of requests, up to and including this one.
	posted uint32
	kind   work.Kind
}

func (q *sendQueue) forget() {
	q.progress.forget()
	q.head = 0
	clear(q.notes)
}

// sendRing is addressed by offsets that wrap round, because a request may. No segment does.
type sendRing struct {
	base unsafe.Pointer
	mask uint32
}

func (r sendRing) at(offset uint32) unsafe.Pointer { return unsafe.Add(r.base, offset&r.mask) }

// span returns length bytes from an offset, in two pieces if they wrap.
func (r sendRing) span(offset, length uint32) (first, second []byte) {
	toEnd := min(length, r.mask+1-offset&r.mask)
	return unsafe.Slice((*byte)(r.at(offset)), toEnd), unsafe.Slice((*byte)(r.base), length-toEnd)
}

// operations has the adapter's code for each operation, and the kind of its completion.
var operations = [256]struct{ code, kind uint8 }{
	work.SendMessage:     {abi.MLX5_OPCODE_SEND, uint8(work.KindSend)},
	work.SendImm:         {abi.MLX5_OPCODE_SEND_IMM, uint8(work.KindSend)},
	work.SendInvalidate:  {abi.MLX5_OPCODE_SEND_INVAL, uint8(work.KindSend)},
	work.Write:           {abi.MLX5_OPCODE_RDMA_WRITE, uint8(work.KindWrite)},
	work.WriteImm:        {abi.MLX5_OPCODE_RDMA_WRITE_IMM, uint8(work.KindWrite)},
	work.Read:            {abi.MLX5_OPCODE_RDMA_READ, uint8(work.KindRead)},
	work.CompareSwap:     {abi.MLX5_OPCODE_ATOMIC_CS, uint8(work.KindCompareSwap)},
	work.FetchAdd:        {abi.MLX5_OPCODE_ATOMIC_FA, uint8(work.KindFetchAdd)},
	work.Bind:            {abi.MLX5_OPCODE_UMR, uint8(work.KindBind)},
	work.LocalInvalidate: {abi.MLX5_OPCODE_UMR, uint8(work.KindLocalInvalidate)},
}

// sendFlags has the adapter's flags for each combination of ours.
var sendFlags = func() (table [256]uint8) {
	for i := range table {
		flags := work.Flags(i)
		if flags&work.Unsignaled == 0 {
			table[i] |= abi.MLX5_WQE_CTRL_CQ_UPDATE
		}
		if flags&work.Solicited != 0 {
			table[i] |= abi.MLX5_WQE_CTRL_SOLICITED
		}
		if flags&work.Fence != 0 {
			table[i] |= abi.MLX5_FENCE_MODE_SMALL_AND_FENCE
		}
	}
	return table
}()

// PostSend posts as many sends as fit, and rings the doorbell.
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (n int, err error) {
	q := &qp.sq
	posted := q.posted.load()
	requests = requests[:min(len(requests), int(q.depth-(posted-q.done.load())))]
	var start, length uint32
	for ; n < len(requests); n++ {
		s := &requests[n]
		var ref *provider.Ref
		if n < len(refs) {
			ref = &refs[n]
		}
		start = q.head * blockSize
		length = q.put(start, qp.number, s, ref)
		posted++
		q.notes[q.head&uint32(len(q.notes)-1)] = sendNote{s.ID, posted, work.Kind(operations[s.Op].kind)}
		q.head += (length + blockSize - 1) / blockSize
	}
	if n == 0 {
		return 0, nil
	}
	q.posted.publish(posted)
	toDevice()
	q.record[recordSends] = be32(q.head & 0xffff)

	// The doorbell is the beginning of the last request. A lone request that fits goes whole, which
	// spares the adapter from fetching it.
	switch bell := &q.bell; {
	case bell.half == 0:
		bell.page.Store64(bell.at, *(*uint64)(q.ring.at(start)))
	case n == 1 && length > segmentSize && int(length) <= bell.half:
		first, second := q.ring.span(start, (length+blockSize-1)&^(blockSize-1))
		bell.page.Burst(bell.at, first, second)
	default:
		bell.page.Flush64(bell.at, *(*uint64)(q.ring.at(start)))
	}
	q.bell.at ^= q.bell.half
	return n, nil
}

// put writes a request at an offset in the ring, and returns its length. Bytes that the adapter
// ignores are left as they were.
func (q *sendQueue) put(start, qpn uint32, s *work.Send, ref *provider.Ref) (length uint32) {
	ring := q.ring
	first := ring.at(start) // All that comes before the data is in this block, except in a binding.
	flags := sendFlags[s.Flags]
	if q.fence != 0 {
		if s.Flags&work.Fence == 0 {
			flags |= q.fence
		}
		q.fence = 0
	}
	// These two share a field, and the one that the operation does not use is zero.
	word := s.Imm | uint32(s.Invalidate)
	length = segmentSize
	switch s.Op {
	case work.SendMessage, work.SendImm, work.SendInvalidate:
		if q.datagram {
			putDestination((*abi.Mlx5AV)(unsafe.Add(first, segmentSize)), &s.To, ref)
			length = blockSize
		}
	case work.Write, work.WriteImm, work.Read:
		putRemote(first, s.Remote)
		length = 2 * segmentSize
	case work.CompareSwap, work.FetchAdd:
		putRemote(first, s.Remote)
		operands := (*abi.Mlx5AtomicSeg)(unsafe.Add(first, 2*segmentSize))
		if operands.SwapAdd = be64(s.Value); s.Op == work.CompareSwap {
			operands.Compare = be64(s.Compare)
		}
		length = 3 * segmentSize
	case work.Bind:
		word = uint32(ref.Bind.CurrentKey)
		length = q.putBinding(start, qpn, &ref.Bind)
	case work.LocalInvalidate:
		length = q.putBinding(start, qpn, &provider.Bind{Type: abi.IB_MW_TYPE_2})
	}
	if len(s.Inline) > 0 {
		length += ring.putInline(start+length, s.Inline)
	} else {
		for i := range s.SGL {
			if sge := &s.SGL[i]; sge.Length != 0 {
				putSGE(ring.at(start+length), sge)
				length += segmentSize
			}
		}
	}
	// This is an abi.Mlx5CtrlSeg, in two stores.
	header := (*[2]uint64)(first)
	header[0] = be64(uint64(q.head&0xffff)<<40 | uint64(operations[s.Op].code)<<32 | uint64(qpn<<8|length/segmentSize))
	header[1] = be64(uint64(flags)<<32 | uint64(word))
	return length
}

func putRemote(first unsafe.Pointer, remote work.Remote) {
	*(*abi.Mlx5RaddrSeg)(unsafe.Add(first, segmentSize)) = abi.Mlx5RaddrSeg{RAddr: be64(remote.Addr), RKey: be32(uint32(remote.Key))}
}

// putSGE writes an SGE that is not empty. Its length has 31 bits, in which zero stands for 2 GiB.
func putSGE(at unsafe.Pointer, sge *work.SGE) {
	*(*abi.Mlx5DataSeg)(at) = abi.Mlx5DataSeg{ByteCount: be32(sge.Length &^ abi.MLX5_INLINE_SEG), LKey: be32(uint32(sge.Key)), Addr: be64(sge.Addr)}
}

// putInline returns the length of the segments that it has filled.
func (r sendRing) putInline(offset uint32, data []byte) uint32 {
	length := uint32(len(data))
	*(*uint32)(r.at(offset)) = be32(length | abi.MLX5_INLINE_SEG)
	first, second := r.span(offset+inlineHeader, length)
	if n := copy(first, data); n < len(data) {
		copy(second, data[n:])
	}
	return (inlineHeader + length + segmentSize - 1) &^ (segmentSize - 1)
}
