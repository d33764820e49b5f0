package uverbs_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Full batches take every ring round several times. Each request completes once, and each message arrives once.
func TestSRDInAnyOrder(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 32, RecvDepth: 32, MaxInline: 32}, nil)
	const size = 32
	first := uint64(0)
	for _, count := range []uint64{32, 1, 17, 32, 31, 32, 5, 32, 32, 32, 32} {
		var sends []work.Send
		for i := range int(count) {
			id := first + uint64(i)
			b.recv(uint64(i), i*size, size)
			send := work.Send{ID: id, Op: work.SendImm, Imm: uint32(id), Inline: a.fill(id, i*size, size)}
			if id%2 == 0 { // Slots are reused by requests of the other form.
				send.Inline, send.SGL = nil, a.sgl(i*size, size)
			}
			sends = append(sends, send)
		}
		Check(t, a.post(sends...))
		sent, arrived := map[uint64]bool{}, map[uint64]bool{}
		for range count {
			s, r := a.next(), b.next()
			Check(t, errors.Join(s.Err(), r.Err()))
			b.wantBytes(int(r.ID)*size, pattern(uint64(r.Imm), size))
			sent[s.ID], arrived[uint64(r.Imm)] = true, true
		}
		for range count {
			if !sent[first] || !arrived[first] {
				t.Fatalf("message %d is missing: sent %v, and received %v", first, sent, arrived)
			}
			first++
		}
	}
	a.wantEmpty()
	b.wantEmpty()
}

func TestSRDServesSeveralPeersFromOneQP(t *testing.T) {
	x, y := rdmatest.NeedPair(t, rdmatest.EFA)
	server := newSide(t, open(t, x.Device), uverbs.QPConfig{QKey: qkey})
	Check(t, server.qp.Activate())
	for i, name := range []string{x.Device, y.Device, y.Device} {
		client := newSide(t, open(t, name), uverbs.QPConfig{QKey: work.QKey(i)})
		Check(t, client.qp.Activate())
		client.to = Must(client.pd.NewAH(server.address())).Dest(server.qp.Number(), qkey)
		server.recv(1, 0, 100)
		client.do(work.Send{SGL: client.sgl(0, 100)}, work.KindSend)
		c := server.expect(1, work.KindRecv)
		server.to = Must(server.pd.NewAH(client.address())).Dest(c.SourceQP, work.QKey(i))
		exchange(server, client, uint64(i), 5000)
	}
}

func TestSRDFailures(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	for name, test := range map[string]struct {
		request func(a, b *side) work.Send
		status  work.Status
		says    string
	}{
		"bad local key": {func(a, _ *side) work.Send {
			sge := a.mr.Slice(0, 8)
			sge.Key ^= 0x7700
			return work.Send{SGL: []work.SGE{sge}}
		}, work.LocalProtection, "wrong key"},
		"bad remote key": {func(a, b *side) work.Send {
			remote := b.mr.Remote(0)
			remote.Key ^= 0x7700
			return work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: remote}
		}, work.RemoteAccess, "key is wrong"},
		"remote out of bounds": {func(a, b *side) work.Send {
			return work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: b.mr.Remote(regionSize - 7)}
		}, work.RemoteAccess, "outside the peer's region"},
		"no remote access": {func(a, b *side) work.Send {
			mr := Must(b.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteRead}))
			return work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: mr.Remote(0)}
		}, work.RemoteAccess, "does not allow"},
		"the target has no address handle": {func(a, b *side) work.Send {
			stranger := newSide(b.t, b.dev, uverbs.QPConfig{})
			Check(b.t, stranger.qp.Activate())
			a.to.QP = stranger.qp.Number()
			return work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: stranger.mr.Remote(0)}
		}, work.RemoteOperation, "no address handle"},
		"the peer has closed": {func(a, b *side) work.Send {
			Check(b.t, b.qp.Close())
			return work.Send{SGL: a.sgl(0, 8)}
		}, work.RemoteNoQP, "does not exist"},
		"receive too short": {func(a, b *side) work.Send {
			b.recv(1, 0, 7)
			return work.Send{SGL: a.sgl(0, 8)}
		}, work.RemoteInvalidRequest, "too short"},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{}, nil)
			a.fill(1, 0, 8)
			request := test.request(a, b)
			request.ID = 41
			wantError(t, a.outcome(request), test.status, "request 41", test.says, "vendor code")
			b.wantBytes(0, make([]byte, 8))
		})
	}
}

