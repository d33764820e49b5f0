package link

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// A scenario is two jobs, what the link does to them, and how each must end.
type scenario struct {
	group, name string
	jobs        [2]job
	fault       fault
	want        [2]verdict
	// serverNode is 0 to leave it to chance.
	serverNode int
	// random is set if the fault may happen to spare every packet.
	random bool
	// cold makes the client forget the server's hardware address first.
	cold bool
	// interrupt has the client interrupted once there is traffic.
	interrupt bool
	// paced is set if our command lingers for a fixed time, in which a C program must send again.
	paced bool
	// then runs on the same subnet afterwards, with the fault gone.
	then *scenario
}

func (s scenario) with(name string, f fault) scenario {
	s.name, s.fault = s.name+", "+name, f
	return s
}

func (s scenario) wanting(ofServer, ofClient verdict) scenario {
	s.want = [2]verdict{ofServer, ofClient}
	return s
}

// A verdict says how a job must end. The zero value demands success.
type verdict struct {
	// steps must all fail, with an error that matches one of causes or says words. Others may fail only likewise.
	steps  []string
	causes []error
	words  string
	// own gives some steps a cause of their own, which alone will do for them.
	own map[string]error
	// unaware is for a side that cannot know of the fault. It is cancelled once the other has ended.
	unaware bool
}

var (
	succeeds = verdict{}
	// A side that is unaware ends by its cancellation, unless its own time limit passes first.
	unaware = verdict{
		unaware: true, causes: []error{context.Canceled, net.ErrClosed, syscall.ETIMEDOUT},
		words: `^exit status 130: \w+: stopped by signal: interrupt\n$`,
	}
)

func fails(cause error, steps ...string) verdict {
	return verdict{steps: steps, causes: []error{cause}}
}

// exits is for a command that fails by itself, with a message that matches a pattern.
func exits(words string) verdict {
	return verdict{steps: []string{"run"}, words: `(?s)^exit status 1: .*(` + words + `)`}
}

func (v verdict) allows(f failure) bool {
	matches := func(cause error) bool { return slices.Contains(f.Is, cause.Error()) }
	if cause, ok := v.own[f.Step]; ok {
		return matches(cause)
	}
	return slices.ContainsFunc(v.causes, matches) || v.words != "" && regexp.MustCompile(v.words).MatchString(f.Text)
}

func (v verdict) check(t *testing.T, who string, o outcome) {
	t.Helper()
	missing := slices.Clone(v.steps)
	for _, f := range o.Failures {
		missing = slices.DeleteFunc(missing, func(step string) bool { return step == f.Step })
		if !v.allows(f) || strings.Contains(f.Text, "WRONG") {
			t.Errorf("%s: %s: %s", who, f.Step, f.Text)
		} else {
			lines := strings.Split(strings.TrimSpace(f.Text), "\n")
			t.Logf("%s: %s: %s", who, f.Step, lines[len(lines)-1])
		}
	}
	if len(missing) > 0 {
		t.Errorf("%s: %v did not fail; the output was:\n%s", who, missing, o.Output)
	}
}

// A tally counts what has been run, for the soak's report.
type tally struct {
	mu                              sync.Mutex
	scenarios                       map[string]int // by group
	packets, lost, doubled, delayed int
}

func (n *tally) add(f fate) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.packets++
	switch {
	case f.lost:
		n.lost++
	case f.doubled:
		n.doubled++
	case f.delay > 0, f.detour > 0:
		n.delayed++
	}
}

func (n *tally) log(t *testing.T) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, group := range slices.Sorted(maps.Keys(n.scenarios)) {
		t.Logf("count: %d %s", n.scenarios[group], strings.TrimSpace(group+" scenarios"))
	}
	t.Logf("count: %d packets (%d lost, %d doubled, %d delayed or reordered)", n.packets, n.lost, n.doubled, n.delayed)
}

