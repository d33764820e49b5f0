package efa

import "github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"

type eq struct {
	base            uint64
	depth, produced uint32
	vector          int
}

// cq is several rings, one after another. A work queue completes into one of them.
type cq struct {
	a             *adapter
	number        uint32
	base          uint64
	depth, stride uint32
	produced      [subCQs]uint32
	total         uint16
	users         uint16
	events        *eq
	withSource    bool // a completion names a sender that has no address handle

	armed           bool
	sequence, fired int // of the newest arming, and of the one that last gave an event
}

func (a *adapter) createCQ(in *createCQCommand, out *createCQAnswer) (result status) {
	c := &cq{a: a, stride: 4 * uint32(in.Cq_caps_2&cqEntryWords), depth: uint32(in.Cq_depth), base: in.Cq_ba.value(), fired: -1}
	if c.depth == 0 || c.depth&(c.depth-1) != 0 {
		return badParameter
	}
	c.withSource = in.Cq_caps_2&cqWantsSource != 0
	if in.Cq_caps_1&cqWantsEvents != 0 {
		c.events = a.eqs.get(uint32(in.Eqn))
	}
	c.number, result = a.cqs.add(c, maxCQs)
	*out = createCQAnswer{
		Cq_idx: uint16(c.number), Cq_actual_depth: in.Cq_depth,
		Db_offset: (maxQPs+c.number)*pageSize + doorbellCQ, Flags: cqHasDoorbell,
	}
	return result
}

// outlet is one ring of a CQ.
type outlet struct {
	*cq
	ring uint16
}

func (c *cq) nextOutlet() outlet {
	c.users++
	return outlet{c, c.users % subCQs}
}

func (o outlet) complete(e completion) {
	count := &o.produced[o.ring]
	e.Base.Common.Flags |= phase(*count, o.depth)
	entry := make([]byte, completionSize)
	*as[completion](entry) = e
	at := (uint32(o.ring)*o.depth + *count%o.depth) * o.stride
	pci.Publish(o.a.At(o.base+uint64(at), int(o.stride)), entry[:o.stride], 0)
	*count++
	if o.total++; o.armed {
		o.fire()
	}
}

// doorbell may ask for one event, which comes at once if entries are unread.
func (c *cq) doorbell(value uint32) {
	sequence := int(value >> 29 & 3)
	if value>>31 == 0 || sequence == c.fired {
		return
	}
	if c.events == nil {
		c.a.Complain("CQ %d was armed, but has no EQ", c.number)
		return
	}
	c.armed, c.sequence = true, sequence
	if uint16(value) != c.total {
		c.fire()
	}
}

func (c *cq) fire() {
	c.armed, c.fired = false, c.sequence
	q := c.events
	entry := make([]byte, eventSize)
	as[event](entry).Common = uint32(phase(q.produced, q.depth))
	as[completionEvent](as[event](entry).U[:]).Cqn = uint16(c.number)
	pci.Publish(c.a.At(q.base+uint64(q.produced%q.depth)*eventSize, eventSize), entry, 0)
	q.produced++
	c.a.Interrupt(q.vector)
}
