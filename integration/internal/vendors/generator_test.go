//go:build linux

package vendors

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A generator makes up a scenario from a seed while the C library runs it, so that each step can
// build on what the last one did. It never sees our provider.
type generator struct {
	*recording
	*rand.Rand
	t         testing.TB
	reference *side
	mlx5      *fakedev.MLX5
	efa       *fakedev.EFA

	regions []regionSpec
	windows []*windowState
	ahs     []uverbs.Address
	cqs     []*cqState
	srqs    []uverbs.SRQConfig
	crowded bool
}

type windowState struct {
	windowType uverbs.MWType
	// prepared is the key of the newest binding, which may not have fitted its queue.
	current, prepared work.RKey
}

type cqState struct {
	uverbs.CQConfig
	// held counts the entries that are waiting to be polled.
	held  int
	arms  int
	total int
}

type qpState struct {
	qpSpec
	index  int
	number work.QPN
	// size is what was granted.
	size   abi.QPCap
	closed bool
	resets int
	// unsignaled counts the sends since a signalled one, and unpolled those that hold a place in the queue.
	unsignaled, unpolled int
	// outstanding holds the sends that the adapter has yet to complete.
	outstanding []send
	// held counts its entries in the CQs.
	held int
}

// ownRegisters is how many QPs libmlx5 gives a BlueFlame register of their own.
const ownRegisters = 4

// do adds a step, and has the C library take it.
func (g *generator) do(st step) {
	var err error
	if st.theirs, err = g.reference.take(&st); err != nil {
		g.t.Fatalf("under the C library, step %d, %s: %v\n%v", len(g.steps), st.name, err, st.theirs)
	}
	g.crowded = g.crowded || len(g.reference.kernel.QPs) > ownRegisters
	st.crowded = g.crowded
	g.steps = append(g.steps, &st)
	g.observe(&st)
}

// ask is do for a step with a result. It records the result, and returns the C library's.
func ask[T any](g *generator, q *qpState, name string, f func(*side) T) (theirs T) {
	g.do(step{name: name, qp: q, run: func(s *side) {
		result := f(s)
		if s.report("result", result); s == g.reference {
			theirs = result
		}
	}})
	return theirs
}

func (g *generator) chance(percent int) bool { return g.IntN(100) < percent }

// between returns a number from low to high, and one of those two more often than the others.
func (g *generator) between(low, high int) int {
	if g.chance(20) {
		return pick(g, low, high)
	}
	return low + g.IntN(high-low+1)
}

func pick[T any](g *generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g *generator) bytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(g.Uint32())
	}
	return b
}

func (g *generator) hasEvents() bool { return g.mlx5 != nil || g.efa.Events }

func (g *generator) transports() []uverbs.Transport {
	if g.efa != nil {
		return []uverbs.Transport{uverbs.SRD, uverbs.UD}
	}
	return []uverbs.Transport{uverbs.RC, uverbs.UC, uverbs.UD}
}

// opsOf lists what a model's transport can do.
func opsOf(model fakedev.Model, t uverbs.Transport) []work.Op {
	ops := []work.Op{work.SendMessage, work.SendImm}
	switch efa, _ := model.(fakedev.EFA); t {
	case uverbs.RC:
		return append(ops, work.SendInvalidate, work.Write, work.WriteImm, work.Read, work.CompareSwap, work.FetchAdd, work.Bind, work.LocalInvalidate)
	case uverbs.UC:
		return append(ops, work.Write, work.WriteImm, work.Bind, work.LocalInvalidate)
	case uverbs.SRD:
		if efa.Read {
			ops = append(ops, work.Read)
		}
		if efa.Write {
			ops = append(ops, work.Write, work.WriteImm)
		}
	}
	return ops
}

func (g *generator) remoteAccess() (access uverbs.Access) {
	if g.mlx5 != nil || g.efa.Read {
		access |= uverbs.RemoteRead
	}
	if g.mlx5 != nil || g.efa.Write {
		access |= uverbs.RemoteWrite
	}
	if g.mlx5 != nil {
		access |= uverbs.RemoteAtomic
	}
	return access
}

