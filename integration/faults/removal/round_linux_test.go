package removal

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

// A round is one fault, and the calls that it meets.
type round struct {
	fabric
	t     *testing.T
	fault fault
	peer  *peer
	// ctx ends when the calls that the fault spares have been seen to go on.
	ctx    context.Context
	cancel context.CancelFunc
	struck atomic.Bool
	// waitsForSlow makes a round wait for the slow verdicts too.
	waitsForSlow bool

	calls   []*call
	running sync.WaitGroup
	closers []func()
	tally   *tally
}

type tally struct {
	failures atomic.Int64
	revived  int
}

type call struct {
	name string
	verdict
	ended chan struct{}
}

// eachFault runs rounds of each fault. test must call injectFault. Each round ends by proving that the same
// process can move data again, and has leaked nothing.
func eachFault(t *testing.T, faults []fault, soak time.Duration, test func(*round, *rand.Rand)) {
	newFabric(t).each(t, faults, func(t *testing.T, f fabric, what fault) {
		var sum tally
		for _, random := range rdmatest.Rounds(t, 1, soak/time.Duration(len(faults))) {
			(&round{fabric: f, t: t, fault: what, tally: &sum}).run(func(r *round) { test(r, random) })
		}
		t.Logf("count: %d calls failed with the true cause", sum.failures.Load())
		if _, ok := f.stripped(what); ok {
			t.Logf("count: %d devices whose management QP the kernel failed", sum.revived)
		}
	})
}

func (r *round) run(test func(*round)) {
	before := rdmatest.Held(r.t)
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.peer = startPeer(r.t, r.fabric)
	defer func() {
		if r.t.Failed() {
			r.peer.kill()
			r.release()
			r.undo(r.t, r.fault)
		}
	}()
	test(r)
	r.judge()
	// A peer that has lost its address could refuse a lookup from it at any time; see revive. And an adapter
	// that comes back uses its QP numbers again, which a peer that still has their connections refuses as stale.
	replace := r.fault == peerKilled || r.fault == peerAddressRemoved || !softRoCE && (r.fault == fatalError || r.fault == deviceDeleted)
	if replace {
		r.peer.kill()
	}
	r.undo(r.t, r.fault)
	if replace {
		r.peer = startPeer(r.t, r.fabric)
	}
	r.prove()
	r.peer.kill()
	before.WantRestored(r.t)
}

// closing has something closed once the calls that should end have done so, which must not wait for it.
func (r *round) closing(f func()) { r.closers = append(r.closers, f) }

func (r *round) release() {
	r.cancel()
	closers, done := r.closers, make(chan struct{})
	r.closers = nil
	go func() {
		for _, f := range closers {
			f()
		}
		r.running.Wait()
		close(done)
	}()
	await(r.t, "closing", done)
}

// start runs a call that lasts until something goes wrong.
func (r *round) start(name string, k kind, f func() error) {
	c := &call{name, r.fault.verdict(k), make(chan struct{})}
	r.calls = append(r.calls, c)
	r.running.Go(func() {
		defer close(c.ended)
		if err := f(); err != nil {
			r.checkCause(name, k, err)
		} else if !c.succeeds || !r.struck.Load() {
			r.t.Errorf("%s returned no error", name)
		}
	})
}

// checkCause checks that a call had the right to fail, and has named the cause.
func (r *round) checkCause(name string, k kind, err error) {
	switch {
	case err == nil:
	case r.ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, net.ErrClosed) || errors.Is(err, uverbs.ErrClosed)):
	case !r.struck.Load():
		r.t.Errorf("%s failed before the fault: %v", name, err)
	case !r.fault.verdict(k).allows(err):
		r.t.Errorf("%s does not name the cause: %v", name, err)
	default:
		r.tally.failures.Add(1)
		if !rdmatest.Soaking() {
			r.t.Logf("%s: %v", name, err)
		}
	}
}

func (r *round) injectFault() {
	r.struck.Store(true)
	if r.fault == peerKilled {
		r.peer.kill()
	}
	r.inject(r.t, r.fault, r.peer.thaw)
}

// judge waits for every call that the fault must end, and sees that the rest go on.
func (r *round) judge() {
	limit := hangTimeout
	if r.waitsForSlow {
		limit = 3 * time.Minute
	}
	overdue, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	for _, c := range r.calls {
		if len(c.causes) == 0 && !c.succeeds || c.possible || c.slow && !r.waitsForSlow {
			continue
		}
		select {
		case <-c.ended:
		case <-overdue.Done():
			select {
			case <-c.ended:
			default:
				r.t.Errorf("%s hangs", c.name)
			}
		}
	}
	r.cancel()
	if r.fault != peerKilled {
		defer func() {
			r.peer.thaw()
			r.peer.order("calm")
		}()
	}
	r.release()
}

// wantQuiet fails if the process keeps using the processor. A loaded host inflates one measure, but not all.
func (r *round) wantQuiet(when string) {
	r.t.Helper()
	used := func() time.Duration {
		var u syscall.Rusage
		Check(r.t, syscall.Getrusage(syscall.RUSAGE_SELF, &u))
		return time.Duration(u.Utime.Nano() + u.Stime.Nano())
	}
	eventually(r.t, "the process is idle "+when, func() bool {
		const window = 100 * time.Millisecond
		before := used()
		time.Sleep(window)
		return used()-before < window/10
	})
}

// prove moves checked data in both roles, through connections and through streams.
func (r *round) prove() {
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	defer cancel()
	l := r.keep(r.peer.connectByHand(r.fabric), nil)
	Check(r.t, l.transfer(ctx))
	if end, ok := r.stripped(r.fault); ok && r.revive(r.t, end) {
		r.tally.revived++
	}
	r.peer.order("listen")
	Check(r.t, visit(ctx, r.near.Addr, r.far.Addr))
	Check(r.t, visitStream(ctx, r.near.Addr, r.far.Addr))
	conns, streams := r.listen()
	defer r.release()
	// What the peer began before the fault may still arrive, and fail.
	ignore := func(error) {}
	r.running.Go(func() { _ = r.serveConns(ctx, conns, ignore) })
	r.running.Go(func() { _ = r.serveStreams(ctx, streams, ignore) })
	r.peer.order("visit")
	cancel()
}

func (r *round) listen() (*rdmacm.Listener, *rsocket.Listener) {
	conns, err := rdmacm.ListenAddr(at(r.near.Addr, connPort), nil)
	Check(r.t, err)
	r.closing(func() { conns.Close() })
	streams, err := listenForStreams(r.near.Addr)
	Check(r.t, err)
	r.closing(func() { streams.Close() })
	return conns, streams
}

// serveConns reports how each of its connections fails, and returns its listener's error.
func (r *round) serveConns(ctx context.Context, ln *rdmacm.Listener, report func(error)) error {
	for {
		request, err := ln.Next(ctx)
		if err != nil {
			return err
		}
		r.running.Go(func() {
			l, err := accept(ctx, request)
			if err == nil {
				defer l.close()
				if err = l.ended(ctx); errors.Is(err, rdmacm.ErrDisconnected) {
					err = nil
				}
			}
			report(err)
		})
	}
}

func (r *round) serveStreams(ctx context.Context, ln *rsocket.Listener, report func(error)) error {
	for {
		c, err := ln.AcceptConn()
		if err != nil {
			return err
		}
		r.running.Go(func() {
			defer context.AfterFunc(ctx, func() { c.Close() })()
			report(echo(c))
		})
	}
}
