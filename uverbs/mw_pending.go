package uverbs

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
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
			if err := mr.checkNoWindows(); err != nil {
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

// checkNoWindows fails if a window is about to be bound to the region, or is known to be.
func (mr *MR) checkNoWindows() error {
	d := mr.obj.dev
	binding := d.changingWindows(func(c windowChange) bool { return c.mr == mr })
	// A binding may have been carried out and revoked by the peer, though it has yet to complete.
	holders := d.windowNames(func(mw *MW) bool {
		serial, ok := binding[mw]
		return ok && (mw.windowType == MWType1 || serial >= mw.oldest)
	})
	if holders != nil {
		return provider.InUse(holders, "a binding has yet to complete; "+revokeFirst)
	}
	holders = d.windowNames(func(mw *MW) bool { return slices.ContainsFunc(mw.holds, func(h hold) bool { return h.mr == mr }) })
	if holders != nil {
		return provider.InUse(holders, revokeFirst+"; a revocation counts once its completion has been polled")
	}
	return nil
}

// changingWindows returns the windows that have a pending change which matches, with the newest one's serial.
func (d *Device) changingWindows(match func(windowChange) bool) map[*MW]int64 {
	windows := map[*MW]int64{}
	for _, qp := range openObjects[*QP](d) {
		qp.sendMu.Lock()
		for _, c := range qp.pendingChanges() {
			if match(c) {
				windows[c.mw] = max(windows[c.mw], c.serial)
			}
		}
		qp.sendMu.Unlock()
	}
	return windows
}

// windowNames names the open windows that match. It calls match with the window's mu held.
func (d *Device) windowNames(match func(*MW) bool) (names []string) {
	for _, mw := range openObjects[*MW](d) {
		mw.mu.Lock()
		if !mw.closed.Load() && match(mw) {
			names = append(names, mw.String())
		}
		mw.mu.Unlock()
	}
	return names
}

func openObjects[T resource](d *Device) (all []T) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, o := range d.objects {
		if self, ok := o.self.(T); ok {
			all = append(all, self)
		}
	}
	return all
}
