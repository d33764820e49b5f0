package mlx5

import "github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"

// Kinds of completion.
const (
	cqeRequest        = 0
	cqeWriteImmediate = 1
	cqeSend           = 2
	cqeSendImmediate  = 3
	cqeSendInvalidate = 4
	cqeResize         = 5
	cqeRequestError   = 13
	cqeResponseError  = 14
)

// Offsets in a completion.
const (
	cqeSourceLID = 22
	cqeSourceQP  = 24
	cqeUserIndex = 32
	cqeImmediate = 36
	cqeLength    = 44
	cqeTime      = 48
	cqeSyndrome  = 55
	cqeQP        = 56
	cqeCounter   = 60
	cqeKind      = 63
)

// Flags in the last byte.
const (
	cqeSolicited = 1 << 1
	cqeHoldsData = 1 << 2
)

type cqe [64]byte

type cq struct {
	a        *adapter
	number   uint32
	context  record
	ring     buffer
	produced uint32
	overrun  bool

	armed, solicitedOnly bool
	solicited            uint32 // produced, as of the newest solicited or failed entry
	sequence, fired      int    // of the newest arming, and of the one that last gave an event
}

func init() {
	handle(func(a *adapter, in, out record) (result status) {
		q := &cq{a: a, context: in.part("create_cq_in.cq_context"), fired: -1}
		if !q.setRing(in.from("create_cq_in.pas[0]")) {
			return badParameter
		}
		if !a.exists("UAR", q.context.get("cqc.uar_page")) {
			return badResource
		}
		q.number, result = enter(a, "CQ", a.cqs, q, out)
		return result
	}, "CREATE_CQ")
	handle(func(a *adapter, in, _ record) status { return remove(a, "CQ", a.cqs, in) }, "DESTROY_CQ")
	handle((*adapter).modifyCQ, "MODIFY_CQ")
}

func (q *cq) logSize() uint32 { return q.context.get("cqc.log_cq_size") }
func (q *cq) stride() uint32  { return 64 << min(q.context.get("cqc.cqe_sz"), 1) }

func (q *cq) setRing(pages record) (fits bool) {
	q.ring, fits = q.a.newBuffer(pages, q.context.get("cqc.log_page_size"), q.context.get("cqc.page_offset"), int(q.stride()<<q.logSize()))
	return fits
}

// modifyCQ resizes. A marker ends the old ring, and the count runs on in the new.
func (a *adapter) modifyCQ(in, _ record) status {
	const resize = 1
	q, c := a.cqs[number(in)], in.part("modify_cq_in.cq_context")
	switch {
	case q == nil:
		return badResource
	case modifier(in) != resize:
		return ok
	case q.unread() >= 1<<min(c.get("cqc.log_cq_size"), q.logSize()):
		return badCQSize
	}
	q.write(&cqe{cqeKind: cqeResize << 4})
	q.context.take(c, "cqc.log_cq_size", "cqc.log_page_size", "cqc.page_offset", "cqc.cqe_sz")
	if !q.setRing(in.from("modify_cq_in.pas[0]")) {
		return badParameter
	}
	return ok
}

func (q *cq) unread() uint32 {
	return (q.produced - be.Uint32(q.a.At(q.context.get64("cqc.dbr_addr"), 4))) & 0xffffff
}

func (q *cq) write(e *cqe) {
	e[cqeKind] |= byte(q.produced >> q.logSize() & 1)
	slot := q.produced & (1<<q.logSize() - 1)
	pci.Publish(q.ring.at((slot+1)*q.stride()-64, 64), e[:], 60)
	q.produced++
}

func (q *cq) complete(e *cqe) {
	if q.overrun {
		return
	}
	if q.unread() >= 1<<q.logSize() && !q.context.has("cqc.oi") {
		q.overrun = true
		q.a.Trace("CQ %#x overran", q.number)
		q.a.listener(eventCQError).post(eventCQError, append(be.AppendUint32(nil, q.number), 0, 0, 0, 0, 0, 0, 0, 1))
		return
	}
	failed := e[cqeKind]>>4 >= cqeRequestError
	if !failed {
		be.PutUint64(e[cqeTime:], q.a.clock())
	}
	q.write(e)
	urgent := failed || e[cqeKind]&cqeSolicited != 0
	if urgent {
		q.solicited = q.produced
	}
	if q.armed && (urgent || !q.solicitedOnly) {
		q.fire()
	}
}

// arm asks for one event, which comes at once if entries lie past the index given.
func (q *cq) arm(word uint32) {
	sequence, solicitedOnly := int(word>>28&3), word>>24&1 != 0
	if sequence == q.fired {
		return // software has yet to see the event that answers this
	}
	q.solicitedOnly = solicitedOnly && (q.solicitedOnly || !q.armed)
	q.armed, q.sequence = true, sequence
	newest := q.produced
	if q.solicitedOnly {
		newest = q.solicited
	}
	if int32((newest-word)<<8) > 0 {
		q.fire()
	}
}

func (q *cq) fire() {
	q.armed, q.fired = false, q.sequence
	q.a.eqs[q.context.get("cqc.c_eqn_or_apu_element")].raise(eventCompletion, q.number)
}
