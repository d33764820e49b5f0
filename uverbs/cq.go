package uverbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Depth is how many completions the CQ holds. With zero it never overruns: it grows to cover the
	// queues of its QPs, and NewQP refuses a QP for which the device cannot make room.
	//
	// A depth that is chosen must cover every request that has been posted and whose completion has not
	// been polled, because a CQ that overruns is broken for good. ErrQueueFull is then no guard:
	// software devices free a slot before the poll.
	Depth int
	// Vector selects the interrupt that wakes waiters, up to DeviceAttr.CompletionVectors-1. With zero, a
	// device's CQs take its vectors in turn, so that no one CPU serves them all. None selects vector 0.
	Vector int
	// SolicitedOnly makes a parked Wait sleep on until a message sent with work.Solicited arrives, or a request fails.
	// Soft-iWARP wakes it for every completion.
	SolicitedOnly bool
	// Spin is how long Wait polls before it parks, trading CPU for latency.
	Spin time.Duration
	// Timestamps has the device stamp each completion with its clock; see DeviceAttr.ClockHz.
	Timestamps bool
}

const defaultCQDepth = 256

// CQ is a completion queue. Each has one file descriptor.
type CQ struct {
	// peek is the provider's, or neverEmpty while slowPath is set.
	peek     atomic.Pointer[provider.Peek]
	provider provider.CQ

	mu sync.Mutex
	// slowPath is set while there is more to a poll than the provider's ring: a backlog or an error.
	slowPath bool
	// backlog holds completions that have been taken from the ring but not yet by the application.
	backlog  []work.Completion
	broken   error
	released bool
	qps      map[work.QPN]*QP
	// tagged counts the QPs that have a tag, and lastQP is the one last looked up.
	tagged   int
	lastQP   *QP
	armed    bool
	reserved reservations

	config  CQConfig
	spec    command.CQSpec
	channel *sys.EventFile
	// turn is held by the one waiter that may use the channel.
	turn  waitLock
	ready func(fd uintptr) bool
	obj   object
}

// NewCQ creates a completion queue.
func (d *Device) NewCQ(config CQConfig) (*CQ, error) {
	if !d.ok() {
		return nil, errNotCreated
	}
	cq := &CQ{config: config, qps: map[work.QPN]*QP{}, turn: waitLock{freed: make(chan struct{}, 1)}}
	cq.ready = cq.checkOrArm
	cq.peek.Store(neverEmpty)
	if err := d.create(&cq.obj, cq, kindCQ, nil, cq.build); err != nil {
		return nil, fail("create a CQ on", d, err)
	}
	return cq, nil
}

func (cq *CQ) build() error {
	d := cq.obj.dev
	depth, err := capacity("Depth", cq.config.Depth, max(defaultCQDepth, d.caps.FixedCQDepth), d.attr.MaxCQDepth)
	if err != nil {
		return err
	}
	if cq.config.Depth == 0 {
		if cq.reserved.of = map[*object]int{}; d.caps.ExtraCompletions != nil {
			cq.reserved.makeRoom = cq.makeRoom
		}
	}
	switch {
	case cq.config.Spin < 0:
		return errs.Invalid("Spin is %v, and must not be negative", cq.config.Spin)
	case cq.config.Timestamps && !d.caps.Timestamps:
		return errs.Unsupported("Timestamps is set, and this device does not stamp completions")
	case cq.config.SolicitedOnly && d.caps.NoFlags&work.Solicited != 0:
		return errs.Unsupported("SolicitedOnly is set, and this device has no solicited messages")
	}
	var fd sys.Handle
	if cq.channel, fd, err = command.NewChannel(d.node); err != nil {
		return err
	}
	cq.spec = command.CQSpec{UserHandle: cq.obj.id, Depth: uint32(depth), Timestamps: cq.config.Timestamps}
	if !d.caps.NoEvents {
		cq.spec.Channel = &fd
	}
	if err = cq.createOnVector(); err != nil {
		_ = cq.channel.Close()
		return explainMemlock(err, 0)
	}
	cq.updateSlowPath()
	return nil
}

