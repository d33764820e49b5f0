package mlx5

import (
	"slices"
	"time"
)

const (
	transportRC  = 0x0
	transportUC  = 0x1
	transportUD  = 0x2
	transportSMI = 0x7
	transportGSI = 0x8
	transportUMR = 0xc
)

const (
	stateReset     = 0
	stateInit      = 1
	stateRTR       = 2
	stateRTS       = 3
	stateSendError = 4
	stateError     = 6
)

const (
	receiveOwn    = 0
	receiveShared = 1
)

type qp struct {
	a       *adapter
	number  uint32
	context record
	ring    buffer // the receive queue, then the send queue

	sent, received uint16 // in 64-byte blocks, and in entries
	rung           uint16 // how far doorbells have announced the send queue
	retries        [2]uint32
	established    bool
	executing      bool
	waiting        bool // for a timer, which a new epoch cancels
	epoch          int
}

// transition says which fields of the context a command always takes.
type transition struct {
	from, to uint32
	fields   []string
}

var transitions = map[string]transition{
	"RST2INIT_QP": {stateReset, stateInit, []string{"qpc.pd", "qpc.cqn_snd", "qpc.cqn_rcv", "qpc.q_key",
		"qpc.rre", "qpc.rwe", "qpc.rae", "qpc.primary_address_path"}},
	"INIT2INIT_QP": {stateInit, stateInit, nil},
	"INIT2RTR_QP": {stateInit, stateRTR, []string{"qpc.mtu", "qpc.log_msg_max", "qpc.remote_qpn", "qpc.log_rra_max",
		"qpc.next_rcv_psn", "qpc.min_rnr_nak", "qpc.primary_address_path"}},
	"RTR2RTS_QP": {stateRTR, stateRTS, []string{"qpc.log_sra_max", "qpc.retry_count", "qpc.rnr_retry",
		"qpc.next_send_psn", "qpc.primary_address_path.ack_timeout"}},
	"RTS2RTS_QP":   {stateRTS, stateRTS, nil},
	"SQERR2RTS_QP": {stateSendError, stateRTS, nil},
}

// optional gives the field that each bit of opt_param_mask selects.
var optional = map[int]string{
	1: "qpc.rre", 2: "qpc.rae", 3: "qpc.rwe", 4: "qpc.primary_address_path.pkey_index",
	5: "qpc.q_key", 6: "qpc.min_rnr_nak",
}

func init() {
	handle((*adapter).createQP, "CREATE_QP")
	for name, t := range transitions {
		handleQP(name, func(q *qp, in, _ record) status { return q.modify(t, in) })
	}
	handleQP("2ERR_QP", func(q *qp, _, _ record) status { q.fail(); return ok })
	handleQP("2RST_QP", func(q *qp, _, _ record) status { q.reset(); return ok })
	handleQP("DESTROY_QP", func(q *qp, in, _ record) status { q.reset(); return remove(q.a, "QP", q.a.qps, in) })
	handleQP("QUERY_QP", func(q *qp, _, out record) status { copy(out.part("query_qp_out.qpc"), q.context); return ok })
	handleQP("ATTACH_TO_MCG", func(q *qp, in, _ record) status {
		if g := gid(in.part("attach_to_mcg_in.multicast_gid")); !slices.Contains(q.a.groups[g], q) {
			q.a.groups[g] = append(q.a.groups[g], q)
		}
		return ok
	})
	handleQP("DETACH_FROM_MCG", func(q *qp, in, _ record) status {
		g := gid(in.part("detach_from_mcg_in.multicast_gid"))
		q.a.groups[g] = slices.DeleteFunc(q.a.groups[g], func(member *qp) bool { return member == q })
		return ok
	})
}

func handleQP(name string, h func(q *qp, in, out record) status) {
	handle(func(a *adapter, in, out record) status {
		if q := a.qps[number(in)]; q != nil {
			return h(q, in, out)
		}
		return badResource
	}, name)
}

