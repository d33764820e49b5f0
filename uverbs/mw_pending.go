package uverbs

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/errs"
)

// A window changes some time after the post that asks for it. This file keeps the changes that are
// under way, so that a region is not closed or changed while a binding names it.

// windowChange is a binding or a revocation that has been posted, and that the device may yet carry out.
type windowChange struct {
	mw *MW
	// mr is nil for a revocation.
	mr *MR
	// serial is the binding's, or for a LocalInvalidate one more than that of the binding which it ends.
	serial int64
	// posted is the count of the QP's sends up to and including this one.
	posted uint64
	// before is the window's pendingBind until this change was posted.
	before pendingBind
}

// pendingChanges applies the changes that have finished, and returns the rest. The caller holds sendMu.
func (qp *QP) pendingChanges() []windowChange {
	if len(qp.changes) == 0 {
		return nil
	}
	cq := qp.granted.SendCQ
	cq.mu.Lock()
	finished, failed := qp.finishedSends(), qp.failedChanges
	qp.failedChanges = 0
	cq.mu.Unlock()
	n := 0
	for n < len(qp.changes) && qp.changes[n].posted <= finished {
		n++
	}
	qp.applyChanges(n, n-failed) // Whatever follows a failure fails too.
	return qp.changes
}

// applyChanges takes the oldest n changes, of which this many are known to have succeeded.
func (qp *QP) applyChanges(n, succeeded int) {
	if qp.obj.dev.caps.UnguardedWindows {
		for i, c := range qp.changes[:n] {
			c.apply(i < succeeded)
		}
	}
	qp.changes = slices.Delete(qp.changes, 0, n)
}

// abandonChanges gives up on learning the outcome of the pending changes.
func (qp *QP) abandonChanges() { qp.applyChanges(len(qp.changes), 0) }

// noteChange records the request at this index of the batch that is being posted.
func (qp *QP) noteChange(index int, c windowChange) {
	if qp.changes == nil { // There must be room for a full queue, and a batch that will not fit in it.
		qp.changes = make([]windowChange, 0, 2*qp.granted.SendDepth)
	} else if len(qp.changes) == cap(qp.changes) {
		qp.pendingChanges()
	}
	c.posted = qp.posted + uint64(index) + 1
	if qp.obj.dev.caps.UnguardedWindows {
		c.before = qp.trackChange(index, c)
	}
	qp.changes = append(qp.changes, c)
}

// forgetChanges undoes noteChange for all but the batch's first n requests.
func (qp *QP) forgetChanges(n int) {
	for i := len(qp.changes) - 1; i >= 0 && qp.changes[i].posted > qp.posted+uint64(n); i-- {
		c := qp.changes[i]
		c.mw.mu.Lock()
		c.endBind(c.before)
		c.mw.mu.Unlock()
		qp.changes = slices.Delete(qp.changes, i, i+1)
	}
}

// admitBinding fails unless the region is still as a binding found it. It waits for the outcome of a
// Close or a Reregister.
func (mr *MR) admitBinding(was *region) error {
	mr.bindMu.Lock()
	defer mr.bindMu.Unlock()
	mr.admitted.Add(1)
	switch now := mr.region.Load(); {
	case now.closed():
		return fmt.Errorf("the Binding's region: %w", ErrClosed)
	case now != was:
		return errs.Invalid("%s has been re-registered since the Binding was made; call Bind again", mr)
	}
	return nil
}

// excludeBindings takes bindMu, unless it fails because a window needs the region. Posts take
// that lock under their QP's, so it looks at the QPs first, and again if one has been admitted since.
func (mr *MR) excludeBindings(final bool) error {
	for {
		admitted := mr.admitted.Load()
		if admitted > 0 && !final {
			if err := cmp.Or(mr.checkNotBinding(), mr.checkNotBound()); err != nil {
				return err
			}
		}
		mr.bindMu.Lock()
		if mr.admitted.Load() == admitted {
			return nil
		}
		mr.bindMu.Unlock()
	}
}

func (mr *MR) checkNotBinding() error {
	d, holders := mr.obj.dev, map[*object]bool{}
	for _, qp := range d.connectedQPs() {
		qp.sendMu.Lock()
		for _, c := range qp.pendingChanges() {
			if c.mr == mr && !c.mw.closed.Load() && !c.revoked() {
				holders[&c.mw.obj] = true
			}
		}
		qp.sendMu.Unlock()
	}
	if len(holders) == 0 {
		return nil
	}
	return d.inUse(func(o *object) bool { return holders[o] }, "a binding has yet to complete; "+revokeFirst)
}

// connectedQPs lists the QPs of the connected transports, in any state.
func (d *Device) connectedQPs() (qps []*QP) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, o := range d.objects {
		if qp, ok := o.self.(*QP); ok && !qp.datagram {
			qps = append(qps, qp)
		}
	}
	return qps
}
