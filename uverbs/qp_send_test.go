package uverbs

import (
	"math/rand/v2"
	"testing"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The quick check repeats a part of the full one, so a rule that is added to only one must be caught.
func TestTheQuickCheckAcceptsNothingThatTheFullOneRefuses(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	rarely := func(n int) int { return random.IntN(n) * (random.IntN(6) / 5) }
	accepted := 0
	for range 200000 {
		caps := &provider.Capabilities{Unsignaled: rarely(2) == 0, NoFlags: work.Flags(rarely(4)) << 1}
		qp := &QP{
			obj: object{dev: &Device{caps: caps, attr: DeviceAttr{MaxReadSGE: random.IntN(3)}}},
			ops: ^provider.Ops(work.Op(rarely(8))) | provider.Ops(work.Op(random.IntN(2))), datagram: rarely(2) == 1,
			granted: QPConfig{MaxSendSGE: 1 + random.IntN(2), MaxInline: 32 * random.IntN(3)}, maxLength: 256,
			depths: negotiation.Agreement{InitiatorDepth: negotiation.Depth(random.IntN(3))}, unsignaled: rarely(3),
		}
		if caps.Unsignaled {
			qp.maxRun = 2
		}
		qp.choosePlainOps()
		s := work.Send{
			Op: work.Op(random.IntN(7) + rarely(9)), Flags: work.Flags(random.IntN(8) + rarely(16)), Imm: uint32(rarely(2)),
			SGL: make([]work.SGE, random.IntN(3)), Inline: make([]byte, rarely(80)),
			Remote: work.Remote{Key: work.RKey(rarely(2))}, Invalidate: work.RKey(rarely(2)), FlushLength: uint32(rarely(512)),
			To: work.Dest{AH: work.Handle(rarely(2))}, Binding: work.Binding{Window: work.Handle(rarely(2))},
		}
		for i := range s.SGL {
			s.SGL[i].Length = uint32(250 + random.IntN(10))
		}
		if run, ok := qp.checkPlain([]work.Send{s}); ok {
			accepted++
			if err := qp.checkSend(&s, run); err != nil || qp.datagram || run != nextRun(qp.unsignaled, s.Flags) {
				t.Fatalf("accepted %+v with a run of %d, but: %v", s, run, err)
			}
		}
	}
	if accepted < 10000 {
		t.Errorf("only %d requests took the quick path", accepted)
	}
}

func TestTheQuickCheckOfDatagramsAgreesWithTheFullOne(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	rarely := func(n int) int { return random.IntN(n) * (random.IntN(6) / 5) }
	pd, handles := &PD{}, []work.Handle{0}
	for _, port := range []int{1, 1, 1, 2} {
		handle, err := pd.ahs.add(&AH{address: Address{Port: port}, provider: new(numberedAH(len(handles)))})
		if err != nil {
			t.Fatal(err)
		}
		handles = append(handles, handle)
	}
	accepted := 0
	for range 200000 {
		caps := &provider.Capabilities{Unsignaled: rarely(2) == 0, NoFlags: work.Flags(rarely(4)) << 1}
		qp := &QP{
			obj: object{dev: &Device{caps: caps}}, pd: pd, port: 1, datagram: true, maxDest: 9, refs: make([]provider.Ref, 1),
			ops: ^provider.Ops(work.Op(rarely(8))) | provider.Ops(work.Op(random.IntN(2))), unsignaled: rarely(3),
			granted: QPConfig{MaxSendSGE: 1 + random.IntN(2), MaxInline: 32 * random.IntN(3)}, maxLength: uint64(256 - rarely(2)*230),
			rdma: provider.RDMALimits{MaxSGE: 1, MaxLength: uint64(250 + random.IntN(10))},
		}
		if caps.Unsignaled {
			qp.maxRun = 2
		}
		s := work.Send{
			Op: work.Op(random.IntN(7) + rarely(9)), Flags: work.Flags(random.IntN(8) + rarely(16)), Imm: uint32(rarely(2)),
			SGL: make([]work.SGE, random.IntN(3)), Inline: make([]byte, rarely(80)),
			Remote: work.Remote{Key: work.RKey(rarely(2))}, Invalidate: work.RKey(rarely(2)), Binding: work.Binding{Window: work.Handle(rarely(2))},
			To: work.Dest{AH: handles[random.IntN(len(handles))], QP: work.QPN(random.IntN(11))},
		}
		for i := range s.SGL {
			s.SGL[i].Length = uint32(250 + random.IntN(10))
		}
		if run, ok := qp.checkPlainDatagrams([]work.Send{s}); ok {
			accepted++
			quick := qp.refs[0]
			if _, refs, err := qp.checkSends([]work.Send{s}); err != nil || refs[0] != quick || run != nextRun(qp.unsignaled, s.Flags) {
				t.Fatalf("accepted %+v with a run of %d and %+v, but the full check gives %+v: %v", s, run, quick, refs, err)
			}
		}
	}
	if accepted < 5000 {
		t.Errorf("only %d requests took the quick path", accepted)
	}
}

type numberedAH int

func (*numberedAH) Destroy() error { return nil }
