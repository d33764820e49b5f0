//go:build linux

package shortage

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// fill runs a scenario in which a queue of its own runs out.
func fill(t *testing.T, scenario func(*sweeper)) {
	rdmatest.NeedRC(t) // The queues of an EFA are filled by package uverbs's tests.
	s := &sweeper{T: t, resource: resource{restrict: func(*testing.T, int) func() { return func() {} }}}
	for _, random := range rdmatest.Rounds(t, 1, 4*time.Second) {
		s.runScenario(random, scenario)
	}
	t.Logf("count: %d clean failures", s.failures)
}

func (s *sweeper) wantError(err, cause error, words string) {
	s.Helper()
	if !errors.Is(err, cause) || !strings.Contains(err.Error(), words) {
		s.Fatalf("got %v, want an error that matches %q and says %q", err, cause, words)
	}
	s.failures++
}

// connected returns a QP and its peer.
func (r *rig) connected(a, b uverbs.QPConfig) (*uverbs.QP, *uverbs.QP) {
	first, second := Must(r.pd.NewQP(a)), Must(r.pd.NewQP(b))
	Check(r.T, first.Connect(Must(second.Endpoint()), nil))
	Check(r.T, second.Connect(Must(first.Endpoint()), nil))
	return first, second
}

const messageSize = 16

func (r *rig) sends(from, to int) (batch []work.Send) {
	for i := from; i < to; i++ {
		batch = append(batch, work.Send{ID: uint64(i), SGL: []work.SGE{r.mr.Slice(i*messageSize, messageSize)}})
	}
	return batch
}

func (r *rig) recvs(from, to int) (batch []work.Recv) {
	for i := from; i < to; i++ {
		batch = append(batch, work.Recv{ID: uint64(i), SGL: []work.SGE{r.mr.Slice(half+i*messageSize, messageSize)}})
	}
	return batch
}

// await checks that just these messages are sent and received, in order.
func (r *rig) await(from, to int) {
	r.Helper()
	next := map[work.Kind]int{work.KindSend: from, work.KindRecv: from}
	c := make([]work.Completion, 1)
	for range 2 * (to - from) {
		if Must(r.cq.Wait(r.ctx, c)); c[0].Err() != nil || int(c[0].ID) != next[c[0].Kind] {
			r.Fatalf("got %+v, and expected %v", c[0], next)
		}
		next[c[0].Kind]++
	}
	if b := r.mr.Bytes(); !bytes.Equal(b[:to*messageSize], b[half:][:to*messageSize]) || Must(r.cq.Poll(c)) != 0 {
		r.Fatalf("messages %d to %d arrived changed, or another came", from, to)
	}
}

// Each batch is too long for its queue. What fits is carried out, and the rest can be posted afterwards.
func TestFullQueues(t *testing.T) {
	fill(t, func(s *sweeper) {
		r := s.newRig()
		for _, depth := range []int{1, 2, 3, 4, 7, 8, 9 + s.IntN(50)} {
			for _, field := range []string{"SendDepth", "RecvDepth", "Depth"} {
				copy(r.mr.Bytes(), s.randomBytes(half))
				r.overfill(field, depth)
			}
		}
	})
}

func (r *rig) overfill(field string, depth int) {
	const plenty = 80
	sending, receiving := uverbs.QPConfig{SendCQ: r.cq, SendDepth: plenty}, uverbs.QPConfig{SendCQ: r.cq, RecvDepth: plenty}
	switch field {
	case "SendDepth":
		sending.SendDepth = depth
	case "RecvDepth":
		receiving.RecvDepth = depth
	default:
		receiving.RecvDepth, receiving.SRQ = 0, Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: depth}))
	}
	a, b := r.connected(sending, receiving)
	post := func(from, to int) (int, error) { return a.PostSend(r.sends(from, to)) }
	match := func(from, to int) (int, error) { return b.PostRecv(r.recvs(from, to)) }
	granted := a.Config().SendDepth
	if srq := receiving.SRQ; srq != nil {
		post, match, granted = func(from, to int) (int, error) { return srq.PostRecv(r.recvs(from, to)) }, post, srq.Config().Depth
	} else if field == "RecvDepth" {
		post, match, granted = match, post, b.Config().RecvDepth
	}
	n, err := post(0, granted+1)
	if r.wantError(err, uverbs.ErrQueueFull, "raise "+field); n != granted || granted < depth {
		r.Fatalf("a %s of %d was granted as %d, and took %d", field, depth, granted, n)
	}
	n, err = post(granted, granted+1)
	if r.wantError(err, uverbs.ErrQueueFull, "raise "+field); n != 0 {
		r.Fatalf("a full queue took %d", n)
	}
	Must(match(0, granted))
	r.await(0, granted)
	// Soft-RoCE frees a receive's place just after it has completed.
	for _, err = post(granted, granted+1); errors.Is(err, uverbs.ErrQueueFull) && field == "RecvDepth" && r.ctx.Err() == nil; {
		_, err = post(granted, granted+1)
	}
	Check(r.T, err)
	Must(match(granted, granted+1))
	r.await(granted, granted+1)
	Check(r.T, errors.Join(a.Close(), b.Close(), receiving.SRQ.Close()))
}

