package rsocket

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
)

// A destination is a listener that is being dialled. A burst of dials to it take turns, because each
// pins its buffers before it asks, and because the connection manager drops what overflows its queue
// and repeats it only after seconds.
type destination struct {
	addr rdmacm.Addr
	// A handshake holds a token in turns, or if it has given that up, in slow.
	turns, slow chan struct{}
	waitlist    *waitlist
	dials       int
}

// slowHandshake is how long a handshake may keep others waiting. One that takes longer has lost a
// packet, or its peer is busy or gone.
const slowHandshake = 500 * time.Millisecond

var destinations = struct {
	sync.Mutex
	byAddr map[rdmacm.Addr]*destination
}{byAddr: map[rdmacm.Addr]*destination{}}

func holdDestination(addr rdmacm.Addr) *destination {
	destinations.Lock()
	defer destinations.Unlock()
	d := destinations.byAddr[addr]
	if d == nil {
		d = &destination{addr: addr, turns: make(chan struct{}, defaultBacklog), slow: make(chan struct{}, maxSlow), waitlist: newWaitlist()}
		destinations.byAddr[addr] = d
	}
	d.dials++
	return d
}

func (d *destination) release() {
	destinations.Lock()
	defer destinations.Unlock()
	if d.dials--; d.dials == 0 {
		delete(destinations.byAddr, d.addr)
	}
}

// A turn is a dial's leave to make a handshake.
type turn struct {
	to    *destination
	timer *time.Timer

	mu sync.Mutex
	// held is the channel that has its token, or nil once it has ended.
	held chan struct{}
}

func (d *destination) awaitTurn(ctx context.Context) (*turn, error) {
	select {
	case d.turns <- struct{}{}:
		return &turn{to: d, held: d.turns}, nil
	case <-ctx.Done():
		return nil, d.waitlist.explain(fmt.Errorf("wait behind other dials to %s: %w", d.addr, ctx.Err()))
	}
}

// begin starts the clock of the handshake.
func (t *turn) begin() { t.timer = time.AfterFunc(slowHandshake, t.stepAside) }

// stepAside lets another dial start, unless that could take the memory that its own server needs.
func (t *turn) stepAside() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held == nil || starved.Load() > 0 {
		return
	}
	select {
	case t.to.slow <- struct{}{}:
		<-t.held
		t.held = t.to.slow
	default:
	}
}

func (t *turn) end() {
	stop(t.timer)
	t.mu.Lock()
	defer t.mu.Unlock()
	<-t.held
	t.held = nil
}
