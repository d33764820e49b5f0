package provider

import "math"

// Gate stands before a queue whose device frees a request's slot before its completion is polled. The
// queue's depth then does not bound what it puts in a CQ, so the gate has the CQ looked at from time to
// time. From one look to the next, the queue completes no more than its depth and GateSlack, besides
// the requests that the device has in hand. A zero Gate admits everything.
type Gate struct {
	credit int
	look   func()
}

// GateSlack is the fewest requests that a Gate admits between looks.
const GateSlack = 16

// Gated is a QP or an SRQ of a device with EarlyFree. A gate is nil if there is no such queue.
type Gated interface {
	Gates() (send, recv *Gate)
}

// Watch has posts call look. It excludes them.
func (g *Gate) Watch(look func()) { *g = Gate{look: look} }

// Admits reports whether n more requests may be posted. If not, call Renew.
func (g *Gate) Admits(n int) bool {
	g.credit -= n
	return g.credit >= 0
}

// Renew returns how many of n requests may be posted, which is no fewer than the queue has room for.
func (g *Gate) Renew(n, room int) int {
	if g.look == nil {
		g.credit = math.MaxInt
		return n
	}
	g.look()
	n = min(n, room+GateSlack)
	g.credit = room + GateSlack - n
	return n
}

// Gauged is a CQ of a device with EarlyFree.
type Gauged interface {
	// Exceeds reports whether it holds more than n completions, where n is less than its depth.
	Exceeds(n int) bool
}
