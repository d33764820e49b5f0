package uverbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// MWType is a kind of memory window.
type MWType uint8

const (
	// MWType1 can be reached through any QP of its PD. It is revoked by binding it again, or by Unbind.
	MWType1 MWType = abi.IB_MW_TYPE_1
	// MWType2 can be reached only through the QP that bound it. It is revoked by work.LocalInvalidate
	// or by the peer's work.SendInvalidate, and must be revoked before it is bound again. Let only
	// one side revoke a binding, and only once: on Soft-RoCE, a second revocation crashes the kernel. There
	// a second LocalInvalidate is refused, but the library cannot see the peer's revocations.
	MWType2 MWType = abi.IB_MW_TYPE_2
)

// MW is a memory window: a grant of part of a region to a peer, which can be made and revoked
// from the data path. Soft-RoCE enforces a window's key and access, but only its region's bounds.
type MW struct {
	obj        object
	pd         *PD
	kernel     provider.MR
	baseKey    work.RKey // any of its keys, without the variant
	handle     work.Handle
	windowType MWType

	mu sync.Mutex
	// key is the window's key once every posted binding has been applied.
	key work.RKey
	// next is the newest prepared binding. Its key moves on with each, so an older one is stale.
	next     binding
	prepared bool
	// last is the binding posted most recently, for explaining why something cannot be closed. If the
	// window has been rebound, that one may have failed, and left an earlier one in force.
	last    binding
	rebound bool
	// holds is kept where the kernel does not know what is bound. No binding before oldest is in force.
	holds       []hold
	oldest      int64
	pendingBind pendingBind
	// unordered is set once two QPs have had changes under way together, which may take effect in any order.
	unordered bool
	closed    atomic.Bool
}

type binding struct {
	provider.Bind
	mr     *MR
	region *region
	qp     *QP
	// serial counts the window's bindings, as the variant of its key does until that wraps.
	serial int64
}

// NewMW creates a memory window that is not yet bound.
func (pd *PD) NewMW(windowType MWType) (*MW, error) {
	mw := &MW{pd: pd, windowType: windowType, holds: make([]hold, 0, 1)}
	return createIn(pd, "create a window in", &mw.obj, mw, kindMW, func(d *Device) (err error) {
		needs, ok := map[MWType]uint64{
			MWType1: abi.IB_UVERBS_DEVICE_MEM_WINDOW,
			MWType2: abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2A | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B,
		}[windowType]
		switch {
		case !ok:
			return errs.Invalid("the type is %d, and must be MWType1 or MWType2", windowType)
		case d.attr.Capabilities&needs == 0:
			return errs.Unsupported("the device has no windows of type %d", windowType)
		}
		mw.kernel, err = d.newKey(func() (provider.MR, error) { return d.provider.NewMW(pd.provider, uint8(windowType), mw.String()) })
		if err != nil {
			return err
		}
		d.hadWindows.Store(true)
		_, key := mw.kernel.Keys()
		mw.baseKey, mw.key, mw.next.NewKey = work.RKey(key)&^keyVariant, work.RKey(key), work.RKey(key)
		if mw.handle, err = pd.windows.add(mw); err != nil {
			_ = mw.kernel.Destroy()
		} else if windowType == MWType2 {
			d.windows.Store(mw.baseKey, mw)
		}
		return err
	})
}

// Bind prepares to open the window onto part of a region, under a new key. Post the result with
// work.Bind; it can be posted once, and only until the next Bind. Keys repeat after 256 bindings.
// If a posted binding or revocation fails or is flushed, close the window.
func (mw *MW) Bind(mr *MR, offset, length int, access Access) (work.Binding, error) {
	if !mw.ok() {
		return work.Binding{}, errNotCreated
	}
	if mr == nil || mr.region.Load() == nil {
		return work.Binding{}, fail("bind", mw, errs.Invalid("the region is nil, or was not made by a PD"))
	}
	r := mr.region.Load()
	err := mw.obj.dev.checkAccess(access, remoteAccess)
	switch {
	case mw.closed.Load():
		err = ErrClosed
	case err != nil:
	case r.closed():
		err = fmt.Errorf("%s: %w", mr, ErrClosed)
	case r.pd != mw.pd:
		err = errs.Invalid("%s is in another PD", mr)
	case r.access&BindWindows == 0:
		err = errs.Invalid("%s was registered without BindWindows", mr)
	case access&(RemoteWrite|RemoteAtomic) != 0 && r.access&LocalWrite == 0:
		err = errs.Invalid("a window with %s needs %s to have LocalWrite", access, mr)
	case offset < 0 || length <= 0 || length > r.size-offset:
		err = errs.Invalid("%d bytes at offset %d are not a part of %s, which has %d", length, offset, mr, r.size)
	case mw.obj.dev.caps.MaxWindow > 0:
		err = bounded("the window's length", length, int(mw.obj.dev.caps.MaxWindow))
	}
	if err != nil {
		return work.Binding{}, fail("bind", mw, err)
	}
	return mw.prepare(binding{mr: mr, region: r, Bind: provider.Bind{
		Addr: r.iova + uint64(offset), Length: uint64(length), Access: uint32(access), RegionKey: r.lkey,
	}})
}

