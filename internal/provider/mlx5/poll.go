package mlx5

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Poll moves completions into dst. It skips an entry that names no pending request of this CQ's, and
// trusts nothing in one as an index.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	if len(dst) > provider.PollBatch {
		return cq.pollBatches(dst)
	}
	r, count := cq.ring, cq.consumed
	for {
		e := r.entry(count)
		t, written := r.look(e, count)
		if !written || n >= len(dst) {
			r.watch(e, t, written)
			break
		}
		if t&scatterBit != 0 {
			n, count, failed = cq.pollScattered(dst, n, count, failed)
			continue
		}
		fromDevice()
		count++
		if c := &dst[n]; cq.decode(c, e, t) {
			failed = failed || c.Status != work.Success
			n++
		}
	}
	if count != cq.consumed {
		cq.consumed = count
		fromDevice()
		cq.record[recordConsumed] = be32(count & max24)
	}
	return n, failed
}

// pollBatches gives entries back as it goes, since another goroutine may refill the slots that it frees.
func (cq *CQ) pollBatches(dst []work.Completion) (n int, failed bool) {
	for {
		got, anyFailed := cq.Poll(dst[n:min(n+provider.PollBatch, len(dst))])
		if n, failed = n+got, failed || anyFailed; got < provider.PollBatch {
			return n, failed
		}
	}
}

// decode retires the request that an entry completes, and reports whether there is one.
func (cq *CQ) decode(c *work.Completion, e *abi.Mlx5CQE, t trailer) bool {
	qp := cq.owner.qps.find(be32(e.UserIndex) & max24)
	if qp == nil || qp.number != be32(e.OpcodeQPN)&max24 {
		return false
	}
	switch kind := t.kind(); kind {
	case abi.MLX5_CQE_REQ, abi.MLX5_CQE_REQ_ERR:
		q := &qp.sq
		posted, done := q.posted.load(), q.done.load()
		info := q.wqeInfos[t.counter()&uint32(len(q.wqeInfos)-1)]
		if qp.sendCQ != cq || info.posted-done-1 >= posted-done {
			return false
		}
		q.done.publish(info.posted) // This also frees the unsignalled sends before it.
		*c = work.Completion{ID: info.id, Kind: info.kind, QP: work.QPN(qp.number)}
		switch {
		case kind == abi.MLX5_CQE_REQ_ERR:
			describeFailure(c, e)
		case info.kind == work.KindRead:
			c.Length = be32(e.ByteCnt)
		case info.kind == work.KindCompareSwap || info.kind == work.KindFetchAdd:
			c.Length = 8
		}
	case abi.MLX5_CQE_RESP_SEND, abi.MLX5_CQE_RESP_SEND_IMM, abi.MLX5_CQE_RESP_SEND_INV, abi.MLX5_CQE_RESP_WR_IMM, abi.MLX5_CQE_RESP_ERR:
		if qp.recvCQ != cq {
			return false
		}
		var id uint64
		if qp.srq != nil {
			if !qp.srq.isPosted(t.counter()) {
				return false
			}
			id = qp.srq.complete(t.counter())
		} else {
			q := &qp.rq
			done := q.done.load()
			if done == q.posted.load() {
				return false
			}
			id = q.ids[done&uint32(len(q.ids)-1)]
			q.done.publish(done + 1)
		}
		*c = work.Completion{ID: id, Kind: work.KindRecv, QP: work.QPN(qp.number)}
		if kind == abi.MLX5_CQE_RESP_ERR {
			describeFailure(c, e)
			break
		}
		// This word has two bits for the kind of routing header, the service level, and the sender.
		source := be32(e.FlagsRQPN)
		c.Length, c.SourceQP, c.ServiceLevel = be32(e.ByteCnt), work.QPN(source&max24), uint8(source>>24&0xf)
		c.SourceLID, c.PathBits, c.Port = be16(e.SLID), e.MLPath&pathBitsMask, uint8(qp.port.Load())
		if source>>28&3 != 0 {
			c.Flags = abi.IB_WC_GRH
		}
		if kind != abi.MLX5_CQE_RESP_SEND {
			qp.describeExtra(c, kind, be32(e.Immediate))
		}
	default:
		return false
	}
	if cq.timestamps && c.Status == work.Success {
		c.Timestamp = uint64(be32(e.TimestampH))<<32 | uint64(be32(e.TimestampL))
	}
	return true
}

// describeExtra adds the word that came with a message.
func (qp *QP) describeExtra(c *work.Completion, kind, word uint32) {
	c.Imm = word
	switch kind {
	case abi.MLX5_CQE_RESP_SEND_INV:
		c.Flags |= work.HasInvalidate
		if qp.uverbs != nil {
			qp.uverbs.Revoked(work.RKey(word))
		}
	case abi.MLX5_CQE_RESP_WR_IMM:
		c.Kind = work.KindRecvWrite
		fallthrough
	default:
		c.Flags |= work.HasImm
	}
}

func describeFailure(c *work.Completion, e *abi.Mlx5CQE) {
	failure := (*abi.Mlx5ErrCQE)(unsafe.Pointer(e))
	if c.Status, c.VendorError = statuses[failure.Syndrome], uint32(failure.VendorErrSynd); c.Status == work.Success {
		c.Status = work.General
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