// A trial is a scenario under way.
type trial struct {
	scenario
	calls [2]*call
	// faultHit is closed at the first packet that the fault touches, and flowing once there is traffic.
	faultHit, flowing chan struct{}

	mu sync.Mutex
	// trace holds the latest packets.
	trace []string
	// lost is the first packet that was lost, at lostAt. retransmitted is set once a repeat of it has got through.
	lost          *packet
	lostAt        time.Time
	retransmitted bool
}

const traced = 200

func (p *trial) record(packet *packet, f fate) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if f.lost && p.lost == nil {
		p.lost, p.lostAt = packet, time.Now()
	} else if l := p.lost; !f.lost && l != nil && l.from == packet.from && l.kind == packet.kind && l.psn == packet.psn {
		p.retransmitted = true
	}
	line := fmt.Sprintf("%s %s: %s, opcode %#02x, PSN %d, %d bytes", time.Now().Format("04:05.000"), packet.from, packet.kind, packet.opcode, packet.psn, len(packet.body))
	if packet.opcode == opAck {
		line += fmt.Sprintf(", syndrome %#02x", packet.body[0])
	}
	if f != (fate{}) {
		line += fmt.Sprintf(" (lost %t, doubled %t, late by %v)", f.lost, f.doubled, f.delay+f.detour)
	}
	p.trace = append(p.trace[max(0, len(p.trace)+1-traced):], line)
}

// begin starts a scenario's jobs. It returns nil if the server does not start.
func (r *rig) begin(t *testing.T, s scenario, l *subnet, rng *rand.Rand, n *tally) *trial {
	t.Helper()
	if s.serverNode == 0 {
		s.serverNode = 1 + rng.IntN(2)
	}
	p := &trial{scenario: s, faultHit: make(chan struct{}), flowing: make(chan struct{})}
	r.mu.Lock()
	r.port = max(20000, (r.port+1)%30000) // below the kernel's own choices
	port := r.port
	r.mu.Unlock()
	n.mu.Lock()
	n.scenarios[s.group]++
	n.mu.Unlock()

	nodes, seed := [2]int{s.serverNode, 3 - s.serverNode}, rng.Uint64()
	if s.cold {
		for _, m := range r.machines {
			m.do(t, job{Command: fmt.Sprintf("ip neighbour flush to %s/30", subnetAddr(l.number, 0))})
		}
	}
	judge := func(*packet) fate { return fate{} }
	if s.fault != nil {
		judge = s.fault(rng)
	}
	flows, strike, flow := inTraffic(rng), sync.OnceFunc(func() { close(p.faultHit) }), sync.OnceFunc(func() { close(p.flowing) })
	stray := strays()
	l.set(s.serverNode, func(packet *packet) fate {
		if stray(packet) {
			return fate{}
		}
		f := judge(packet)
		p.record(packet, f)
		if n.add(f); f != (fate{}) {
			strike()
		}
		if flows(packet) {
			flow()
		}
		return f
	})
	for i, j := range s.jobs {
		j.Server, j.Local, j.Peer, j.Port, j.Seed = side(i) == server, subnetAddr(l.number, nodes[i]), subnetAddr(l.number, nodes[1-i]), port, seed
		p.calls[i] = r.machines[nodes[i]-1].start(j)
		if j.Server && !p.calls[i].await(t, p.calls[i].ready) {
			return nil
		}
	}
	for i, c := range p.calls {
		go func() {
			for {
				select {
				case word := <-c.words:
					p.calls[1-i].order(order{Word: word})
				case <-p.calls[1-i].ended:
					return
				case <-c.machine.gone:
					return
				}
			}
		}()
	}
	if s.interrupt && p.calls[client].await(t, p.flowing) {
		p.calls[client].order(order{Cancel: true})
	}
	return p
}

// retriesOfC is how long a C program takes over all its transmissions of a request, on an idle machine.
const retriesOfC = 8 * 67 * time.Millisecond

