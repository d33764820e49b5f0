package efa

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

type outcome byte

// unknownPeer is in rdma-core's headers, and newer than Linux 6.12's.
const unknownPeer outcome = 14

func (w *request) op() byte           { return w.Meta.Ctrl1 & requestOp }
func (w *request) hasImmediate() bool { return w.Meta.Ctrl1&requestImmediate != 0 }
func (w *request) inline() bool       { return w.Meta.Ctrl1&requestInline != 0 }
func (w *request) rdma() *rdmaBuffers { return as[rdmaBuffers](w.Data[:]) }

// header starts a completion that the request causes in one of the QP's queues.
func (q *qp) header(w *request, queue uint32) completionHeader {
	return completionHeader{Qp_num: uint16(q.number), Flags: byte(put(queue, completionQueue) | put(uint32(w.op()), completionOp))}
}

// ringSends takes requests up to a count. SRD keeps no order, so it does each batch backwards.
func (q *qp) ringSends(end uint16) {
	const wholeAndSignaled = requestFirst | requestLast | requestSignaled
	if end-q.sent > maxBatch {
		q.a.Complain("QP %d: a doorbell for %d requests", q.number, end-q.sent)
	}
	depth := uint32(len(q.sendRing) / wqeSize)
	var batch []*request
	for ; q.sent != end; q.sent++ {
		w := as[request](slices.Clone(q.sendRing[uint32(q.sent)%depth*wqeSize:][:wqeSize]))
		if w.Meta.Ctrl1&requestIsHeader == 0 || w.Meta.Ctrl2 != wholeAndSignaled|phase(uint32(q.sent), depth)^1 {
			q.a.Complain("QP %d: request %d has flags %#x and %#x", q.number, q.sent, w.Meta.Ctrl1, w.Meta.Ctrl2)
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

func (q *qp) send(w *request, tries int) {
	result := q.execute(w)
	q.a.Trace("QP %d: request %d, operation %d: outcome %d", q.number, w.Meta.Req_id, w.op(), result)
	if result == notReady && (q.rnrRetries == retryForEver || tries < int(q.rnrRetries)) {
		q.later(2*time.Millisecond, func() { q.send(w, tries+1) })
		return
	}
	e := q.header(w, sendQueue)
	e.Req_id, e.Status = w.Meta.Req_id, byte(result)
	q.sendOut.complete(completion{Base: receiveCompletion{Common: e}})
}

func (q *qp) execute(w *request) outcome {
	h := q.a.ahs.get(uint32(w.Meta.Ah))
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
		w.op() != opSend && uint32(len(data)) != w.rdma().Remote_mem.Length {
		return badLength
	}

	result = noAnswer
	if a := q.a.fabric.adapters[h.peer]; !a.Is(pci.Dropping) && !q.a.Is(pci.Dropping) {
		result = a.qps.get(uint32(w.Meta.Dest_qp_num)).respond(q, w, data)
	}
	if q.transport == transportUD {
		return success
	}
	if result == success && w.op() == opRead {
		local.Store(data)
	}
	return result
}

// gather finds a request's local memory.
func (q *qp) gather(w *request) (all pci.Span, _ outcome) {
	list, right := as[[maxSendBuffers]localBuffer](w.Data[:])[:], byte(localRead)
	count := int(w.Meta.Length) // of buffers, or of inline bytes
	if w.op() != opSend {
		list = w.rdma().Local_mem[:]
	}
	if w.op() == opRead {
		right = localWrite
	}
	switch {
	case w.inline() && count <= maxInline:
		return pci.Span{w.Data[:count]}, success
	case count > len(list):
		return nil, badLength
	case w.op() != opSend && (count == 0 || q.regionOf(list[0].Lkey&sendKey) == nil):
		return nil, badKey // Even an empty read or write names a region. libfabric keeps one for the purpose.
	}
	for _, d := range list[:count] {
		s, allowed := q.translate(d.Lkey&sendKey, address{d.Addr_lo, d.Addr_hi}.value(), uint64(d.Length), right)
		if !allowed {
			return nil, badKey
		}
		all = append(all, s...)
	}
	return all, success
}

// respond is the peer's side of a request. A read's answer is put in data.
func (q *qp) respond(from *qp, w *request, data []byte) outcome {
	if q == nil || q.transport != from.transport || q.qkey != w.Meta.Qkey || q.state < stateRTR || q.state == stateError {
		return remoteQP
	}
	if w.op() == opSend {
		return q.deliver(from, w, data, nil)
	}
	if q.a.findAH(from.a.gid, q.pd) == unknownAH {
		return unknownPeer
	}
	right := map[byte]byte{opRead: remoteRead, opWrite: remoteWrite}[w.op()]
	remote := w.rdma().Remote_mem
	target, allowed := q.translate(remote.Rkey, address{remote.Addr_lo, remote.Addr_hi}.value(), uint64(len(data)), right)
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

// deliver uses up a receive: its buffers, up to one marked last.
func (q *qp) deliver(from *qp, w *request, data []byte, target pci.Span) outcome {
	if q.posted == q.received {
		return notReady
	}
	if q.transport == transportUD {
		data = slices.Concat(make([]byte, 40), data)
	}
	e := completion{Base: receiveCompletion{
		Common: q.header(w, receiveQueue), Length: uint16(len(data)), Ah: q.a.findAH(from.a.gid, q.pd), Qp_num: uint16(from.number),
	}}
	var result outcome
	need := uint64(len(data))
	if w.op() == opWrite {
		need = 0
	}
	for first, last := q.received, false; !last && q.received != q.posted; q.received++ {
		d := as[receiveBuffer](q.receiveRing[int(q.received)*receiveSize%len(q.receiveRing):])
		if last = d.Lkey_ctrl&receiveLast != 0; q.received == first { // libefa leaves the others' IDs zero.
			e.Base.Common.Req_id = d.Req_id
		}
		n := min(need, uint64(d.Length))
		s, allowed := q.translate(d.Lkey_ctrl&receiveKey, address{d.Buf_addr_lo, d.Buf_addr_hi}.value(), n, localWrite)
		if !allowed {
			e.Base.Common.Status, result = byte(badKey), remoteStatus
		}
		target, need = append(target, s...), need-n
	}
	if need > 0 {
		e.Base.Common.Status, result = byte(badLength), remoteLength
	}
	if result == success {
		target.Store(data)
	}
	if w.hasImmediate() {
		e.Base.Common.Flags |= completionImmediate
		e.Base.Imm = w.Meta.Immediate_data
	}
	if w.op() == opWrite {
		as[writeCompletion](e.U[:]).Hi = uint16(len(data) >> 16)
	} else if e.Base.Ah == unknownAH && q.receiveOut.withSource {
		e.U = from.a.gid
	}
	q.receiveOut.complete(e)
	return result
}
