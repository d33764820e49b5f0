package mlx5

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// endOfList is the key that ends a list of SGEs which does not fill its slot.
const endOfList = 0x100

// recvQueue is a QP's ring of receives, which complete in order.
type recvQueue struct {
	ring   unsafe.Pointer
	record *record
	// ids has an entry for each slot, and none if the QP has an SRQ.
	ids    []uint64
	maxSGE int
	shift  uint32
	progress
}

// PostRecv posts as many receives as fit. The adapter finds them with no doorbell.
func (qp *QP) PostRecv(requests []work.Recv) (n int) {
	q := &qp.rq
	posted, ids := q.posted.load(), q.ids
	requests = requests[:min(len(requests), len(ids)-int(posted-q.done.load()))]
	for ; n < len(requests); n++ {
		r, index := &requests[n], posted&uint32(len(ids)-1)
		slot := unsafe.Add(q.ring, index<<(q.shift&31))
		if isSimple(r.SGL) {
			putSimple(slot, r.SGL[0], q.maxSGE)
		} else if !putScatter(slot, r.SGL, q.maxSGE) {
			break
		}
		ids[index] = r.ID
		posted++
	}
	if n > 0 {
		q.announce(posted)
	}
	return n
}

// RecvOne implements provider.DirectRecv.
func (qp *QP) RecvOne(id uint64, sge work.SGE) bool {
	q := &qp.rq
	posted, ids := q.posted.load(), q.ids
	if int(posted-q.done.load()) >= len(ids) {
		return false
	}
	index := posted & uint32(len(ids)-1)
	putSimple(unsafe.Add(q.ring, index<<(q.shift&31)), sge, q.maxSGE)
	ids[index] = id
	q.announce(posted + 1)
	return true
}

func (q *recvQueue) announce(posted uint32) {
	q.posted.publish(posted)
	sys.ToDevice()
	q.record[recordRecvs] = be32(posted & 0xffff)
}

// isSimple reports whether a list is the usual one, of one valid piece.
func isSimple(sgl []work.SGE) bool { return len(sgl) == 1 && sgl[0].Length-1 < provider.MaxLength }

// putSimple is putScatter for such a list, and is small enough to be inlined.
func putSimple(slot unsafe.Pointer, sge work.SGE, room int) {
	putSGE(slot, sge)
	if room > 1 {
		endList(unsafe.Add(slot, segmentSize))
	}
}

func endList(at unsafe.Pointer) {
	*(*abi.Mlx5DataSeg)(at) = abi.Mlx5DataSeg{LKey: be32(endOfList)}
}

// putScatter writes a receive's SGEs into a slot with room for this many, unless they are too many or too long.
func putScatter(slot unsafe.Pointer, sgl []work.SGE, room int) bool {
	if len(sgl) > room || provider.Length(sgl) > provider.MaxLength {
		return false
	}
	used := 0
	for i := range sgl {
		if sgl[i].Length != 0 {
			putSGE(unsafe.Add(slot, used*segmentSize), sgl[i])
			used++
		}
	}
	if used < room {
		endList(unsafe.Add(slot, used*segmentSize))
	}
	return true
}
