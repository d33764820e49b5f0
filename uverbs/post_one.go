package uverbs

import (
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// SendOne posts one send of the bytes in sge. It is the same as PostSend with one request, but faster.
// It returns ErrQueueFull if there is no room.
func (qp *QP) SendOne(id uint64, sge work.SGE, flags work.Flags) error {
	return qp.postOne(id, work.SendMessage, flags, sge, work.Remote{}, work.Dest{})
}

// SendInline is like SendOne, but copies the data at the post. So the data need not be registered,
// and can be reused at once. Its limit is the MaxInline in the QP's Config.
func (qp *QP) SendInline(id uint64, data []byte, flags work.Flags) error {
	return qp.postInline(id, work.SendMessage, flags, data, work.Remote{}, work.Dest{})
}

// WriteOne is like SendOne, but writes the bytes in sge to the peer's memory at remote.
func (qp *QP) WriteOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return qp.postOne(id, work.Write, flags, sge, remote, work.Dest{})
}

// WriteInline is like WriteOne, but copies the data at the post, as SendInline does.
func (qp *QP) WriteInline(id uint64, data []byte, remote work.Remote, flags work.Flags) error {
	return qp.postInline(id, work.Write, flags, data, remote, work.Dest{})
}

// ReadOne is like SendOne, but reads the peer's memory at remote into sge.
func (qp *QP) ReadOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return qp.postOne(id, work.Read, flags, sge, remote, work.Dest{})
}

// Sender posts single requests from a UD or SRD QP to one destination.
type Sender struct {
	qp *QP
	to work.Dest
}

// To names the destination of a request on a UD or SRD QP, as in qp.To(dest).SendOne(id, sge, 0).
// It costs nothing, so there is no need to keep the result. On a connected QP the Dest must be zero,
// which lets one piece of code serve every transport.
func (qp *QP) To(dest work.Dest) Sender { return Sender{qp, dest} }

// SendOne is like [QP.SendOne].
func (s Sender) SendOne(id uint64, sge work.SGE, flags work.Flags) error {
	return s.qp.postOne(id, work.SendMessage, flags, sge, work.Remote{}, s.to)
}

// SendInline is like [QP.SendInline].
func (s Sender) SendInline(id uint64, data []byte, flags work.Flags) error {
	return s.qp.postInline(id, work.SendMessage, flags, data, work.Remote{}, s.to)
}

// WriteOne is like [QP.WriteOne]. Of the datagram transports, only SRD has writes.
func (s Sender) WriteOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return s.qp.postOne(id, work.Write, flags, sge, remote, s.to)
}

// ReadOne is like [QP.ReadOne]. Of the datagram transports, only SRD has reads.
func (s Sender) ReadOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return s.qp.postOne(id, work.Read, flags, sge, remote, s.to)
}

// RecvOne posts one receive into sge. It is the same as PostRecv with one request, but faster.
// It returns ErrQueueFull if there is no room.
func (qp *QP) RecvOne(id uint64, sge work.SGE) error {
	if qp != nil {
		qp.recvMu.Lock()
		if sge.Length-1 < qp.maxDirectRecv {
			if qp.directRecv.RecvOne(id, sge) {
				qp.recvMu.Unlock()
				return nil
			}
		}
		qp.recvMu.Unlock()
	}
	_, err := qp.PostRecv([]work.Recv{{ID: id, SGL: []work.SGE{sge}}})
	return err
}

// RecvOne is like [QP.RecvOne].
func (srq *SRQ) RecvOne(id uint64, sge work.SGE) error {
	_, err := srq.PostRecv([]work.Recv{{ID: id, SGL: []work.SGE{sge}}})
	return err
}

// postOne, postInline and PostSend repeat a few lines, since another call on the way to the provider would
// add a tenth to their time. A request that does not fit the rules, or that the provider declines, goes to postBatch.

func (qp *QP) postOne(id uint64, op work.Op, flags work.Flags, sge work.SGE, remote work.Remote, to work.Dest) error {
	if qp == nil {
		return errNotCreated
	}
	qp.sendMu.Lock()
	if r := qp.rules.of(op); r.allowsSGE(sge) && qp.allows(r, flags, remote) {
		if qp.routes(to) || qp.reroute(to) {
			if qp.direct.PostOne(id, op, flags, sge, remote, qp.extra(to, 0)) {
				qp.count(flags)
				qp.sendMu.Unlock()
				return nil
			}
		}
	}
	return qp.postAndUnlock([]work.Send{{ID: id, Op: op, Flags: flags, SGL: []work.SGE{sge}, Remote: remote, To: to}})
}

func (qp *QP) postInline(id uint64, op work.Op, flags work.Flags, data []byte, remote work.Remote, to work.Dest) error {
	if qp == nil {
		return errNotCreated
	}
	qp.sendMu.Lock()
	if r := qp.rules.of(op); r.allowsInline(data) && qp.allows(r, flags, remote) {
		if qp.routes(to) || qp.reroute(to) {
			if qp.direct.PostInline(id, op, flags, provider.Borrow(data), remote, qp.extra(to, 0)) {
				qp.count(flags)
				qp.sendMu.Unlock()
				return nil
			}
		}
	}
	return qp.postAndUnlock([]work.Send{{ID: id, Op: op, Flags: flags, Inline: data, Remote: remote, To: to}})
}

func (qp *QP) extra(to work.Dest, imm uint32) provider.Extra {
	return provider.Extra{AH: qp.route.ah, QP: to.QP, QKey: to.QKey, Imm: imm}
}

func (qp *QP) postAndUnlock(requests []work.Send) error {
	_, err := qp.postBatch(requests)
	qp.sendMu.Unlock()
	return err
}
