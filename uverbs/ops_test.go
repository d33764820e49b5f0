package uverbs_test

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sizes straddle the MTU of 4096, and include EFA's longest message.
var sizes = []int{0, 1, 64, 4095, 4096, 4097, 8928, 70001}

// eachConnected runs a test on each of the device's transports but UD.
func eachConnected(t *testing.T, test func(t *testing.T, a, b *side)) {
	rdmatest.NeedDevice(t)
	for _, transport := range openSubject(t).Transports() {
		if transport == uverbs.UD {
			continue
		}
		t.Run(transport.String(), func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{Transport: transport, MaxSendSGE: byDevice(4, 4, 2), MaxRecvSGE: 3, MaxInline: 32}, nil)
			test(t, a, b)
		})
	}
}

func TestSend(t *testing.T) {
	eachConnected(t, func(t *testing.T, a, b *side) {
		longest := Must(a.dev.Port(1)).MaxMessageSize
		for i, size := range sizes {
			if onEFA() && size > longest {
				wantLimit(t, a.post(work.Send{SGL: a.sgl(3, size)}), "length", size, 8928)
				continue
			}
			for op, imm := range map[work.Op]uint32{work.SendMessage: 0, work.SendImm: 0x01020304} {
				if op == work.SendImm && onSIW(t) {
					continue
				}
				want := a.fill(uint64(i)<<8|uint64(op), 3, size)
				b.recv(7, 5, size+10)
				sent := a.do(work.Send{ID: 8, Op: op, Imm: imm, SGL: a.sgl(3, size)}, work.KindSend)
				c := b.expect(7, work.KindRecv)
				b.wantBytes(5, want)
				hasImm := c.Flags&work.HasImm != 0
				if int(c.Length) != size || c.QP != b.qp.Number() || c.HasGRH() || hasImm != (op == work.SendImm) || hasImm && c.Imm != 0x01020304 {
					t.Errorf("%s of %d bytes was received as %+v", op, size, c)
				}
				if sent.Flags&work.HasImm != 0 || sent.QP != a.qp.Number() {
					t.Errorf("%s of %d bytes completed as %+v", op, size, sent)
				}
			}
		}
	})
}

func TestWrite(t *testing.T) {
	eachConnected(t, func(t *testing.T, a, b *side) {
		// writeAndTell returns once the peer knows that the write has landed.
		writeAndTell := func(write work.Send, size int) {
			b.recv(1, 0, 0)
			if onSIW(t) {
				write.Op, write.Imm = work.Write, 0
				a.do(write, work.KindWrite)
				a.do(work.Send{}, work.KindSend)
				b.expect(1, work.KindRecv)
				return
			}
			a.do(write, work.KindWrite)
			if c := b.expect(1, work.KindRecvWrite); c.Imm != write.Imm || c.Flags&work.HasImm == 0 || int(c.Length) != size {
				t.Errorf("a write of %d bytes was received as %+v", size, c)
			}
		}
		for i, size := range sizes {
			first, second := a.fill(uint64(i), 0, size), a.fill(uint64(i)+100, 100000, size)
			a.do(work.Send{ID: 2, Op: work.Write, SGL: a.sgl(0, size), Remote: b.mr.Remote(9)}, work.KindWrite)
			writeAndTell(work.Send{ID: 3, Op: work.WriteImm, Imm: 0xa1b2c3d4, SGL: a.sgl(100000, size), Remote: b.mr.Remote(9).Add(100000)}, size)
			b.wantBytes(9, first)
			b.wantBytes(100009, second)
		}
		inline := work.Send{Op: work.WriteImm, Inline: []byte("inline"), Remote: b.mr.Remote(0)}
		if onEFA() {
			wantError(t, a.post(inline), uverbs.ErrInvalid, "only a send can have Inline")
			return
		}
		writeAndTell(inline, 6)
		b.wantBytes(0, []byte("inline"))
	})
}

func TestScatterGather(t *testing.T) {
	eachConnected(t, func(t *testing.T, a, b *side) {
		want := slices.Concat(a.fill(1, 20000, 5000), a.fill(2, 0, 1), a.fill(3, 100, 2999))
		gather := []work.SGE{a.mr.Slice(20000, 5000), a.mr.Slice(0, 1), a.mr.Slice(9, 0), a.mr.Slice(100, 2999)}
		if onEFA() { // It takes two pieces.
			copy(a.mr.Bytes()[99:], want[5000:5001])
			gather = append(gather[:1], a.mr.Slice(99, 3000))
		}
		Check(t, ErrOf(b.qp.PostRecv([]work.Recv{{ID: 1, SGL: []work.SGE{b.mr.Slice(50000, 7), b.mr.Slice(0, 6000), b.mr.Slice(30000, 4000)}}})))
		a.do(work.Send{SGL: gather}, work.KindSend)
		if c := b.expect(1, work.KindRecv); c.Length != 8000 {
			t.Errorf("received %d bytes, want 8000", c.Length)
		}
		b.wantBytes(50000, want[:7])
		b.wantBytes(0, want[7:6007])
		b.wantBytes(30000, slices.Concat(want[6007:], make([]byte, 100)))
	})
}