// What a CQ held is delivered before its error, and the device goes on.
func TestAFullCQ(t *testing.T) {
	fill(t, func(s *sweeper) {
		r := s.newRig()
		for _, depth := range []int{1, 2, 4, 5 + s.IntN(20)} {
			small := Must(r.dev.NewCQ(uverbs.CQConfig{Depth: depth}))
			a, b := r.connected(uverbs.QPConfig{SendCQ: r.cq}, uverbs.QPConfig{SendCQ: small})
			copy(r.mr.Bytes(), s.randomBytes(half))
			Must(b.PostRecv(r.recvs(0, 64)))
			Must(a.PostSend(r.sends(0, 64)))
			for Must(r.dev.NextEvent(s.ctx)).CQ != small {
			}
			held, c := 0, make([]work.Completion, 1)
			_, err := small.Wait(s.ctx, c)
			for ; err == nil; _, err = small.Wait(s.ctx, c) {
				if held++; c[0].Err() != nil || int(c[0].ID) != held-1 {
					t.Fatalf("completion %d is %+v", held, c[0])
				}
			}
			s.wantError(err, uverbs.ErrOverrun, "make a deeper CQ")
			if b := r.mr.Bytes(); held < depth || !bytes.Equal(b[:held*messageSize], b[half:][:held*messageSize]) {
				t.Fatalf("a CQ of %d gave %d completions, or their messages changed", depth, held)
			}
			Must(a.Drain(s.ctx))
			Check(t, errors.Join(a.Close(), b.Close(), small.Close()))
		}
		a, b := r.connected(uverbs.QPConfig{SendCQ: r.cq}, uverbs.QPConfig{SendCQ: r.cq})
		Check(t, r.transfer(a, work.Dest{}, b.PostRecv))
	})
}

// Requests beyond the backlog are refused at once, those within it are served, and so is a later one.
func TestAFullBacklog(t *testing.T) {
	fill(t, func(s *sweeper) {
		r := s.newRig()
		type outcome struct {
			conn *rdmacm.Conn
			err  error
		}
		outcomes := make(chan outcome, 16)
		newQP := func() *uverbs.QP { return Must(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.cq})) }
		for _, backlog := range []int{1, 2 + s.IntN(4)} {
			l, clients := keep(s, Must(rdmacm.Listen(anyPort, &rdmacm.ListenConfig{Backlog: backlog}))), map[uint16]*uverbs.QP{}
			connect := func() {
				route, qp := Must(rdmacm.ResolveAddr(s.ctx, l.Addr(), nil)), newQP()
				clients[route.Local.Port] = qp
				go func() {
					conn, err := route.Connect(s.ctx, qp, nil)
					outcomes <- outcome{conn, err}
				}()
			}
			serve := func() {
				request, qp := Must(l.Next(s.ctx)), newQP()
				keep(s, Must(request.Accept(s.ctx, qp, nil)))
				o := <-outcomes
				keep(s, Must(o.conn, o.err))
				Check(t, r.transfer(clients[request.Remote.Port], work.Dest{}, qp.PostRecv))
			}
			const extra = 2
			for range backlog + extra {
				connect()
			}
			for range extra {
				s.wantError((<-outcomes).err, syscall.ECONNREFUSED, "backlog is full")
			}
			for range backlog {
				serve()
			}
			connect()
			serve()
		}
	})
}

func TestAFullGroup(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // On an adapter the limit is the firmware's, and nothing says how that refuses.
	fill(t, func(s *sweeper) {
		r, group := s.newRig(), uverbs.MulticastGroup{GID: netip.MustParseAddr("239.1.2.3")}
		var members []*uverbs.QP
		var err error
		for err == nil && len(members) <= r.dev.Attr().MaxMulticastQPs {
			members = append(members, Must(r.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: r.cq, SendDepth: 1, RecvDepth: 1})))
			err = members[len(members)-1].Attach(group)
		}
		s.wantError(err, syscall.ENOMEM, "MaxMulticastQPs")
		Check(t, members[0].Detach(group))
		Check(t, members[len(members)-1].Attach(group))
	})
}

// A management port has room for only so many services.
func TestAFullPort(t *testing.T) {
	fill(t, func(s *sweeper) {
		serving, asking := keep(s, Must(mad.Open(own.Device, 1))), Must(mad.Open(own.Device, 1))
		var err error
		for version := uint8(1); err == nil && version < 100; version++ {
			err = serving.Listen(mad.ListenConfig{Class: madClass, ClassVersion: version})
		}
		s.wantError(err, syscall.ENOMEM, "open the port again")
		s.echo(serving, asking, s.ownAddress(asking), func(_ string, f func() error) { Check(t, f()) })
	})
}

// Soft-RoCE would stall on closing the region, and make the kernel warn.
func TestARegionOutlastsAQPWhoseCQIsFull(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	fill(t, func(s *sweeper) {
		r := s.newRig()
		small, target := Must(r.dev.NewCQ(uverbs.CQConfig{Depth: 1})), Must(r.pd.Alloc(half, uverbs.MRConfig{Access: uverbs.RemoteWrite}))
		a, b := r.connected(uverbs.QPConfig{SendCQ: r.cq}, uverbs.QPConfig{SendCQ: small})
		writes := r.sends(0, 8)
		for i := range writes {
			writes[i].Op, writes[i].Remote = work.WriteImm, target.Remote(0)
		}
		Must(b.PostRecv(r.recvs(0, len(writes))))
		Must(a.PostSend(writes))
		for Must(r.dev.NextEvent(s.ctx)).CQ != small {
		}
		s.wantError(target.Close(), uverbs.ErrInUse, b.String())
		Check(t, errors.Join(b.Close(), target.Close()))
	})
}
