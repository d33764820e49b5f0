//go:build linux

package vendors

import (
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A scenario is what happens between opening a device and closing it.
type scenario struct {
	name     string
	generate func(*generator)
	// quiet leaves stores to write-combined memory untraced, because stepping over each takes time.
	// The requests that they make up are still compared, at each doorbell.
	quiet bool
}

var (
	mixed      = scenario{name: "mixed", generate: generateMixed}
	shapes     = scenario{name: "shapes", generate: generateShapes}
	sizes      = scenario{name: "sizes", generate: generateSizes}
	failures   = scenario{name: "failures", generate: generateFailures}
	resizes    = scenario{name: "resizes", generate: generateResizes}
	longRun    = scenario{name: "long", generate: generateLong, quiet: true}
	scatter    = scenario{name: "scatter", generate: generateScatter}
	lonePosts  = scenario{name: "lone-posts", generate: generateLonePosts}
	loneUD     = scenario{name: "UD-lone-posts", generate: generateLoneDatagrams}
	noLabel    = scenario{name: "no-flow-label", generate: generateNoFlowLabel}
	oddRecvs   = scenario{name: "odd-receives", generate: generateOddReceives}
	mlx5Limits = abi.QPCap{MaxSendSGE: 30, MaxRecvSGE: 30, MaxInlineData: 828}
	efaLimits  = abi.QPCap{MaxSendSGE: 2, MaxRecvSGE: 3, MaxInlineData: 32}
)

func (g *generator) limits() abi.QPCap {
	if g.efa != nil {
		return efaLimits
	}
	return mlx5Limits
}

func (g *generator) upTo(least int, most uint32) uint32 { return uint32(g.between(least, int(most))) }

// anySize favours small requests, as programs do.
func (g *generator) anySize(depth uint32) abi.QPCap {
	most := g.limits()
	if g.chance(60) {
		most = abi.QPCap{MaxSendSGE: min(most.MaxSendSGE, 4), MaxRecvSGE: min(most.MaxRecvSGE, 4), MaxInlineData: min(most.MaxInlineData, 128)}
	}
	return abi.QPCap{
		MaxSendWR: g.upTo(1, depth), MaxRecvWR: g.upTo(1, depth),
		MaxSendSGE: g.upTo(1, most.MaxSendSGE), MaxRecvSGE: g.upTo(1, most.MaxRecvSGE), MaxInlineData: g.upTo(0, most.MaxInlineData),
	}
}

func (g *generator) anyQP(transport uverbs.Transport, depth uint32) *qpState {
	spec := qpSpec{transport: transport, sendCQ: g.IntN(len(g.cqs)), recvCQ: g.IntN(len(g.cqs)), srq: noSRQ, size: g.anySize(depth)}
	if len(g.srqs) > 0 && g.chance(40) {
		spec.srq = g.IntN(len(g.srqs))
	}
	return g.newQP(spec)
}

func (g *generator) anySends(q *qpState, count int) []send {
	ops := q.ops
	if g.chance(30) {
		ops = ops[:2]
	}
	sends := make([]send, count)
	for i := range sends {
		sends[i] = g.anyRequest(q, pick(g, ops...))
	}
	return sends
}

// generateMixed does anything at any time, on small queues that share small CQs.
func generateMixed(g *generator) {
	g.newCQ(uverbs.CQConfig{Depth: g.between(2, 16)})
	g.newCQ(uverbs.CQConfig{Depth: g.between(17, 100), SolicitedOnly: g.mlx5 != nil})
	g.newCQ(uverbs.CQConfig{Depth: g.between(8, 40), Timestamps: g.mlx5 != nil})
	if g.mlx5 != nil {
		g.newSRQ(uverbs.SRQConfig{Depth: g.between(1, 8), MaxSGE: g.between(1, 3)})
		g.newSRQ(uverbs.SRQConfig{Depth: g.between(9, 40), MaxSGE: g.between(4, 31)})
	}
	var live []*qpState
	for i := range ownRegisters {
		live = append(live, g.anyQP(g.transports()[i%len(g.transports())], 24))
	}
	for range 1200 {
		i, cq := g.IntN(len(live)), g.IntN(len(g.cqs))
		q, batch := live[i], pick(g, 1, 1, 1, 2, g.between(2, 12), g.between(2, 40))
		switch n := g.IntN(200); {
		case n < 50:
			g.postSends(q, g.anySends(q, batch), pick(g, 0, 30, 95))
		case n < 75:
			g.postRecvs(q, g.anyReceives(q, batch))
		case n < 110:
			g.completeSends(q, g.between(1, 24), 0)
		case n < 135:
			g.completeRecvs(q, g.between(1, 16), 0)
		case n < 178:
			g.poll(cq, pick(g, 1, g.between(1, 16), 64))
		case n < 190:
			g.arm(cq)
		case n < 193:
			g.fail(q, pick(g, g.statuses()...))
		case n < 195:
			g.reset(q)
		case n < 197 && g.mlx5 != nil && !g.cqs[cq].Timestamps:
			g.resize(cq)
		case n >= 197:
			// Purging frees an SRQ's slots in another order than polling does, and libefa cannot purge.
			g.closeQP(q, g.mlx5 != nil && q.srq == noSRQ && g.chance(50))
			live[i] = g.anyQP(pick(g, g.transports()...), 24)
		}
	}
}

// generateShapes posts each operation with each number of pieces, and each length of inline data.
func generateShapes(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 64})
	size := g.limits()
	size.MaxSendWR, size.MaxRecvWR = 4, 4
	for _, transport := range g.transports() {
		q := g.newQP(qpSpec{transport: transport, sendCQ: cq, recvCQ: cq, srq: noSRQ, size: size})
		post := func(s send) {
			if g.postSends(q, []send{s}, 0) != 1 {
				g.t.Fatal("the C library finds an empty queue full")
			}
			g.completeAll(q, 0)
		}
		var inlining []work.Op
		for _, op := range q.ops {
			least, most := piecesOf(q, op)
			for pieces := least; pieces <= most; pieces++ {
				post(g.request(q, op, pieces, 0))
			}
			if canInline(q, op) {
				inlining = append(inlining, op)
			}
		}
		for length := 1; length <= int(q.size.MaxInlineData); length++ {
			// Headers are whole segments and the data follows a word, so these are the edges.
			edge := (length+4+1)%16 <= 2 || length == 1 || length == int(q.size.MaxInlineData)
			for i, op := range inlining {
				if edge || i == length%len(inlining) && length < 3*blockSize {
					post(g.request(q, op, 0, length))
				}
			}
		}
		g.everyReceive(q)
	}
	if g.mlx5 != nil {
		srq := g.newSRQ(uverbs.SRQConfig{Depth: 3, MaxSGE: 31})
		g.everyReceive(g.newQP(qpSpec{transport: uverbs.RC, sendCQ: cq, recvCQ: cq, srq: srq, size: size}))
		for _, transport := range g.transports()[1:] {
			q := g.newQP(qpSpec{transport: transport, sendCQ: cq, recvCQ: cq, srq: srq, size: size})
			g.postRecvs(q, g.anyReceives(q, 3))
			g.completeAll(q, 0)
		}
	}
}

