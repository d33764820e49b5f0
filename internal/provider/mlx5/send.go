package mlx5

import (
	"math/bits"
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
	qpn   uint32
	// head counts the blocks posted, and last those before the newest request.
	head, last uint32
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

// operation is how the adapter is asked for one.
type operation struct {
	code uint8
	// kind is the work.Kind of its completion.
	kind uint8
	// plain is how many bytes come before its data on a connected QP, or zero if it has more than a remote address.
	plain uint8
	_     uint8
}

var operations = [256]operation{
	work.SendMessage:     {code: abi.MLX5_OPCODE_SEND, kind: uint8(work.KindSend), plain: segmentSize},
	work.SendImm:         {code: abi.MLX5_OPCODE_SEND_IMM, kind: uint8(work.KindSend), plain: segmentSize},
	work.SendInvalidate:  {code: abi.MLX5_OPCODE_SEND_INVAL, kind: uint8(work.KindSend), plain: segmentSize},
	work.Write:           {code: abi.MLX5_OPCODE_RDMA_WRITE, kind: uint8(work.KindWrite), plain: 2 * segmentSize},
	work.WriteImm:        {code: abi.MLX5_OPCODE_RDMA_WRITE_IMM, kind: uint8(work.KindWrite), plain: 2 * segmentSize},
	work.Read:            {code: abi.MLX5_OPCODE_RDMA_READ, kind: uint8(work.KindRead), plain: 2 * segmentSize},
	work.CompareSwap:     {code: abi.MLX5_OPCODE_ATOMIC_CS, kind: uint8(work.KindCompareSwap)},
	work.FetchAdd:        {code: abi.MLX5_OPCODE_ATOMIC_FA, kind: uint8(work.KindFetchAdd)},
	work.Bind:            {code: abi.MLX5_OPCODE_UMR, kind: uint8(work.KindBind)},
	work.LocalInvalidate: {code: abi.MLX5_OPCODE_UMR, kind: uint8(work.KindLocalInvalidate)},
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
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (int, error) {
	q := &qp.sq
	posted := q.posted.load()
	n := min(len(requests), int(q.depth-(posted-q.done.load())))
	if n <= 0 {
		return 0, nil
	}
	if q.fence != 0 || q.datagram {
		q.putAll(requests[:n], refs, 0)
	} else if plain := q.putPlain(requests[:n]); plain < n {
		q.putAll(requests[:n], refs, plain)
	}
	q.posted.publish(posted + uint32(n))
	toDevice()
	q.record[recordSends] = be32(q.head & 0xffff)

	// The doorbell is the beginning of the last request. A lone request that fits goes whole, which
	// spares the adapter from fetching it.
	bell, start := &q.bell, q.last*blockSize
	at, word := bell.at, *(*uint64)(q.ring.at(start))
	bell.at ^= bell.half
	length := int(word>>56) * segmentSize // The word ends with the count of segments.
	switch {
	case bell.half == 0:
		bell.page.Store64(at, word)
	case n > 1 || length == segmentSize || length > bell.half:
		bell.page.Flush64(at, word)
	case length <= blockSize:
		bell.page.BurstBlock(at, (*[blockSize]byte)(q.ring.at(start)))
	default:
		first, second := q.ring.span(start, (q.head-q.last)*blockSize)
		bell.page.Burst(at, first, second)
	}
	return n, nil
}

// PostLone is PostSend for one request on a connected QP, where time matters most. It does nothing
// and returns false unless the request is one that putPlain writes and can go by BlueFlame.
func (qp *QP) PostLone(s *work.Send) bool {
	q, op := &qp.sq, operations[s.Op]
	posted, length := q.posted.load(), uint32(op.plain)
	if length == 0 || q.fence != 0 || q.bell.half == 0 || posted-q.done.load() >= q.depth {
		return false
	}
	block := q.ring.at(q.head * blockSize)
	if data := unsafe.Add(block, length); len(s.SGL) == 1 && s.SGL[0].Length != 0 {
		putSGE(data, &s.SGL[0])
		length += segmentSize
	} else if size := len(s.Inline); size >= 8 && size <= int(blockSize-inlineHeader-length) {
		from := unsafe.Pointer(unsafe.SliceData(s.Inline))
		*(*uint64)(data) = uint64(be32(uint32(size)|abi.MLX5_INLINE_SEG)) | uint64(*(*uint32)(from))<<32
		finishWords(data, from, uint(size))
		length += (inlineHeader + uint32(size) + segmentSize - 1) &^ (segmentSize - 1)
	} else {
		return false
	}
	if op.plain > segmentSize {
		putRemote(block, s.Remote)
	}
	q.putHeader(block, op.code, length, sendFlags[s.Flags], s.Imm|uint32(s.Invalidate))
	q.advance(s.ID, op.kind, 0, 1)
	q.posted.publish(posted + 1)
	toDevice()
	q.record[recordSends] = be32(q.head & 0xffff)
	at := q.bell.at
	q.bell.at ^= q.bell.half
	q.bell.page.BurstBlock(at, (*[blockSize]byte)(block))
	return true
}

// finishWords writes all but the first word of an inline segment with at least eight bytes of data.
// Each store is of a whole aligned word, since the burst would stall on a word that two stores made.
func finishWords(segment, data unsafe.Pointer, size uint) {
	at := uint(8)
	for ; at+8 < size+inlineHeader; at += 8 {
		*(*uint64)(unsafe.Add(segment, at)) = *(*uint64)(unsafe.Add(data, at-inlineHeader))
	}
	last, spare := (*uint64)(unsafe.Add(segment, at)), (inlineHeader-size)%8*8
	*last = *last&^(^uint64(0)>>spare) | *(*uint64)(unsafe.Add(data, size-8))>>spare
}

// putPlain writes requests for as long as they are of the usual kind, and returns how many: a send,
// write or read in one block, with one SGE or a little inline data. It makes no call, so that its
// values stay in registers.
func (q *sendQueue) putPlain(requests []work.Send) (n int) {
	for ; n < len(requests); n++ {
		s := &requests[n]
		op := &operations[s.Op]
		block, length := q.ring.at(q.head*blockSize), uint32(op.plain)
		if length == 0 {
			break
		}
		if data := unsafe.Add(block, length); len(s.SGL) == 1 && s.SGL[0].Length != 0 {
			putSGE(data, &s.SGL[0])
			length += segmentSize
		} else if size := len(s.Inline); size >= 8 && size <= int(blockSize-inlineHeader-length) {
			*(*uint32)(data) = be32(uint32(size) | abi.MLX5_INLINE_SEG)
			copyWords(unsafe.Add(data, inlineHeader), unsafe.Pointer(&s.Inline[0]), size)
			length += (inlineHeader + uint32(size) + segmentSize - 1) &^ (segmentSize - 1)
		} else {
			break
		}
		if op.plain > segmentSize {
			putRemote(block, s.Remote)
		}
		q.putHeader(block, op.code, length, sendFlags[s.Flags], s.Imm|uint32(s.Invalidate))
		q.advance(s.ID, op.kind, n, 1)
	}
	return n
}

// copyWords copies at least eight bytes.
func copyWords(to, from unsafe.Pointer, size int) {
	last := size - 8
	for at := 0; at < last; at += 8 {
		*(*[8]byte)(unsafe.Add(to, at)) = *(*[8]byte)(unsafe.Add(from, at))
	}
	*(*[8]byte)(unsafe.Add(to, last)) = *(*[8]byte)(unsafe.Add(from, last))
}

// putAll writes requests of any kind, from the nth on.
func (q *sendQueue) putAll(requests []work.Send, refs []provider.Ref, n int) {
	for ; n < len(requests); n++ {
		var ref *provider.Ref
		if n < len(refs) {
			ref = &refs[n]
		}
		s := &requests[n]
		length := q.put(s, ref)
		q.advance(s.ID, operations[s.Op].kind, n, (length+blockSize-1)/blockSize)
	}
}

// putHeader writes an abi.Mlx5CtrlSeg. Its word is the immediate data or a key.
func (q *sendQueue) putHeader(block unsafe.Pointer, code uint8, length uint32, flags uint8, word uint32) {
	putWords(block, uint64(q.head&0xffff)<<40|uint64(code)<<32|uint64(q.qpn<<8|length/segmentSize), uint64(flags)<<32|uint64(word))
}

// advance notes the nth request of a post, and moves past it.
func (q *sendQueue) advance(id uint64, kind uint8, n int, blocks uint32) {
	head := q.head
	q.notes[head&uint32(len(q.notes)-1)] = sendNote{id, q.posted.load() + uint32(n) + 1, work.Kind(kind)}
	q.last, q.head = head, head+blocks
}

// put writes a request at the head, and returns its length. Bytes that the adapter
// ignores are left as they were.
func (q *sendQueue) put(s *work.Send, ref *provider.Ref) (length uint32) {
	ring, start := q.ring, q.head*blockSize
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
		length = q.putBinding(start, &ref.Bind)
	case work.LocalInvalidate:
		length = q.putBinding(start, &provider.Bind{Type: abi.IB_MW_TYPE_2})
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
	q.putHeader(first, operations[s.Op].code, length, flags, word)
	return length
}

// putWords writes a segment as two numbers, which takes fewer swaps and stores than field by field.
func putWords(at unsafe.Pointer, first, second uint64) {
	*(*uint64)(at), *(*uint64)(unsafe.Add(at, 8)) = bits.ReverseBytes64(first), bits.ReverseBytes64(second)
}

// putRemote writes an abi.Mlx5RaddrSeg.
func putRemote(first unsafe.Pointer, remote work.Remote) {
	putWords(unsafe.Add(first, segmentSize), remote.Addr, uint64(remote.Key)<<32)
}

// putSGE writes an SGE that is not empty. Its length has 31 bits, in which zero stands for 2 GiB.
func putSGE(at unsafe.Pointer, sge *work.SGE) {
	putWords(at, uint64(sge.Length&^abi.MLX5_INLINE_SEG)<<32|uint64(sge.Key), sge.Addr)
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
