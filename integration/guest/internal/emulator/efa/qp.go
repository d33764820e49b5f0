package efa

import "time"

const retryForEver = 7

type qp struct {
	a                   *adapter
	number              uint32
	pd                  uint16
	transport           byte
	state, qkey, psn    uint32
	rnrRetries          byte
	sendOut, receiveOut outlet
	resets              int

	sendRing []byte
	sent     uint16
	pending  []*request // announced, and not yet begun

	receiveRing      []byte
	posted, received uint16 // in descriptors
}

func (a *adapter) createQP(in *createQPCommand, out *createQPAnswer) (result status) {
	sendCQ, receiveCQ, sizes := a.cqs.get(in.Send_cq_idx), a.cqs.get(in.Recv_cq_idx), in.Qp_alloc_size
	sendBytes, sendDepth, receiveBytes := sizes.Send_queue_ring_size, sizes.Send_queue_depth, sizes.Recv_queue_ring_size
	if sendCQ == nil || receiveCQ == nil || sendBytes > maxSendRing || sendBytes != sendDepth*wqeSize ||
		sendDepth < minSendDepth || sendBytes&(sendBytes-1) != 0 || receiveBytes&(receiveBytes-1) != 0 {
		return badParameter
	}
	q := &qp{a: a, pd: in.Pd, transport: in.Qp_type, sendRing: make([]byte, sendBytes),
		sendOut: sendCQ.nextOutlet(), receiveOut: receiveCQ.nextOutlet()}
	if receiveBytes > 0 {
		q.receiveRing = a.At(in.Rq_base_addr, int(receiveBytes))
	}
	q.number, result = a.qps.add(q, maxQPs)
	*out = createQPAnswer{
		Qp_handle: q.number, Qp_num: uint16(q.number), Send_sub_cq_idx: q.sendOut.ring, Recv_sub_cq_idx: q.receiveOut.ring,
		Sq_db_offset: q.number*pageSize + doorbellSend, Rq_db_offset: q.number*pageSize + doorbellReceive,
		Llq_descriptors_offset: q.number * maxSendRing,
	}
	return result
}

func (q *qp) modify(in *modifyQPCommand) status {
	if q == nil {
		return badParameter
	}
	if in.Modify_mask&modifyState != 0 {
		if q.state = in.Qp_state; q.state == stateReset {
			q.reset()
		}
	}
	if in.Modify_mask&modifyQKey != 0 {
		q.qkey = in.Qkey
	}
	if in.Modify_mask&modifyPSN != 0 {
		q.psn = in.Sq_psn
	}
	if in.Modify_mask&modifyRNR != 0 {
		q.rnrRetries = in.Rnr_retry
	}
	return ok
}

func (q *qp) query(out *queryQPAnswer) status {
	if q == nil {
		return badParameter
	}
	*out = queryQPAnswer{Qp_state: q.state, Qkey: q.qkey, Sq_psn: q.psn, Rnr_retry: q.rnrRetries}
	return ok
}

func (q *qp) reset() {
	q.sent, q.posted, q.received, q.pending = 0, 0, 0, nil
	q.resets++
}

func (a *adapter) destroyQP(n uint32) status {
	if q := a.qps.get(n); q != nil {
		q.reset()
	}
	return a.qps.remove(n)
}

// later runs do after a time, unless the QP has been reset or destroyed by then.
func (q *qp) later(d time.Duration, do func()) {
	resets := q.resets
	q.a.After(d, func() {
		if q.resets == resets {
			do()
		}
	})
}