// outpaced reports whether a paced trial has shown nothing, because the machine was too busy for the C
// program to send again in time, and if so ends it. Our command must have stayed long enough: load
// only adds to that.
func (p *trial) outpaced(t *testing.T) bool {
	t.Helper()
	ours, theirs := p.calls[server], p.calls[client]
	if strings.HasPrefix(p.jobs[server].Command, "ibv_") {
		ours, theirs = theirs, ours
	}
	if !ours.await(t, nil) || len(ours.outcome.Failures) > 0 {
		return false
	}
	p.mu.Lock()
	stranded, stayed := p.lost != nil && !p.retransmitted, time.Since(p.lostAt)
	p.mu.Unlock()
	if !stranded {
		return false
	}
	if stayed < retriesOfC {
		t.Errorf("our command left its peer after %v", stayed)
		return false
	}
	t.Logf("the peer's last request was still unanswered after %v", stayed)
	theirs.order(order{Cancel: true})
	return theirs.await(t, nil)
}

func (p *trial) clientEndsFirst(t *testing.T) bool {
	select {
	case <-p.calls[client].ended:
		return true
	case <-p.calls[server].ended:
	case <-p.calls[server].machine.gone:
	case <-time.After(hangTimeout):
		t.Errorf("both sides hung for %v", hangTimeout)
	}
	return false
}

// finish judges the sides that are named.
func (p *trial) finish(t *testing.T, sides ...side) {
	t.Helper()
	if len(sides) == 2 { // If one side fails, the other may wait for it in vain.
		if p.want[server].unaware || !p.want[client].unaware && p.clientEndsFirst(t) {
			slices.Reverse(sides)
		}
	}
	for _, s := range sides {
		c := p.calls[s]
		if p.want[s].unaware || t.Failed() {
			c.order(order{Cancel: true})
		}
		if c.await(t, nil) {
			p.want[s].check(t, fmt.Sprintf("the %s, on %s", s, c.machine.name), c.outcome)
		}
	}
	select {
	case <-p.faultHit:
	default:
		if p.fault != nil && !p.random {
			t.Error("the fault never struck")
		}
	}
	if t.Failed() {
		p.mu.Lock()
		defer p.mu.Unlock()
		t.Logf("the last packets:\n%s", strings.Join(p.trace, "\n"))
	}
}

// maxBusy is how many scenarios may keep the guests busy at once. One that waits for a time limit does not.
const maxBusy = 5

// runAll runs scenarios side by side.
func (r *rig) runAll(t *testing.T, rng *rand.Rand, n *tally, scenarios []scenario) {
	t.Helper()
	var plays sync.WaitGroup
	busy := make(chan struct{}, maxBusy)
	for _, s := range scenarios {
		rng := rand.New(rand.NewPCG(rng.Uint64(), 0))
		busy <- struct{}{}
		calm := sync.OnceFunc(func() { <-busy })
		plays.Go(func() {
			defer calm()
			t.Run(strings.TrimPrefix(s.group+": "+s.name, ": "), func(t *testing.T) {
				l := <-r.free
				defer func() { l.set(0, nil); r.free <- l }()
				for s := &s; s != nil && !t.Failed(); s = s.then {
					p := r.begin(t, *s, l, rng, n)
					for again := 5; p != nil && s.paced && p.outpaced(t); again-- {
						if again == 0 {
							t.Fatal("the peer was stranded every time")
						}
						p = r.begin(t, *s, l, rng, n)
					}
					if p == nil {
						return
					}
					if s.fault != nil {
						go func() {
							select {
							case <-p.faultHit:
								if s.random { // Its traffic goes on, but in the end it mostly waits to send again.
									time.Sleep(time.Second)
								}
								calm()
							case <-t.Context().Done():
							}
						}()
					}
					p.finish(t, server, client)
				}
			})
		})
	}
	plays.Wait()
}
