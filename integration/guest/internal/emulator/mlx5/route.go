package mlx5

import (
	"fmt"
	"net/netip"
)

const (
	managementQP   = 1
	multicastQP    = 0xffffff
	managementQKey = 0x80010000
)

// envelope is what a message's headers would say.
type envelope struct {
	from                      *adapter
	transport                 uint32
	sourceQP, destinationQP   uint32
	sourceLID, destinationLID uint16
	level                     byte
	qkey                      uint32
	noLoopback                bool

	global              bool
	sourceIndex         uint32
	source, destination gid
	class, hops         byte
	flow                uint32
	mac                 [6]byte // the destination's
}

func (e *envelope) String() string {
	return fmt.Sprintf("QP %#x, LID %d, GID %v, MAC %x, Q_Key %#x", e.destinationQP, e.destinationLID, netip.AddrFrom16(e.destination), e.mac, e.qkey)
}

func (q *qp) newEnvelope(sourceIndex uint32) envelope {
	return envelope{from: q.a, transport: q.transport(), sourceQP: q.number, sourceLID: q.a.lid,
		sourceIndex: sourceIndex, source: q.a.gid(sourceIndex), noLoopback: q.context.has("qpc.block_lb_mc")}
}

func (q *qp) connectedEnvelope() envelope {
	path := q.context.part("qpc.primary_address_path")
	e := q.newEnvelope(path.get("ads.src_addr_index"))
	e.destinationQP, e.destinationLID, e.level = q.context.get("qpc.remote_qpn"), uint16(path.get("ads.rlid")), byte(path.get("ads.sl"))
	e.global, e.destination, e.mac = path.has("ads.grh"), gid(path.part("ads.rgid_rip")), [6]byte(path.from("ads.rmac_47_32"))
	return e
}

// datagramEnvelope reads the address vector in a request.
func (q *qp) datagramEnvelope(av []byte) envelope {
	routing := be.Uint32(av[28:])
	e := q.newEnvelope(routing >> 20 & 0xff)
	e.qkey, e.destinationQP, e.level, e.destinationLID = be.Uint32(av), be.Uint32(av[8:])&0xffffff, av[12]&0xf, be.Uint16(av[14:])
	e.mac, e.class, e.hops = [6]byte(av[20:]), av[26], av[27]
	e.global, e.flow, e.destination = routing>>30&1 != 0, routing&0xfffff, gid(av[32:])
	if av[8]&0x80 == 0 {
		q.a.Complain("QP %#x: a long address vector is not marked as one", q.number)
	}
	if q.transport() == transportGSI {
		e.sourceQP = managementQP
	}
	if e.qkey>>31 != 0 {
		e.qkey = q.qkey()
	}
	return e
}

func (q *qp) qkey() uint32 {
	if q.transport() == transportGSI {
		return managementQKey
	}
	return q.context.get("qpc.q_key")
}

// accepts reports whether a unicast message is addressed to this port.
func (a *adapter) accepts(e *envelope) bool {
	switch {
	case !a.hears(e.from):
		return false
	case a.link == Ethernet:
		return a.acceptsRoCE(e)
	}
	return e.destinationLID == a.lid && (!e.global || e.destination == a.gid(0))
}

func (f *Fabric) sendConnected(m *message) syndrome {
	for _, a := range f.adapters {
		q := a.qps[m.destinationQP]
		if q == nil || !a.accepts(&m.envelope) || q.transport() != m.transport {
			continue
		}
		// Its answers must find their way back.
		if back := q.connectedEnvelope(); m.transport == transportUC || back.destinationQP == m.sourceQP && m.from.accepts(&back) {
			return q.respond(m)
		}
	}
	m.from.Trace("no answer from %v", &m.envelope)
	return noAnswer
}

func (f *Fabric) sendDatagram(m *message) {
	m.from.Trace("datagram to %v", &m.envelope)
	if m.from.link == InfiniBand && m.from.hears(m.from) && m.destinationLID == managerLID && m.destinationQP == managementQP {
		f.administer(m)
		return
	}
	for _, a := range f.adapters {
		switch {
		case m.destinationQP == multicastQP && a.hears(m.from):
			for _, q := range a.groups[m.destination] {
				if a != m.from || q.number != m.sourceQP || !m.noLoopback {
					q.receiveDatagram(m)
				}
			}
		case a.accepts(&m.envelope):
			a.datagramQP(m.destinationQP).receiveDatagram(m)
		}
	}
}

// datagramQP finds a QP by its number on the wire, where the GSI QP is 1.
func (a *adapter) datagramQP(n uint32) *qp {
	if n == managementQP {
		for _, q := range a.qps {
			if q.transport() == transportGSI {
				return q
			}
		}
	}
	return a.qps[n]
}

func (q *qp) receiveDatagram(m *message) {
	if q != nil && q.datagrams() && q.listening() && m.qkey == q.qkey() {
		q.deliver(m, nil)
	}
}

// routingHeader returns the 40 bytes that come before a datagram, and describes them in its completion.
func (a *adapter) routingHeader(m *message, e *cqe) []byte {
	h := make([]byte, 40)
	if !m.global && a.link == InfiniBand {
		return h
	}
	e[cqeSourceQP] |= 1 << 4
	be.PutUint32(h, 6<<28|uint32(m.class)<<20|m.flow)
	be.PutUint16(h[4:], uint16(12+8+(len(m.data)+3)&^3+4)) // both transport headers, and the CRC
	h[6], h[7] = 0x1b, m.hops
	copy(h[8:], m.source[:])
	copy(h[24:], m.destination[:])
	if a.link == Ethernet {
		rewriteForRoCE(h, m, e)
	}
	return h
}
