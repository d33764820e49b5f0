package link

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestTwoGuests(t *testing.T) {
	r := newRig(t)
	// part repeats a round, and checks after each that nothing has leaked.
	part := func(name string, share time.Duration, round func(*testing.T, *rand.Rand, *tally)) {
		t.Run(name, func(t *testing.T) {
			n := tally{scenarios: map[string]int{}}
			defer n.log(t)
			for number, rng := range rdmatest.Rounds(t, 1, share) {
				r.round = number
				round(t, rng, &n)
				r.wantNoLeaks(t)
			}
		})
	}
	// Those that wait longest start first.
	part("lanes", 210*time.Second, func(t *testing.T, rng *rand.Rand, n *tally) {
		r.runAll(t, rng, n, slices.Concat(
			group("weather", impairedLink(rng)), group("outage", outages(rng)), group("silence", silences()),
			group("one loss", singleLosses()), group("sound", healthyLink())))
	})
	part("interface down", 30*time.Second, r.interfaceDown)
	part("power cut", 60*time.Second, r.powerCut)
	if rdmatest.Soaking() { // Its one round takes over two minutes.
		part("default limits", 0, func(t *testing.T, rng *rand.Rand, n *tally) { r.runAll(t, rng, n, defaultLimits()) })
	}
}

func group(name string, scenarios []scenario) []scenario {
	for i := range scenarios {
		scenarios[i].group = name
	}
	return scenarios
}

// healthyLink has every pairing, with the server on each kernel.
func healthyLink() (all []scenario) {
	scenarios := []scenario{verbs(mixture, verbsJob{Requests: 60, Size: 20_000, ACKTimeout: longWait}), pingpong(allGo, "-R", 20, 4096, longWait)}
	for _, c := range pairings {
		scenarios = append(scenarios, pingpong(c, "", 20, 4096, longWait), rping(c, 5, 4000, longWait), socket(c, 200_000, longTimeouts))
	}
	for _, s := range scenarios {
		for node := 1; node <= 2; node++ {
			s := s
			s.name, s.serverNode = fmt.Sprintf("%s, to node %d", s.name, node), node
			all = append(all, s)
		}
	}
	return all
}

// impairedLink demands success of everything, since nothing here should use up its retries.
func impairedLink(rng *rand.Rand) (all []scenario) {
	storm := impairment{loss: 0.05, reordering: 0.05, duplication: 0.05, delay: 5 * time.Millisecond}
	add := func(s scenario, name string, w impairment) {
		s.random = true
		all = append(all, s.with(name, w.fault))
	}
	// A loss among a request's last packets costs a whole ACK timeout, so the counts are small.
	for _, c := range pairings {
		add(socket(c, 30_000, longTimeouts), "storm", storm)
		add(rping(c, 2, 1000, longWait), "storm", storm) // It mixes sends with reads, so those must fit a packet.
		w := storm
		w.spareACKs[client] = c[client]
		add(pingpong(c, "", 10, 2000, longWait), "storm", w)
	}
	add(pingpong(allGo, "-R", 3, 2000, longWait), "storm", storm)
	add(perf([]string{"send-bw", "write-bw", "read-bw"}[rng.IntN(3)]+" -s 2000", 20, longWait), "storm", storm)
	add(perf("atomic-bw", 20, longWait), "storm", storm)
	for _, o := range []ops{pushes, fetches} {
		add(verbs(o, verbsJob{Requests: 20, Size: 2000}), "defaults, storm", storm)
	}
	for _, w := range []struct {
		name string
		impairment
	}{
		{"storm", storm},
		{"loss", impairment{loss: 0.05}},
		{"reordering", impairment{reordering: 0.1}},
		{"duplication", impairment{duplication: 0.1}},
		{"delay", impairment{delay: 40 * time.Millisecond}}, // there and back, more than the ACK timeout
	} {
		// So short a timeout needs Soft-RoCE's endless retries, or a busy host would be a fault too.
		for _, o := range []ops{pushes, fetches} {
			add(verbs(o, verbsJob{Managed: rng.IntN(2) == 0, Requests: 40, Size: 5000, ACKTimeout: 60 * time.Millisecond, Retries: 7}), w.name, w.impairment)
		}
		if w.name != "storm" {
			add(socket(allGo, 30_000, longTimeouts), w.name, w.impairment)
		}
	}
	return all
}

// singleLosses loses just the packet whose loss is hardest to recover from.
func singleLosses() (all []scenario) {
	for _, k := range []kind{cmREQ, cmREP, cmRTU, cmDREQ, cmDREP} {
		name := string(k) + " lost"
		all = append(all, verbs(pushes, verbsJob{Managed: true, Requests: 10, Size: 100, Retries: 7}).with(name, lose(at(k))))
		if k == cmRTU {
			all = append(all, socket(allGo, 10_000, longTimeouts).with(name, lose(at(k))))
		}
		if k == cmRTU || k == cmDREQ {
			all = append(all, rping(allGo, 2, 100, longWait).with(name, lose(at(k))), pingpong(allGo, "-R", 3, 100, longWait).with(name, lose(at(k))))
		}
	}
	all = append(all, verbs(pushes, verbsJob{Managed: true, Requests: 10, Size: 100, Retries: 7, Curt: true}).with("closed, DREQ lost", lose(at(cmDREQ))))
	cold := verbs(pushes, verbsJob{Managed: true, Requests: 10, Size: 100}).with("ARP lost", lose(at(arp)))
	cold.cold = true
	interrupted := rping(allGo, 0, 100, longWait).with("interrupted, DREQ lost", lose(at(cmDREQ)))
	interrupted.interrupt = true
	all = append(all, cold, interrupted,
		perf("send-lat", 3, longWait).with("the last word held up", only(atText(`{"Count"`), silence(at(tcp), 4*time.Second))))
	for _, c := range pairings {
		all = append(all, socket(c, 10_000, longTimeouts).with("last ACK lost", loseAnswer(atDisconnect, always)))
	}

	const n = 3
	lastACK := func(s scenario, victim side, requests, times int) scenario {
		return s.with(fmt.Sprintf("the %s's last ACK lost", victim), loseAnswer(atRequest(victim, requests), times))
	}
	for _, victim := range []side{server, client} {
		all = append(all,
			lastACK(pingpong(allGo, "", n, 100, longWait), victim, n, 2),
			lastACK(pingpong(allGo, "-R", n, 100, longWait), victim, n, 1),
			lastACK(perf("send-lat", n, longWait), victim, n, 3))
		for _, c := range pairings { // In a ping the server makes four requests, and the client two.
			all = append(all, lastACK(rping(c, n, 100, longWait), victim, n*[]int{server: 4, client: 2}[victim], always))
		}
	}
	paced := func(s scenario) scenario {
		s.paced = true
		return s
	}
	return append(all,
		lastACK(perf("write-bw -s 100", n, longWait), client, n, 3),
		lastACK(perf("atomic-lat -R", n, longWait), client, n, 1),
		// The C program leaves at once. An echo proves to our client that it was heard, but nothing can to our server.
		lastACK(pingpong(cServer, "", n, 100, longWait), client, n, always),
		lastACK(pingpong(cClient, "", n, 100, shortWait), server, n, always).wanting(exits("did not acknowledge the last"), succeeds),
		// It sends again every 67 ms.
		paced(lastACK(pingpong(cServer, "", n, 100, longWait), server, n, 4)),
		paced(lastACK(pingpong(cClient, "", n, 100, longWait), client, n, 4)))
}
