//go:build linux

package fakedev

import "github.com/goverbs/goverbs/internal/abi"

// doorbell returns the decoder of a page that has one register, of 32 bits.
func (k *Kernel) doorbell(at int, rung func(value uint32)) func(Store) {
	return func(s Store) {
		if s.At != at || len(s.Data) != 4 {
			k.fault("%s: %d bytes at %#x are not its register, at %#x", s.Area, len(s.Data), s.At, at)
			return
		}
		rung(le.Uint32(s.Data))
	}
}

func (cq *CQ) rung(value uint32) {
	const arm = 1 << 31
	if value&arm != 0 {
		cq.arm(value>>29&3, uint32(uint16(cq.total)-uint16(value)), false)
	}
}

func (qp *QP) storedSend(s Store) {
	if at := s.At - efaRingOffset(qp); at < 0 || at+len(s.Data) > len(qp.SendRing) || s.Width < 8 {
		qp.k.fault("%s: %d bytes at %#x are outside its send ring, or stored %d at a time", qp, len(s.Data), s.At, s.Width)
	}
}

func (qp *QP) rungEFASend(value uint32) {
	if burst := uint16(value) - qp.sendsRung; burst > efaMaxBurst {
		qp.k.fault("%s: one doorbell announces %d sends", qp, burst)
	}
	qp.rungSend(uint16(value))
}

func (qp *QP) rungEFARecv(value uint32) {
	if waiting := int(uint16(value) - qp.recvsTaken); waiting*efaPieceSize > len(qp.RecvRing) {
		qp.k.fault("%s has %d pieces of receives waiting, more than its ring holds", qp, waiting)
		return
	}
	qp.recvsRung = uint16(value)
	if qp.k.RecvDoorbell != nil {
		qp.k.RecvDoorbell(qp)
	}
}

func (EFA) nextSend(qp *QP) (Send, bool) {
	if qp.sendsTaken == qp.sendsRung {
		return Send{}, false
	}
	const signaled = 1 << 4
	s := Send{Counter: qp.sendsTaken, WQE: unroll(qp.SendRing, qp.sendsTaken, blockSize, blockSize)}
	s.Signaled = s.WQE[3]&signaled != 0
	if lap := int(s.Counter) / (len(qp.SendRing) / blockSize); int(s.WQE[3]&1) != lap&1 && !qp.wasReset {
		qp.k.fault("%s: the request at %d has the wrong phase", qp, s.Counter)
	}
	qp.sendsTaken++
	return s, true
}

func (EFA) nextRecv(qp *QP) (Recv, bool) {
	const first, last = 1 << 30, 1 << 31
	recv := Recv{Counter: qp.recvsTaken}
	for qp.recvsTaken != qp.recvsRung {
		piece := qp.RecvRing[int(qp.recvsTaken)*efaPieceSize%len(qp.RecvRing):][:efaPieceSize]
		qp.recvsTaken++
		control := le.Uint32(piece[12:])
		if (control&first != 0) != (recv.WQE == nil) {
			qp.k.fault("%s: the piece %x is wrong about being a receive's first", qp, piece)
		}
		recv.WQE = append(recv.WQE, piece...)
		recv.SGL = append(recv.SGL, abi.SGE{Addr: le.Uint64(piece), Length: uint32(le.Uint16(piece[10:])), LKey: control & (1<<24 - 1)})
		if control&last != 0 {
			return recv, true
		}
	}
	if recv.WQE != nil {
		qp.k.fault("%s: the receive at %d has no last piece", qp, recv.Counter)
	}
	return Recv{}, false
}

// The flags of a completion, but for its phase.
const (
	efaFromSend = 1 << 1
	efaFromRecv = 2 << 1
	efaHasImm   = 1 << 3
	efaOpShift  = 4
	efaOpWrite  = 2
)

func (EFA) completeSend(qp *QP, s Send, r Result) {
	e := [32]byte{s.WQE[0], s.WQE[1], r.Status, efaFromSend | s.WQE[2]&7<<efaOpShift}
	qp.SendCQ.writeEFA(qp, qp.sendSub, &e)
}

func (EFA) completeRecv(qp *QP, recv Recv, r Result) {
	e := [32]byte{recv.WQE[8], recv.WQE[9], r.Status, efaFromRecv}
	le.PutUint16(e[6:], uint16(r.Length))
	le.PutUint16(e[8:], r.SourceLID)
	le.PutUint16(e[10:], uint16(r.SourceQP))
	if r.Arrival != Message {
		e[3] |= efaHasImm
		le.PutUint32(e[12:], r.Imm)
	}
	if r.Arrival == WriteImm {
		e[3] |= efaOpWrite << efaOpShift
		le.PutUint16(e[16:], uint16(r.Length>>16))
	}
	qp.RecvCQ.writeEFA(qp, qp.recvSub, &e)
}

// writeEFA cannot tell a full sub-queue from an empty one, and nor can the adapter.
func (cq *CQ) writeEFA(qp *QP, sub int, e *[32]byte) {
	le.PutUint16(e[4:], uint16(qp.Number))
	if int(cq.produced[sub])&cq.Entries == 0 {
		e[3] |= 1
	}
	cq.write(sub, e[:], 0, false)
}
