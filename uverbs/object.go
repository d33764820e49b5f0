package uverbs

import (
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
)

// Locks are taken in this order: Device.life, object.ctl, PD.mu or orphans.mu, QP.sendMu, QP.recvMu, then any
// one of CQ.mu, SRQ.mu, MW.mu and Device.mu. CQ.mu may follow SRQ.mu, MW.mu may follow CQ.mu, and MR.bindMu
// may follow MW.mu. On an adapter, the data path takes only its own queue's lock, unless a window is bound
// or revoked.

// errNotCreated is what the methods of a nil or zero object return. Each type's ok method tells them apart.
var errNotCreated = errs.Invalid("uverbs: the object is nil, or was not made by Open or by a method of a Device or a PD")

// orZero lets a method treat a nil object as a zero one.
func orZero[T any](p *T) *T {
	if p == nil {
		return new(T)
	}
	return p
}

// kind lists the kinds of object, in the order in which a device destroys them.
type kind uint8

const (
	kindMW kind = iota
	kindQP
	kindAH
	kindSRQ
	kindMR
	kindCQ
	kindPD
)

// resource is what each kind of object adds to object.
type resource interface {
	fmt.Stringer
	// destroy destroys the object. If that fails, the object stays usable unless the teardown is final.
	destroy(teardown) error
}

// teardown says why an object is being destroyed.
type teardown struct {
	// cause is what later calls on the object fail with.
	cause error
	// final is set when the whole device is going.
	final bool
}

// survives reports whether an object outlives an attempt to destroy it that gave err.
func (e teardown) survives(err error) bool { return err != nil && !e.final }

// object tracks the lifetime of a PD, CQ, QP or other resource.
type object struct {
	dev  *Device
	self resource
	kind kind
	// id is never reused within the device, and is how the kernel's events name the object.
	id uint64

	// ctl is held by every control operation, and guards ended.
	ctl   sync.Mutex
	ended error

	// These are guarded by Device.mu.
	parents []*object
	room    [4]*object // for parents, which then takes no allocation
	users   int
	closing bool
}

// create runs build, which makes the kernel's object, while keeping its parents from closing.
func (d *Device) create(o *object, self resource, k kind, parents []*object, build func() error) error {
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	o.dev, o.self, o.kind, o.id, o.parents = d, self, k, d.lastID.Add(1), o.room[:0]
	if err := o.use(parents...); err != nil {
		return err
	}
	if err := build(); err != nil {
		o.unlink()
		return explainQuota(err, "hca_object")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.objects[o.id] = o
	return nil
}

// createIn is create for an object whose only parent is a PD. It returns self, or names the operation in the error.
func createIn[T resource](pd *PD, op string, o *object, self T, k kind, build func(*Device) error) (none T, err error) {
	if !pd.ok() {
		return none, errNotCreated
	}
	d := pd.obj.dev
	if err := d.create(o, self, k, []*object{&pd.obj}, func() error { return build(d) }); err != nil {
		return none, fail(op, pd, err)
	}
	return self, nil
}

// use adds parents to the object, all or none.
func (o *object) use(parents ...*object) error {
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	for _, p := range parents {
		switch {
		case p.dev == nil:
			return errs.Invalid("an object was given that was not made by a Device or a PD")
		case p.dev != o.dev:
			return errs.Invalid("%s belongs to another Device, opened on %s", p.self, p.dev)
		case p.closing:
			return fmt.Errorf("%s: %w", p.self, ErrClosed)
		}
	}
	for _, p := range parents {
		p.users++
	}
	o.parents = append(o.parents, parents...)
	return nil
}

// stopUsing undoes use for one parent.
func (o *object) stopUsing(parent *object) {
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	i := slices.Index(o.parents, parent)
	o.parents = slices.Delete(o.parents, i, i+1)
	parent.users--
}

// unlink removes the object from its device and its parents.
func (o *object) unlink() {
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	for _, p := range o.parents {
		p.users--
	}
	o.parents, o.room = nil, [4]*object{}
	delete(o.dev.objects, o.id)
}

// lock begins a control operation. If it succeeds, the object stays open until unlock.
func (o *object) lock() error {
	if err := o.dev.enter(); err != nil {
		return err
	}
	o.ctl.Lock()
	if err := o.ended; err != nil {
		o.unlock()
		return err
	}
	return nil
}

func (o *object) unlock() {
	o.ctl.Unlock()
	o.dev.leave()
}

// control runs a control operation, and names it in any error.
func (o *object) control(op string, f func() error) error {
	if o.dev == nil {
		return errNotCreated
	}
	err := o.lock()
	if err == nil {
		defer o.unlock()
		err = f()
	}
	return fail(op, o.self, err)
}

func (o *object) close() error {
	if o.dev == nil || o.lock() != nil {
		return nil // It was never open, or has been closed already, alone or with its device.
	}
	defer o.unlock()
	if err := o.setClosing(true); err != nil {
		return fail("close", o.self, err)
	}
	if err := o.self.destroy(teardown{cause: ErrClosed}); err != nil {
		_ = o.setClosing(false) // It has no users.
		return fail("close", o.self, err)
	}
	o.ended = ErrClosed
	o.unlink()
	return nil
}

// setClosing refuses new users, or accepts them again. If there are users already, it fails and names them.
func (o *object) setClosing(closing bool) error {
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	if o.users == 0 {
		o.closing = closing
		return nil
	}
	var names []string
	for _, user := range o.dev.objects {
		if slices.Contains(user.parents, o) {
			names = append(names, user.self.String())
		}
	}
	return provider.InUse(names, "close those first")
}
