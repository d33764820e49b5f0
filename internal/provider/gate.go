package provider

import "math"

// Gate keeps a queue from overrunning its CQ, on a device that frees a request's slot before its
// completion is polled. The queue's depth does not then bound what it puts in the CQ, so posts call
// MakeRoom from time to time. Between two calls, the queue completes no more than its depth,
// GateSlack, and the requests that the device has taken from the queue and not yet completed.
type Gate struct {
	// MakeRoom empties the CQ if it is nearly full. If it is nil, the gate admits everything.
	MakeRoom func()
	credit   int
}

// GateSlack is the fewest requests that a Gate admits between two calls of MakeRoom.
const GateSlack = 16

// Admits reports whether n more requests may be posted. If not, call Renew.
func (g *Gate) Admits(n int) bool {
	g.credit -= n
	return g.credit >= 0
}

// Renew returns how many of n requests may be posted, which is no fewer than the queue has room for.
func (g *Gate) Renew(n, room int) int {
	if g.MakeRoom == nil {
		g.credit = math.MaxInt
		return n
	}
	g.MakeRoom()
	n = min(n, room+GateSlack)
	g.credit = room + GateSlack - n
	return n
}

// Gauge is a CQ whose queues have Gates.
type Gauge interface {
	// Exceeds reports whether the CQ holds more than n completions, where n is less than its depth.
	Exceeds(n int) bool
}
