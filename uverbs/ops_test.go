package uverbs_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sizes straddle the MTU of 4096.
var sizes = []int{0, 1, 64, 4095, 4096, 4097, 70001}

func eachConnected(t *testing.T, test func(t *testing.T, a, b *side)) {
	rdmatest.NeedSoftRoCE(t)
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
		if transport == uverbs.UC && onSIW(t) {
			continue
		}
		t.Run(transport.String(), func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{Transport: transport, MaxSendSGE: 4, MaxRecvSGE: 4, MaxInline: 64}, nil)
			test(t, a, b)
		})
	}
}

func TestSend(t *testing.T) {
	eachConnected(t, func(t *testing.T, a, b *side) {
		for i, size := range sizes {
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
		writeAndTell(work.Send{Op: work.WriteImm, Inline: []byte("inline"), Remote: b.mr.Remote(0)}, 6)
		b.wantBytes(0, []byte("inline"))
	})
}

func TestScatterGather(t *testing.T) {
	eachConnected(t, func(t *testing.T, a, b *side) {
		want := slices.Concat(a.fill(1, 20000, 5000), a.fill(2, 0, 1), a.fill(3, 100, 3999))
		check(t, errOf(b.qp.PostRecv([]work.Recv{{ID: 1, SGL: []work.SGE{b.mr.Slice(50000, 7), b.mr.Slice(0, 6000), b.mr.Slice(30000, 4000)}}})))
		a.do(work.Send{SGL: []work.SGE{a.mr.Slice(20000, 5000), a.mr.Slice(0, 1), a.mr.Slice(9, 0), a.mr.Slice(100, 3999)}}, work.KindSend)
		if c := b.expect(1, work.KindRecv); c.Length != 9000 {
			t.Errorf("received %d bytes, want 9000", c.Length)
		}
		b.wantBytes(50000, want[:7])
		b.wantBytes(0, want[7:6007])
		b.wantBytes(30000, slices.Concat(want[6007:], make([]byte, 100)))
	})
}

func TestRead(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 4, MaxSendSGE: 2}, nil)
	for i, size := range sizes {
		want := b.fill(uint64(i), 11, size)
		half := size / 2
		sgl := []work.SGE{a.mr.Slice(100000, half), a.mr.Slice(0, size-half)}
		if onSIW(t) { // An iWARP read lands in one piece.
			wantLimit(t, a.post(work.Send{Op: work.Read, SGL: sgl, Remote: b.mr.Remote(11)}), "SGEs", 2, 1)
			half, sgl = 0, a.sgl(0, size)
		}
		if c := a.do(work.Send{ID: 1, Op: work.Read, SGL: sgl, Remote: b.mr.Remote(11)}, work.KindRead); int(c.Length) != size {
			t.Errorf("read %d bytes, want %d", c.Length, size)
		}
		a.wantBytes(100000, want[:half])
		a.wantBytes(0, want[half:])
	}
	b.wantEmpty()
}

func TestAtomics(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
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
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	flushable, err := b.pd.Alloc(4096, uverbs.MRConfig{Access: uverbs.RemoteWrite | uverbs.RemoteFlush})
	if rdmatest.OnKernel("6.1") {
		wantError(t, err, errors.ErrUnsupported, "RemoteFlush")
		for _, op := range []work.Op{work.AtomicWrite, work.Flush, work.FlushPersistent} {
			wantError(t, a.post(work.Send{Op: op, Remote: b.mr.Remote(0)}), errors.ErrUnsupported, op.String())
			if a.dev.Supports(uverbs.RC, op) {
				t.Errorf("6.1 claims %s", op)
			}
		}
		return
	}
	check(t, err)
	a.do(work.Send{Op: work.AtomicWrite, Value: 0x1122334455667788, Remote: b.mr.Remote(8)}, work.KindAtomicWrite)
	b.wantBytes(8, binary.NativeEndian.AppendUint64(nil, 0x1122334455667788))

	for i, length := range []uint32{100, 0} {
		want := a.fill(uint64(i), 0, 100)
		check(t, a.post(work.Send{Op: work.Write, Flags: work.Unsignaled, SGL: a.sgl(0, 100), Remote: flushable.Remote(0)}))
		a.do(work.Send{ID: 1, Op: work.Flush, FlushLength: length, Remote: flushable.Remote(0)}, work.KindFlush)
		if !slices.Equal(flushable.Bytes()[:100], want) {
			t.Error("the write before the flush has not landed")
		}
	}
	wantError(t, errOf(b.pd.Alloc(4096, uverbs.MRConfig{Access: uverbs.RemoteFlushPersistent})), nil, "persistent memory")
	wantError(t, a.outcome(work.Send{Op: work.FlushPersistent, FlushLength: 8, Remote: flushable.Remote(0)}), work.RemoteAccess)
}

func TestFenceHoldsASendUntilAReadHasLanded(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	want := b.fill(1, 0, 50000)
	b.recv(1, 100000, 50000)
	check(t, a.post(
		work.Send{Op: work.Read, Flags: work.Unsignaled, SGL: a.sgl(0, 50000), Remote: b.mr.Remote(0)},
		work.Send{ID: 2, Flags: work.Fence, SGL: a.sgl(0, 50000)}))
	a.expect(2, work.KindSend)
	b.expect(1, work.KindRecv)
	b.wantBytes(100000, want)
}

