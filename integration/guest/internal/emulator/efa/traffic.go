package efa

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	opSend  = 0
	opRead  = 1
	opWrite = 2
)

type outcome byte

const (
	success       outcome = 0
	flushed       outcome = 1
	badOperation  outcome = 3
	badAH         outcome = 4
	badKey        outcome = 5
	badLength     outcome = 6
	remoteAddress outcome = 7
	remoteQP      outcome = 9
	notReady      outcome = 10
	remoteLength  outcome = 11
	remoteStatus  outcome = 12
	noAnswer      outcome = 13
	unknownPeer   outcome = 14
)

const wqeSize = 64

// request is a send queue's entry: 32 bytes of header, then two descriptors or inline data.
type request []byte

func (w request) op() byte           { return w[2] & 0xf }
func (w request) hasImmediate() bool { return w[2]&(1<<4) != 0 }
func (w request) inline() bool       { return w[2]&(1<<5) != 0 }
func (w request) peer() uint32       { return uint32(le.Uint16(w[4:])) }
func (w request) count() int         { return int(le.Uint16(w[6:])) } // of descriptors, or inline bytes
func (w request) ah() uint32         { return uint32(le.Uint16(w[12:])) }
func (w request) qkey() uint32       { return le.Uint32(w[16:]) }

// ringSends takes requests up to a count. SRD keeps no order, so it does each batch backwards.
func (q *qp) ringSends(end uint16) {
	const isHeader, wholeAndSignaled = 1 << 7, 0b11100
	if end-q.sent > maxBatch {
		q.a.Complain("QP %d: a doorbell for %d requests", q.number, end-q.sent)
	}
	depth := uint32(len(q.sendRing) / wqeSize)
	var batch []request
	for ; q.sent != end; q.sent++ {
		w := request(slices.Clone(q.sendRing[uint32(q.sent)%depth*wqeSize:][:wqeSize]))
		if w[2]&isHeader == 0 || w[3] != wholeAndSignaled|phase(uint32(q.sent), depth)^1 {
			q.a.Complain("QP %d: request %d has flags %x", q.number, q.sent, w[2:4])
		}
		batch = append(batch, w)
	}
	if q.transport == transportSRD {
		slices.Reverse(batch)
	}
	q.pending = append(q.pending, batch...)
	if q.a.Delay() > 0 {
		q.later(q.a.Delay(), q.run)
	} else {
		q.run()
	}
}

func (q *qp) run() {
	if q.a.Is(pci.Holding) {
		return
	}
	for _, w := range q.pending {
		q.send(w, 0)
	}
	q.pending = nil
}

func (q *qp) send(w request, tries int) {
	result := q.execute(w)
	q.a.Trace("QP %d: request %d, operation %d: outcome %d", q.number, le.Uint16(w), w.op(), result)
	if result == notReady && (q.rnrRetries == retryForEver || tries < int(q.rnrRetries)) {
		q.later(2*time.Millisecond, func() { q.send(w, tries+1) })
		return
	}
	e := [32]byte{w[0], w[1], byte(result), 1<<1 | w.op()<<4}
	le.PutUint16(e[4:], uint16(q.number))
	q.sendOut.complete(&e)
}

func (q *qp) execute(w request) outcome {
	h := q.a.ahs.get(w.ah())
	switch {
	case q.state != stateRTS:
		return flushed
	case w.op() > opWrite || w.op() != opSend && (q.transport != transportSRD || w.inline()):
		return badOperation
	case h == nil || h.pd != q.pd:
		return badAH
	}
	local, result := q.gather(w)
	if result != success {
		return result
	}
	data := local.Bytes()
	if w.op() == opSend && len(data) > maxMessage || q.transport == transportUD && len(data) > maxDatagram ||
		w.op() != opSend && uint32(len(data)) != le.Uint32(w[32:]) {
		return badLength
	}

	result = noAnswer
	if a := q.a.fabric.adapters[h.peer]; !a.Is(pci.Dropping) && !q.a.Is(pci.Dropping) {
		result = a.qps.get(w.peer()).respond(q, w, data)
	}
	if q.transport == transportUD {
		return success
	}
	if result == success && w.op() == opRead {
		local.Store(data)
	}
	return result
}

// gather finds a request's local memory. A descriptor is a length, a key and an address.
func (q *qp) gather(w request) (all pci.Span, _ outcome) {
	list, size, right := w[32:], 16*w.count(), byte(localRead)
	if w.inline() {
		size = w.count()
	}
	if w.op() != opSend {
		list = list[16:] // the first is for the peer's memory
	}
	if w.op() == opRead {
		right = localWrite
	}
	if size > len(list) {
		return nil, badLength
	}
	if w.inline() {
		return pci.Span{list[:size]}, success
	}
	for d := range slices.Chunk(list[:size], 16) {
		s, allowed := q.translate(le.Uint32(d[4:])&0xffffff, le.Uint64(d[8:]), uint64(le.Uint32(d)), right)
		if !allowed {
			return nil, badKey
		}
		all = append(all, s...)
	}
	return all, success
}

// respond is the peer's side of a request. A read's answer is put in data.
func (q *qp) respond(from *qp, w request, data []byte) outcome {
	if q == nil || q.transport != from.transport || q.qkey != w.qkey() || q.state < stateRTR || q.state == stateError {
		return remoteQP
	}
	if w.op() == opSend {
		return q.deliver(from, w, data, nil)
	}
	if q.a.findAH(from.a.gid, q.pd) == unknownAH {
		return unknownPeer
	}
	right := map[byte]byte{opRead: remoteRead, opWrite: remoteWrite}[w.op()]
	target, allowed := q.translate(le.Uint32(w[36:]), le.Uint64(w[40:]), uint64(len(data)), right)
	switch {
	case !allowed:
		return remoteAddress
	case w.op() == opRead:
		copy(data, target.Bytes())
	case w.hasImmediate():
		return q.deliver(from, w, data, target)
	default:
		target.Store(data)
	}
	return success
}

// deliver uses up a receive: descriptors of an address, an ID, a length and a key, up to one marked last.
func (q *qp) deliver(from *qp, w request, data []byte, target pci.Span) outcome {
	if q.posted == q.received {
		return notReady
	}
	if q.transport == transportUD {
		data = slices.Concat(make([]byte, 40), data)
	}
	e := [32]byte{3: 2<<1 | w.op()<<4}
	var result outcome
	need := uint64(len(data))
	if w.op() == opWrite {
		need = 0
	}
	for last := false; !last && q.received != q.posted; q.received++ {
		d := q.receiveRing[int(q.received)*16%len(q.receiveRing):]
		copy(e[:2], d[8:])
		last = d[15]&0x80 != 0
		n := min(need, uint64(le.Uint16(d[10:])))
		s, allowed := q.translate(le.Uint32(d[12:])&0xffffff, le.Uint64(d), n, localWrite)
		if !allowed {
			e[2], result = byte(badKey), remoteStatus
		}
		target, need = append(target, s...), need-n
	}
	if need > 0 {
		e[2], result = byte(badLength), remoteLength
	}
	if result == success {
		target.Store(data)
	}

	le.PutUint16(e[4:], uint16(q.number))
	le.PutUint16(e[6:], uint16(len(data)))
	le.PutUint16(e[8:], q.a.findAH(from.a.gid, q.pd))
	le.PutUint16(e[10:], uint16(from.number))
	if w.hasImmediate() {
		e[3] |= 1 << 3
		copy(e[12:16], w[8:])
	}
	if w.op() == opWrite {
		le.PutUint16(e[16:], uint16(len(data)>>16))
	}
	q.receiveOut.complete(&e)
	return result
}
