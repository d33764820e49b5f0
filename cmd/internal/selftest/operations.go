package selftest

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// immediate returns data whose bytes all differ, if the operation carries any.
func immediate(op work.Op, size int) uint32 {
	if op != work.SendImm && op != work.WriteImm {
		return 0
	}
	return 0xa1b2c300 + uint32(size%128)
}

// eachSize runs a step for each size up to most.
func (r *rig) eachSize(most int, step func(size int)) {
	for _, size := range r.sizes(most) {
		r.startStep("%s", byteCount(size))
		step(size)
	}
	r.notef("1 to %d bytes", most)
}

func checkSend(r *rig, op work.Op) {
	r.pair(plan{})
	r.eachSize(r.longestMessage(), func(size int) {
		m := r.message(size)
		m.Op, m.Imm = op, immediate(op, size)
		r.exchange(m)
	})
}

func checkWrite(r *rig, op work.Op) {
	r.pair(plan{})
	r.eachSize(longest, func(size int) { r.writeFrom(work.Send{Op: op, Imm: immediate(op, size)}, 5, span{3, size}) })
}

func checkRead(r *rig, _ work.Op) {
	r.pair(plan{})
	r.eachSize(longest, func(size int) { r.read(3, span{5, size}) })
}

func word(value uint64) []byte { return binary.NativeEndian.AppendUint64(nil, value) }

func checkAtomic(r *rig, op work.Op) {
	r.pair(plan{})
	// The sum carries through several bytes, which would show the wrong byte order.
	const start, operand = 0x01020304fffffff0, 0x1000000000000123
	target, result := span{24, 8}, span{40, 8}
	r.b.store(word(start), target)
	type step struct{ compare, old, now uint64 }
	steps := []step{{0, start, start + operand}, {0, start + operand, start + 2*operand}}
	if op == work.CompareSwap {
		steps = []step{{start + 1, start, start}, {start, start, operand}}
	}
	for _, s := range steps {
		r.startStep("on %#x, with Compare %#x and Value %#x", s.old, s.compare, uint64(operand))
		r.a.store(r.fresh(8), result)
		r.a.expect(word(s.old), result)
		r.b.expect(word(s.now), target)
		r.a.do(work.Send{Op: op, Compare: s.compare, Value: operand, SGL: r.a.sgl(result), Remote: r.b.mr.Remote(target.offset)})
		r.verify()
	}
}

func checkAtomicWrite(r *rig, op work.Op) {
	r.pair(plan{})
	const value = 0x1122334455667788
	r.startStep("storing %#x", value)
	r.write(work.Send{Op: op, Value: value}, word(value), 24)
}

func checkFlush(r *rig, op work.Op) {
	access := uverbs.RemoteFlush
	if op == work.FlushPersistent {
		access = uverbs.RemoteFlushPersistent
		if _, err := r.domain().Alloc(8, uverbs.MRConfig{Access: access}); errors.Is(err, syscall.EINVAL) {
			end(notTested, "it needs persistent memory")
		}
	}
	r.pair(plan{region: uverbs.MRConfig{Access: access}})
	for _, length := range []uint32{100, 0} {
		r.startStep("a write, and a flush with FlushLength %d", length)
		m := r.message(100)
		r.b.expect(m.data, span{0, 100})
		r.a.do(work.Send{Op: work.Write, SGL: m.SGL, Remote: r.b.mr.Remote(0)}, work.Send{Op: op, FlushLength: length, Remote: r.b.mr.Remote(0)})
		r.verify()
	}
}

// windowed makes a pair to whose memory windows can be bound.
func (r *rig) windowed() { r.pair(plan{region: uverbs.MRConfig{Access: uverbs.BindWindows}}) }

// bind has b open a window at this offset, and a write through it.
func (r *rig) bind(mw *uverbs.MW, offset int) work.Remote {
	const length = 100
	binding := must(mw.Bind(r.b.mr, offset, length, uverbs.RemoteWrite))
	r.b.do(work.Send{Op: work.Bind, Binding: binding})
	r.writeFrom(work.Send{Op: work.Write, Remote: binding.Remote}, offset, span{0, length})
	return binding.Remote
}

// wantRevoked fails the QP, so it comes last. UC would drop the write in silence.
func (r *rig) wantRevoked(remote work.Remote) {
	if r.transport == uverbs.RC {
		r.startStep("a write through a revoked window")
		r.a.wantRefused(work.Send{Op: work.Write, SGL: r.message(8).SGL, Remote: remote})
	}
}

func checkBind(r *rig, _ work.Op) {
	r.windowed()
	var revoked work.Remote
	for _, windowType := range []uverbs.MWType{uverbs.MWType1, uverbs.MWType2} {
		r.startStep("a window of type %d", windowType)
		mw, err := r.pd.NewMW(windowType)
		if errors.Is(err, errors.ErrUnsupported) {
			continue
		}
		ok(err)
		r.bind(mw, 1000*int(windowType))
		if windowType == uverbs.MWType1 {
			revoked = r.bind(mw, 3000)
			r.b.do(work.Send{Op: work.Bind, Binding: must(mw.Unbind())})
		}
		if r.note == "" {
			r.notef("type %d", windowType)
		} else {
			r.notef("types 1 and 2")
		}
	}
	if r.note == "" {
		failf("the device claims to bind windows, but creates none")
	}
	if revoked != (work.Remote{}) {
		r.wantRevoked(revoked)
	}
}

func checkInvalidate(r *rig, op work.Op) {
	const noWindow = "it needs a window of type 2 to revoke, and the device has none"
	if !r.supports(work.Bind) {
		end(notTested, noWindow)
	}
	r.windowed()
	mw, err := r.pd.NewMW(uverbs.MWType2)
	if errors.Is(err, errors.ErrUnsupported) {
		end(notTested, noWindow)
	}
	ok(err)
	// Only a window that has been revoked can be bound again.
	var remote work.Remote
	for round := 1; round <= 2; round++ {
		r.startStep("binding %d", round)
		remote = r.bind(mw, 1000*round)
		r.startStep("revoking binding %d", round)
		if op == work.LocalInvalidate {
			r.b.do(work.Send{Op: op, Invalidate: remote.Key})
			continue
		}
		m := r.message(100)
		m.Op, m.Invalidate = op, remote.Key
		r.exchange(m)
	}
	r.wantRevoked(remote)
}
