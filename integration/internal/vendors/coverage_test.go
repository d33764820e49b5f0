//go:build linux

package vendors

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// This file records which cases a scenario reached. It goes by what the C library accepted and did,
// not by what the generator meant.

var be = binary.BigEndian

func (g *generator) saw(happened bool, name string) {
	if happened {
		g.cases[name] = true
	}
}

func opCase(t uverbs.Transport, op work.Op, pieces int) string {
	return fmt.Sprintf("%s %s with %d pieces", t, op, pieces)
}

func inlineCase(t uverbs.Transport, op work.Op, length int) string {
	return fmt.Sprintf("%s %s with %d bytes inline", t, op, length)
}

func recvCase(shared bool, pieces int) string {
	if shared {
		return fmt.Sprintf("SRQ receive with %d pieces", pieces)
	}
	return fmt.Sprintf("receive with %d pieces", pieces)
}

func sharedCase(t uverbs.Transport) string { return fmt.Sprintf("%s receives from an SRQ", t) }

func scatterCase(t uverbs.Transport, srq, length int) string {
	return fmt.Sprintf("%s scatters %d bytes to a CQE, SRQ %t", t, length, srq != noSRQ)
}

func queueName(q *qpState) string {
	if q.srq != noSRQ {
		return "an SRQ"
	}
	return "a receive queue"
}

func failureCase(sending bool, status uint8) string {
	return fmt.Sprintf("code %#x ends a %s", status, map[bool]string{true: "send", false: "receive"}[sending])
}

func addressCase(model fakedev.Model, a uverbs.Address) string {
	switch m, ok := model.(fakedev.MLX5); {
	case !ok:
		return "a datagram to a GID"
	case m.RoCE:
		return fmt.Sprintf("a datagram on RoCE v%d, IPv4 %t", 1+a.Source.Index%2, a.GID.Is4())
	}
	return fmt.Sprintf("a datagram on InfiniBand, GRH %t", a.GID.IsValid())
}

func (g *generator) observeSends(q *qpState, sends []send, n, longestRun int) {
	g.saw(n > 1, "a batch of sends")
	g.saw(n == 0, "a send queue is full")
	g.saw(n > 0 && n < len(sends), "a send queue fills within a batch")
	g.saw(longestRun > 3 && longestRun == int(q.size.MaxSendWR)-1, "the longest run of unsignalled sends")
	g.saw(n > 0 && q.resets > 0, "a QP sends again after a reset")
	if g.quiet { // A long run adds nothing below, and naming each request would be most of its time.
		return
	}
	for _, s := range sends[:n] {
		if len(s.Inline) > 0 {
			g.cases[inlineCase(q.transport, s.Op, len(s.Inline))] = true
		} else if !slices.ContainsFunc(s.SGL, func(piece work.SGE) bool { return piece.Length == 0 }) {
			g.cases[opCase(q.transport, s.Op, len(s.SGL))] = true
		} else {
			g.cases["a send has an empty piece"] = true
		}
		if q.datagram() {
			g.cases[addressCase(g.model, g.ahs[s.ah])] = true
		}
		if s.Op == work.Bind {
			g.cases[fmt.Sprintf("a window of type %d, bound %t", g.windows[s.bind.window].windowType, s.bind.length > 0)] = true
		}
		g.saw(s.Flags&work.Fence != 0, "a fence")
		g.saw(s.Flags&work.Solicited != 0, "a solicited send")
	}
}

func (g *generator) observeRecvs(q *qpState, recvs []work.Recv, n int) {
	g.saw(n > 1, "a batch for "+queueName(q))
	g.saw(n == 0, queueName(q)+" is full")
	g.saw(n > 0 && n < len(recvs), queueName(q)+" fills within a batch")
	for i := 0; i < n && !g.quiet; i++ {
		g.cases[recvCase(q.srq != noSRQ, len(recvs[i].SGL))] = true
	}
}

func (g *generator) observePoll(cq int, completions []work.Completion) {
	state := g.cqs[cq]
	g.saw(len(completions) == 0, "an empty poll")
	g.saw(state.held > 0, "a poll leaves some behind")
	g.saw(state.held+len(completions) == state.Depth, "a CQ is full")
	g.saw(state.total > 8*state.Depth, "several laps of a CQ")
	g.saw(state.total-state.held > 1<<16, "a CQ's count passes 65,535")
	for i := 0; i < len(completions) && !g.quiet; i++ {
		c := completions[i]
		g.saw(c.QP != completions[0].QP, "one poll reports several QPs")
		g.saw(c.Timestamp != 0, "a timestamp")
		g.saw(c.Status == work.Flushed, "a flushed request")
		if c.Status == work.Success {
			g.cases[fmt.Sprintf("a completed %s", c.Kind)] = true
			g.saw(c.Flags&work.HasInvalidate != 0, "a receive revokes a key")
			g.saw(c.Kind == work.KindRecv && c.Flags&work.HasImm != 0, "a receive has immediate data")
		}
	}
}

