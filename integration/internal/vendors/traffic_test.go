//go:build linux

package vendors

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// isSend is a bit of a request's ID, because a failed completion does not say what it was.
const isSend = 1

func (g *generator) id(queue uint64) uint64 { return g.Uint64()&^isSend | queue }

func (g *generator) key() uint32 {
	// No region has a key as low as that which ends mlx5's lists.
	return g.Uint32() | 1<<(9+g.IntN(15))
}

// sgl returns pieces that total no more than limit. Nothing reads them, so their addresses are any.
func (g *generator) sgl(pieces, limit int) []work.SGE {
	sgl := make([]work.SGE, pieces)
	for i := range sgl {
		sgl[i] = work.SGE{Addr: g.Uint64(), Key: work.LKey(g.key()), Length: uint32(g.between(1, limit/pieces))}
	}
	return sgl
}

// emptySome gives some pieces no length.
func (g *generator) emptySome(sgl []work.SGE) {
	for i := range sgl {
		if g.chance(6) {
			sgl[i].Length = 0
		}
	}
}

func (g *generator) maxLength(q *qpState, op work.Op) int {
	switch {
	case q.transport == uverbs.UD:
		return 4096
	case q.transport == uverbs.SRD && op <= work.SendImm:
		return 8928
	}
	return 1 << 30
}

// piecesOf returns how many pieces an operation may have.
func piecesOf(q *qpState, op work.Op) (least, most int) {
	switch {
	case op == work.Bind || op == work.LocalInvalidate:
		return 0, 0
	case op == work.CompareSwap || op == work.FetchAdd, q.transport == uverbs.SRD && op > work.SendImm:
		return 1, 1
	}
	return 0, int(q.size.MaxSendSGE)
}

func canInline(q *qpState, op work.Op) bool {
	return q.size.MaxInlineData > 0 && (op <= work.SendImm || op <= work.WriteImm && !q.datagram())
}

// request returns a request with this many pieces, or else this much inline data.
func (g *generator) request(q *qpState, op work.Op, pieces, inline int) send {
	s := send{Send: work.Send{ID: g.id(isSend), Op: op, Inline: g.bytes(inline), SGL: g.sgl(pieces, g.maxLength(q, op))}}
	if op == work.SendImm || op == work.WriteImm {
		s.Imm = g.Uint32()
	}
	if op >= work.Write && op <= work.FetchAdd {
		s.Remote = work.Remote{Addr: g.Uint64(), Key: work.RKey(g.key())}
	}
	switch op {
	case work.SendInvalidate, work.LocalInvalidate:
		s.Invalidate = work.RKey(g.key())
	case work.CompareSwap, work.FetchAdd:
		s.Remote.Addr &^= 7
		s.SGL[0].Length, s.Compare, s.Value = 8, g.Uint64(), g.Uint64()
	}
	if q.datagram() {
		s.ah, s.To = g.IntN(len(g.ahs)), work.Dest{QP: work.QPN(g.Uint32N(1 << 24)), QKey: work.QKey(g.Uint32())}
	}
	if g.efa != nil {
		s.To.QP &= 0xffff
	} else {
		s.Flags = pick(g, 0, 0, 0, work.Fence, work.Solicited, work.Fence|work.Solicited)
	}
	return s
}

func (g *generator) anyRequest(q *qpState, op work.Op) send {
	if canInline(q, op) && g.chance(40) {
		return g.request(q, op, 0, g.between(1, int(q.size.MaxInlineData)))
	}
	s := g.request(q, op, g.between(piecesOf(q, op)), 0)
	if op != work.CompareSwap && op != work.FetchAdd {
		g.emptySome(s.SGL)
	}
	return s
}

