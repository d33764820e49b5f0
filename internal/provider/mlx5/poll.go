package mlx5

import (
	"cmp"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Poll moves completions into dst. It skips an entry that names no pending request of this CQ's, and
// trusts nothing in one as an index.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	cq.failed = false
	for { // It gives entries back in batches, since another goroutine may refill the slots that it frees.
		start, batch := cq.consumed, dst[:min(n+provider.PollBatch, len(dst))]
		var more bool
		for n, more = cq.decode(batch, n, false); more; {
			n, more = cq.decodeScattered(batch, n)
		}
		if cq.consumed != start {
			sys.FromDevice()
			cq.record[recordConsumed] = be32(cq.consumed & max24)
		}
		if n < len(batch) || n == len(dst) {
			return n, cq.failed
		}
	}
}

// decode fills dst from index n on, and frees each request's slot. copying says that the caller holds
// cq.copying. If not, decode stops at an entry that holds a message, and reports that there is more.
func (cq *CQ) decode(dst []work.Completion, n int, copying bool) (_ int, more bool) {
	for r := cq.ring; ; cq.consumed++ {
		e := r.entry(cq.consumed)
		t, written := r.load(e, cq.consumed)
		if !written || uint(n) >= uint(len(dst)) {
			r.watch(e, t, written)
			return n, false
		}
		sys.FromDevice()
		c, qp := &dst[n], cq.owner.qps.find(be32(e.UserIndex)&max24)
		if qp == nil || qp.number != be32(e.OpcodeQPN)&max24 {
			continue
		}
		if kind := t.kind(); kind == abi.MLX5_CQE_REQ || kind == abi.MLX5_CQE_REQ_ERR {
			q := &qp.sq
			posted, done := q.posted.load(), q.done.load()
			info := q.wqeInfos[t.counter()&uint32(len(q.wqeInfos)-1)]
			if qp.sendCQ != cq || info.posted-done-1 >= posted-done {
				continue
			}
			q.done.publish(info.posted) // This also frees the unsignalled sends before it.
			*c = work.Completion{ID: info.id, Kind: info.kind, QP: work.QPN(qp.number)}
			switch info.kind {
			case work.KindRead:
				c.Length = be32(e.ByteCnt)
			case work.KindCompareSwap, work.KindFetchAdd:
				c.Length = 8
			}
		} else {
			if qp.recvCQ != cq || (kind > abi.MLX5_CQE_RESP_SEND_INV && kind != abi.MLX5_CQE_RESP_ERR) {
				continue
			}
			if t&scatterBit != 0 && !copying {
				return n, true
			}
			*c = work.Completion{} // The compiler would build a literal on the stack and copy it.
			c.Kind, c.Length, c.QP = work.KindRecv, be32(e.ByteCnt), work.QPN(qp.number)
			if q, done := &qp.rq, qp.rq.done.load(); done != q.posted.load() {
				index := done & uint32(len(q.ids)-1)
				if c.ID = q.ids[index]; t&scatterBit != 0 {
					cq.decoded = n
					c.Status = cq.scatter(qp, e, unsafe.Add(q.ring, index<<(q.shift&31)), q.maxSGE)
				}
				q.done.publish(done + 1)
			} else if srq := qp.srq; srq != nil && srq.isPosted(t.counter()) {
				if t&scatterBit != 0 {
					cq.decoded = n
					c.Status = cq.scatter(qp, e, unsafe.Add(srq.wqe(t.counter()), segmentSize), srq.maxSGE)
				}
				c.ID = srq.complete(t.counter())
			} else {
				continue
			}
			if t&scatterBit == 0 { // Otherwise the message has taken the place of these fields.
				// This word has two bits for the kind of routing header, the service level, and the sender.
				source := be32(e.FlagsRQPN)
				c.SourceQP, c.ServiceLevel = work.QPN(source&max24), uint8(source>>24&0xf)
				c.SourceLID, c.PathBits, c.Port = be16(e.SLID), e.MLPath&pathBitsMask, uint8(qp.port.Load())
				if source>>28&3 != 0 {
					c.Flags = abi.IB_WC_GRH
				}
			}
		}
		// A plain send and a plain receive differ in one bit.
		if n++; t.kind()&^abi.MLX5_CQE_RESP_SEND != abi.MLX5_CQE_REQ || cq.timestamps {
			cq.describeRest(c, qp, e, t.kind(), copying)
		}
	}
}

// describeRest adds a failure, a timestamp, or the word that came with a message.
func (cq *CQ) describeRest(c *work.Completion, qp *QP, e *abi.Mlx5CQE, kind uint32, copying bool) {
	switch kind {
	case abi.MLX5_CQE_REQ_ERR, abi.MLX5_CQE_RESP_ERR:
		failure := (*abi.Mlx5ErrCQE)(unsafe.Pointer(e))
		*c = work.Completion{ID: c.ID, Kind: c.Kind, QP: c.QP, Status: cmp.Or(statuses[failure.Syndrome], work.General), VendorError: uint32(failure.VendorErrSynd)}
		cq.failed = true
		return
	case abi.MLX5_CQE_RESP_SEND_INV:
		if c.Imm, c.Flags = be32(e.Immediate), c.Flags|work.HasInvalidate; qp.uverbs != nil {
			if copying { // Revoked can wait for an MR's Close, which waits for this lock.
				cq.copying.Unlock()
				defer cq.copying.Lock()
			}
			qp.uverbs.Revoked(work.RKey(c.Imm))
		}
	case abi.MLX5_CQE_RESP_WR_IMM:
		c.Kind = work.KindRecvWrite
		fallthrough
	case abi.MLX5_CQE_RESP_SEND_IMM:
		c.Imm, c.Flags = be32(e.Immediate), c.Flags|work.HasImm
	}
	if cq.timestamps {
		c.Timestamp = uint64(be32(e.TimestampH))<<32 | uint64(be32(e.TimestampL))
	}
}

var statuses = [256]work.Status{
	abi.MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR:        work.LocalLength,
	abi.MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR:         work.LocalOperation,
	abi.MLX5_CQE_SYNDROME_LOCAL_PROT_ERR:          work.LocalProtection,
	abi.MLX5_CQE_SYNDROME_WR_FLUSH_ERR:            work.Flushed,
	abi.MLX5_CQE_SYNDROME_MW_BIND_ERR:             work.BindFailed,
	abi.MLX5_CQE_SYNDROME_BAD_RESP_ERR:            work.BadResponse,
	abi.MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR:        work.LocalAccess,
	abi.MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR:    work.RemoteInvalidRequest,
	abi.MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR:       work.RemoteAccess,
	abi.MLX5_CQE_SYNDROME_REMOTE_OP_ERR:           work.RemoteOperation,
	abi.MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: work.RetriesExceeded,
	abi.MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR:       work.RNRRetriesExceeded,
	abi.MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR:      work.RemoteAbort,
}