func TestRead(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 4, MaxSendSGE: 2}, nil)
	for i, size := range sizes {
		want := b.fill(uint64(i), 11, size)
		half := size / 2
		sgl := []work.SGE{a.mr.Slice(100000, half), a.mr.Slice(0, size-half)}
		if onSIW(t) || onEFA() { // There a read lands in one piece.
			wantLimit(t, a.post(work.Send{Op: work.Read, SGL: sgl, Remote: b.mr.Remote(11)}), "SGEs", 2, 1)
			half, sgl = 0, a.sgl(0, size)
		}
		if c := a.do(work.Send{ID: 1, Op: work.Read, SGL: sgl, Remote: b.mr.Remote(11)}, work.KindRead); int(c.Length) != size && !onEFA() {
			t.Errorf("read %d bytes, want %d", c.Length, size)
		}
		a.wantBytes(100000, want[:half])
		a.wantBytes(0, want[half:])
	}
	b.wantEmpty()
}

func TestAtomics(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	word := func(s *side) uint64 { return binary.NativeEndian.Uint64(s.mr.Bytes()[16:]) }
	const start = 0x0102030405060708
	binary.NativeEndian.PutUint64(b.mr.Bytes()[16:], start)
	for _, step := range []struct {
		request  work.Send
		kind     work.Kind
		old, now uint64
	}{
		{work.Send{Op: work.FetchAdd, Value: 0x100}, work.KindFetchAdd, start, start + 0x100},
		{work.Send{Op: work.CompareSwap, Compare: start, Value: 5}, work.KindCompareSwap, start + 0x100, start + 0x100},
		{work.Send{Op: work.CompareSwap, Compare: start + 0x100, Value: 5}, work.KindCompareSwap, start + 0x100, 5},
	} {
		step.request.SGL, step.request.Remote = a.sgl(16, 8), b.mr.Remote(16)
		a.do(step.request, step.kind)
		if word(a) != step.old || word(b) != step.now {
			t.Errorf("%s returned %#x and left %#x, want %#x and %#x", step.request.Op, word(a), word(b), step.old, step.now)
		}
	}
}

func TestAtomicWriteAndFlush(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	flushable, err := b.pd.Alloc(4096, uverbs.MRConfig{Access: uverbs.RemoteWrite | uverbs.RemoteFlush})
	if rdmatest.OnKernel("6.1") || onMLX5() {
		wantError(t, err, errors.ErrUnsupported, "RemoteFlush")
		for _, op := range []work.Op{work.AtomicWrite, work.Flush, work.FlushPersistent} {
			wantError(t, a.post(work.Send{Op: op, Remote: b.mr.Remote(0)}), errors.ErrUnsupported, op.String())
			if a.dev.Supports(uverbs.RC, op) {
				t.Errorf("%s claims %s", a.dev, op)
			}
		}
		return
	}
	Check(t, err)
	a.do(work.Send{Op: work.AtomicWrite, Value: 0x1122334455667788, Remote: b.mr.Remote(8)}, work.KindAtomicWrite)
	b.wantBytes(8, binary.NativeEndian.AppendUint64(nil, 0x1122334455667788))

	for i, length := range []uint32{100, 0} {
		want := a.fill(uint64(i), 0, 100)
		Check(t, a.post(work.Send{Op: work.Write, Flags: work.Unsignaled, SGL: a.sgl(0, 100), Remote: flushable.Remote(0)}))
		a.do(work.Send{ID: 1, Op: work.Flush, FlushLength: length, Remote: flushable.Remote(0)}, work.KindFlush)
		if !slices.Equal(flushable.Bytes()[:100], want) {
			t.Error("the write before the flush has not landed")
		}
	}
	wantError(t, ErrOf(b.pd.Alloc(4096, uverbs.MRConfig{Access: uverbs.RemoteFlushPersistent})), nil, "persistent memory")
	wantError(t, a.outcome(work.Send{Op: work.FlushPersistent, FlushLength: 8, Remote: flushable.Remote(0)}), work.RemoteAccess)
}

func TestFenceHoldsASendUntilAReadHasLanded(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	want := b.fill(1, 0, 50000)
	b.recv(1, 100000, 50000)
	Check(t, a.post(
		work.Send{Op: work.Read, Flags: work.Unsignaled, SGL: a.sgl(0, 50000), Remote: b.mr.Remote(0)},
		work.Send{ID: 2, Flags: work.Fence, SGL: a.sgl(0, 50000)}))
	a.expect(2, work.KindSend)
	b.expect(1, work.KindRecv)
	b.wantBytes(100000, want)
}