// prepareBinds gives each bind a window of its own, and turns any that are left over into sends.
func (g *generator) prepareBinds(q *qpState, sends []send) {
	free := g.Perm(len(g.windows))
	for i := range sends {
		if sends[i].Op != work.Bind {
			continue
		}
		if len(free) == 0 {
			sends[i] = g.anyRequest(q, work.SendMessage)
			continue
		}
		w := g.windows[free[0]]
		w.prepared = w.prepared&^0xff | (w.prepared+1)&0xff
		b := binding{window: free[0], currentKey: w.current, newKey: w.prepared}
		if w.windowType == uverbs.MWType2 || g.chance(70) {
			b.offset = g.IntN(g.regions[0].length)
			b.length, b.access = g.between(1, g.regions[0].length-b.offset), uverbs.Access(g.Uint32())&g.remoteAccess()
		}
		sends[i].bind, free = b, free[1:]
	}
}

// postSends posts a batch, of which about this percentage is unsignalled, and returns how many fitted.
func (g *generator) postSends(q *qpState, sends []send, unsignaled int) int {
	depth := int(q.size.MaxSendWR)
	if q.transport == uverbs.SRD && slices.ContainsFunc(sends, func(s send) bool { return s.Op > work.SendImm }) {
		// libefa posts all of such a batch or none.
		if sends = sends[:min(len(sends), depth-q.unpolled)]; len(sends) == 0 {
			return 0
		}
	}
	g.prepareBinds(q, sends)
	runs := []int{q.unsignaled}
	for i := range sends {
		run := 0
		if g.mlx5 != nil && runs[i]+1 < depth && g.chance(unsignaled) {
			sends[i].Flags |= work.Unsignaled
			run = runs[i] + 1
		}
		runs = append(runs, run)
	}
	name := fmt.Sprintf("post %d sends on QP %d (%s, %+v), the first a %s", len(sends), q.index+1, q.transport, q.size, sends[0].Op)
	n := ask(g, q, name, func(s *side) int { return s.postSend(q.index, sends) })
	q.unsignaled, q.unpolled, q.outstanding = runs[n], q.unpolled+n, append(q.outstanding, sends[:n]...)
	for _, s := range sends[:n] {
		if s.Op == work.Bind {
			g.windows[s.bind.window].current = s.bind.newKey
		}
	}
	g.observeSends(q, sends, n, slices.Max(runs[:n+1]))
	return n
}

// recvPieces returns how many pieces a QP's receives may have. libefa mishandles one with none.
func (g *generator) recvPieces(q *qpState) (least, most int) {
	switch {
	case q.srq != noSRQ:
		return 0, g.srqs[q.srq].MaxSGE
	case g.efa != nil:
		return 1, int(q.size.MaxRecvSGE)
	}
	return 0, int(q.size.MaxRecvSGE)
}

func (g *generator) receive(pieces int) work.Recv {
	if g.efa != nil {
		return work.Recv{ID: g.id(0), SGL: g.sgl(pieces, pieces*0xffff)}
	}
	return work.Recv{ID: g.id(0), SGL: g.sgl(pieces, 1<<31)}
}

func (g *generator) anyReceives(q *qpState, count int) []work.Recv {
	recvs := make([]work.Recv, count)
	for i := range recvs {
		recvs[i] = g.receive(g.between(g.recvPieces(q)))
		g.emptySome(recvs[i].SGL)
	}
	return recvs
}

// postRecvs posts to the QP or its SRQ.
func (g *generator) postRecvs(q *qpState, recvs []work.Recv) int {
	of, queue, name := aQP, q.index, fmt.Sprint("QP ", q.index+1)
	if q.srq != noSRQ {
		of, queue, name = anSRQ, q.srq, fmt.Sprint("SRQ ", q.srq+1)
	}
	n := ask(g, q, fmt.Sprintf("post %d receives on %s", len(recvs), name), func(s *side) int { return s.postRecv(of, queue, recvs) })
	g.observeRecvs(q, recvs, n)
	return n
}

// room returns how many more entries a CQ can take.
func (g *generator) room(cq int) int { return g.cqs[cq].Depth - g.cqs[cq].held }

func (g *generator) produce(q *qpState, cq int) {
	g.cqs[cq].held++
	g.cqs[cq].total++
	q.held++
}

