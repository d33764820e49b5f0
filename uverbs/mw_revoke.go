package uverbs

import (
	"sync"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Soft-RoCE crashes the kernel if it revokes a window that is not bound. This file lets each
// binding of a window of type 2 have one LocalInvalidate. It does not follow what a peer revokes.

// keyVariant is the part of a key that a binding chooses. The rest names the window.
const keyVariant = 0xff

// revocables finds a device's windows of type 2 by key, since a QP of any PD can name one.
type revocables struct {
	mu      sync.RWMutex
	windows map[work.RKey]*MW
}

func (r *revocables) add(key work.RKey, mw *MW) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.windows == nil {
		r.windows = map[work.RKey]*MW{}
	}
	r.windows[key&^keyVariant] = mw
}

// remove spares a newer window that has been given the same key.
func (r *revocables) remove(key work.RKey, mw *MW) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.windows[key&^keyVariant] == mw {
		delete(r.windows, key&^keyVariant)
	}
}

// find returns nil if the key is no open window's.
func (r *revocables) find(key work.RKey) *MW {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.windows[key&^keyVariant]
}

// setBound returns the key's window, or nil, and whether the key was bound until now.
func (r *revocables) setBound(key work.RKey, bound bool) (mw *MW, was bool) {
	if mw = r.find(key); mw != nil {
		mw.mu.Lock()
		was, mw.bound[key&keyVariant] = mw.bound[key&keyVariant], bound
		mw.mu.Unlock()
	}
	return mw, was
}

// claim takes a key's one revocation, for a post. It refuses a key that it does not know,
// since the kernel would look for that among the windows of every program.
func (r *revocables) claim(key work.RKey) error {
	switch mw, was := r.setBound(key, false); {
	case mw == nil:
		return errs.Invalid("key %#x names no open window of type 2 on this Device", uint32(key))
	case !was:
		return errs.Invalid("key %#x of %s has had a revocation posted already, or its binding was never posted; "+
			"if that revocation did not succeed, the window is still open, so close it", uint32(key), mw)
	}
	return nil
}

// unclaim undoes claim for a request that did not fit in its queue.
func (r *revocables) unclaim(key work.RKey) { r.setBound(key, true) }