func TestUnsignaledSends(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{SendDepth: 7}, nil)
	depth := a.qp.Config().SendDepth
	for lap := range 3 {
		want := a.fill(uint64(lap), 0, depth)
		batch := make([]work.Send, depth)
		for i := range batch {
			batch[i] = work.Send{ID: uint64(i), Op: work.Write, Flags: work.Unsignaled, SGL: a.sgl(i, 1), Remote: b.mr.Remote(i)}
		}
		n, err := a.qp.PostSend(batch)
		wantError(t, err, uverbs.ErrInvalid, "unsignalled", "for good")
		if n != depth-1 {
			t.Fatalf("posted %d unsignalled sends on a queue of %d", n, depth)
		}
		batch[n].Flags = 0
		a.do(batch[n], work.KindWrite)
		if onSIW(t) { // There a write completes once TCP has it.
			eventually(t, "the writes have landed", func() bool { return slices.Equal(b.mr.Bytes()[:depth], want) })
		}
		b.wantBytes(0, want)
		a.wantEmpty()
	}
}

func TestRingsWrapWithBatches(t *testing.T) {
	rdmatest.NeedRC(t) // SRD keeps no order, and has TestSRDInAnyOrder.
	near, far := openSubjects(t)
	small := func(dev *uverbs.Device) *side {
		return newSide(t, dev, uverbs.QPConfig{SendDepth: 5, RecvDepth: 5, MaxInline: 32, SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 5}))})
	}
	a, b := small(near), small(far)
	meet(a, b, nil)
	id := uint64(0)
	for round := range 100 {
		var sends []work.Send
		var recvs []work.Recv
		for i := range 1 + round%5 {
			id++
			sends = append(sends, work.Send{ID: id, Inline: pattern(id, 32)})
			recvs = append(recvs, work.Recv{ID: id, SGL: b.sgl(i*32, 32)})
			if id%2 == 0 { // Slots are reused by requests of the other form.
				a.fill(id, i*32, 32)
				sends[i].Inline, sends[i].SGL = nil, a.sgl(i*32, 32)
			}
		}
		Check(t, ErrOf(b.qp.PostRecv(recvs)))
		Check(t, a.post(sends...))
		for i, s := range sends {
			a.expect(s.ID, work.KindSend)
			b.expect(s.ID, work.KindRecv)
			b.wantBytes(i*32, pattern(s.ID, 32))
		}
	}
}

func TestInlineLimit(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{MaxInline: uverbs.Max}, nil)
	limitOf := func(transport uverbs.Transport) int {
		switch {
		case onSIW(t):
			return 80
		case onMLX5() && transport == uverbs.UD:
			return 940
		}
		return byDevice(512, 828, 32)
	}
	for _, transport := range a.dev.Transports() {
		limit := limitOf(transport)
		if got := Must(a.dev.QPLimits(uverbs.QPConfig{Transport: transport})).MaxInline; got != limit {
			t.Errorf("the inline limit of %s is %d, want %d", transport, got, limit)
		}
	}
	limit := limitOf(reliable(a.dev))
	if got := a.qp.Config().MaxInline; got != limit {
		t.Errorf("Max was granted %d, want %d", got, limit)
	}
	data := pattern(1, limit)
	b.recv(1, 0, 1024)
	Check(t, a.post(work.Send{Inline: data}))
	clear(data) // It was copied at the post.
	b.expect(1, work.KindRecv)
	b.wantBytes(0, pattern(1, limit))

	wantLimit(t, a.post(work.Send{Inline: make([]byte, limit+1)}), "inline", limit+1, limit)
	for _, size := range []int{limit + 1, 1 << 20} {
		_, err := a.pd.NewQP(uverbs.QPConfig{Transport: reliable(a.dev), SendCQ: a.cq, MaxInline: size})
		wantLimit(t, err, "MaxInline", size, limit)
		wantError(t, err, nil, fmt.Sprint(size), fmt.Sprint(limit))
	}
}

