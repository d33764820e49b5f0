//go:build linux

package walk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	goroutines = 4
	// hangTimeout is how long a call may take before it counts as hung.
	hangTimeout = 2 * time.Minute
)

type (
	device          = item[uverbs.Device]
	domain          = item[uverbs.PD]
	region          = item[uverbs.MR]
	window          = item[uverbs.MW]
	completionQueue = item[uverbs.CQ]
	queuePair       = item[uverbs.QP]
	sharedQueue     = item[uverbs.SRQ]
	addressHandle   = item[uverbs.AH]
	listener        = item[rdmacm.Listener]
	route           = item[rdmacm.Route]
	request         = item[rdmacm.Request]
	conn            = item[rdmacm.Conn]
	group           = item[rdmacm.Membership]
	socketListener  = item[rsocket.Listener]
	socket          = item[rsocket.Conn]
	madPort         = item[mad.Port]
	client          = item[mad.Client]
)

// facts is what the walk knows of an object. Each kind uses a few.
type facts struct {
	lifetime
	dev       *device
	pd        *domain
	transport uverbs.Transport
	// used is how many bytes of a region have been handed out, or how many requests a CQ has had.
	used atomic.Int64
	// tainted is set for a region that may have moved, a QP that may have failed, and a CQ that may be small.
	tainted atomic.Bool

	// These are a QP's. It is claimed by the first step that connects it.
	sendCQ, recvCQ           *completionQueue
	srq                      *sharedQueue
	peer                     atomic.Pointer[queuePair]
	claimed, ready, wasReset atomic.Bool
	// wrongPSN is set if its peer was given a wrong PSN, and so may take its requests for duplicates.
	wrongPSN atomic.Bool

	multicast bool
	stream    *stream
}

// world is all that one round's goroutines share.
type world struct {
	*walkConfig
	t      *testing.T
	counts *tally
	// round names the round, since a panic loses the test's log.
	round string
	// ctx ends with the round. It is for handshakes, which may have nobody to end them.
	ctx context.Context
	// waiters counts the blocked calls that must return when their object is closed.
	// watchers counts those that must return when a device is closed.
	waiters, watchers atomic.Int32
	reported          sync.Map
	// revoked has the keys that a request has been made to revoke.
	revoked sync.Map
	// smallCQs is set in the rounds whose CQs may overrun. On Soft-RoCE those have no WriteImm: if its
	// completion does not fit, the QP keeps hold of the region, and closing that stalls and makes the kernel warn.
	smallCQs bool
	requestTable

	devs            pool[uverbs.Device]
	pds             pool[uverbs.PD]
	mrs             pool[uverbs.MR]
	mws             pool[uverbs.MW]
	cqs             pool[uverbs.CQ]
	qps             pool[uverbs.QP]
	srqs            pool[uverbs.SRQ]
	ahs             pool[uverbs.AH]
	listeners       pool[rdmacm.Listener]
	routes          pool[rdmacm.Route]
	requests        pool[rdmacm.Request]
	conns           pool[rdmacm.Conn]
	groups          pool[rdmacm.Membership]
	socketListeners pool[rsocket.Listener]
	sockets         pool[rsocket.Conn]
	madPorts        pool[mad.Port]
	clients         pool[mad.Client]
}

var digits = regexp.MustCompile(`(0x)?[0-9a-f]*\d[0-9a-f]*`)

// fail reports a fault, unless it has reported one that differs only in its numbers.
func (w *world) fail(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if _, again := w.reported.LoadOrStore(digits.ReplaceAllString(text, ""), true); !again {
		w.t.Error(text)
	}
}