// Depth returns the CQ's present depth, which may be more than was asked for.
func (cq *CQ) Depth() int {
	if !cq.ok() {
		return 0
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.provider.Depth()
}

// Resize changes the CQ's depth, and keeps the completions that it holds. One that was made with no
// Depth stays as deep as its QPs need, and goes on growing with them.
func (cq *CQ) Resize(depth int) error {
	return orZero(cq).obj.control("resize", func() error {
		d := cq.obj.dev
		depth, err := capacity("Depth", depth, defaultCQDepth, d.attr.MaxCQDepth)
		if err != nil {
			return err
		}
		cq.mu.Lock()
		defer cq.mu.Unlock()
		if len(cq.reserved.of) > 0 {
			_, needed := d.depthFor(cq.reserved.total)
			depth = max(depth, needed)
		}
		return cq.resizeLocked(depth)
	})
}

func (cq *CQ) resizeLocked(depth int) error {
	if cq.broken != nil {
		return cq.broken
	}
	cq.sweepLocked()
	// The ring is about to be swapped, and until then a poll that takes no lock would see the old one.
	cq.holdPeek()
	defer cq.updateSlowPath()
	err := cq.provider.Resize(uint32(depth))
	if errors.Is(err, provider.ErrBroken) {
		cq.breakLocked(err)
	}
	return explainQuota(explainMemlock(err, 0), "hca_object")
}

func (cq *CQ) ok() bool { return cq != nil && cq.obj.dev != nil }

func (cq *CQ) String() string { return fmt.Sprintf("CQ %d", orZero(cq).obj.id) }

// Close destroys the CQ and any completions in it, once its QPs have been closed, and wakes its waiters.
func (cq *CQ) Close() error { return orZero(cq).obj.close() }

func (cq *CQ) destroy(end teardown) error {
	cq.mu.Lock()
	err := cq.provider.Destroy()
	if end.survives(err) {
		cq.mu.Unlock()
		return err
	}
	cq.broken, cq.backlog, cq.released = end.cause, nil, true
	cq.updateSlowPath()
	cq.provider.Release()
	cq.mu.Unlock()
	_ = cq.channel.Close() // This waits for the waiter, which needs the lock. The fd holds no data.
	return err
}

// overran is called when the device reports an error on the CQ.
func (cq *CQ) overran() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.broken == nil {
		cq.sweepLocked()
		cq.breakLocked(fmt.Errorf("%w; its depth of %d must cover all that its QPs have outstanding, so make a deeper CQ, or leave its Depth zero",
			ErrOverrun, cq.provider.Depth()))
	}
}

func (cq *CQ) breakLocked(cause error) {
	cq.broken = cause
	cq.updateSlowPath()
	cq.channel.Interrupt()
}

// neverEmpty sends every poll to take the lock.
var neverEmpty = func() *provider.Peek {
	p := new(provider.Peek)
	p.Hold(true)
	return p
}()

// holdPeek sends polls to take the lock, even one that has loaded the provider's Peek already.
func (cq *CQ) holdPeek() {
	if peek := cq.peek.Swap(neverEmpty); peek != neverEmpty {
		peek.Hold(true)
	}
}

func (cq *CQ) updateSlowPath() {
	if cq.slowPath = len(cq.backlog) > 0 || cq.broken != nil; cq.slowPath {
		cq.holdPeek()
	} else {
		peek := cq.provider.Peek()
		peek.Hold(false)
		cq.peek.Store(peek)
	}
}

// attach lets the CQ find a QP from its completions.
func (cq *CQ) attach(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	old := cq.qps[qp.number]
	if old == qp {
		return
	}
	if old != nil { // The number has been reused before its last owner has finished closing.
		cq.detachLocked(old)
	}
	cq.qps[qp.number] = qp
	if qp.tag != 0 {
		cq.tagged++
	}
}

// detach undoes attach for a destroyed QP. Its completions move to the backlog while they can still be tagged.
func (cq *CQ) detach(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.qps[qp.number] == qp {
		cq.detachLocked(qp)
	}
}

func (cq *CQ) detachLocked(qp *QP) {
	cq.sweepLocked()
	delete(cq.qps, qp.number)
	cq.lastQP = nil
	if qp.tag != 0 {
		cq.tagged--
	}
}
