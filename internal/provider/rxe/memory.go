package rxe

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// In Linux 6.1 and 6.12, __rxe_cleanup waits 50 s for the references to an object, and then frees it
// regardless. This file keeps a region or a QP from being destroyed while the driver may hold one.
// A binding can also race with rxe_dereg_mr, but uverbs closes no region while a binding names it.

type region struct {
	*command.MR
	dev  *device
	spec command.MRSpec
}

func (d *device) NewMR(spec command.MRSpec) (provider.MR, error) {
	mr, err := command.NewMR(d.Dev, spec, command.Driver{}) // Never brief: pinning may wait for a disk.
	return &region{mr, d, spec}, err
}

func (r *region) Reregister(flags uint32, spec command.MRSpec) (err error) {
	if err = r.checkNotHeld(); err != nil {
		return err
	}
	if err = r.MR.Reregister(flags, spec); err == nil {
		r.spec = spec
	}
	return err
}

func (r *region) Destroy() error {
	if err := r.checkNotHeld(); err != nil {
		return err
	}
	return r.MR.Destroy()
}

// checkNotHeld fails if a QP may have kept a reference to the region. In Linux 6.1 and 6.12, if the
// completion of a write with immediate data overruns its CQ, do_complete in rxe_resp.c skips the
// cleanup that would drop the reference.
func (r *region) checkNotHeld() error {
	r.dev.mu.RLock()
	defer r.dev.mu.RUnlock()
	if len(r.dev.overrun) == 0 || r.spec.Access&(abi.IB_UVERBS_ACCESS_REMOTE_WRITE|abi.IB_UVERBS_ACCESS_MW_BIND) == 0 {
		return nil
	}
	var holders []string
	for number, qp := range r.dev.qps {
		if c := &qp.spec.Command; c.PD == r.spec.PD && c.Type != abi.IB_UVERBS_QPT_UD && r.dev.overrun[qp.spec.RecvCQ.(*CQ).userHandle] {
			holders = append(holders, fmt.Sprintf("QP %d", number))
		}
	}
	if holders == nil {
		return nil
	}
	return provider.InUse(holders, "Soft-RoCE may keep hold of a region once a QP's CQ has overrun, so close those QPs first")
}

// Event notes a CQ that has overrun.
func (d *device) Event(e abi.AsyncEventDesc) {
	if e.EventType == abi.IB_EVENT_CQ_ERR {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.overrun[e.Element] = true
	}
}

// window is a memory window of type 2.
type window struct {
	*command.MR
	dev  *device
	name string
	// bound is set for each variant of the key that has been posted in a binding, and not in a LocalInvalidate since.
	bound [provider.KeyVariant + 1]atomic.Bool
}

func (d *device) NewMW(pd provider.Object, windowType uint8, name string) (provider.MR, error) {
	mw, err := command.NewMW(d.Dev, pd.Handle(), windowType, command.Driver{})
	if err != nil || windowType != abi.IB_MW_TYPE_2 {
		return mw, err
	}
	w := &window{MR: mw, dev: d, name: name}
	d.windows.Store(work.RKey(mw.RKey)&^provider.KeyVariant, w)
	return w, nil
}

func (w *window) Destroy() error {
	err := w.MR.Destroy()
	if err == nil {
		w.dev.windows.CompareAndDelete(work.RKey(w.RKey)&^provider.KeyVariant, w) // A newer window may have the key.
	}
	return err
}

// window returns the open window of type 2 that a key belongs to, or nil.
func (d *device) window(key work.RKey) *window {
	found, _ := d.windows.Load(key &^ provider.KeyVariant)
	w, _ := found.(*window)
	return w
}

// trackWindow records a Bind or a LocalInvalidate, and allows one LocalInvalidate for each binding. In
// Linux 6.1 and 6.12, rxe_do_invalidate_mw follows a nil pointer if the window is not bound. It refuses
// an unknown key too, because rxe_invalidate_mw looks among the windows of every program.
func (d *device) trackWindow(s *work.Send) error {
	if s.Op == work.Bind {
		if w := d.window(s.Binding.Remote.Key); w != nil {
			w.bound[s.Binding.Remote.Key&provider.KeyVariant].Store(true)
		}
		return nil
	}
	switch w := d.window(s.Invalidate); {
	case w == nil:
		return errs.Invalid("key %#x names no open window of type 2 on this Device", uint32(s.Invalidate))
	case !w.bound[s.Invalidate&provider.KeyVariant].Swap(false):
		return errs.Invalid("key %#x of %s has had a revocation posted already, or its binding was never posted; "+
			"if that revocation did not succeed, the window is still open, so close it", uint32(s.Invalidate), w.name)
	}
	return nil
}

// flushPendingBinds fails a QP that might yet bind a window of type 2, and waits until it cannot. In
// Linux 6.1 and 6.12, rxe_qp_chk_destroy counts the bound windows while the QP still runs, and a window
// that is bound just afterwards keeps a reference to the QP.
func (qp *QP) flushPendingBinds() {
	if qp.state == abi.IB_QPS_RESET || !qp.hasPendingBind() || qp.spec.Owner.Fail() != nil { // If that fails, the device has gone.
		return
	}
	for deadline := time.Now().Add(5 * time.Second); qp.hasPendingBind() && time.Now().Before(deadline); {
		time.Sleep(100 * time.Microsecond)
	}
}

func (qp *QP) hasPendingBind() bool {
	for age := range qp.sq.pending() {
		slot := qp.sq.slot(qp.sq.head.ProducerIndex - 1 - age)
		if (*abi.RxeSendWQE)(slot).Opcode == abi.IB_UVERBS_WR_BIND_MW && qp.dev.window(work.RKey((*abi.RxeBindWR)(slot).MWRKey)) != nil {
			return true
		}
	}
	return false
}