func (g *generator) everyReceive(q *qpState) {
	least, most := g.recvPieces(q)
	for pieces := least; pieces <= most; pieces++ {
		g.postRecvs(q, []work.Recv{g.receive(pieces)})
		g.completeAll(q, 0)
	}
}

// generateSizes makes queues of many sizes, and more QPs than there are doorbells of their own.
func generateSizes(g *generator) {
	for range 12 {
		g.newCQ(uverbs.CQConfig{Depth: pick(g, g.between(1, 5000), 1<<g.IntN(13), 1<<g.between(1, 13)-1)})
		if g.mlx5 != nil {
			g.newSRQ(uverbs.SRQConfig{Depth: pick(g, g.between(1, 3000), 1<<g.IntN(11), 1<<g.between(1, 11)-1), MaxSGE: g.between(1, 31)})
		}
	}
	if g.mlx5 != nil { // The widest WQE that there is.
		size := abi.QPCap{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: 940}
		q := g.newQP(qpSpec{transport: uverbs.UD, srq: noSRQ, size: size})
		g.postSends(q, []send{g.request(q, work.SendImm, 0, int(size.MaxInlineData))}, 0)
		g.completeAll(q, 0)
	}
	var live []*qpState
	for range 80 {
		live = append(live, g.anyQP(pick(g, g.transports()...), pick[uint32](g, 4, 64, 512)))
		for range 2 {
			q := pick(g, live...)
			g.postSends(q, g.anySends(q, 1), 0)
			g.completeAll(q, 0)
		}
		if i := g.IntN(len(live)); g.chance(25) {
			g.closeQP(live[i], false)
			live = remove(live, i)
		}
	}
}