// Unbind prepares to revoke a window of type 1. Post the result with work.Bind.
func (mw *MW) Unbind() (work.Binding, error) {
	if !mw.ok() {
		return work.Binding{}, errNotCreated
	}
	if mw.windowType == MWType2 {
		return work.Binding{}, fail("unbind", mw, errs.Invalid("a window of type 2 is revoked by work.LocalInvalidate"))
	}
	return mw.prepare(binding{})
}

func (mw *MW) prepare(b binding) (work.Binding, error) {
	if mw.closed.Load() {
		return work.Binding{}, fail("bind", mw, ErrClosed)
	}
	mw.mu.Lock()
	defer mw.mu.Unlock()
	b.Type, b.NewKey = uint8(mw.windowType), mw.next.NewKey&^keyVariant|(mw.next.NewKey+1)&keyVariant
	b.serial = mw.next.serial + 1
	mw.next, mw.prepared = b, true
	return work.Binding{Window: mw.handle, Remote: work.Remote{Addr: b.Addr, Key: b.NewKey}}, nil
}

// claim takes a prepared binding for a post on qp.
func (mw *MW) claim(key work.RKey, qp *QP) (binding, error) {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	switch b := &mw.next; {
	case !mw.prepared || b.NewKey != key:
		return binding{}, errs.Invalid("the Binding has been posted already, or %s has a newer one", mw)
	case b.mr != nil:
		if err := b.mr.admitBinding(b.region); err != nil {
			return binding{}, err
		}
	}
	mw.next.CurrentKey, mw.next.qp = mw.key, qp
	mw.rebound = mw.last.qp != nil
	mw.key, mw.last, mw.prepared = key, mw.next, false
	return mw.next, nil
}

// unclaim undoes claim for a request that did not fit in its queue.
func (mw *MW) unclaim(b *provider.Bind) {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	if mw.key == b.NewKey {
		mw.key, mw.prepared = b.CurrentKey, mw.next.NewKey == b.NewKey || mw.prepared
	}
}

func (mw *MW) ok() bool { return mw != nil && mw.obj.dev != nil }

func (mw *MW) String() string { return fmt.Sprintf("MW %d", orZero(mw).obj.id) }

// Close revokes the window and destroys it. A binding that the device has yet to carry out then fails.
func (mw *MW) Close() error { return orZero(mw).obj.close() }

func (mw *MW) destroy(end teardown) error {
	mw.noteClosing()
	err := mw.kernel.Destroy()
	if !end.survives(err) {
		mw.closed.Store(true)
		mw.pd.windows.remove(mw.handle)
		mw.obj.dev.windows.CompareAndDelete(mw.baseKey, mw) // A newer window may have the key.
	}
	return err
}

const revokeFirst = "revoke or close those windows first"

// explainWindows names the windows for which the kernel has refused to destroy a region or a QP.
func (d *Device) explainWindows(err error, holds func(*binding) bool) error {
	// A window that was in the way may have been closed since.
	if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, syscall.EBUSY) || !d.hadWindows.Load() {
		return err
	}
	holders := d.windowNames(func(mw *MW) bool { return holds(&mw.last) })
	if holders == nil {
		holders = d.windowNames(func(mw *MW) bool { return mw.rebound })
	}
	return errs.Explain(err, "%w", provider.InUse(holders, revokeFirst))
}