// runRound starts with no objects, walks, closes every object, and checks for leaks.
func runRound(t *testing.T, cfg *walkConfig, counts *tally, round string, seed uint64, favoured []string) {
	before := rdmatest.Held(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	w := &world{walkConfig: cfg, t: t, counts: counts, round: round, ctx: ctx, smallCQs: cfg.real && !onEFA && seed%2 == 0}
	var usual, wanted []step
	for _, s := range cfg.steps {
		usual = append(usual, slices.Repeat([]step{s}, s.weight)...)
		if slices.ContainsFunc(favoured, s.makes) {
			wanted = append(wanted, s)
		}
	}
	length := cfg.length
	if wanted != nil {
		length = min(length, minOutcomes*len(wanted)+12)
	}
	var walkers sync.WaitGroup
	for i := range uint64(goroutines) {
		walkers.Go(func() {
			random := rand.New(rand.NewPCG(seed, i))
			for range length {
				next, steps := &walker{world: w, Rand: random}, usual
				next.misuseRate = oneOf(next, 0, 0, 0, 0, 12, 5, 2)
				if wanted != nil && !next.chance(8) {
					steps, next.misuseRate = wanted, oneOf(next, 0, 2)
				}
				next.take(oneOf(next, steps...).do)
			}
		})
	}
	w.within("a step", walkers.Wait)
	last := &walker{world: w, Rand: rand.New(rand.NewPCG(seed, goroutines))}
	var drained []*queuePair
	w.within("Drain", func() { drained = last.drainAll() })
	w.within("Close, or a call that Close should have ended,", func() { last.closeAll(cancel) })
	w.audit(drained)
	w.auditStreams()
	if !t.Failed() {
		before.WantRestored(t)
	}
}

// within ends the process if f hangs, because what hangs would go on using the test.
func (w *world) within(what string, f func()) {
	timer := time.AfterFunc(hangTimeout, func() {
		report := what + " hangs in " + w.round + "\n" + rdmatest.Stacks()
		if w.real { // A driver that is stuck often says why.
			log, err := exec.Command("dmesg", "--since", "-5min").CombinedOutput()
			report += fmt.Sprintf("\ndmesg (error: %v):\n%s", err, log)
		}
		panic(report)
	})
	defer timer.Stop()
	f()
}

// closeAll closes the objects one by one, or leaves that to their devices.
func (w *walker) closeAll(endHandshakes func()) {
	if w.chance(2) {
		closeEach(w, &w.devs, (*uverbs.Device).Close)
	}
	for waiting := true; waiting; time.Sleep(time.Millisecond) {
		waiting = w.waiters.Load() > 0 // One that ends may add an object.
		closeEach(w, &w.socketListeners, (*rsocket.Listener).Close)
		closeEach(w, &w.sockets, closeSocket)
		closeEach(w, &w.clients, (*mad.Client).Close)
		closeEach(w, &w.madPorts, (*mad.Port).Close)
		closeEach(w, &w.listeners, (*rdmacm.Listener).Close)
		closeEach(w, &w.requests, func(r *rdmacm.Request) error { return r.Reject(nil) })
		closeEach(w, &w.routes, (*rdmacm.Route).Close)
		closeEach(w, &w.mws, (*uverbs.MW).Close)
		closeEach(w, &w.qps, (*uverbs.QP).Close)
		closeEach(w, &w.conns, (*rdmacm.Conn).Close)
		closeEach(w, &w.groups, (*rdmacm.Membership).Close)
		closeEach(w, &w.ahs, (*uverbs.AH).Close)
		closeEach(w, &w.srqs, (*uverbs.SRQ).Close)
		closeEach(w, &w.mrs, (*uverbs.MR).Close)
		closeEach(w, &w.cqs, (*uverbs.CQ).Close)
		closeEach(w, &w.pds, (*uverbs.PD).Close)
		endHandshakes()
	}
	closeEach(w, &w.devs, (*uverbs.Device).Close)
	for w.watchers.Load() > 0 {
		time.Sleep(time.Millisecond)
	}
}

// closeSocket allows for a peer that was never accepted. Its listener's Close has reset it, and what
// was written to it since is truly lost.
func closeSocket(c *rsocket.Conn) error {
	if err := c.Close(); !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), "may be lost") {
		return err
	}
	return nil
}

func closeEach[T any](w *walker, p *pool[T], closeIt func(*T) error) {
	for _, it := range p.all() {
		if it.closed.Load() {
			continue
		}
		// A call that is still under way may have closed it, or used it up.
		if err := closeIt(it.v); err != nil && !errors.Is(err, net.ErrClosed) && !errors.Is(err, uverbs.ErrClosed) {
			w.fail("closing a %T at the end: %v", it.v, err)
		}
		it.closed.Store(true)
	}
}