// finish is one request's end: its place among those outstanding, and its result.
type finish struct {
	place  int
	result fakedev.Result
}

// completeSends has the adapter finish up to count sends with this status, as far as the CQ has room.
func (g *generator) completeSends(q *qpState, count int, status uint8) {
	g.do(g.planSends(q, count, status))
}

// planSends returns completeSends' step, which is counted as taken.
func (g *generator) planSends(q *qpState, count int, status uint8) step {
	var all []finish
	for len(all) < count && len(q.outstanding) > 0 && g.room(q.sendCQ) > 0 {
		f := finish{result: fakedev.Result{Status: status, VendorError: uint8(g.Uint32()), Timestamp: g.Uint64()}}
		if q.transport == uverbs.SRD && g.chance(50) {
			f.place = g.IntN(len(q.outstanding))
		}
		s := q.outstanding[f.place]
		if q.outstanding = remove(q.outstanding, f.place); s.Op == work.Read || s.Op == work.CompareSwap || s.Op == work.FetchAdd {
			for _, piece := range s.SGL {
				f.result.Length += piece.Length
			}
		}
		if s.Op == work.Read {
			g.readLengths[s.ID] = f.result.Length
		}
		if s.Flags&work.Unsignaled == 0 || status != 0 {
			g.produce(q, q.sendCQ)
		}
		g.saw(f.place > 0, "a send completes out of order")
		g.saw(s.Flags&work.Unsignaled != 0 && status != 0, "an unsignalled send fails")
		all = append(all, f)
	}
	return step{name: fmt.Sprintf("complete %d sends of QP %d", len(all), q.index+1), qp: q, run: func(s *side) {
		for _, f := range all {
			s.completeSend(q.index, f.place, f.result)
		}
	}}
}

func (g *generator) arrivals(q *qpState) []fakedev.Arrival {
	arrivals := []fakedev.Arrival{fakedev.Message, fakedev.MessageImm}
	if slices.Contains(q.ops, work.WriteImm) {
		arrivals = append(arrivals, fakedev.WriteImm)
	}
	if slices.Contains(q.ops, work.SendInvalidate) {
		arrivals = append(arrivals, fakedev.MessageInvalidate)
	}
	return arrivals
}

func (g *generator) waitingRecvs(q *qpState) int { return len(*g.reference.qps[q.index].recvs) }

// completeRecvs is completeSends for receives.
func (g *generator) completeRecvs(q *qpState, count int, status uint8) {
	g.do(g.planRecvs(q, count, status))
}

func (g *generator) planRecvs(q *qpState, count int, status uint8) step {
	all := make([]finish, min(count, g.waitingRecvs(q), g.room(q.recvCQ)))
	for i := range all {
		r := fakedev.Result{
			Status: status, VendorError: uint8(g.Uint32()), Timestamp: g.Uint64(), Arrival: pick(g, g.arrivals(q)...), Solicited: g.chance(30),
			Imm: g.Uint32(), Length: g.Uint32N(1 << 30), SourceQP: g.Uint32N(1 << 24), SourceLID: uint16(g.Uint32()),
			ServiceLevel: uint8(g.IntN(16)), PathBits: uint8(g.Uint32()), GRH: q.datagram() && g.chance(50),
		}
		if r.Arrival == fakedev.Message {
			r.Imm = g.Uint32N(128)
		}
		if all[i].result = r; (q.srq != noSRQ || g.efa != nil) && g.chance(30) {
			all[i].place = g.IntN(g.waitingRecvs(q) - i)
		}
		g.saw(all[i].place > 0, "a receive completes out of order")
		g.saw(q.srq != noSRQ, sharedCase(q.transport))
		g.produce(q, q.recvCQ)
	}
	return step{name: fmt.Sprintf("complete %d receives of QP %d", len(all), q.index+1), qp: q, run: func(s *side) {
		for _, f := range all {
			s.completeRecv(q.index, f.place, f.result)
		}
	}}
}