// observe looks at what the adapter saw.
func (g *generator) observe(st *step) {
	doorbells := 0
	for _, e := range st.theirs {
		switch e.class {
		case command:
			g.saw(e.of == "register dma-buf", "a dma-buf")
		case sendWQE:
			q := g.reference.qps[st.qp.index]
			at := e.at * blockSize % len(q.SendRing)
			wraps := at+len(e.data) > len(q.SendRing)
			g.saw(wraps, "a WQE wraps the ring")
			g.saw(wraps && slices.ContainsFunc(st.theirs, isBlueFlame), "a WQE wraps the ring and goes by BlueFlame")
			g.saw(at == 0 && e.at > 0, "a lap of the send ring")
			g.saw(e.at+(len(e.data)+blockSize-1)/blockSize > 0xffff, "the count of sends passes 65,535")
		case recvWQE:
			g.saw(st.qp.srq == noSRQ && e.at >= 0xfffe, "the count of receives passes 65,535")
		case record:
			g.saw(g.quiet && strings.HasPrefix(e.of, "SRQ") && be.Uint32([]byte(e.data)) > 0xffff-520, "an SRQ's count nears 65,535")
			g.saw(g.cases["an SRQ's count nears 65,535"] && strings.HasPrefix(e.of, "SRQ") && be.Uint16([]byte(e.data[2:])) < 0x8000,
				"an SRQ's count passes 65,535")
		case store:
			g.saw(isBlueFlame(e), "BlueFlame")
			if strings.HasSuffix(e.of, "send doorbell") {
				doorbells++
			}
		case cqe:
			g.observeCQE(e.data)
		}
	}
	g.saw(doorbells > 1, "a batch needs several doorbells")
	g.saw(len(g.reference.kernel.QPs) > 16 && g.mlx5 != nil, "QPs share a BlueFlame register")
}

func isBlueFlame(e event) bool {
	return e.class == store && e.at >= 0x800 && e.at%0x100 == 8 && strings.HasPrefix(e.of, "UAR")
}

func (g *generator) observeCQE(e string) {
	switch {
	case g.efa != nil && e[2] != 0:
		g.cases[failureCase(e[3]&2 != 0, e[2])] = true
	case g.efa != nil && !g.quiet:
		for _, cq := range g.reference.cqs {
			half := cq.Entries * cq.EntrySize
			g.saw(!cq.closed && cq.Ring[4] != 0 && cq.Ring[half+4] != 0, "both sub-queues of a CQ")
		}
	case g.mlx5 != nil && e[63]>>4 >= 13:
		g.cases[failureCase(e[63]>>4 == 13, e[55])] = true
	}
}

// requiredCases lists what the scenarios for a driver must reach between them, given its fullest model.
func requiredCases(model fakedev.Model) []string {
	g := newBareGenerator(model)
	cases := []string{
		"a batch of sends", "a send queue is full", "a send queue fills within a batch", "a send has an empty piece", "a lap of the send ring",
		"a batch for a receive queue", "a receive queue is full", "a receive queue fills within a batch", "a receive completes out of order",
		"the count of sends passes 65,535", "the count of receives passes 65,535", "a CQ's count passes 65,535",
		"an empty poll", "a poll leaves some behind", "a CQ is full", "several laps of a CQ", "one poll reports several QPs",
		"the arming sequence number wraps", "a flushed request", "a QP sends again after a reset",
		"a QP is closed with completions in a shared CQ", "a dma-buf", "a receive has immediate data",
		"a completed send", "a completed receive",
	}
	if g.mlx5 != nil || g.efa.Write {
		cases = append(cases, "a completed write", "a completed receive of a write")
	}
	size, leastPieces := g.limits(), 0
	if g.efa != nil {
		leastPieces = 1
		cases = append(cases, "a datagram to a GID", "a send completes out of order", "both sub-queues of a CQ", "a batch needs several doorbells")
	} else {
		cases = append(cases,
			"a WQE wraps the ring", "BlueFlame", "a WQE wraps the ring and goes by BlueFlame", "QPs share a BlueFlame register",
			"the longest run of unsignalled sends", "an unsignalled send fails", "a fence", "a solicited send",
			"a batch for an SRQ", "an SRQ is full", "an SRQ fills within a batch", "an SRQ's count passes 65,535",
			"a CQ is armed for solicited messages", "a timestamp", "a CQ grows", "a CQ shrinks",
			"a CQ in use grows", "a CQ in use shrinks", "a full CQ is resized",
			"a reset discards sends", "the C library purges a QP's completions from a shared CQ", "a receive revokes a key",
			"a window of type 1, bound true", "a window of type 1, bound false", "a window of type 2, bound true",
			"a datagram on InfiniBand, GRH false", "a datagram on InfiniBand, GRH true",
			"a datagram on RoCE v1, IPv4 false", "a datagram on RoCE v1, IPv4 true", "a datagram on RoCE v2, IPv4 false", "a datagram on RoCE v2, IPv4 true",
			"a completed read", "a completed compare-and-swap", "a completed fetch-and-add", "a completed bind", "a completed local invalidate")
		for _, t := range g.transports() {
			cases = append(cases, sharedCase(t))
		}
		for pieces := range 32 {
			cases = append(cases, recvCase(true, pieces))
		}
		for length := 1; length <= fakedev.MaxScattered; length++ {
			for _, t := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
				cases = append(cases, scatterCase(t, noSRQ, length), scatterCase(t, 0, length))
			}
		}
	}
	for pieces := leastPieces; pieces <= int(size.MaxRecvSGE); pieces++ {
		cases = append(cases, recvCase(false, pieces))
	}
	for _, status := range g.statuses() {
		cases = append(cases, failureCase(true, status), failureCase(false, status))
	}
	for _, t := range g.transports() {
		q := &qpState{qpSpec: qpSpec{transport: t}, size: size}
		for _, op := range opsOf(model, t) {
			least, most := piecesOf(q, op)
			for pieces := least; pieces <= most; pieces++ {
				cases = append(cases, opCase(t, op, pieces))
			}
			// Each edge of a segment, and so of a block, with the length on either side.
			for length := 12; length < int(size.MaxInlineData) && canInline(q, op); length += 16 {
				cases = append(cases, inlineCase(t, op, length-1), inlineCase(t, op, length), inlineCase(t, op, length+1))
			}
			if canInline(q, op) {
				cases = append(cases, inlineCase(t, op, int(size.MaxInlineData)))
			}
		}
	}
	return cases
}