// generateFailures ends a send and a receive with each of the adapter's codes.
func generateFailures(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 32})
	spec := qpSpec{transport: g.transports()[0], sendCQ: cq, recvCQ: cq, srq: noSRQ, size: abi.QPCap{MaxSendWR: 8, MaxRecvWR: 8, MaxSendSGE: 2, MaxRecvSGE: 2}}
	qps := []*qpState{g.newQP(spec)}
	if g.mlx5 != nil {
		spec.srq = g.newSRQ(uverbs.SRQConfig{Depth: 8, MaxSGE: 1})
		qps = append(qps, g.newQP(spec))
	}
	for _, status := range g.statuses() {
		for _, q := range qps {
			g.postSends(q, g.anySends(q, 3), 50)
			g.postRecvs(q, g.anyReceives(q, 1))
			g.completeSends(q, 1, status)
			g.completeRecvs(q, 1, status)
			g.fail(q, status)
			g.drain(cq)
		}
	}
}

// generateResizes resizes a CQ that is full, and then one that holds entries at many places in its ring.
func generateResizes(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 16})
	q := g.newQP(qpSpec{transport: uverbs.RC, sendCQ: cq, recvCQ: cq, srq: noSRQ, size: abi.QPCap{MaxSendWR: 32, MaxRecvWR: 32, MaxSendSGE: 1, MaxRecvSGE: 1}})
	g.postRecvs(q, g.anyReceives(q, g.room(cq)))
	g.completeRecvs(q, g.room(cq), 0)
	g.resizeInUse(q)
	for range 100 {
		g.postSends(q, g.anySends(q, g.between(2, 24)), 20)
		g.postRecvs(q, g.anyReceives(q, g.between(2, 24)))
		g.completeSends(q, g.between(0, 8), 0)
		g.completeRecvs(q, g.between(0, 8), 0)
		g.resizeInUse(q)
	}
}

// generateLong takes each counter of 16 bits past its end, in batches.
func generateLong(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 1000})
	spec := qpSpec{
		transport: g.transports()[0], sendCQ: cq, recvCQ: cq, srq: noSRQ,
		size: abi.QPCap{MaxSendWR: 400, MaxRecvWR: 500, MaxSendSGE: 2, MaxRecvSGE: 2, MaxInlineData: 32},
	}
	qps := []*qpState{g.newQP(spec)}
	if g.mlx5 != nil {
		spec.srq = g.newSRQ(uverbs.SRQConfig{Depth: 500, MaxSGE: 1})
		qps = append(qps, g.newQP(spec))
	}
	const enough = 1<<16 + 2000
	for sent, received := 0, make([]int, len(qps)); sent < enough || received[0] < enough || received[len(qps)-1] < enough; {
		if q := qps[0]; sent < enough {
			sent += g.postSends(q, g.anySends(q, g.between(200, 520)), 50)
			g.completeSends(q, g.between(300, 520), 0)
		}
		for i, q := range qps {
			if received[i] < enough {
				received[i] += g.postRecvs(q, g.anyReceives(q, g.between(200, 520)))
				g.completeRecvs(q, g.between(300, 520), 0)
			}
			g.drain(cq)
		}
		if g.chance(10) {
			g.arm(cq)
		}
	}
}

// generateScatter receives messages of each length that fits in a CQE, into buffers of several pieces. After
// each poll it compares all of the region.
func generateScatter(g *generator) {
	const size, iova = 2 * pageSize, arenaAddress + arenaSize - 2*pageSize
	key := g.register(regionSpec{length: size, iova: iova, access: uverbs.LocalWrite})
	cq := g.newCQ(uverbs.CQConfig{Depth: 16})
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
		for _, srq := range []int{noSRQ, g.newSRQ(uverbs.SRQConfig{Depth: 7, MaxSGE: 7})} {
			q := g.newQP(qpSpec{transport: transport, sendCQ: cq, recvCQ: cq, srq: srq, size: abi.QPCap{MaxSendWR: 1, MaxRecvWR: 8, MaxSendSGE: 1, MaxRecvSGE: 4}})
			arrivals := slices.DeleteFunc(g.arrivals(q), func(a fakedev.Arrival) bool { return a == fakedev.WriteImm })
			_, most := g.recvPieces(q)
			for length := 1; length <= fakedev.MaxScattered; length++ {
				var recvs []work.Recv
				var results []fakedev.Result
				for range g.between(1, 7) {
					sgl := make([]work.SGE, g.between(1, most))
					for i := range sgl {
						n := g.between(1, 12)
						if i == len(sgl)-1 {
							n = g.between(length, 64)
						}
						sgl[i] = work.SGE{Addr: iova + uint64(g.IntN(size-n+1)), Length: uint32(n), Key: key}
					}
					recvs = append(recvs, work.Recv{ID: g.id(0), SGL: sgl})
					results = append(results, fakedev.Result{Arrival: pick(g, arrivals...), Imm: g.Uint32(), Length: uint32(length), Scattered: g.bytes(length)})
					g.produce(q, cq)
				}
				g.postRecvs(q, recvs)
				g.do(step{name: "scatter receives to their CQEs", qp: q, run: func(s *side) {
					for _, r := range results {
						s.completeRecv(q.index, 0, r)
					}
				}})
				g.do(step{name: pollScattered, run: func(s *side) {
					memory := s.kernel.Regions[uint32(key)].Bytes
					before := string(memory)
					completions := s.pollInto(cq, 16)
					if s.note(event{class: payload, of: "the region", data: string(memory)}); s == g.reference {
						g.polled(cq, completions)
						g.saw(s.qps[q.index].Scatters && string(memory) != before, scatterCase(transport, srq, length))
					}
				}})
			}
		}
	}
}

