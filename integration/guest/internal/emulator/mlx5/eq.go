package mlx5

import "github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"

const (
	eventCompletion     = 0x00
	eventEstablished    = 0x02
	eventCQError        = 0x04
	eventQPFatal        = 0x05
	eventPortChange     = 0x09
	eventCommand        = 0x0a
	eventInvalidRequest = 0x10
	eventAccessError    = 0x11
	eventLastWQE        = 0x13
	eventSRQLimit       = 0x14
)

type eq struct {
	a                  *adapter
	ring               buffer
	logSize            uint32
	vector             int
	events             uint64
	produced, consumed uint32
	armed              bool
}

func init() {
	handle(func(a *adapter, in, out record) status {
		c := in.part("create_eq_in.eq_context_entry")
		q := &eq{a: a, logSize: c.get("eqc.log_eq_size"), vector: int(c.get("eqc.intr")), events: in.get64("create_eq_in.event_bitmask[0]")}
		var fits bool
		if q.ring, fits = a.newBuffer(in.from("create_eq_in.pas[0]"), c.get("eqc.log_page_size"), 0, 64<<q.logSize); !fits {
			return badParameter
		}
		_, result := enter(a, "EQ", a.eqs, q, out)
		return result
	}, "CREATE_EQ")
	handle(func(a *adapter, in, _ record) status { return remove(a, "EQ", a.eqs, in) }, "DESTROY_EQ")
}

// listener returns the EQ that asked for a kind of event, or nil.
func (a *adapter) listener(kind byte) *eq {
	for _, q := range a.eqs {
		if q.events>>kind&1 != 0 {
			return q
		}
	}
	return nil
}

// raise posts an event about a QP, an SRQ, or a CQ's completions.
func (q *eq) raise(kind byte, n uint32) {
	q.post(kind, be.AppendUint32(make([]byte, 24), n))
}

func (q *eq) post(kind byte, data []byte) { q.postSubtype(kind, 0, data) }

func (q *eq) postSubtype(kind, subtype byte, data []byte) {
	if q == nil {
		return
	}
	var e [64]byte
	e[1], e[3] = kind, subtype
	copy(e[32:], data)
	e[63] = byte(q.produced >> q.logSize & 1)
	pci.Publish(q.ring.at(q.produced&(1<<q.logSize-1)*64, 64), e[:], 60)
	q.produced++
	q.fire()
}

func (q *eq) doorbell(consumed uint32, arm bool) {
	q.consumed = consumed
	q.armed = q.armed || arm
	q.fire()
}

func (q *eq) fire() {
	if q.armed && (q.produced-q.consumed)&0xffffff != 0 {
		q.armed = false
		q.a.Interrupt(q.vector)
	}
}
