package mlx5

import (
	"bytes"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

// Offsets in a user access region, which is one page of BAR 0.
const (
	uarArmCQ     = 0x20
	uarArmEQ     = 0x40
	uarUpdateEQ  = 0x48
	uarBlueFlame = 0x800

	blueFlameHalf = 1 << logBlueFlame / 2
)

// blueFlame is what the last doorbell on a register announced. A doorbell is
// the first 8 bytes of a request, and a BlueFlame write goes on to give the
// rest. Requests are always taken from the ring, and the rest is only compared.
type blueFlame struct {
	sq      *sq // one of these two, unless the queue has been taken away
	qp      *qp
	request []byte
}

func (a *adapter) writeUAR(page uint32, offset uint64, b []byte) {
	switch {
	case !a.exists("UAR", page):
		a.Complain("store to UAR %d, which is not allocated", page)
	case (offset == uarArmEQ || offset == uarUpdateEQ) && len(b) == 4:
		if q := a.eqs[uint32(b[0])]; q != nil {
			q.doorbell(be.Uint32(b)&0xffffff, offset == uarArmEQ)
		}
	case len(b) != 8:
		a.Complain("store of %d bytes at %#x of a UAR", len(b), offset)
	case offset == uarArmCQ:
		q := a.cqs[be.Uint32(b[4:])&0xffffff]
		if q == nil && a.Leaving() {
			return
		}
		if q == nil || q.context.get("cqc.uar_page") != page {
			a.Complain("UAR %d does not own CQ %x", page, b[4:])
			return
		}
		q.arm(be.Uint32(b))
	case offset >= uarBlueFlame && offset%blueFlameHalf == 0:
		a.blueFlame[uint64(page)*pageSize+offset] = a.doorbell(page, b)
	case offset >= uarBlueFlame:
		at := offset % blueFlameHalf
		a.continueBlueFlame(a.blueFlame[uint64(page)*pageSize+offset-at], int(at), b)
	default:
		a.Complain("store at %#x of a UAR", offset)
	}
}

func (a *adapter) doorbell(page uint32, b []byte) *blueFlame {
	n, index := be.Uint32(b[4:])>>8, be.Uint16(b[1:])
	if s := a.sqs[n]; s != nil {
		s.doorbell(index)
		return &blueFlame{sq: s}
	}
	q := a.qps[n]
	if q == nil && a.Leaving() {
		return new(blueFlame)
	}
	if q == nil || q.context.get("qpc.uar_page") != page || q.sendBlocks() == 0 {
		a.Complain("UAR %d does not own a QP %#x that can send", page, n)
		return nil
	}
	request := q.request(index)
	if !bytes.HasPrefix(request, b) {
		a.Complain("QP %#x: doorbell %x, but the ring has %x", n, b, request[:8])
	}
	_, q.rung = q.counters()
	if int16(q.rung-index) <= 0 {
		a.Complain("QP %#x: doorbell for block %d, but the record says %d", n, index, q.rung)
	}
	if a.Delay() > 0 && q.forProgram() {
		q.later(a.Delay(), q.run)
	} else {
		q.run()
	}
	return &blueFlame{qp: q, request: request}
}

func (a *adapter) continueBlueFlame(f *blueFlame, at int, b []byte) {
	switch {
	case f == nil:
		a.Complain("BlueFlame data without a doorbell")
	case f.sq != nil:
		f.sq.blueFlame(at, b)
	case f.qp == nil:
	case f.request[wqeOpcode] == opNothing: // Linux 6.1 runs the test that sq.blueFlame describes on a QP
		if at == 8 && be.Uint16(f.request[1:]) == 0 && b[wqeFlags-8]&^f.request[wqeFlags]&wqeSignaled != 0 {
			f.qp.complete("qpc.cqn_snd", cqeRequest, 0, new(cqe))
		}
	case at < len(f.request) && !bytes.HasPrefix(f.request[at:], b):
		a.Complain("QP %#x: BlueFlame has %x at %d, but the ring has %x", f.qp.number, b, at, f.request[at:at+8])
	case at == 8 && f.qp.forProgram():
		a.Count(pci.BlueFlames)
	}
}
