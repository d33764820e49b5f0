package uverbs

import (
	"slices"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An adapter binds windows with no help from the kernel, which so destroys a region under one, and
// gives its key to the next. The peer could then reach that through the old window. This file
// follows which regions each window may be bound to.

// hold is a region that a window may be bound to, with the serial of the newest binding that named it.
type hold struct {
	mr     *MR
	serial int64
}

// flight is a window's newest binding to a region, until its outcome is taken.
type flight struct {
	qp     *QP
	serial int64
	// sends is the provider's count of posted sends, up to and including the binding.
	sends uint32
}

// pending reports whether the device may yet carry out the binding. It takes no lock of the QP's.
func (f flight) pending() bool {
	_, done := f.qp.provider.(provider.Unguarded).SendCounts()
	return f.sends-done-1 < 2*uint32(f.qp.granted.SendDepth)
}

// launch notes a change at this index of the batch that is being posted, and returns the flight before it.
func (qp *QP) launch(index int, c windowChange) flight {
	mw := c.mw
	mw.mu.Lock()
	defer mw.mu.Unlock()
	before := mw.flight
	if before.qp != nil && before.qp != qp && before.serial >= mw.oldest && before.pending() {
		mw.unordered = true
	}
	if c.mr != nil {
		posted, _ := qp.provider.(provider.Unguarded).SendCounts()
		mw.flight = flight{qp, c.serial, posted + uint32(index) + 1}
	}
	return before
}

// land ends the flight of a binding, and puts another in its place. The caller holds the window's mu.
func (c windowChange) land(next flight) {
	if c.mr != nil && c.mw.flight.serial == c.serial {
		c.mw.flight = next
	}
}

// serialOf finds the newest posted binding that has this key. The caller holds mu.
func (mw *MW) serialOf(key work.RKey) int64 {
	return mw.last.serial - int64((mw.last.NewKey-key)&keyVariant)
}

// endBefore records that no binding older than serial is in force. The caller holds mu.
func (mw *MW) endBefore(serial int64) {
	if mw.unordered {
		return
	}
	mw.oldest = max(mw.oldest, serial)
	mw.holds = slices.DeleteFunc(mw.holds, func(h hold) bool { return h.serial < mw.oldest })
}

// apply takes the outcome of a change. One that did not succeed may have taken effect even so.
func (c windowChange) apply(succeeded bool) {
	mw := c.mw
	mw.mu.Lock()
	defer mw.mu.Unlock()
	c.land(flight{})
	if succeeded {
		mw.endBefore(c.serial)
	}
	if c.mr == nil || c.serial < mw.oldest {
		return
	}
	if i := slices.IndexFunc(mw.holds, func(h hold) bool { return h.mr == c.mr }); i >= 0 {
		mw.holds[i].serial = max(mw.holds[i].serial, c.serial)
	} else {
		mw.holds = append(mw.holds, hold{c.mr, c.serial})
	}
}

// noteRevocation records a LocalInvalidate at this index of the batch that is being posted.
func (qp *QP) noteRevocation(index int, key work.RKey) {
	if mw := qp.obj.dev.revocables.find(key); mw != nil {
		mw.mu.Lock()
		next := mw.serialOf(key) + 1
		mw.mu.Unlock()
		qp.noteChange(index, windowChange{mw: mw, serial: next})
	} else { // It counts among the failures, if it fails.
		qp.noteChange(index, windowChange{mw: new(MW)})
	}
}

// revokedByPeer is called by a poll that finds a SendInvalidate's message.
func (r *revocables) revokedByPeer(key work.RKey) {
	if mw := r.find(key); mw != nil {
		mw.mu.Lock()
		defer mw.mu.Unlock()
		mw.endBefore(mw.serialOf(key) + 1)
	}
}

// revoked reports whether the binding has been carried out and revoked, though it has yet to complete.
func (c windowChange) revoked() bool {
	c.mw.mu.Lock()
	defer c.mw.mu.Unlock()
	return c.mw.windowType == MWType2 && c.serial < c.mw.oldest
}

// checkNotBound fails if a window may be bound to the region, by the changes that have been applied.
func (mr *MR) checkNotBound() error {
	d, holders := mr.obj.dev, map[*object]bool{}
	for _, mw := range mr.region.Load().pd.windows.all() {
		mw.mu.Lock()
		if slices.ContainsFunc(mw.holds, func(h hold) bool { return h.mr == mr }) {
			holders[&mw.obj] = true
		}
		mw.mu.Unlock()
	}
	if len(holders) == 0 {
		return nil
	}
	return d.inUse(func(o *object) bool { return holders[o] }, revokeFirst+"; a revocation counts once its completion has been polled")
}
