package uverbs

import "github.com/goverbs/goverbs/uverbs/work"

// qpOwner is a QP as its provider sees it. It implements provider.Owner.
type qpOwner QP

func (o *qpOwner) LastWQE() { o.lastWQE.Store(true) }

func (o *qpOwner) Sweep() { _ = (*QP)(o).sweepCQs() } // A broken CQ is its poller's concern.

func (o *qpOwner) Fail() error {
	qp := (*QP)(o)
	qp.unlockPosts()
	defer qp.lockPosts()
	return qp.modify(&QPAttr{State: StateError}, AttrState)
}

func (o *qpOwner) Revoked(key work.RKey) { o.obj.dev.revocation(key).apply(true) }

// Flushed puts the completion behind all that the device has written.
func (o *qpOwner) Flushed(id uint64, send bool) {
	cq, c := o.granted.RecvCQ, work.Completion{ID: id, Status: work.Flushed, Kind: work.KindRecv, QP: o.number}
	if send {
		cq, c.Kind = o.granted.SendCQ, work.KindSend
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.broken != nil {
		return
	}
	cq.sweepLocked()
	held := len(cq.backlog)
	cq.backlog = append(cq.backlog, c)
	cq.backlog = cq.backlog[:held+cq.complete(cq.backlog[held:], true)]
	cq.updateSlowPath()
	cq.channel.Interrupt()
}