func TestSizeLimits(t *testing.T) {
	rdmatest.NeedDevice(t)
	s := newSide(t, openSubject(t), uverbs.QPConfig{MaxSendSGE: uverbs.Max, MaxRecvSGE: uverbs.Max})
	transport, sendSGE, recvSGE := reliable(s.dev), byDevice(32, 30, 2), byDevice(32, 32, 3)
	attr, limits := s.dev.Attr(), Must(s.dev.QPLimits(uverbs.QPConfig{Transport: transport}))
	if c := s.qp.Config(); c.MaxSendSGE != sendSGE || limits.MaxSendSGE != sendSGE || c.MaxRecvSGE != recvSGE || limits.MaxRecvSGE != recvSGE || c.SendDepth < 64 {
		t.Errorf("granted %+v with limits %+v", c, limits)
	}
	qp := func(c uverbs.QPConfig) error {
		c.SendCQ, c.Transport = s.cq, cmp.Or(c.Transport, transport)
		return ErrOf(s.pd.NewQP(c))
	}
	wantLimit(t, qp(uverbs.QPConfig{SendDepth: limits.SendDepth + 1}), "SendDepth", limits.SendDepth+1, limits.SendDepth)
	wantLimit(t, qp(uverbs.QPConfig{RecvDepth: limits.RecvDepth + 1}), "RecvDepth", limits.RecvDepth+1, limits.RecvDepth)
	wantLimit(t, qp(uverbs.QPConfig{MaxSendSGE: 33}), "MaxSendSGE", 33, sendSGE)
	wantLimit(t, qp(uverbs.QPConfig{MaxRecvSGE: 33}), "MaxRecvSGE", 33, recvSGE)
	pkeys := Must(s.dev.Port(1)).PKeyTableSize
	wantLimit(t, qp(uverbs.QPConfig{PKeyIndex: pkeys}), "PKeyIndex", pkeys, pkeys-1)
	wantLimit(t, ErrOf(s.dev.NewCQ(uverbs.CQConfig{Depth: attr.MaxCQDepth + 1})), "Depth", attr.MaxCQDepth+1, attr.MaxCQDepth)
	wantLimit(t, ErrOf(s.dev.NewCQ(uverbs.CQConfig{Vector: 1000})), "Vector", 1000, attr.CompletionVectors-1)
	wantError(t, qp(uverbs.QPConfig{SendDepth: -5}), uverbs.ErrInvalid, "SendDepth", "-5")
	wantError(t, qp(uverbs.QPConfig{MaxInline: -5}), uverbs.ErrInvalid, "MaxInline", "-5")
	wantError(t, qp(uverbs.QPConfig{Port: 2}), uverbs.ErrInvalid, "port 2")
	wantError(t, qp(uverbs.QPConfig{MTU: 1500}), uverbs.ErrInvalid, "1500")
	wantError(t, qp(uverbs.QPConfig{Transport: uverbs.UD, InitiatorDepth: 1}), uverbs.ErrInvalid, "UD has no reads")
	wantError(t, qp(uverbs.QPConfig{Transport: 9}), errors.ErrUnsupported, byDevice("RC, UC, UD", "RC, UC, UD", "UD, SRD"))
	wantError(t, ErrOf(s.pd.NewQP(uverbs.QPConfig{})), uverbs.ErrInvalid, "SendCQ")
	if onEFA() {
		return
	}
	srqSGE := byDevice(27, 31, 0)
	wantLimit(t, ErrOf(s.pd.NewSRQ(uverbs.SRQConfig{MaxSGE: srqSGE + 1})), "MaxSGE", srqSGE+1, srqSGE)
	wantLimit(t, ErrOf(s.pd.NewSRQ(uverbs.SRQConfig{Depth: attr.MaxSRQDepth + 1})), "Depth", attr.MaxSRQDepth+1, attr.MaxSRQDepth)
	if got := Must(s.pd.NewSRQ(uverbs.SRQConfig{MaxSGE: uverbs.Max})).Config().MaxSGE; got != srqSGE {
		t.Errorf("Max was granted an SRQ with %d SGEs", got)
	}
}

// The driver must grant the limits that the library reports.
func TestTheDeepestQueues(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.Slow(t)
	dev := openSubject(t)
	pd, cq := Must(dev.NewPD()), Must(dev.NewCQ(uverbs.CQConfig{Depth: uverbs.Max}))
	if limit := dev.Attr().MaxCQDepth; cq.Depth() < limit {
		t.Errorf("Max was granted a CQ of %d, and the limit is %d", cq.Depth(), limit)
	}
	if rdmatest.On(rdmatest.SoftRoCE) { // Its deepest QP needs more memory than the guest has.
		return
	}
	for _, transport := range dev.Transports() {
		for _, pieces := range []int{1, uverbs.Max} {
			config := uverbs.QPConfig{Transport: transport, SendCQ: cq, MaxSendSGE: pieces, MaxRecvSGE: pieces}
			limits := Must(dev.QPLimits(config))
			config.SendDepth, config.RecvDepth = uverbs.Max, uverbs.Max
			qp, err := pd.NewQP(config)
			Check(t, err)
			if got := qp.Config(); got.SendDepth < limits.SendDepth || got.RecvDepth < limits.RecvDepth {
				t.Errorf("granted %+v with limits %+v", got, limits)
			}
			Check(t, qp.Close())
		}
	}
}
