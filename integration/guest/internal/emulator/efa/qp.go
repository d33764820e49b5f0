package efa

import "time"

const (
	transportUD  = 1
	transportSRD = 2

	stateReset = 0
	stateRTR   = 2
	stateRTS   = 3
	stateError = 6

	retryForEver = 7
)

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
	pending  []request // announced, and not yet begun

	receiveRing      []byte
	posted, received uint16 // in descriptors
}

func (a *adapter) createQP(in, out []byte) (result status) {
	sendCQ, receiveCQ := a.cqs.get(le.Uint32(in[24:])), a.cqs.get(le.Uint32(in[28:]))
	sendBytes, sendDepth, receiveBytes := le.Uint32(in[40:]), le.Uint32(in[44:]), le.Uint32(in[48:])
	if sendCQ == nil || receiveCQ == nil || sendBytes > maxSendRing || sendBytes != sendDepth*wqeSize ||
		sendDepth < minSendDepth || sendBytes&(sendBytes-1) != 0 || receiveBytes&(receiveBytes-1) != 0 {
		return badParameter
	}
	q := &qp{a: a, pd: le.Uint16(in[4:]), transport: in[6], sendRing: make([]byte, sendBytes),
		sendOut: sendCQ.nextOutlet(), receiveOut: receiveCQ.nextOutlet()}
	if receiveBytes > 0 {
		q.receiveRing = a.At(le.Uint64(in[16:]), int(receiveBytes))
	}
	q.number, result = a.qps.add(q, maxQPs, out)
	le.PutUint16(out[12:], uint16(q.number))
	le.PutUint16(out[16:], q.sendOut.ring)
	le.PutUint16(out[18:], q.receiveOut.ring)
	le.PutUint32(out[20:], q.number*pageSize+doorbellSend)
	le.PutUint32(out[24:], q.number*pageSize+doorbellReceive)
	le.PutUint32(out[28:], q.number*maxSendRing)
	return result
}

func (q *qp) modify(in []byte) status {
	const state, qkey, psn, rnr = 1 << 0, 1 << 2, 1 << 3, 1 << 5
	if q == nil {
		return badParameter
	}
	mask := in[4]
	if mask&state != 0 {
		if q.state = le.Uint32(in[12:]); q.state == stateReset {
			q.reset()
		}
	}
	if mask&qkey != 0 {
		q.qkey = le.Uint32(in[20:])
	}
	if mask&psn != 0 {
		q.psn = le.Uint32(in[24:])
	}
	if mask&rnr != 0 {
		q.rnrRetries = in[29]
	}
	return ok
}

func (q *qp) query(out []byte) status {
	if q == nil {
		return badParameter
	}
	le.PutUint32(out[8:], q.state)
	le.PutUint32(out[12:], q.qkey)
	le.PutUint32(out[16:], q.psn)
	out[21] = q.rnrRetries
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