// polled counts completions that the C library has reported.
func (g *generator) polled(cq int, completions []work.Completion) {
	g.cqs[cq].held -= len(completions)
	for _, c := range completions {
		q := first(g.qps, func(q *qpState) bool { return q.number == c.QP })
		if q.held--; c.ID&isSend != 0 {
			q.unpolled--
		}
	}
	g.observePoll(cq, completions)
}

func (g *generator) poll(cq, room int) {
	g.do(step{name: fmt.Sprintf("poll CQ %d for %d", cq+1, room), run: func(s *side) {
		if completions := s.pollInto(cq, room); s == g.reference {
			g.polled(cq, completions)
		}
	}})
}

// longestPoll is the most that the C program takes at once.
const longestPoll = 1024

func (g *generator) drain(cq int) {
	for g.cqs[cq].held > 0 {
		before := g.cqs[cq].held
		if g.poll(cq, min(before+1, longestPoll)); g.cqs[cq].held == before {
			g.t.Fatalf("the C library does not find the %d entries of CQ %d", before, cq+1)
		}
	}
}

// completeAll completes and polls all that a QP has outstanding.
func (g *generator) completeAll(q *qpState, status uint8) {
	for len(q.outstanding) > 0 {
		g.completeSends(q, len(q.outstanding), status)
		g.drain(q.sendCQ)
	}
	for g.waitingRecvs(q) > 0 && (status == 0 || q.srq == noSRQ) {
		g.completeRecvs(q, g.waitingRecvs(q), status)
		g.drain(q.recvCQ)
	}
}

// arm asks for an event, unless the last has yet to come.
func (g *generator) arm(cq int) {
	c := g.cqs[cq]
	if !g.hasEvents() || g.reference.cqs[cq].Armed() {
		return
	}
	g.drain(cq)
	afterEvent := c.arms > 0
	g.do(step{name: fmt.Sprintf("arm CQ %d", cq+1), run: func(s *side) { s.arm(cq, afterEvent) }})
	c.arms++
	g.saw(c.arms > 4, "the arming sequence number wraps")
	g.saw(c.SolicitedOnly, "a CQ is armed for solicited messages")
}

func (g *generator) resize(cq int) {
	c, depth := g.cqs[cq], g.between(2, 100)
	g.drain(cq)
	before := c.Depth
	c.Depth = ask(g, nil, fmt.Sprintf("resize CQ %d to %d", cq+1, depth), func(s *side) int { return s.resizeCQ(cq, depth) })
	g.poll(cq, 1)
	g.saw(c.Depth > before, "a CQ grows")
	g.saw(c.Depth < before, "a CQ shrinks")
}

// resizeInUse resizes a QP's only CQ with entries in it, while the adapter writes more, and then
// empties it. That is one step, because uverbs takes out what it finds before the command, and so
// the two libraries' records agree only at the end.
func (g *generator) resizeInUse(q *qpState) {
	cq, c := q.sendCQ, g.cqs[q.sendCQ]
	plans := []func(*qpState, int, uint8) step{g.planSends, g.planRecvs}
	if g.chance(50) {
		slices.Reverse(plans)
	}
	held := c.held
	during := plans[0](q, g.between(0, 12), 0)
	carried := c.held - held
	after := plans[1](q, g.between(0, 12), 0)
	before, depth := c.Depth, c.Depth
	for bits.Len(uint(depth)) == bits.Len(uint(before)) { // A ring of the same size needs no command.
		depth = g.between(max(c.held, 2), 100)
	}
	all := c.held
	g.do(step{name: fmt.Sprintf("with %d entries in CQ %d, resize it to %d", held, cq+1, depth), qp: q, run: func(s *side) {
		s.kernel.Fail = func(string) error {
			during.run(s)
			return nil
		}
		granted := s.resizeCQ(cq, depth)
		s.kernel.Fail = nil
		after.run(s)
		for more := true; more; {
			completions := s.pollInto(cq, longestPoll)
			if more = len(completions) > 0; s == g.reference {
				c.Depth = granted
				g.polled(cq, completions)
			}
		}
		s.report("result", granted)
	}})
	if c.held != 0 {
		g.t.Fatalf("the C library loses %d of %d entries in a resize", c.held, all)
	}
	everyKind := held > 0 && carried > 0 && all > held+carried
	g.saw(everyKind && c.Depth > before, "a CQ in use grows")
	g.saw(everyKind && c.Depth < before, "a CQ in use shrinks")
	g.saw(held+carried == before, "a full CQ is resized")
}