const pollScattered = "poll scattered messages"

// lonePostsEach is how many requests go through each of the calls that post one.
const lonePostsEach = 1000

// generateLonePosts posts requests one at a time, of each kind that has a fast path.
func generateLonePosts(g *generator) { g.postAloneOn(g.transports()[0]) }

func generateLoneDatagrams(g *generator) { g.postAloneOn(uverbs.UD) }

func (g *generator) postAloneOn(transport uverbs.Transport) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 256})
	q := g.newQP(qpSpec{transport: transport, sendCQ: cq, recvCQ: cq, srq: noSRQ, size: abi.QPCap{
		MaxSendWR: 128, MaxRecvWR: 128, MaxSendSGE: 1, MaxRecvSGE: g.upTo(1, 2), MaxInlineData: 32,
	}})
	// This much inline data fits in a WQE of one block.
	oneBlock := map[work.Op]int{work.SendMessage: min(44, int(q.size.MaxInlineData)), work.Write: 28}
	for round := range lonePostsEach {
		for _, op := range []work.Op{work.SendMessage, work.Write, work.Read} {
			if slices.Contains(q.ops, op) {
				g.postSends(q, []send{g.request(q, op, 1, 0)}, 30)
			}
			if slices.Contains(q.ops, op) && canInline(q, op) {
				g.postSends(q, []send{g.request(q, op, 0, g.between(8, oneBlock[op]))}, 30)
			}
		}
		if g.postRecvs(q, []work.Recv{g.receive(1)}); round%10 == 9 {
			g.completeAll(q, 0)
		}
	}
}

// generateNoFlowLabel sends to RoCE v2 addresses that leave the UDP source port to the library. The
// requests go in pairs and have no padding, so that the port is seen in no other place.
func generateNoFlowLabel(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 16})
	q := g.newQP(qpSpec{transport: uverbs.UD, sendCQ: cq, recvCQ: cq, srq: noSRQ, size: abi.QPCap{MaxSendWR: 4, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1}})
	for index := range 4 {
		a := uverbs.Address{Port: 1, GID: netip.MustParseAddr("fe80::2"), Source: uverbs.GID{Port: 1, Index: index}, HopLimit: 64}
		if index >= 2 {
			a.GID = netip.MustParseAddr("192.0.2.2")
		}
		g.newAH(a)
		sends := []send{g.request(q, work.SendMessage, 1, 0), g.request(q, work.SendMessage, 1, 0)}
		sends[0].ah = len(g.ahs) - 1
		g.postSends(q, sends, 0)
		g.completeAll(q, 0)
	}
}

// generateOddReceives posts what libefa mishandles: a piece too long for its descriptor, and a receive
// with no pieces. The two rings are out of step afterwards, so that comes last.
func generateOddReceives(g *generator) {
	cq := g.newCQ(uverbs.CQConfig{Depth: 16})
	q := g.newQP(qpSpec{transport: uverbs.SRD, sendCQ: cq, recvCQ: cq, srq: noSRQ, size: abi.QPCap{MaxSendWR: 4, MaxRecvWR: 4, MaxSendSGE: 1, MaxRecvSGE: 1}})
	long := g.receive(1)
	long.SGL[0].Length = 1 << 16
	empty := g.receive(0)
	ask(g, q, postLongReceive, func(s *side) int { return s.postRecv(aQP, q.index, []work.Recv{long}) })
	ask(g, q, postEmptyReceive, func(s *side) int { return s.postRecv(aQP, q.index, []work.Recv{empty}) })
}

const (
	postLongReceive  = "post a receive of 64 KiB"
	postEmptyReceive = "post a receive with no pieces"
)
