package uverbs

import "github.com/goverbs/goverbs/uverbs/work"

func (qp *QP) postOne(s work.Send) error {
	_, err := qp.PostSend([]work.Send{s})
	return err
}

// SendOne posts one send.
func (qp *QP) SendOne(id uint64, sge work.SGE, flags work.Flags) error {
	return qp.postOne(work.Send{ID: id, SGL: []work.SGE{sge}, Flags: flags})
}

// SendInline posts one send of inline data.
func (qp *QP) SendInline(id uint64, data []byte, flags work.Flags) error {
	return qp.postOne(work.Send{ID: id, Inline: data, Flags: flags})
}

// WriteOne posts one write.
func (qp *QP) WriteOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return qp.postOne(work.Send{ID: id, Op: work.Write, SGL: []work.SGE{sge}, Remote: remote, Flags: flags})
}

// WriteInline posts one write of inline data.
func (qp *QP) WriteInline(id uint64, data []byte, remote work.Remote, flags work.Flags) error {
	return qp.postOne(work.Send{ID: id, Op: work.Write, Inline: data, Remote: remote, Flags: flags})
}

// ReadOne posts one read.
func (qp *QP) ReadOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return qp.postOne(work.Send{ID: id, Op: work.Read, SGL: []work.SGE{sge}, Remote: remote, Flags: flags})
}

// RecvOne posts one receive.
func (qp *QP) RecvOne(id uint64, sge work.SGE) error {
	_, err := qp.PostRecv([]work.Recv{{ID: id, SGL: []work.SGE{sge}}})
	return err
}

// RecvOne is like [QP.RecvOne].
func (srq *SRQ) RecvOne(id uint64, sge work.SGE) error {
	_, err := srq.PostRecv([]work.Recv{{ID: id, SGL: []work.SGE{sge}}})
	return err
}

// Sender posts from a UD or SRD QP to one destination.
type Sender struct {
	qp *QP
	to work.Dest
}

// To returns a Sender.
func (qp *QP) To(dest work.Dest) Sender { return Sender{qp, dest} }

// SendOne is like [QP.SendOne].
func (s Sender) SendOne(id uint64, sge work.SGE, flags work.Flags) error {
	return s.qp.postOne(work.Send{ID: id, SGL: []work.SGE{sge}, To: s.to, Flags: flags})
}

// SendInline is like [QP.SendInline].
func (s Sender) SendInline(id uint64, data []byte, flags work.Flags) error {
	return s.qp.postOne(work.Send{ID: id, Inline: data, To: s.to, Flags: flags})
}

// WriteOne is like [QP.WriteOne].
func (s Sender) WriteOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return s.qp.postOne(work.Send{ID: id, Op: work.Write, SGL: []work.SGE{sge}, Remote: remote, To: s.to, Flags: flags})
}

// ReadOne is like [QP.ReadOne].
func (s Sender) ReadOne(id uint64, sge work.SGE, remote work.Remote, flags work.Flags) error {
	return s.qp.postOne(work.Send{ID: id, Op: work.Read, SGL: []work.SGE{sge}, Remote: remote, To: s.to, Flags: flags})
}