func (a *adapter) createQP(in, out record) (result status) {
	c := in.part("create_qp_in.qpc")
	q := &qp{a: a, context: c}
	size := q.receiveBytes() + 64*q.sendBlocks()
	var fits bool
	if q.ring, fits = a.newBuffer(in.from("create_qp_in.pas[0]"), c.get("qpc.log_page_size"), c.get("qpc.page_offset"), int(size)); !fits {
		return badParameter
	}
	if q.transport() != transportUMR && !a.exists("PD", c.get("qpc.pd")) || !a.exists("UAR", c.get("qpc.uar_page")) {
		return badResource
	}
	if q.sendBlocks() > 0 && q.receiveBytes()%64 != 0 {
		a.Complain("a send queue starts at offset %d", q.receiveBytes())
	}
	q.number, result = enter(a, "QP", a.qps, q, out)
	return result
}

func (q *qp) transport() uint32     { return q.context.get("qpc.st") }
func (q *qp) state() uint32         { return q.context.get("qpc.state") }
func (q *qp) receiveStride() uint32 { return 16 << q.context.get("qpc.log_rq_stride") }
func (q *qp) shares() bool          { return q.context.get("qpc.rq_type") == receiveShared }

// forProgram tells a program's QP from the kernel's, which alone may use the reserved key.
func (q *qp) forProgram() bool { return !q.context.has("qpc.rlky") }

func (q *qp) datagrams() bool {
	return q.transport() == transportUD || q.transport() == transportGSI || q.transport() == transportSMI
}

func (q *qp) receiveBytes() uint32 {
	if q.context.get("qpc.rq_type") != receiveOwn {
		return 0
	}
	return q.receiveStride() << q.context.get("qpc.log_rq_size")
}

func (q *qp) sendBlocks() uint32 {
	if q.context.has("qpc.no_sq") {
		return 0
	}
	return 1 << q.context.get("qpc.log_sq_size")
}

// counters reads the doorbell record.
func (q *qp) counters() (receives, sendBlocks uint16) {
	r := q.a.At(q.context.get64("qpc.dbr_addr"), 8)
	return be.Uint16(r[2:]), be.Uint16(r[6:])
}

func (q *qp) modify(t transition, in record) status {
	if q.state() != t.from {
		return badQPState
	}
	// All these commands are laid out alike.
	c, mask := in.part("rst2init_qp_in.qpc"), in.get("rst2init_qp_in.opt_param_mask")
	q.context.take(c, t.fields...)
	for bit, name := range optional {
		if mask>>bit&1 != 0 {
			q.context.take(c, name)
		}
	}
	q.context.set("qpc.state", t.to)
	q.run()
	return ok
}

func (q *qp) reset() {
	*q = qp{a: q.a, number: q.number, context: q.context, ring: q.ring, epoch: q.epoch + 1}
	q.context.set("qpc.state", stateReset)
}

// fail enters the error state.
func (q *qp) fail() {
	if q.state() == stateError {
		return
	}
	q.context.set("qpc.state", stateError)
	q.waiting = false
	q.epoch++
	q.keepFlushing()
	if q.shares() {
		q.raise(eventLastWQE)
	}
}

// keepFlushing watches the doorbell record, as nothing announces a receive.
func (q *qp) keepFlushing() {
	q.run()
	for !q.shares() {
		r, found := q.takeReceive()
		if !found {
			break
		}
		q.failReceive(r, flushed)
	}
	q.later(5*time.Millisecond, q.keepFlushing)
}

// later runs do after a time, unless the QP has failed or been reset by then.
func (q *qp) later(d time.Duration, do func()) {
	epoch := q.epoch
	q.a.After(d, func() {
		if q.epoch == epoch {
			do()
		}
	})
}

func (q *qp) raise(event byte) { q.a.listener(event).raise(event, q.number) }

// complete fills in what all completions share, and posts one to the CQ that a field names.
func (q *qp) complete(cqField string, kind byte, index uint16, e *cqe) {
	be.PutUint32(e[cqeUserIndex:], q.context.get("qpc.user_index"))
	be.PutUint32(e[cqeQP:], uint32(e[cqeQP])<<24|q.number)
	be.PutUint16(e[cqeCounter:], index)
	e[cqeKind] |= kind << 4
	if c := q.a.cqs[q.context.get(cqField)]; c != nil {
		c.complete(e)
	}
}
