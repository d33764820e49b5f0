package link

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// recovery shows that the devices and the agents' state have survived. The first needs no connection manager.
func recovery() []scenario {
	return []scenario{
		verbs(fetches, verbsJob{Requests: 20, Size: 3000}),
		verbs(pushes, verbsJob{Managed: true, Requests: 20, Size: 3000}),
		socket(allGo, 20_000, longTimeouts),
	}
}

// endlessTraffic is traffic that never ends, and how each side must fail when it hears no more of the other.
func endlessTraffic() []scenario {
	both := func(s scenario, v verdict) scenario { return s.wanting(v, v) }
	exhausted := fails(work.RetriesExceeded, "traffic")
	return []scenario{
		both(verbs(fetches, verbsJob{Requests: endless, Size: 3000}), exhausted),
		both(verbs(pushes, verbsJob{Managed: true, Requests: endless, Size: 3000, ACKTimeout: 500 * time.Millisecond}), exhausted),
		both(socket(allGo, endless, shortTimeouts), fails(syscall.ETIMEDOUT, "read", "write")),
		both(pingpong(allGo, "", endless, 2000, shortWait), exits("no progress for 8s")),
		both(rping(allGo, 0, 2000, shortWait), exits("did not answer within 8s")),
		both(perf("write-bw -s 2000 -t 4", endless, shortWait), exits("no progress for 8s")),
	}
}

// silences has the link fall silent, which to each side is as if the other's machine had vanished.
func silences() (all []scenario) {
	for _, s := range append(endlessTraffic(),
		pingpong(allGo, "-R", endless, 2000, shortWait).wanting(exits("no progress for 8s"), exits("no progress for 8s")),
	) {
		all = append(all, s.with("gone in traffic", silence(inTraffic, forGood)))
	}
	gone := func(s scenario, name string, when trigger, ofServer, ofClient verdict) {
		all = append(all, s.with("gone at "+name, silence(when, forGood)).wanting(ofServer, ofClient))
	}
	managed := func(hurry string) scenario {
		return verbs(pushes, verbsJob{Managed: true, Requests: 5, Size: 100, Hurry: hurry})
	}
	late := func(step string) verdict { return fails(context.DeadlineExceeded, step) }
	gone(managed(""), "ARP", at(arp), unaware, fails(syscall.ETIMEDOUT, "resolve"))
	all[len(all)-1].cold = true
	gone(managed("connect"), "REQ", at(cmREQ), unaware, late("connect"))
	gone(managed("accept"), "REP", at(cmREP), late("accept"), unaware)
	gone(managed("disconnect"), "DREQ", at(cmDREQ), unaware, late("disconnect"))

	hasty, deaf := shortTimeouts, shortTimeouts
	hasty.HandshakeTimeout, deaf.KeepAlive = shortWait, uverbs.None
	gone(socket(allGo, 100, hasty), "REP", at(cmREP), unaware, late("open"))
	gone(sockets("idle", socketJob{Config: shortTimeouts, Mute: true}, socketJob{Config: shortTimeouts, Mute: true}), "its first message", at(request),
		fails(syscall.ETIMEDOUT, "read"), fails(syscall.ETIMEDOUT, "read"))
	gone(sockets("closing", socketJob{Config: deaf, Mute: true}, socketJob{Config: deaf, Write: 1000, Abrupt: true}), "its data", at(request),
		unaware, fails(syscall.ETIMEDOUT, "close"))

	noAnswer := exits("did not answer within 8s")
	gone(rping(allGo, 1, 100, shortWait), "REP", at(cmREP), noAnswer, noAnswer)
	gone(pingpong(allGo, "-R", 1, 100, shortWait), "REP", at(cmREP), noAnswer, noAnswer)
	gone(perf("send-bw -R", 1, shortWait), "REP", at(cmREP), exits("no progress for 8s"), exits("no progress for 8s"))
	gone(pingpong(allGo, "", 1, 100, shortWait), "SYN", at(tcp), unaware, exits("i/o timeout"))
	gone(pingpong(allGo, "", 1, 100, shortWait), "its address", atText("0000:"), exits("sent 0 of the 52 bytes"), exits("sent 0 of the 52 bytes"))
	// The link comes back, too late for those, and the same addresses serve again.
	for i := range all {
		if all[i].jobs[client].Command == "" {
			all[i].then = &recovery()[i%len(recovery())]
		}
	}
	return all
}

