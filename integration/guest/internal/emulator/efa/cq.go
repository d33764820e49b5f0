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

	armed           bool
	sequence, fired int // of the newest arming, and of the one that last gave an event
}

func (a *adapter) createCQ(in, out []byte) (result status) {
	const wantsEvents = 1 << 5
	c := &cq{a: a, stride: 4 * uint32(in[5]&0x1f), depth: uint32(le.Uint16(in[6:])), base: le.Uint64(in[12:]), fired: -1}
	if c.depth == 0 || c.depth&(c.depth-1) != 0 {
		return badParameter
	}
	if in[4]&wantsEvents != 0 {
		c.events = a.eqs.get(uint32(le.Uint16(in[8:])))
	}
	c.number, result = a.cqs.add(c, maxCQs, out)
	le.PutUint16(out[10:], uint16(c.depth))
	le.PutUint32(out[12:], (maxQPs+c.number)*pageSize+doorbellCQ)
	out[16] = 1 // there is a doorbell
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

func (o outlet) complete(e *[32]byte) {
	count := &o.produced[o.ring]
	e[3] |= phase(*count, o.depth)
	at := (uint32(o.ring)*o.depth + *count%o.depth) * o.stride
	pci.Publish(o.a.At(o.base+uint64(at), int(o.stride)), e[:o.stride], 0)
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
	e := [16]byte{phase(q.produced, q.depth)}
	le.PutUint16(e[8:], uint16(c.number))
	pci.Publish(c.a.At(q.base+uint64(q.produced%q.depth)*16, 16), e[:], 0)
	q.produced++
	c.a.Interrupt(q.vector)
}