// The adapters' codes for a request that is flushed.
const (
	mlx5Flushed = 5
	efaFlushed  = 1
)

// statuses lists the adapter's codes for failure, with one that has no meaning.
func (g *generator) statuses() []uint8 {
	if g.efa != nil {
		return []uint8{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 18, 0x7f}
	}
	return []uint8{0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x7f}
}

// fail ends a send or a receive with an error. On mlx5 that flushes the rest, and the QP is then reset.
func (g *generator) fail(q *qpState, status uint8) {
	if g.chance(50) || g.waitingRecvs(q) == 0 {
		g.completeSends(q, 1, status)
	} else {
		g.completeRecvs(q, 1, status)
	}
	if g.mlx5 != nil {
		g.completeAll(q, mlx5Flushed)
		g.reset(q)
	}
}

// reset discards what a QP has outstanding, and makes it ready again.
func (g *generator) reset(q *qpState) {
	g.drain(q.sendCQ)
	g.drain(q.recvCQ)
	if g.efa != nil { // libefa does not take back the numbers of requests that a reset discards.
		g.completeAll(q, efaFlushed)
	}
	g.saw(len(q.outstanding) > 0, "a reset discards sends")
	g.do(step{name: fmt.Sprintf("reset QP %d", q.index+1), qp: q, run: func(s *side) {
		s.modify(q.index, uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)
		if pair := s.qps[q.index]; q.srq == noSRQ {
			pair.sends, *pair.recvs = nil, nil
		} else {
			pair.sends = nil
		}
	}})
	q.outstanding, q.unsignaled, q.unpolled = nil, 0, 0
	q.resets++
	attr, mask := q.initial()
	g.modify(q, attr, mask)
	g.connect(q)
}

// The names of the steps that close a QP whose completions have not been polled.
const (
	closeAfterPoll  = "poll and close a QP"
	closeBeforePoll = "close a QP and poll"
)

// closeQP closes a QP and empties its CQs. uverbs keeps a closed QP's completions, so its equal in C
// is to poll first. With purge, the C library is left to drop them instead.
func (g *generator) closeQP(q *qpState, purge bool) {
	cqs, name := slices.Compact([]int{q.sendCQ, q.recvCQ}), closeAfterPoll
	if purge {
		name = closeBeforePoll
	}
	others := g.cqs[q.sendCQ].held > q.held
	g.saw(q.held > 0 && others && !purge, "a QP is closed with completions in a shared CQ")
	g.saw(q.held > 0 && others && purge, "the C library purges a QP's completions from a shared CQ")
	g.do(step{name: name, qp: q, run: func(s *side) {
		// This is the batch in which uverbs sweeps a CQ, which on EFA decides the doorbells.
		const sweep = 64
		early := s == g.reference && !purge || s.pollsFirst
		if !early {
			s.close(aQP, q.index)
		}
		for _, cq := range cqs {
			for more := true; more; {
				completions := s.pollInto(cq, sweep)
				if more = len(completions) > 0; s == g.reference {
					g.polled(cq, completions)
				}
			}
		}
		if early {
			s.close(aQP, q.index)
		}
		// The two orders of closing and polling are no difference between the libraries.
		s.look()
		slices.SortStableFunc(s.events, func(a, b event) int { return closingOrder[a.class] - closingOrder[b.class] })
	}})
	for _, cq := range cqs {
		g.cqs[cq].held = 0
	}
	q.closed = true
}

var closingOrder = map[class]int{store: 1, record: 2, completion: 3}
