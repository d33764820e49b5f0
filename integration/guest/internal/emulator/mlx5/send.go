package mlx5

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	opNothing        = 0x00
	opSendInvalidate = 0x01
	opWrite          = 0x08
	opWriteImmediate = 0x09
	opSend           = 0x0a
	opSendImmediate  = 0x0b
	opSegmented      = 0x0e
	opRead           = 0x10
	opCompareSwap    = 0x11
	opFetchAdd       = 0x12
	opUMR            = 0x25
)

// A request's control segment.
const (
	wqeOpcode    = 3
	wqeSize      = 7 // in units of 16 bytes
	wqeFlags     = 11
	wqeImmediate = 12

	wqeSolicited = 1 << 1
	wqeSignaled  = 1 << 3
)

type syndrome byte

const (
	success         syndrome = 0x00
	localLength     syndrome = 0x01
	localOperation  syndrome = 0x02
	localProtection syndrome = 0x04
	flushed         syndrome = 0x05
	bindError       syndrome = 0x06
	remoteInvalid   syndrome = 0x12
	remoteAccess    syndrome = 0x13
	remoteOperation syndrome = 0x14
	noAnswer        syndrome = 0x15
	notReady        syndrome = 0x16
)

// message is a whole request as it crosses the fabric. There are no packets.
type message struct {
	opcode         byte
	solicited      bool
	immediate      uint32
	data           []byte // what is sent, and then what is answered
	key            uint32
	addr, length   uint64
	operand, match uint64
	psn, mtu       uint32
	rnrTimer       uint32 // set by a responder that is not ready
	envelope
}

func (q *qp) request(index uint16) []byte {
	return q.ring.request(q.receiveBytes(), q.sendBlocks(), index)
}

// run works through the send queue, until it is empty or must wait.
func (q *qp) run() {
	if q.a.Is(pci.Holding) && q.forProgram() {
		return
	}
	for q.sent != q.rung && !q.waiting && !q.executing && q.state() >= stateRTS {
		w := q.request(q.sent)
		m := &message{opcode: w[wqeOpcode], solicited: w[wqeFlags]&wqeSolicited != 0, immediate: be.Uint32(w[wqeImmediate:])}
		result := flushed
		if be.Uint16(w[1:]) != q.sent || be.Uint32(w[4:])>>8 != q.number || w[wqeSize]&0x3f == 0 {
			q.a.Complain("QP %#x: block %d holds %x", q.number, q.sent, w[:16])
			result = localOperation
		} else if q.state() == stateRTS {
			q.executing = true // a QP that is its own peer must not come back in here
			result = q.execute(m, w[16:])
			q.executing = false
		}
		q.a.Trace("QP %#x: block %d, opcode %#x, %d bytes: syndrome %#x", q.number, q.sent, m.opcode, m.length, result)
		if q.retry(result, m) {
			return
		}

		e, index := cqe{cqeQP: m.opcode}, q.sent
		q.sent += uint16(len(w)+63) / 64
		q.retries = [2]uint32{}
		switch {
		case result != success:
			e[cqeSyndrome] = byte(result)
			q.complete("qpc.cqn_snd", cqeRequestError, index, &e)
			if q.transport() == transportRC || q.transport() == transportUMR {
				q.fail()
			} else if q.state() == stateRTS {
				q.context.set("qpc.state", stateSendError)
			}
		case w[wqeFlags]&wqeSignaled != 0:
			be.PutUint32(e[cqeLength:], uint32(m.length))
			q.complete("qpc.cqn_snd", cqeRequest, index, &e)
		}
	}
}

