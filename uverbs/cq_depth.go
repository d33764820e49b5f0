package uverbs

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
)

// A CQ whose depth was left to the library never overruns. This file keeps it as deep as all the
// queues that complete into it. That is enough where only a poll frees a request's slot. If the device
// frees it sooner, the provider's posts call makeRoom, which empties the ring in time.

// reservations is what a CQ must have room for. It is guarded by the CQ's lock.
type reservations struct {
	// of has an entry for each QP and SRQ. It is nil if the CQ's depth was chosen, and is never replaced.
	of    map[*object]int
	total int
	// makeRoom is the CQ's method of that name, or nil if its queues need no provider.Gate.
	makeRoom func()
}

// reserve makes room in the QP's CQs for queues of this size, in place of any that it had.
func (qp *QP) reserve(size abi.QPCap) error {
	c, d := &qp.granted, qp.obj.dev
	sends, recvs := count(size.MaxSendWR), count(size.MaxRecvWR)
	if c.SRQ != nil {
		recvs = 0
	}
	if extra := d.caps.ExtraCompletions; extra != nil {
		extraSends, extraRecvs := extra(max(min(c.InitiatorDepth, d.attr.MaxInitiatorDepth), 0))
		sends, recvs = sends+extraSends, recvs+extraRecvs
	}
	if c.SendCQ == c.RecvCQ {
		return c.SendCQ.reserve(&qp.obj, sends+recvs)
	}
	return cmp.Or(c.SendCQ.reserve(&qp.obj, sends), c.RecvCQ.reserve(&qp.obj, recvs))
}

// unreserve follows reserve and SRQ.reserveFor, even if they failed, once the QP has nothing in a ring.
func (qp *QP) unreserve() {
	c := &qp.granted
	c.SendCQ.unreserve(&qp.obj)
	c.RecvCQ.unreserve(&qp.obj)
	if c.SRQ != nil {
		c.SRQ.unreserveFor(qp)
	}
}

// reserveFor makes room for the whole SRQ in a QP's CQ, once for all the QPs that share the two.
func (srq *SRQ) reserveFor(qp *QP) error {
	cq := qp.granted.RecvCQ
	if cq.reserved.of == nil {
		return nil
	}
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if srq.qpsByCQ[cq] == nil {
		if err := cq.reserve(&srq.obj, srq.config.Depth+provider.GateSlack); err != nil {
			return err
		}
		srq.qpsByCQ[cq] = map[*QP]bool{}
	}
	srq.qpsByCQ[cq][qp] = true
	return nil
}

func (srq *SRQ) unreserveFor(qp *QP) {
	cq := qp.granted.RecvCQ
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if delete(srq.qpsByCQ[cq], qp); len(srq.qpsByCQ[cq]) == 0 {
		delete(srq.qpsByCQ, cq)
		cq.unreserve(&srq.obj)
	}
}

// makeRoom is called by a post, which holds srq.mu.
func (srq *SRQ) makeRoom() {
	for cq := range srq.qpsByCQ {
		cq.makeRoom()
	}
}

// reserve makes room for n completions of a QP or an SRQ, in place of any that it had.
func (cq *CQ) reserve(user *object, n int) error {
	r := &cq.reserved
	if r.of == nil {
		return nil
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	total := r.total - r.of[user] + n
	if err := cq.deepen(total); err != nil {
		return fmt.Errorf("make room in %s for its completions: %w", cq, err)
	}
	r.of[user], r.total = n, total
	cq.makeRoomLocked()
	return nil
}

func (cq *CQ) unreserve(user *object) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.reserved.total -= cq.reserved.of[user]
	delete(cq.reserved.of, user)
}

// depthFor returns the least depth that serves this much reserved, and the depth to ask for.
func (d *Device) depthFor(reserved int) (least, best int) {
	least = reserved + provider.PollBatch
	switch {
	case d.caps.FixedCQDepth > 0: // Later QPs must fit too.
		best = 4 * least
	case d.caps.ExtraCompletions != nil: // With room to spare, a program that polls in time never has its ring swept.
		best = 2 * least
	default:
		best = least
	}
	return least, min(best, d.attr.MaxCQDepth)
}

// deepen makes the CQ deep enough for this much reserved.
func (cq *CQ) deepen(reserved int) error {
	const advice = "give the QP another CQ or shorter queues, or choose CQConfig.Depth"
	d, depth := cq.obj.dev, cq.provider.Depth()
	least, best := d.depthFor(reserved)
	var err error
	switch {
	case best <= depth:
	case least > best:
	case d.caps.FixedCQDepth == 0:
		err = cq.resizeLocked(best)
	case len(cq.reserved.of) == 0:
		err = cq.replace(best)
	}
	switch depth = cq.provider.Depth(); {
	case cq.broken != nil:
		return cq.broken
	case least <= depth:
		return nil
	case least > best:
		return fmt.Errorf("%w; %s", &LimitError{"the depth that its QPs would need", least, d.attr.MaxCQDepth}, advice)
	case err == nil || errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("%w, and this device cannot deepen a CQ that is in use; %s",
			&LimitError{"the depth that its QPs would need", least, depth}, advice)
	}
	return err
}

// replace gives a CQ that has no QPs another in the kernel, on the same channel.
func (cq *CQ) replace(depth int) error {
	spec := cq.spec
	spec.Depth = uint32(depth)
	deeper, err := cq.obj.dev.provider.NewCQ(spec)
	if err != nil {
		return explainMemlock(err, 0)
	}
	if err := cq.provider.Destroy(); err != nil {
		return provider.Abandon(deeper, err)
	}
	cq.holdPeek()
	cq.provider.Release()
	cq.provider, cq.armed = deeper, false
	cq.updateSlowPath()
	cq.channel.Interrupt() // A waiter must arm the new one.
	return nil
}

// makeRoom empties the ring into the backlog, unless all that is reserved would fit behind what it holds.
func (cq *CQ) makeRoom() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.makeRoomLocked()
}

func (cq *CQ) makeRoomLocked() {
	if p, ok := cq.provider.(provider.Gauge); ok && cq.broken == nil && p.Exceeds(cq.provider.Depth()-cq.reserved.total) {
		cq.sweepLocked()
	}
}
