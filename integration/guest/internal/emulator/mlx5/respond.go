package mlx5

import (
	"encoding/binary"
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

// receive is an entry that was taken from a receive queue.
type receive struct {
	index uint16
	list  []byte
}

func (q *qp) takeReceive() (r receive, found bool) {
	if q.shares() {
		return q.a.srqs[q.context.get("qpc.srqn_rmpn_xrqn")].take()
	}
	if posted, _ := q.counters(); q.receiveBytes() == 0 || posted == q.received {
		return r, false
	}
	r = receive{q.received, q.ring.read(uint32(q.received)*q.receiveStride()%q.receiveBytes(), q.receiveStride())}
	q.received++
	return r, true
}

func (q *qp) failReceive(r receive, s syndrome) {
	q.complete("qpc.cqn_rcv", cqeResponseError, r.index, &cqe{cqeSyndrome: byte(s)})
}

// listening reports whether the QP takes messages, and announces the first in RTR.
func (q *qp) listening() bool {
	if q.state() == stateRTR && !q.established && !q.datagrams() {
		q.established = true
		q.raise(eventEstablished)
	}
	return q.state() >= stateRTR && q.state() != stateError
}

// respond is a connected QP's side of a request. It returns the requester's result.
func (q *qp) respond(m *message) syndrome {
	reliable := q.transport() == transportRC
	if !q.listening() {
		return noAnswer
	}
	if expected := q.context.get("qpc.next_rcv_psn"); reliable && m.psn != expected {
		// A repeat of the last send or write is acknowledged again, and not carried out.
		if m.nextPSN()&(1<<24-1) == expected && m.opcode != opRead && m.opcode != opCompareSwap && m.opcode != opFetchAdd {
			return success
		}
		return noAnswer
	}
	result := remoteInvalid
	if mtu := q.context.get("qpc.mtu"); mtu == m.mtu || m.length <= 128<<min(mtu, m.mtu) {
		result = q.perform(m)
	}
	switch {
	case result == success:
		q.context.set("qpc.next_rcv_psn", m.nextPSN())
	case result == notReady:
		m.rnrTimer = q.context.get("qpc.min_rnr_nak")
	case reliable && q.state() != stateError:
		q.raise(map[syndrome]byte{remoteAccess: eventAccessError, remoteInvalid: eventInvalidRequest}[result])
		q.fail()
	}
	return result
}

func (q *qp) perform(m *message) syndrome {
	var enabled, right string
	switch m.opcode {
	case opWrite, opWriteImmediate:
		enabled, right = "qpc.rwe", remoteWrite
	case opRead:
		enabled, right = "qpc.rre", remoteRead
	case opCompareSwap, opFetchAdd:
		enabled, right = "qpc.rae", remoteAtomic
	default:
		return q.deliver(m, nil)
	}
	if !q.context.has(enabled) || right == remoteAtomic && m.addr%8 != 0 {
		return remoteInvalid
	}
	target, allowed := q.translate(m.key, m.addr, m.length, right)
	if !allowed {
		return remoteAccess
	}

	switch m.opcode {
	case opWrite:
		target.Store(m.data)
	case opWriteImmediate:
		return q.deliver(m, target)
	case opRead:
		m.data = target.Bytes()
	default: // in the host's byte order, as the driver asks at its start
		m.data = target.Bytes()
		if old := binary.LittleEndian.Uint64(m.data); m.opcode == opFetchAdd {
			target.Store(binary.LittleEndian.AppendUint64(nil, old+m.operand))
		} else if old == m.match {
			target.Store(binary.LittleEndian.AppendUint64(nil, m.operand))
		}
	}
	return success
}

// deliver uses up a receive. A write with immediate data comes with its target.
func (q *qp) deliver(m *message, target pci.Span) syndrome {
	r, found := q.takeReceive()
	if !found {
		return notReady
	}
	var e cqe
	data := m.data
	be.PutUint16(e[cqeSourceLID:], m.sourceLID)
	be.PutUint32(e[cqeSourceQP:], uint32(m.level)<<24|m.sourceQP)
	if q.datagrams() {
		data = slices.Concat(q.a.routingHeader(m, &e), data)
	}

	if m.opcode != opWriteImmediate {
		var result syndrome
		if target, result = q.scatterList(r, uint64(len(data))); result != success {
			q.failReceive(r, result)
			q.fail()
			return map[syndrome]syndrome{localLength: remoteInvalid, localProtection: remoteOperation}[result]
		}
	}
	if m.opcode == opSendInvalidate && !q.invalidate(m.immediate) {
		q.failReceive(r, localProtection)
		q.fail()
		return remoteOperation
	}
	if m.opcode != opWriteImmediate && !q.datagrams() && q.context.has("qpc.cs_res") && len(data) > 0 && len(data) <= 32 {
		copy(e[:], data)
		e[cqeKind] |= cqeHoldsData
	} else {
		target.Store(data)
	}

	be.PutUint32(e[cqeLength:], uint32(len(data)))
	if m.opcode != opSend {
		be.PutUint32(e[cqeImmediate:], m.immediate)
	} else if q.transport() == transportGSI {
		be.PutUint32(e[cqeImmediate:], defaultPKey)
	}
	if m.solicited {
		e[cqeKind] |= cqeSolicited
	}
	kinds := map[byte]byte{opSend: cqeSend, opSendImmediate: cqeSendImmediate, opSendInvalidate: cqeSendInvalidate, opWriteImmediate: cqeWriteImmediate}
	q.complete("qpc.cqn_rcv", kinds[m.opcode], r.index, &e)
	return success
}

// scatterList finds the first n bytes of a receive.
func (q *qp) scatterList(r receive, n uint64) (all pci.Span, _ syndrome) {
	for segment := range slices.Chunk(r.list, 16) {
		key := be.Uint32(segment[4:])
		if n == 0 || key == endOfList {
			break
		}
		piece := min(n, segmentLength(segment))
		s, allowed := q.translate(key, be.Uint64(segment[8:]), piece, localWrite)
		if !allowed {
			return nil, localProtection
		}
		all, n = append(all, s...), n-piece
	}
	if n > 0 {
		return nil, localLength
	}
	return all, success
}
