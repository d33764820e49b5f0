package link

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"time"
)

// A fault makes the judge of one scenario's packets, which is called for one at a time.
type fault func(rng *rand.Rand) func(*packet) fate

// impairment is what a bad link does at random, to so great a part of the packets.
type impairment struct {
	loss, reordering, duplication float64
	delay                         time.Duration
	// spareACKs is for a side that does not linger, and so cannot repeat a last ACK that is lost.
	spareACKs [2]bool
}

// fault spares ARP. Whether an address is found in time would be a matter of luck, and has scenarios of its own.
func (w impairment) fault(rng *rand.Rand) func(*packet) fate {
	// With a generator for each side, a side's nth packet has the same fate however they interleave.
	sides := [2]*rand.Rand{rand.New(rand.NewPCG(rng.Uint64(), 0)), rand.New(rand.NewPCG(rng.Uint64(), 0))}
	return func(p *packet) fate {
		if p.kind == arp {
			return fate{}
		}
		rng := sides[p.from]
		f := fate{lost: rng.Float64() < w.loss, doubled: rng.Float64() < w.duplication, delay: w.delay}
		if rng.Float64() < w.reordering {
			f.detour = time.Duration(1+rng.IntN(30)) * time.Millisecond
		}
		if w.spareACKs[p.from] && p.opcode == opAck {
			f.lost = false
		}
		return f
	}
}

// A trigger makes a function that picks out a packet. That sees each until it has.
type trigger func(rng *rand.Rand) func(*packet) bool

func at(k kind) trigger {
	return func(*rand.Rand) func(*packet) bool { return func(p *packet) bool { return p.kind == k } }
}

// atText picks the TCP segment that holds text.
func atText(text string) trigger {
	return func(*rand.Rand) func(*packet) bool {
		return func(p *packet) bool { return p.kind == tcp && bytes.Contains(p.body, []byte(text)) }
	}
}

// atRequest picks the end of a side's nth request.
func atRequest(from side, n int) trigger {
	return func(*rand.Rand) func(*packet) bool {
		seen := map[uint32]bool{}
		return func(p *packet) bool {
			if p.from == from && p.endsRequest() {
				seen[p.psn] = true
			}
			return len(seen) == n
		}
	}
}

// inTraffic picks one of the first few requests.
func inTraffic(rng *rand.Rand) func(*packet) bool {
	left := 6 + rng.IntN(10)
	return func(p *packet) bool {
		if p.endsRequest() {
			left--
		}
		return left == 0
	}
}

// atDisconnect picks the message with which an rsocket closes.
func atDisconnect(*rand.Rand) func(*packet) bool {
	const reth, disconnect = 16, 7 << 29
	return func(p *packet) bool {
		return p.opcode == opWriteOnlyImm && binary.BigEndian.Uint32(p.body[reth:]) == disconnect
	}
}

const (
	always  = math.MaxInt
	forGood = time.Duration(math.MaxInt64)
)

// lose loses one packet.
func lose(when trigger) fault { return silence(when, 0) }

// silence loses a packet, and all that follow in either direction for a time. It spares an RTU,
// which the first requests can overtake: the server would otherwise have no connection to lose.
func silence(when trigger, length time.Duration) fault {
	return func(rng *rand.Rand) func(*packet) fate {
		picked := when(rng)
		var since time.Time
		return func(p *packet) fate {
			if !since.IsZero() {
				return fate{lost: time.Since(since) < length && p.kind != cmRTU}
			}
			if picked(p) {
				since = time.Now()
			}
			return fate{lost: !since.IsZero()}
		}
	}
}

// loseAnswer lets a request through, and loses its acknowledgement or response so many times.
func loseAnswer(when trigger, times int) fault {
	return func(rng *rand.Rand) func(*packet) fate {
		picked, left := when(rng), times
		var asked *packet
		return func(p *packet) fate {
			if asked == nil && picked(p) {
				asked = p
			}
			if asked == nil || left == 0 || p.kind != response || p.from == asked.from || p.psn != asked.psn {
				return fate{}
			}
			left--
			return fate{lost: true}
		}
	}
}

// only shows a fault just the packets that which picks, and delivers the rest.
func only(which trigger, f fault) fault {
	return func(rng *rand.Rand) func(*packet) fate {
		picked, judge := which(rng), f(rng)
		return func(p *packet) fate {
			if !picked(p) {
				return fate{}
			}
			return judge(p)
		}
	}
}
