package uverbs

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/provider"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs/work"
)

// directSpy notes a request that the rules let through, and declines it.
type directSpy struct {
	provider.QP
	called bool
	to     provider.Extra
}

func (d *directSpy) PostOne(_ uint64, _ work.Op, _ work.Flags, _ work.SGE, _ work.Remote, x provider.Extra) bool {
	d.called, d.to = true, x
	return false
}

func (d *directSpy) PostInline(id uint64, op work.Op, flags work.Flags, _ []byte, remote work.Remote, x provider.Extra) bool {
	return d.PostOne(id, op, flags, work.SGE{}, remote, x)
}

func (*directSpy) PostSend([]work.Send, []provider.Ref) (int, error) { return 0, nil }

type numberedAH int

func (*numberedAH) Destroy() error { return nil }

func TestTheRulesAcceptNothingThatCheckSendRefuses(t *testing.T) {
	for _, datagram := range []bool{false, true} {
		random := rand.New(rand.NewPCG(1, 2))
		rarely := func(n int) int { return random.IntN(n) * (random.IntN(8) / 7) }
		pd, handles := &PD{}, []work.Handle{0}
		for _, port := range []int{1, 1, 1, 1, 2} {
			handles = append(handles, Must(pd.ahs.add(&AH{address: Address{Port: port}, provider: new(numberedAH(len(handles)))})))
		}
		accepted := map[string]int{}
		for range 80000 {
			spy, caps := new(directSpy), &provider.Capabilities{Unsignaled: rarely(2) == 0, NoFlags: work.Flags(rarely(4)) << 1}
			qp := &QP{
				obj: object{dev: &Device{caps: caps, attr: DeviceAttr{MaxReadSGE: random.IntN(3)}}}, provider: spy, pd: pd, port: 1, maxDest: 9,
				ops: ^provider.Ops(work.Op(rarely(8)))&^provider.Ops(work.LocalInvalidate) | provider.Ops(work.Op(random.IntN(2))), datagram: datagram,
				granted:   QPConfig{SendDepth: 3, MaxSendSGE: 1 + random.IntN(2) - rarely(2), MaxInline: 32 * random.IntN(3)},
				maxLength: uint64(256 - rarely(2)*230), rdma: provider.RDMALimits{MaxSGE: 1 - rarely(2), MaxLength: uint64(250 + random.IntN(10))},
				depths: negotiation.Agreement{InitiatorDepth: negotiation.Depth(random.IntN(3))}, unsignaled: rarely(3),
			}
			if rarely(4) == 3 {
				qp.noSends = errNotReadyToSend
			}
			qp.initSends()
			qp.updateRules()
			s := work.Send{
				Op: work.Op(random.IntN(7) + rarely(12)), Flags: work.Flags(random.IntN(8) + rarely(16)), Imm: uint32(rarely(2)),
				Invalidate: work.RKey(rarely(2)), FlushLength: uint32(rarely(512)), Binding: work.Binding{Window: work.Handle(rarely(2))},
				Remote: work.Remote{Addr: nowhereAddr, Key: work.RKey(rarely(3) - rarely(2))},
			}
			if datagram || rarely(2) == 1 {
				s.To = work.Dest{AH: handles[random.IntN(len(handles))], QP: work.QPN(random.IntN(11)), QKey: 5}
			}
			sge, data := work.SGE{Length: uint32(250 + random.IntN(10) - rarely(2)*260)}, make([]byte, random.IntN(48))
			if random.IntN(2) == 0 {
				s.SGL = []work.SGE{sge, sge}[:1+rarely(2)]
			}
			if s.SGL == nil || rarely(2) == 1 {
				s.Inline = data
			}
			judge := func(way string, s work.Send, post func()) {
				spy.called = false
				if post(); !spy.called {
					return
				}
				accepted[way]++
				_, refs, err := qp.checkSends([]work.Send{s})
				if err != nil || qp.noSends != nil || datagram && spy.to != (provider.Extra{AH: refs[0].AH, QP: s.To.QP, QKey: s.To.QKey, Imm: s.Imm}) {
					t.Fatalf("%s accepted %+v for %+v, but checkSends gives %+v and %v", way, s, spy.to, refs, err)
				}
			}
			judge("PostSend", s, func() { _, _ = qp.PostSend([]work.Send{s}) })
			// The second request differs only in where it goes and in its flags.
			batch := []work.Send{s, s}
			if batch[1].Flags = work.Flags(random.IntN(2)); datagram && random.IntN(2) == 0 || rarely(2) == 1 {
				batch[1].To = work.Dest{AH: handles[random.IntN(len(handles))], QP: work.QPN(random.IntN(11))}
			}
			if run, refs, ok := qp.allowsAll(batch); ok {
				accepted["allowsAll"]++
				if refs = slices.Clone(refs); len(refs) == 1 {
					refs = append(refs, refs[0])
				}
				_, want, err := qp.checkSends(batch)
				if err != nil || qp.noSends != nil || !slices.Equal(refs, want) || run != nextRun(nextRun(qp.unsignaled, s.Flags), batch[1].Flags) {
					t.Fatalf("allowsAll accepted %+v with a run of %d and %+v, but checkSends gives %+v and %v", batch, run, refs, want, err)
				}
			}
			op, flags, remote, to := s.Op%(work.Read+1), s.Flags, s.Remote, s.To
			judge("postOne", work.Send{Op: op, Flags: flags, SGL: []work.SGE{sge}, Remote: remote, To: to}, func() { _ = qp.postOne(0, op, flags, sge, remote, to) })
			judge("postInline", work.Send{Op: op, Flags: flags, Inline: data, Remote: remote, To: to}, func() { _ = qp.postInline(0, op, flags, data, remote, to) })
		}
		for _, way := range []string{"PostSend", "allowsAll", "postOne", "postInline"} {
			if accepted[way] < 2500 {
				t.Errorf("datagram %t: %s accepted only %d requests", datagram, way, accepted[way])
			}
		}
	}
}
