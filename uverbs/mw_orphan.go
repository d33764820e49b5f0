package uverbs

import (
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An adapter carries out a binding on whatever has the window's key by then. So if a window is closed
// before its binding completes, this file keeps its key from new windows and regions, and the binding fails.

// orphans holds the windows that were closed with a binding under way.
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