const pageSize = 4096

// open opens the device, and makes the regions, windows and address handles that requests name.
func (g *generator) open() {
	g.do(step{name: "open", run: func(s *side) { s.open() }})
	region := regionSpec{length: 3 * pageSize, iova: g.Uint64() >> 1 &^ (pageSize - 1), access: uverbs.LocalWrite | g.remoteAccess()}
	if g.mlx5 != nil {
		region.access |= uverbs.BindWindows
	}
	g.register(region)
	for _, relaxed := range []uverbs.Access{0, uverbs.RelaxedOrdering} {
		offset := g.IntN(1 << 30)
		g.register(regionSpec{
			length: 1 + g.IntN(1<<34), iova: g.Uint64()>>1&^(pageSize-1) | uint64(offset%pageSize), fd: 100 + g.IntN(900), offset: offset,
			access: uverbs.LocalWrite | relaxed | uverbs.Access(g.Uint32())&g.remoteAccess(),
		})
	}
	for i := 0; i < 4 && g.mlx5 != nil; i++ {
		w := &windowState{windowType: uverbs.MWType(1 + i%2)}
		g.do(step{name: "create a window", run: func(s *side) { s.newWindow(w.windowType) }})
		for key, r := range g.reference.kernel.Regions {
			if r.WindowType != 0 {
				w.current = max(w.current, work.RKey(key))
			}
		}
		w.prepared, g.windows = w.current, append(g.windows, w)
	}
	for range 8 {
		g.newAH(g.address())
	}
}

func (g *generator) register(spec regionSpec) work.LKey {
	g.regions = append(g.regions, spec)
	return work.LKey(ask(g, nil, "register", func(s *side) [2]uint32 {
		local, remote := s.register(spec)
		return [2]uint32{uint32(local), uint32(remote)}
	})[0])
}

func (g *generator) address() uverbs.Address {
	a := uverbs.Address{Port: 1, ServiceLevel: uint8(g.IntN(16)), StaticRate: uint8(pick(g, 0, g.between(2, 22)))}
	roce, infiniBand := g.mlx5 != nil && g.mlx5.RoCE, g.mlx5 != nil && !g.mlx5.RoCE
	if infiniBand {
		if a.LID, a.PathBits = uverbs.LID(1+g.IntN(0xbfff)), uint8(g.IntN(128)); g.chance(50) {
			return a
		}
	}
	a.GID = netip.AddrFrom16([16]byte(append([]byte{0xfe, 0x80}, g.bytes(14)...)))
	a.Source, a.FlowLabel = uverbs.GID{Port: 1}, 1+g.Uint32N(1<<20-1)
	a.HopLimit, a.TrafficClass = uint8(g.between(1, 255)), uint8(g.Uint32())
	switch {
	case infiniBand:
		a.Source.Index = g.IntN(2)
	case roce:
		if a.Source.Index = g.IntN(4); a.Source.Index >= 2 {
			a.GID = netip.AddrFrom4([4]byte{192, 0, 2, byte(g.Uint32())})
		}
	}
	return a
}

func (g *generator) newAH(a uverbs.Address) {
	g.ahs = append(g.ahs, a)
	g.do(step{name: fmt.Sprintf("create an AH for %+v", a), run: func(s *side) { s.newAH(a) }})
}

func (g *generator) newCQ(c uverbs.CQConfig) int {
	c.Vector = g.IntN(4)
	events, state := g.hasEvents(), &cqState{CQConfig: c}
	state.Depth = ask(g, nil, fmt.Sprintf("create a CQ of %+v", c), func(s *side) int { return s.newCQ(c, events) })
	g.cqs = append(g.cqs, state)
	return len(g.cqs) - 1
}

