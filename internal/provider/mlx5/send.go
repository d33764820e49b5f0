package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sendQueue is a ring of blocks. Each request takes only as many as it needs, but the depth is such
// that the largest would always fit.
type sendQueue struct {
	ring   sendRing
	record *record
	// wqeInfos has an entry for each block, which is valid if a pending request begins there.
	wqeInfos []wqeInfo
	bell     doorbell
	progress
	depth uint32
	qpn   uint32
	// head counts the blocks posted, and last those before the newest request.
	head, last uint32
	// fence is the fence that the next request needs if it follows a bind or a local invalidation, or else zero.
	fence    uint8
	datagram bool
}

// wqeInfo is what a completion needs that the adapter does not report.
type wqeInfo struct {
	id uint64
	// posted is the queue's count of requests, up to and including this one.
	posted uint32
	kind   work.Kind
}

// sendRing is addressed by offsets that wrap round. A WQE may cross the ring's end, but a 16-byte segment never does.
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

// operations describes the WQE for each work.Op.
var operations = [256]struct {
	// code is the opcode, at its place in the first word of a WQE.
	code uint64
	// header is how many bytes come before its data on a connected QP, or zero if only put can write it.
	header uint32
	kind   work.Kind
}{
	work.SendMessage:     {abi.MLX5_OPCODE_SEND << 32, segmentSize, work.KindSend},
	work.SendImm:         {abi.MLX5_OPCODE_SEND_IMM << 32, segmentSize, work.KindSend},
	work.SendInvalidate:  {abi.MLX5_OPCODE_SEND_INVAL << 32, 0, work.KindSend},
	work.Write:           {abi.MLX5_OPCODE_RDMA_WRITE << 32, 2 * segmentSize, work.KindWrite},
	work.WriteImm:        {abi.MLX5_OPCODE_RDMA_WRITE_IMM << 32, 2 * segmentSize, work.KindWrite},
	work.Read:            {abi.MLX5_OPCODE_RDMA_READ << 32, 2 * segmentSize, work.KindRead},
	work.CompareSwap:     {abi.MLX5_OPCODE_ATOMIC_CS << 32, 0, work.KindCompareSwap},
	work.FetchAdd:        {abi.MLX5_OPCODE_ATOMIC_FA << 32, 0, work.KindFetchAdd},
	work.Bind:            {abi.MLX5_OPCODE_UMR << 32, 0, work.KindBind},
	work.LocalInvalidate: {abi.MLX5_OPCODE_UMR << 32, 0, work.KindLocalInvalidate},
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

// PostOne implements provider.Direct.
func (qp *QP) PostOne(id uint64, op work.Op, flags work.Flags, sge work.SGE, remote work.Remote, x provider.Extra) bool {
	q, o := &qp.sq, &operations[op]
	if !q.simple() || q.room() == 0 {
		return q.postDatagram(id, op, flags, sge, nil, &x)
	}
	block, header := q.ring.at(q.head*blockSize), o.header
	if header > segmentSize {
		putRemote(block, remote)
	}
	putSGE(unsafe.Add(block, header), sge)
	q.putHeader(block, o.code, header+segmentSize, sendFlags[flags], x.Imm)
	q.advance(id, o.kind, 1)
	if at := q.announce(); q.bell.half != 0 {
		q.bell.page.BurstBlock(at, (*[blockSize]byte)(block))
	} else {
		q.bell.page.Store64(at, *(*uint64)(block))
	}
	return true
}

// PostInline implements provider.Direct.
func (qp *QP) PostInline(id uint64, op work.Op, flags work.Flags, data []byte, remote work.Remote, x provider.Extra) bool {
	q := &qp.sq
	if !q.simple() || q.room() == 0 {
		return q.postDatagram(id, op, flags, work.SGE{}, data, &x)
	}
	o := &operations[op]
	block, length := q.ring.at(q.head*blockSize), o.header+inlineLength(len(data))
	if length > blockSize && !q.isShort(length) {
		return false
	}
	provider.CopyShort(startInline(unsafe.Add(block, o.header), len(data)), data)
	if o.header > segmentSize {
		putRemote(block, remote)
	}
	q.putHeader(block, o.code, length, sendFlags[flags], x.Imm)
	if length > blockSize || q.bell.half == 0 {
		q.advance(id, o.kind, (length+blockSize-1)/blockSize)
		q.ringDoorbell(true)
		return true
	}
	q.advance(id, o.kind, 1)
	q.bell.page.BurstBlock(q.announce(), (*[blockSize]byte)(block))
	return true
}

// postDatagram posts a send of sge or of inline data, if the QP is UD and has room. The address fills the first block.
func (q *sendQueue) postDatagram(id uint64, op work.Op, flags work.Flags, sge work.SGE, data []byte, x *provider.Extra) bool {
	if !q.datagram || q.room() == 0 {
		return false
	}
	first, second, length := q.ring.at(q.head*blockSize), (q.head+1)*blockSize, uint32(blockSize+segmentSize)
	putDestination(first, x.AH, x.QP, x.QKey)
	if len(data) == 0 {
		putSGE(q.ring.at(second), sge)
	} else {
		q.ring.putInline(second, data)
		length = blockSize + inlineLength(len(data))
	}
	q.putHeader(first, operations[op].code, length, sendFlags[flags], x.Imm)
	q.advance(id, work.KindSend, (length+blockSize-1)/blockSize)
	q.ringDoorbell(true)
	return true
}

// PostSend posts as many sends as fit, and rings the doorbell.
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (int, error) {
	q := &qp.sq
	requests = requests[:min(len(requests), int(q.room()))]
	if len(requests) == 0 {
		return 0, nil
	}
	n := 0
	if q.simple() {
		n = q.putSimple(requests)
	}
	for ; n < len(requests); n++ {
		var ref *provider.Ref
		if len(refs) > 0 {
			ref = &refs[min(n, len(refs)-1)]
		}
		q.put(&requests[n], ref)
	}
	q.ringDoorbell(n == 1)
	return n, nil
}

// simple reports whether the next request needs neither a fence nor an address.
func (q *sendQueue) simple() bool { return q.fence == 0 && !q.datagram }

func (q *sendQueue) room() uint32 { return q.depth - (q.posted.load() - q.done.load()) }

// announce updates the doorbell record, and returns where to ring.
func (q *sendQueue) announce() (at int) {
	sys.ToDevice()
	q.record[recordSends] = be32(q.head & 0xffff)
	at = q.bell.at
	q.bell.at ^= q.bell.half
	return at
}

// ringDoorbell rings with the beginning of the last WQE. A lone WQE that
// fits goes whole, by BlueFlame, which spares the adapter from fetching it.
func (q *sendQueue) ringDoorbell(lone bool) {
	last := q.last * blockSize
	bell, at, word := &q.bell, q.announce(), *(*uint64)(q.ring.at(last))
	length := int(word>>56) * segmentSize // The word ends with the count of segments.
	switch {
	case bell.half == 0:
		bell.page.Store64(at, word)
	case !lone || length == segmentSize || length > bell.half:
		bell.page.Flush64(at, word)
	default:
		first, second := q.ring.span(last, q.head*blockSize-last)
		bell.page.Burst(at, first, second)
	}
}

// isShort reports whether a WQE of several blocks is too short for copy to be quicker than a loop, and does not wrap.
func (q *sendQueue) isShort(length uint32) bool {
	return length <= 3*blockSize && q.head*blockSize&q.ring.mask+length-1 <= q.ring.mask
}

// startInline writes an inline segment's length, and returns where its data goes.
func startInline(segment unsafe.Pointer, size int) unsafe.Pointer {
	*(*uint32)(segment) = be32(uint32(size) | abi.MLX5_INLINE_SEG)
	return unsafe.Add(segment, inlineHeader)
}

// putSimple writes requests for as long as they are of the usual kind: a send, a write or a read
// with one SGE or a little inline data. It returns how many. It makes no
// call, so that its values stay in registers.
func (q *sendQueue) putSimple(requests []work.Send) int {
	for n := range requests {
		s := &requests[n]
		o, block := &operations[s.Op], q.ring.at(q.head*blockSize)
		header := o.header
		if header > segmentSize {
			putRemote(block, s.Remote)
		} else if header == 0 {
			return n
		}
		if len(s.SGL) == 1 && s.SGL[0].Length != 0 {
			putSGE(unsafe.Add(block, header), s.SGL[0])
			q.putHeader(block, o.code, header+segmentSize, sendFlags[s.Flags], s.Imm)
			q.advance(s.ID, o.kind, 1)
			continue
		}
		length := header + inlineLength(len(s.Inline))
		if len(s.Inline) == 0 || length > blockSize && !q.isShort(length) {
			return n
		}
		q.putHeader(block, o.code, length, sendFlags[s.Flags], s.Imm)
		q.advance(s.ID, o.kind, (length+blockSize-1)/blockSize)
		provider.CopyShort(startInline(unsafe.Add(block, header), len(s.Inline)), s.Inline)
	}
	return len(requests)
}

// putHeader writes a struct mlx5_wqe_ctrl_seg. word is the immediate data or a key.
func (q *sendQueue) putHeader(block unsafe.Pointer, code uint64, length uint32, flags uint8, word uint32) {
	putWords(block, uint64(uint16(q.head))<<40|code|uint64(q.qpn<<8|length/segmentSize), uint64(flags)<<32|uint64(word))
}

// advance records the request at the head, and moves past it.
func (q *sendQueue) advance(id uint64, kind work.Kind, blocks uint32) {
	head, posted := q.head, q.posted.load()+1
	*provider.Element(q.wqeInfos, head&uint32(len(q.wqeInfos)-1)) = wqeInfo{id, posted, kind}
	q.last, q.head = head, head+blocks
	q.posted.publish(posted)
}

// put writes a request of any kind. Bytes that the adapter ignores are left as they were.
func (q *sendQueue) put(s *work.Send, ref *provider.Ref) {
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
	length := uint32(segmentSize)
	switch s.Op {
	case work.SendMessage, work.SendImm, work.SendInvalidate:
		if q.datagram {
			putDestination(first, ref.AH, s.To.QP, s.To.QKey)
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
		ring.putInline(start+length, s.Inline)
		length += inlineLength(len(s.Inline))
	} else {
		for _, sge := range s.SGL {
			if sge.Length != 0 {
				putSGE(ring.at(start+length), sge)
				length += segmentSize
			}
		}
	}
	q.putHeader(first, operations[s.Op].code, length, flags, word)
	q.advance(s.ID, operations[s.Op].kind, (length+blockSize-1)/blockSize)
}

// putWords writes a segment as two numbers, which takes fewer swaps and stores than field by field.
func putWords(at unsafe.Pointer, first, second uint64) {
	*(*uint64)(at), *(*uint64)(unsafe.Add(at, 8)) = bits.ReverseBytes64(first), bits.ReverseBytes64(second)
}

// putRemote writes a struct mlx5_wqe_raddr_seg.
func putRemote(first unsafe.Pointer, remote work.Remote) {
	putWords(unsafe.Add(first, segmentSize), remote.Addr, uint64(remote.Key)<<32)
}

// putSGE writes an SGE that is not empty. Its length has 31 bits, in which zero stands for 2 GiB.
func putSGE(at unsafe.Pointer, sge work.SGE) {
	putWords(at, uint64(sge.Length&^abi.MLX5_INLINE_SEG)<<32|uint64(sge.Key), sge.Addr)
}

// inlineLength returns the length of the segments that this much inline data fills.
func inlineLength(size int) uint32 {
	return (inlineHeader + uint32(size) + segmentSize - 1) &^ (segmentSize - 1)
}

func (r sendRing) putInline(offset uint32, data []byte) {
	startInline(r.at(offset), len(data))
	first, second := r.span(offset+inlineHeader, uint32(len(data)))
	if n := copy(first, data); n < len(data) {
		copy(second, data[n:])
	}
}
