//go:build linux

package fakedev

import (
	"bytes"

	"github.com/goverbs/goverbs/internal/abi"
)

// Places in a UAR.
const (
	uarArm       = 0x20
	uarDoorbells = 0x800
	// uarBuffer is the size of half of a BlueFlame register.
	uarBuffer = mlx5BlueFlameSize / 2
)

func (u *uar) stored(s Store) {
	switch at := s.At % uarSize; {
	case s.Width < 8:
		u.k.fault("%s: a store of %d bytes could be torn from its other half", u, s.Width)
	case at == uarArm && len(s.Data) == 8:
		u.arm(be.Uint32(s.Data), be.Uint32(s.Data[4:]))
	case at < uarDoorbells || at%uarBuffer+len(s.Data) > uarBuffer:
		u.k.fault("%s: %d bytes at %#x are in no register", u, len(s.Data), at)
	case at%uarBuffer == 0:
		u.ring(s)
	case s.Caching != WriteCombined:
		u.k.fault("%s has no BlueFlame, but is written at %#x", u, at)
	}
}

func (u *uar) arm(word, number uint32) {
	const solicitedOnly = 1 << 24
	cq := u.k.CQs[number]
	switch {
	case cq == nil || cq.uar != u:
		u.k.fault("%s: CQ %#x is not one of its own", u, number)
	case loadBig(cq.Record[4:]) != word:
		u.k.fault("%s is armed with %#x while its record says %#x", cq, word, loadBig(cq.Record[4:]))
	default:
		cq.arm(word>>28&3, (cq.total-word)&(1<<24-1), word&solicitedOnly != 0)
	}
}

// ring takes a doorbell, which is the head of the newest request.
func (u *uar) ring(s Store) {
	qp := u.k.QPs[be.Uint32(s.Data[4:])>>8]
	if qp == nil || qp.uar != u {
		u.k.fault("%s: the doorbell %x is for no QP of its own", u, s.Data[:8])
		return
	}
	if register := s.At / mlx5BlueFlameSize; s.Caching == WriteCombined {
		if u.lastHalf[register] == s.At {
			u.k.fault("%s: two doorbells in a row use the half at %#x, and could be combined", u, s.At)
		}
		u.lastHalf[register] = s.At
	}
	count, first, segments := uint16(loadBig(qp.Record[4:])), be.Uint16(s.Data[1:]), int(s.Data[7]&0x3f)
	length := min(len(s.Data), segments*mlx5SegmentSize)
	if first+blocks(segments*mlx5SegmentSize) != count || !bytes.Equal(s.Data[:length], unroll(qp.SendRing, first, blockSize, length)) {
		u.k.fault("%s: the doorbell %x is not its newest request, which ends at %d", qp, s.Data, count)
		return
	}
	qp.rungSend(count)
}

func blocks(length int) uint16 { return uint16((length + blockSize - 1) / blockSize) }

func (MLX5) nextSend(qp *QP) (Send, bool) {
	if qp.sendsTaken == qp.sendsRung {
		return Send{}, false
	}
	control := qp.SendRing[int(qp.sendsTaken)*blockSize%len(qp.SendRing):][:mlx5SegmentSize]
	length := int(control[7]&0x3f) * mlx5SegmentSize
	if be.Uint16(control[1:]) != qp.sendsTaken || be.Uint32(control[4:])>>8 != qp.Number || length == 0 || blocks(length) > qp.sendsRung-qp.sendsTaken {
		qp.k.fault("%s: the request at %d begins %x", qp, qp.sendsTaken, control)
		qp.sendsTaken = qp.sendsRung
		return Send{}, false
	}
	const signaled = 8
	s := Send{qp.sendsTaken, unroll(qp.SendRing, qp.sendsTaken, blockSize, length), control[11]&signaled != 0}
	qp.sendsTaken += blocks(length)
	return s, true
}

func (MLX5) nextRecv(qp *QP) (Recv, bool) {
	if qp.SRQ != nil {
		return qp.SRQ.NextRecv()
	}
	waiting := int(uint16(loadBig(qp.Record)) - qp.recvsTaken)
	if waiting*qp.RecvStride > len(qp.RecvRing) {
		qp.k.fault("%s has %d receives waiting, more than its ring holds", qp, waiting)
		return Recv{}, false
	}
	if waiting == 0 {
		return Recv{}, false
	}
	counter := qp.recvsTaken
	qp.recvsTaken++
	return mlx5Recv(counter, qp.RecvRing[int(counter)*qp.RecvStride%len(qp.RecvRing):][:qp.RecvStride]), true
}