func TestSRDOutlastsALateReceive(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	want := a.fill(1, 0, 64)
	Check(t, a.post(work.Send{ID: 1, SGL: a.sgl(0, 64)}))
	// A later request overtakes the one that waits.
	a.do(work.Send{ID: 2, Op: work.Write, SGL: a.sgl(0, 64), Remote: b.mr.Remote(100)}, work.KindWrite)
	time.Sleep(100 * time.Millisecond)
	a.wantEmpty()
	b.recv(3, 0, 64)
	a.expect(1, work.KindSend)
	b.expect(3, work.KindRecv)
	b.wantBytes(0, want)

	impatient := newSide(t, a.dev, uverbs.QPConfig{})
	Check(t, impatient.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState))
	Check(t, impatient.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS, RNRRetries: 2}, uverbs.AttrState|uverbs.AttrSendPSN|uverbs.AttrRNRRetries))
	impatient.to = Must(impatient.pd.NewAH(b.address())).Dest(b.qp.Number(), 0)
	wantError(t, impatient.outcome(work.Send{SGL: impatient.sgl(0, 8)}), work.RNRRetriesExceeded, "no receive posted")
}

func TestSRDFullQueues(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 32, RecvDepth: 32}, nil)
	sends, recvs := make([]work.Send, 33), make([]work.Recv, 33)
	for i := range sends {
		sends[i] = work.Send{SGL: a.sgl(0, 1), To: a.to}
		recvs[i].SGL = b.sgl(i, 1)
	}
	a.mr.Bytes()[0] = 7
	sent, sendErr := a.qp.PostSend(sends)
	posted, recvErr := b.qp.PostRecv(recvs)
	wantError(t, sendErr, uverbs.ErrQueueFull, "SendDepth")
	if wantError(t, recvErr, uverbs.ErrQueueFull, "RecvDepth"); sent != 32 || posted != 32 {
		t.Fatalf("queues of 32 took %d sends and %d receives", sent, posted)
	}
	for range 32 {
		a.expect(0, work.KindSend)
		b.expect(0, work.KindRecv)
	}
	b.wantBytes(0, append(bytes.Repeat([]byte{7}, 32), 0))
	exchange(a, b, 1, 100)
}

func TestEFALeavesOut(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	for says, err := range map[string]error{
		"UD, SRD":       ErrOf(a.pd.NewQP(uverbs.QPConfig{SendCQ: a.cq})),
		"receive queue": ErrOf(a.pd.NewSRQ(uverbs.SRQConfig{})),
		"windows":       ErrOf(a.pd.NewMW(uverbs.MWType2)),
		"RemoteAtomic":  ErrOf(a.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteAtomic})),
		"fetch-and-add": a.post(work.Send{Op: work.FetchAdd}),
		"unsignalled":   a.post(work.Send{Flags: work.Unsignaled}),
		"Fence":         a.post(work.Send{Flags: work.Fence}),
		"Solicited":     a.post(work.Send{Flags: work.Solicited}),
		"multicast":     a.qp.Attach(someGroup()),
		"resize":        a.cq.Resize(1000),
		"re-register":   a.mr.Reregister(nil, nil, uverbs.MRConfig{}),
		"flush":         ErrOf(a.qp.Drain(a.ctx)),
	} {
		wantError(t, err, errors.ErrUnsupported, says)
	}
	exchange(a, b, 1, 100) // None of that has harmed the QP.
}