// outages must only delay. The brief ones are within the retry budget, which is 3.7 s at the least.
// The long ones are beyond it, for rsocket and the commands, which have limits of their own.
func outages(rng *rand.Rand) []scenario {
	brief, long := silence(inTraffic, time.Second), silence(inTraffic, 6*time.Second)
	return []scenario{
		verbs(pushes, verbsJob{Requests: 30, Size: 3000}).with("a brief outage", brief),
		verbs(fetches, verbsJob{Requests: 30, Size: 3000}).with("a brief outage", brief),
		verbs(pushes, verbsJob{Managed: true, Requests: 30, Size: 3000}).with("a brief outage", brief),
		socket(pairings[rng.IntN(len(pairings))], 300_000, longTimeouts).with("a long outage", long),
		pingpong(allGo, "", 20, 2000, longWait).with("a long outage", long),
		rping(pairings[rng.IntN(len(pairings))], 5, 2000, longWait).with("a long outage", long),
		perf("read-bw -s 2000", 30, longWait).with("a long outage", long),
	}
}

// defaultLimits leaves it to the kernel's and the library's own limits to notice that the peer has gone.
func defaultLimits() (all []scenario) {
	timedOut := func(steps ...string) verdict { return fails(syscall.ETIMEDOUT, steps...) }
	exhausted, managed := fails(work.RetriesExceeded, "traffic"), verbs(pushes, verbsJob{Managed: true, Requests: 5, Size: 100})
	mute, deaf := socketJob{Mute: true}, rsocket.Config{KeepAlive: uverbs.None}
	for node := 1; node <= 2; node++ {
		gone := func(s scenario, name string, when trigger, ofServer, ofClient verdict) {
			s.serverNode, s.then = node, &managed
			all = append(all, s.with(name, silence(when, forGood)).wanting(ofServer, ofClient))
		}
		gone(managed, "gone at REP", at(cmREP), timedOut("accept"), timedOut("connect"))
		gone(managed, "gone at DREQ", at(cmDREQ), unaware, timedOut("disconnect"))
		gone(verbs(pushes, verbsJob{Managed: true, Requests: endless, Size: 3000}), "gone in traffic", inTraffic, exhausted, exhausted)
		gone(socket(allGo, 100, rsocket.Config{}), "gone at REQ", at(cmREQ), unaware, timedOut("open"))
		gone(socket(allGo, endless, rsocket.Config{}), "gone in traffic", inTraffic, timedOut("read", "write"), timedOut("read", "write"))
		gone(socket(allGo, endless, deaf), "no keep-alives, gone in traffic", inTraffic, unaware, timedOut("read", "write"))
		gone(sockets("idle", mute, mute), "gone at its first message", at(request), timedOut("read"), timedOut("read"))
	}
	return all
}

// disturb starts scenarios, calls harm once all have traffic or have met a fault of their own, and
// then judge for each.
func (r *rig) disturb(t *testing.T, rng *rand.Rand, n *tally, scenarios []scenario, harm func(), judge func(*testing.T, *trial)) {
	var flowing, plays sync.WaitGroup
	harmed := make(chan struct{})
	for _, s := range scenarios {
		rng := rand.New(rand.NewPCG(rng.Uint64(), 0))
		flowing.Add(1)
		flows := sync.OnceFunc(flowing.Done)
		held := s.fault != nil
		if !held { // The delay keeps traffic that never ends from starving what has yet to start.
			s.fault, s.random = impairment{delay: 100 * time.Millisecond}.fault, true
		}
		plays.Go(func() {
			defer flows()
			t.Run(s.name, func(t *testing.T) {
				l := <-r.free
				defer func() { l.set(0, nil); r.free <- l }()
				p := r.begin(t, s, l, rng, n)
				if p == nil {
					return
				}
				underWay := p.flowing
				if held {
					underWay = p.faultHit
				}
				if !p.calls[client].await(t, underWay) {
					return
				}
				select {
				case <-underWay:
				default:
					t.Fatalf("it ended too soon: %+v", p.calls[client].outcome)
				}
				flows()
				<-harmed
				judge(t, p)
			})
		})
	}
	flowing.Wait()
	defer plays.Wait()
	defer close(harmed)
	harm()
}

// powerCut kills one guest's QEMU during traffic, and boots it again.
func (r *rig) powerCut(t *testing.T, rng *rand.Rand, n *tally) {
	node := 2 - r.round%2
	victim := r.machines[node-1]
	// The guest that returns must not answer before the survivor has given up.
	silent := func() {
		for i := range r.relay {
			r.relay[i].set(0, func(*packet) fate { return fate{lost: true} })
		}
	}
	r.disturb(t, rng, n, endlessTraffic(), func() {
		victim.kill()
		silent()
		r.boot(node)
		r.machines[2-node].do(t, job{Chore: checkIdle})
	}, func(t *testing.T, p *trial) {
		if p.calls[server].machine == victim {
			p.finish(t, client)
		} else {
			p.finish(t, server)
		}
	})
	for i := range r.relay {
		r.relay[i].set(0, nil)
	}
	r.machines[node-1].do(t, job{Chore: takeStock})
	// Until its disconnections are answered, the survivor takes the new guest's QP numbers for stale.
	r.machines[2-node].do(t, job{Chore: checkStock})
	r.runAll(t, rng, n, append(recovery(), rping(allGo, 2, 100, longWait)))
}