// retry reports whether a request that was not taken will be tried again.
func (q *qp) retry(result syndrome, m *message) bool {
	var delay time.Duration
	switch result {
	case noAnswer:
		exponent := q.context.get("qpc.primary_address_path.ack_timeout")
		if exponent == 0 { // wait for ever
			delay = 100 * time.Millisecond
		} else if q.retries[0]++; q.retries[0] > q.context.get("qpc.retry_count")+1 {
			return false
		} else {
			delay = 4096 << exponent
		}
	case notReady:
		limit := q.context.get("qpc.rnr_retry")
		if q.retries[1]++; limit != 7 && q.retries[1] > limit {
			return false
		}
		delay = 10 * time.Microsecond << (((m.rnrTimer-1)%32 + 1) / 2) // to within a half
	default:
		return false
	}
	q.waiting = true
	q.later(max(delay, time.Millisecond), func() { q.waiting = false; q.run() })
	return true
}

func (q *qp) allows(opcode byte) bool {
	switch opcode {
	case opNothing, opSend, opSendImmediate:
		return true
	case opWrite, opWriteImmediate, opUMR:
		return !q.datagrams()
	case opRead, opCompareSwap, opFetchAdd, opSendInvalidate:
		return q.transport() == transportRC
	}
	return false
}

// execute carries out one request, given the segments after its control segment.
func (q *qp) execute(m *message, body []byte) syndrome {
	switch {
	case !q.allows(m.opcode):
		return localOperation
	case m.opcode == opNothing:
		return success
	case m.opcode == opUMR:
		return q.umr(m.immediate, body)
	}

	header := map[byte]int{opWrite: 16, opWriteImmediate: 16, opRead: 16, opCompareSwap: 32, opFetchAdd: 32}[m.opcode]
	if q.datagrams() {
		header = 48
	}
	if len(body) < header {
		return localOperation
	}
	if q.datagrams() {
		m.envelope = q.datagramEnvelope(body)
	} else if m.envelope = q.connectedEnvelope(); header > 0 {
		m.addr, m.key = be.Uint64(body), be.Uint32(body[8:])
	}
	if header == 32 {
		m.operand, m.match = be.Uint64(body[16:]), be.Uint64(body[24:])
	}

	fetches := m.opcode >= opRead
	local, result := q.gather(body[header:], fetches)
	if result != success {
		return result
	}
	for _, piece := range local {
		m.length += uint64(len(piece))
	}
	if m.length > 1<<logMaxMessage || q.datagrams() && m.length > 4096 || header == 32 && m.length != 8 {
		return localLength
	}
	if !fetches {
		m.data = local.Bytes()
	}

	if q.datagrams() {
		q.a.fabric.sendDatagram(m)
		return success
	}
	m.psn, m.mtu = q.context.get("qpc.next_send_psn"), q.context.get("qpc.mtu")
	result = q.a.fabric.sendConnected(m)
	if q.transport() == transportUC {
		result = success
	}
	if result == success {
		q.context.set("qpc.next_send_psn", m.nextPSN())
		if fetches {
			local.Store(m.data)
		}
	}
	return result
}

func (m *message) nextPSN() uint32 {
	mtu := uint64(128) << m.mtu
	return m.psn + uint32(max(1, (m.length+mtu-1)/mtu))
}

// gather finds a request's local memory: data segments, or inline data.
func (q *qp) gather(list []byte, forWriting bool) (all pci.Span, _ syndrome) {
	const inline = 1 << 31
	right := localRead
	if forWriting {
		right = localWrite
	}
	for len(list) > 0 {
		n := be.Uint32(list)
		if n > inline || n == inline && !forWriting {
			end := 4 + int(n-inline)
			if end > len(list) || forWriting {
				return nil, localOperation
			}
			all, list = append(all, list[4:end]), list[(end+15)&^15:]
			continue
		}
		s, allowed := q.translate(be.Uint32(list[4:]), be.Uint64(list[8:]), segmentLength(list), right)
		if !allowed {
			return nil, localProtection
		}
		all, list = slices.Concat(all, s), list[16:]
	}
	return all, success
}

// segmentLength reads a data segment's count, in which zero stands for 2 GiB.
func segmentLength(segment []byte) uint64 {
	return uint64(be.Uint32(segment)-1)&(1<<31-1) + 1
}
