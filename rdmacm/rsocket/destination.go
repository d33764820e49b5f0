package rsocket

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
)

// A destination is a listener that is being dialled. It limits how many handshakes run at once, because
// each pins its buffers first, and because the connection manager drops the requests that overflow its
// queue and repeats them only after seconds.
type destination struct {
	addr rdmacm.Addr
	// A handshake holds a token in active, or after slowHandshake in slow.
	active, slow chan struct{}
	waitlist     *waitlist
	dials        int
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
		d = &destination{addr: addr, active: make(chan struct{}, defaultBacklog), slow: make(chan struct{}, maxSlow), waitlist: newWaitlist()}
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

// A handshakeSlot is a dial's permission to make a handshake.
type handshakeSlot struct {
	to    *destination
	timer *time.Timer

	mu sync.Mutex
	// held is the channel that has its token, or nil once it has ended.
	held chan struct{}
}

func (d *destination) awaitSlot(ctx context.Context) (*handshakeSlot, error) {
	select {
	case d.active <- struct{}{}:
		return &handshakeSlot{to: d, held: d.active}, nil
	case <-ctx.Done():
		return nil, d.waitlist.explain(fmt.Errorf("wait behind other dials to %s: %w", d.addr, ctx.Err()))
	}
}

// begin starts the clock of the handshake.
func (t *handshakeSlot) begin() { t.timer = time.AfterFunc(slowHandshake, t.markSlow) }

// markSlow lets another dial start, unless that could take memory that this dial's server, in this process, needs.
func (t *handshakeSlot) markSlow() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held == nil || waitlisted.Load() > 0 {
		return
	}
	select {
	case t.to.slow <- struct{}{}:
		<-t.held
		t.held = t.to.slow
	default:
	}
}

func (t *handshakeSlot) end() {
	stop(t.timer)
	t.mu.Lock()
	defer t.mu.Unlock()
	<-t.held
	t.held = nil
}
