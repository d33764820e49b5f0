package uverbs

import (
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// With UnguardedWindows, the device binds windows with no help from the kernel. The kernel would destroy a
// region that has a window, and give its key to the next region, which the peer could then reach through
// that window. This file tracks which regions each window may be bound to.

const keyVariant = provider.KeyVariant

// windowsByKey finds a device's windows of type 2, since a QP of any PD can revoke one.
type windowsByKey struct {
	mu      sync.RWMutex
	windows map[work.RKey]*MW
}

func (t *windowsByKey) add(mw *MW) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.windows == nil {
		t.windows = map[work.RKey]*MW{}
	}
	t.windows[mw.firstKey&^keyVariant] = mw
}

// remove spares a newer window that has been given the same key.
func (t *windowsByKey) remove(mw *MW) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if key := mw.firstKey &^ keyVariant; t.windows[key] == mw {
		delete(t.windows, key)
	}
}

// find returns nil if the key is no open window's.
func (t *windowsByKey) find(key work.RKey) *MW {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.windows[key&^keyVariant]
}

// hold is a region that a window may be bound to, with the serial of the newest binding that named it.
type hold struct {
	mr     *MR
	serial int64
}

// pendingBind is a window's newest binding to a region, until its outcome is known.
type pendingBind struct {
	qp     *QP
	serial int64
	// sends is the provider's count of posted sends, up to and including the binding.
	sends uint32
}

// pending reports whether the device may yet carry out the binding. It takes no lock of the QP's.
func (b pendingBind) pending() bool {
	_, done := b.qp.provider.(provider.Unguarded).SendCounts()
	return b.sends-done-1 < 2*uint32(b.qp.granted.SendDepth)
}

// trackChange notes a change at this index of the batch that is being posted. It returns the window's
// earlier pendingBind.
func (qp *QP) trackChange(index int, c windowChange) pendingBind {
	mw := c.mw
	mw.mu.Lock()
	defer mw.mu.Unlock()
	before := mw.pendingBind
	if before.qp != nil && before.qp != qp && before.serial >= mw.oldest && before.pending() {
		mw.unordered = true
	}
	if c.mr != nil {
		posted, _ := qp.provider.(provider.Unguarded).SendCounts()
		mw.pendingBind = pendingBind{qp, c.serial, posted + uint32(index) + 1}
	}
	return before
}

// endBind replaces the window's pendingBind, if that is this change. The caller holds the window's mu.
func (c windowChange) endBind(next pendingBind) {
	if c.mr != nil && c.mw.pendingBind.serial == c.serial {
		c.mw.pendingBind = next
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

// apply records the outcome of a change. One that did not succeed may have taken effect even so.
func (c windowChange) apply(succeeded bool) {
	mw := c.mw
	mw.mu.Lock()
	defer mw.mu.Unlock()
	c.endBind(pendingBind{})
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

// unknownWindow stands for the window of a key that names none, so that a post need not allocate.
var unknownWindow = new(MW)

// noteRevocation records a LocalInvalidate at this index of the batch that is being posted.
func (qp *QP) noteRevocation(index int, key work.RKey) {
	if mw := qp.obj.dev.windows.find(key); mw != nil {
		mw.mu.Lock()
		next := mw.serialOf(key) + 1
		mw.mu.Unlock()
		qp.noteChange(index, windowChange{mw: mw, serial: next})
	} else { // It counts among the failures, if it fails.
		qp.noteChange(index, windowChange{mw: unknownWindow})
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
