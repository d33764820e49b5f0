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

// unknownWindow takes the revocations of keys that name no window. They are recorded because
// failedChanges counts their failures too.
var unknownWindow = new(MW)

// revocation returns the change that revoking a key makes.
func (d *Device) revocation(key work.RKey) windowChange {
	found, _ := d.windows.Load(key &^ keyVariant)
	mw, ok := found.(*MW)
	if !ok {
		return windowChange{mw: unknownWindow}
	}
	mw.mu.Lock()
	defer mw.mu.Unlock()
	// The key is that of the newest posted binding with this variant.
	return windowChange{mw: mw, serial: mw.last.serial - int64((mw.last.NewKey-key)&keyVariant) + 1}
}

// noteRevocation records a LocalInvalidate at this index of the batch that is being posted.
func (qp *QP) noteRevocation(index int, key work.RKey) {
	qp.noteChange(index, qp.obj.dev.revocation(key))
}

// orphans holds the windows that were closed with a binding under way. The device carries out a binding on
// whatever has the window's key by then, so that key is kept from new windows and regions.
type orphans struct {
	mu      sync.Mutex
	windows []*MW
}

// noteClosing comes before the kernel frees the window's key.
func (mw *MW) noteClosing() {
	mw.mu.Lock()
	pending := mw.pendingBind.qp != nil && mw.pendingBind.pending() || mw.unordered
	mw.mu.Unlock()
	if o := &mw.obj.dev.orphans; pending {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.windows = append(o.windows, mw)
	}
}

// isOrphaned reports whether a request may yet change whatever has this key.
func (d *Device) isOrphaned(key work.RKey) bool {
	o := &d.orphans
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.windows) == 0 {
		return false
	}
	changing := d.changingWindows(func(windowChange) bool { return true })
	o.windows = slices.DeleteFunc(o.windows, func(mw *MW) bool { _, ok := changing[mw]; return !ok })
	return slices.ContainsFunc(o.windows, func(mw *MW) bool { return mw.baseKey == key&^keyVariant })
}

// newKey creates a window or a region, and another in its place if it has an orphan's key.
func (d *Device) newKey(create func() (provider.MR, error)) (provider.MR, error) {
	mr, err := create()
	if err != nil {
		return nil, err
	}
	if _, key := mr.Keys(); !d.isOrphaned(work.RKey(key)) {
		return mr, nil
	}
	defer mr.Destroy() //nolint:errcheck // It fails only if the device has gone.
	return d.newKey(create)
}