// halfDone holds each kind of handshake at a message that is lost, for both interfaces to go down.
func halfDone() []scenario {
	managed := verbs(pushes, verbsJob{Managed: true, Requests: 5, Size: 100})
	held := func(s scenario, k kind, ofServer, ofClient verdict) scenario {
		return s.with("held at "+string(k), silence(at(k), forGood)).wanting(ofServer, ofClient)
	}
	down := func(step string) verdict { return fails(uverbs.ErrPortDown, step) }
	idle := unaware // Linux 6.12 fails an idle QP too, which ends its connection.
	idle.causes = append(slices.Clone(idle.causes), uverbs.ErrPortDown)
	return []scenario{
		held(managed, cmREQ, unaware, down("connect")),
		held(managed, cmREP, down("accept"), down("connect")),
		held(managed, cmDREQ, idle, down("disconnect")),
		held(socket(allGo, 100, longTimeouts), cmREP, unaware, down("open")),
	}
}

// ownLinkDown is how a job with traffic must end on the machine whose interface has gone down.
// Linux 6.12 flushes the QPs there at once, and 6.1 fails the next request.
func ownLinkDown(j job) verdict {
	if j.Socket != nil {
		return fails(uverbs.ErrPortDown, "read", "write")
	}
	if j.Verbs == nil {
		return exits(`the link of rxe0 went down`)
	}
	// A completion has only its status to tell with. The connection knows more.
	v := verdict{steps: []string{"traffic"}, causes: []error{work.Flushed, work.LocalOperation}}
	if j.Verbs.Managed {
		v.steps, v.own = append(v.steps, "disconnect"), map[string]error{"disconnect": uverbs.ErrPortDown}
	}
	return v
}

// interfaceDown takes interfaces down, and up again once all has failed. The first round takes both
// guests', during traffic and set-up. The next two take one guest's, during traffic.
func (r *rig) interfaceDown(t *testing.T, rng *rand.Rand, n *tally) {
	victims := [][]*machine{r.machines[:1], r.machines[:], r.machines[1:]}[r.round%3]
	scenarios := endlessTraffic()
	for i := range scenarios {
		s := &scenarios[i]
		s.serverNode = 1 + rng.IntN(2)
		for side, node := range []int{server: s.serverNode, client: 3 - s.serverNode} {
			if !slices.Contains(victims, r.machines[node-1]) {
				continue
			}
			j := &s.jobs[side]
			if s.want[side] = ownLinkDown(*j); j.Verbs != nil {
				j.Verbs = new(*j.Verbs)
				j.Verbs.Polite = true
			}
		}
		// If Soft-RoCE cannot send a read's answer it repeats it under the wrong opcode, at which the
		// reader's driver warns and reports success with no data. The library must turn that into a failure.
		for side, j := range s.jobs {
			if v := &s.want[side]; j.Verbs != nil && slices.Contains(j.Verbs.Ops, work.Read) {
				v.causes = append(slices.Clone(v.causes), work.BadResponse)
			} else if strings.HasPrefix(s.name, "ibrping") && side == int(server) {
				v.words += "|^exit status 1: .*" + work.BadResponse.String()
			}
		}
	}
	if len(victims) == 2 { // A side whose link stayed up would wait out the kernel's limit.
		scenarios = append(scenarios, halfDone()...)
	}
	doOn(t, r.machines[:], job{Chore: divertWarnings})
	r.disturb(t, rng, n, scenarios, func() { doOn(t, victims, job{Command: "ip link set rdma0 down"}) },
		func(t *testing.T, p *trial) { p.finish(t, server, client) })
	doOn(t, r.machines[:], job{Chore: checkWarnings})
	doOn(t, victims, job{Command: "ip link set rdma0 up"})
	doOn(t, victims, job{Chore: awaitGIDs})
	r.runAll(t, rng, n, recovery()[:1])
	doOn(t, victims, job{Chore: checkStock}) // The other side goes on disconnecting until it is answered.

	// The kernel's own QP 1 has failed like the rest, and is not fully revived. Until the device is
	// made anew, no connection manager's message gets through.
	doOn(t, victims, job{Command: "rdma link delete rxe0"})
	doOn(t, victims, job{Command: "rdma link add rxe0 type rxe netdev rdma0"})
	doOn(t, victims, job{Chore: reopen})
	doOn(t, victims, job{Chore: takeStock})
	r.runAll(t, rng, n, recovery())
}