func mlx5Recv(counter uint16, segments []byte) Recv {
	const endOfList = 0x100
	recv, at := Recv{Counter: counter}, 0
	for at < len(segments) {
		s := segments[at:]
		at += mlx5SegmentSize
		if be.Uint32(s[4:]) == endOfList {
			break
		}
		recv.SGL = append(recv.SGL, abi.SGE{Length: be.Uint32(s), LKey: be.Uint32(s[4:]), Addr: be.Uint64(s[8:])})
	}
	recv.WQE = bytes.Clone(segments[:at])
	return recv
}

const (
	cqeSize      = 64
	cqeHoldsData = 1 << 2
)

// The kinds of CQE.
const (
	cqeRequest      = 0
	cqeResized      = 5
	cqeRequestError = 13
	cqeReceiveError = 14
	cqeInvalid      = 15
)

var cqeArrivals = [...]byte{WriteImm: 1, Message: 2, MessageImm: 3, MessageInvalidate: 4}

func (MLX5) completeSend(qp *QP, s Send, r Result) {
	e := qp.cqe(s.Counter, r)
	e[56] = s.WQE[3]
	if r.Status != 0 {
		qp.SendCQ.writeMLX5(&e, cqeRequestError, true)
	} else {
		qp.SendCQ.writeMLX5(&e, cqeRequest, false)
	}
}

func (MLX5) completeRecv(qp *QP, recv Recv, r Result) {
	e := qp.cqe(recv.Counter, r)
	if !qp.k.userIndexes && qp.SRQ != nil {
		be.PutUint32(e[32:], qp.SRQ.Number)
	}
	if r.Status != 0 {
		qp.RecvCQ.writeMLX5(&e, cqeReceiveError, true)
		return
	}
	e[17] = r.PathBits
	be.PutUint16(e[22:], r.SourceLID)
	be.PutUint32(e[24:], uint32(r.ServiceLevel&0xf)<<24|r.SourceQP&(1<<24-1))
	if r.GRH {
		e[24] |= 1 << 4
	}
	be.PutUint32(e[36:], r.Imm)
	if copy(e[:MaxScattered], r.Scattered) > 0 {
		e[cqeSize-1] = cqeHoldsData
	}
	qp.RecvCQ.writeMLX5(&e, cqeArrivals[r.Arrival], r.Solicited)
}

// cqe returns what the completions of both queues have in common.
func (qp *QP) cqe(counter uint16, r Result) (e [cqeSize]byte) {
	if qp.k.userIndexes {
		be.PutUint32(e[32:], qp.userIndex)
	}
	if r.Status != 0 {
		e[54], e[55] = r.VendorError, r.Status
	} else {
		be.PutUint32(e[44:], r.Length)
		be.PutUint64(e[48:], r.Timestamp)
	}
	be.PutUint32(e[56:], qp.Number)
	be.PutUint16(e[60:], counter)
	return e
}

func (cq *CQ) unconsumed() uint32 { return (cq.total - loadBig(cq.Record)) & (1<<24 - 1) }

func (cq *CQ) writeMLX5(e *[cqeSize]byte, opcode byte, solicited bool) {
	if int(cq.unconsumed()) >= cq.Entries {
		cq.overrun()
		return
	}
	e[cqeSize-1] |= opcode << 4
	if int(cq.total)&cq.Entries != 0 {
		e[cqeSize-1] |= 1
	}
	cq.write(0, e[:], cqeSize-4, solicited)
}

// checkFresh finds an entry of a new ring that the program would mistake for the adapter's.
func (cq *CQ) checkFresh() {
	for at := cq.EntrySize - 1; at < len(cq.Ring); at += cq.EntrySize {
		if cq.Ring[at]>>4 != cqeInvalid {
			cq.k.fault("%s: entry %d of its new ring is not marked invalid", cq, at/cq.EntrySize)
			return
		}
	}
}