func (g *generator) newSRQ(c uverbs.SRQConfig) int {
	g.srqs = append(g.srqs, ask(g, nil, fmt.Sprintf("create an SRQ of %+v", c), func(s *side) uverbs.SRQConfig { return s.newSRQ(c) }))
	srq, limit := len(g.srqs)-1, g.between(0, c.Depth)
	g.do(step{name: "set an SRQ's limit", run: func(s *side) { s.limitSRQ(srq, limit) }})
	g.do(step{name: "withdraw an SRQ's limit", run: func(s *side) { s.limitSRQ(srq, 0) }})
	return srq
}

// newQP makes a QP that is ready to send.
func (g *generator) newQP(spec qpSpec) *qpState {
	if spec.ops = opsOf(g.model, spec.transport); spec.datagram() {
		spec.qkey = work.QKey(g.Uint32())
	}
	if spec.srq != noSRQ {
		spec.size.MaxRecvWR, spec.size.MaxRecvSGE = 0, 0
	}
	q := &qpState{qpSpec: spec, index: len(g.qps)}
	g.qps = append(g.qps, q)
	q.size = ask(g, q, fmt.Sprintf("create a QP: %s, %+v", spec.transport, spec.size), func(s *side) abi.QPCap {
		number, size := s.newQP(spec)
		s.report("number", number)
		return size
	})
	q.number = work.QPN(g.reference.qps[q.index].Number)
	g.connect(q)
	return q
}

func (g *generator) modify(q *qpState, attr uverbs.QPAttr, mask uverbs.QPAttrMask) {
	g.do(step{name: fmt.Sprintf("move QP %d to %s", q.index+1, attr.State), qp: q, run: func(s *side) { s.modify(q.index, attr, mask) }})
}

// connect takes a QP from INIT to RTS.
func (g *generator) connect(q *qpState) {
	const max24 = 1<<24 - 1
	rtr, rtrMask := uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState
	rts, rtsMask := uverbs.QPAttr{State: uverbs.StateRTS, SendPSN: uverbs.PSN(g.between(0, max24))}, uverbs.AttrState|uverbs.AttrSendPSN
	if !q.datagram() {
		rtr.Address, rtr.PathMTU, rtr.Access = g.address(), 256<<g.IntN(5), uverbs.RemoteWrite
		rtr.DestQP, rtr.RecvPSN = work.QPN(g.between(2, max24)), uverbs.PSN(g.between(0, max24))
		rtrMask |= uverbs.AttrAddress | uverbs.AttrPathMTU | uverbs.AttrDestQP | uverbs.AttrRecvPSN | uverbs.AttrAccess
	}
	if q.transport == uverbs.RC {
		rtr.ResponderResources, rtr.MinRNRTimer = g.between(0, 16), ibtime.RNR(uint8(g.IntN(32)))
		rts.InitiatorDepth, rts.ACKTimeout, rts.Retries, rts.RNRRetries = g.between(1, 16), ibtime.ACK(uint8(g.IntN(32))), g.IntN(8), g.IntN(8)
		rtrMask |= uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer
		rtsMask |= uverbs.AttrInitiatorDepth | uverbs.AttrACKTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
	}
	g.modify(q, rtr, rtrMask)
	g.modify(q, rts, rtsMask)
}

// closeAll closes each object that is open, and then the device.
func (g *generator) closeAll() {
	for cq := range g.cqs {
		g.drain(cq)
	}
	for _, q := range g.qps {
		if !q.closed {
			g.closeQP(q, false)
		}
	}
	for _, all := range []struct {
		kind  kind
		count int
	}{{anSRQ, len(g.srqs)}, {aCQ, len(g.cqs)}, {anAH, len(g.ahs)}, {aWindow, len(g.windows)}, {aRegion, len(g.regions)}} {
		for i := range all.count {
			g.do(step{name: "close an object", run: func(s *side) { s.close(all.kind, i) }})
		}
	}
	g.do(step{name: "close the device", last: true, run: func(s *side) { s.close(theDevice, 0) }})
}