func TestUnsignaledSends(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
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
	rdmatest.NeedSoftRoCE(t)
	dev := openSubject(t)
	small := func() *side {
		return newSide(t, dev, uverbs.QPConfig{SendDepth: 5, RecvDepth: 5, MaxInline: 32, SendCQ: must(dev.NewCQ(uverbs.CQConfig{Depth: 5}))})
	}
	a, b := small(), small()
	connect(t, a.qp, b.qp, nil)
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
		check(t, errOf(b.qp.PostRecv(recvs)))
		check(t, a.post(sends...))
		for i, s := range sends {
			a.expect(s.ID, work.KindSend)
			b.expect(s.ID, work.KindRecv)
			b.wantBytes(i*32, pattern(s.ID, 32))
		}
	}
}

func TestInlineLimit(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{MaxInline: uverbs.Max}, nil)
	limit := 512
	if onSIW(t) {
		limit = 80
	}
	for _, transport := range a.dev.Transports() {
		if got := must(a.dev.QPLimits(uverbs.QPConfig{Transport: transport})).MaxInline; got != limit {
			t.Errorf("the inline limit of %s is %d, want %d", transport, got, limit)
		}
	}
	if got := a.qp.Config().MaxInline; got != limit {
		t.Errorf("Max was granted %d, want %d", got, limit)
	}
	data := pattern(1, limit)
	b.recv(1, 0, 1024)
	check(t, a.post(work.Send{Inline: data}))
	clear(data) // It was copied at the post.
	b.expect(1, work.KindRecv)
	b.wantBytes(0, pattern(1, limit))

	wantLimit(t, a.post(work.Send{Inline: make([]byte, limit+1)}), "inline", limit+1, limit)
	for _, size := range []int{limit + 1, 1 << 20} {
		_, err := a.pd.NewQP(uverbs.QPConfig{SendCQ: a.cq, MaxInline: size})
		wantLimit(t, err, "MaxInline", size, limit)
		wantError(t, err, nil, fmt.Sprint(size), fmt.Sprint(limit))
	}
}

func TestSizeLimits(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	s := newSide(t, open(t, "rxe0"), uverbs.QPConfig{MaxSendSGE: uverbs.Max, MaxRecvSGE: uverbs.Max})
	attr, limits := s.dev.Attr(), must(s.dev.QPLimits(uverbs.QPConfig{}))
	if c := s.qp.Config(); c.MaxSendSGE != limits.MaxSendSGE || c.MaxRecvSGE != limits.MaxRecvSGE || c.MaxSendSGE != 32 || c.SendDepth < 64 {
		t.Errorf("granted %+v with limits %+v", c, limits)
	}
	qp := func(c uverbs.QPConfig) error { c.SendCQ = s.cq; return errOf(s.pd.NewQP(c)) }
	wantLimit(t, qp(uverbs.QPConfig{SendDepth: limits.SendDepth + 1}), "SendDepth", limits.SendDepth+1, limits.SendDepth)
	wantLimit(t, qp(uverbs.QPConfig{RecvDepth: limits.RecvDepth + 1}), "RecvDepth", limits.RecvDepth+1, limits.RecvDepth)
	wantLimit(t, qp(uverbs.QPConfig{MaxSendSGE: 33}), "MaxSendSGE", 33, 32)
	wantLimit(t, qp(uverbs.QPConfig{MaxRecvSGE: 33}), "MaxRecvSGE", 33, 32)
	wantLimit(t, qp(uverbs.QPConfig{PKeyIndex: 1}), "PKeyIndex", 1, 0)
	wantLimit(t, errOf(s.dev.NewCQ(uverbs.CQConfig{Depth: attr.MaxCQDepth + 1})), "Depth", attr.MaxCQDepth+1, attr.MaxCQDepth)
	wantLimit(t, errOf(s.dev.NewCQ(uverbs.CQConfig{Vector: 1000})), "Vector", 1000, attr.CompletionVectors-1)
	wantLimit(t, errOf(s.pd.NewSRQ(uverbs.SRQConfig{MaxSGE: 28})), "MaxSGE", 28, 27)
	wantLimit(t, errOf(s.pd.NewSRQ(uverbs.SRQConfig{Depth: attr.MaxSRQDepth + 1})), "Depth", attr.MaxSRQDepth+1, attr.MaxSRQDepth)
	wantError(t, qp(uverbs.QPConfig{SendDepth: -5}), uverbs.ErrInvalid, "SendDepth", "-5")
	wantError(t, qp(uverbs.QPConfig{MaxInline: -5}), uverbs.ErrInvalid, "MaxInline", "-5")
	wantError(t, qp(uverbs.QPConfig{Port: 2}), uverbs.ErrInvalid, "port 2")
	wantError(t, qp(uverbs.QPConfig{MTU: 1500}), uverbs.ErrInvalid, "1500")
	wantError(t, qp(uverbs.QPConfig{Transport: uverbs.UC, InitiatorDepth: 1}), uverbs.ErrInvalid, "UC has no reads")
	wantError(t, qp(uverbs.QPConfig{Transport: 9}), errors.ErrUnsupported, "RC, UC, UD")
	wantError(t, errOf(s.pd.NewQP(uverbs.QPConfig{})), uverbs.ErrInvalid, "SendCQ")
	if got := must(s.dev.NewCQ(uverbs.CQConfig{Depth: uverbs.Max})).Depth(); got < attr.MaxCQDepth {
		t.Errorf("Max was granted a CQ of %d, and the limit is %d", got, attr.MaxCQDepth)
	}
	if got := must(s.pd.NewSRQ(uverbs.SRQConfig{MaxSGE: uverbs.Max})).Config().MaxSGE; got != 27 {
		t.Errorf("Max was granted an SRQ with %d SGEs", got)
	}
}
