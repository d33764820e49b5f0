package uverbs_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// scatter names length bytes from offset as up to most pieces, some of them empty.
func (s *side) scatter(random *rand.Rand, offset, length, most int) (sgl []work.SGE) {
	for range random.IntN(most) {
		n := random.IntN(length+1) * random.IntN(2)
		sgl = append(sgl, s.mr.Slice(offset, n))
		offset, length = offset+n, length-n
	}
	return append(sgl, s.mr.Slice(offset, length))
}

// The queues are short and the requests of every size, so they wrap round at every place.
func TestDataArrivesWhateverTheRequestsShape(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	rdmatest.Slow(t)
	config := uverbs.QPConfig{SendDepth: 2, RecvDepth: 2, MaxSendSGE: 9, MaxRecvSGE: 9, MaxInline: 300, InitiatorDepth: 1}
	if onEFA() {
		config.MaxSendSGE, config.MaxRecvSGE, config.MaxInline = uverbs.Max, uverbs.Max, uverbs.Max
	}
	a, b := pair(t, config, nil)
	config = a.qp.Config()
	random := rand.New(rand.NewPCG(1, 2))
	kinds := map[work.Op]work.Kind{work.Write: work.KindWrite, work.WriteImm: work.KindWrite, work.Read: work.KindRead}
	for id := range uint64(1000) {
		s := work.Send{ID: id, Op: []work.Op{work.SendMessage, work.SendImm, work.Write, work.WriteImm, work.Read}[random.IntN(5)]}
		length, from, to, arrival := random.IntN(config.MaxInline+1), a, b, work.KindRecv
		if s.Op == work.Read {
			from, to = b, a
		}
		want := from.fill(id, 0, length)
		clear(to.mr.Bytes()[:length+1])
		switch rdma := s.Op >= work.Write; {
		case rdma && onEFA():
			s.SGL = a.sgl(0, length)
		case s.Op != work.Read && random.IntN(2) == 0:
			s.Inline = want
		default:
			s.SGL = a.scatter(random, 0, length, config.MaxSendSGE)
		}
		if s.Op >= work.Write {
			s.Remote, arrival = b.mr.Remote(0), work.KindRecvWrite
		}
		hasImm, receives := s.Op == work.SendImm || s.Op == work.WriteImm, s.Op != work.Read && s.Op != work.Write
		if hasImm {
			s.Imm = random.Uint32()
		}
		if receives {
			Check(t, ErrOf(b.qp.PostRecv([]work.Recv{{ID: ^id, SGL: b.scatter(random, 0, length+1, config.MaxRecvSGE)}})))
		}
		if c := a.do(s, kinds[s.Op]); s.Op == work.Read && int(c.Length) != length {
			t.Fatalf("%+v gave %+v", s, c)
		}
		if receives {
			if c := b.expect(^id, arrival); int(c.Length) != length || c.Imm != s.Imm || hasImm != (c.Flags&work.HasImm != 0) {
				t.Fatalf("%+v arrived as %+v", s, c)
			}
		}
		to.wantBytes(0, append(want, 0))
	}
}

// EFA's completions hold a length in two halves, and a piece of a receive has only the one.
func TestEFALengthsPassSixteenBits(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	const length = 70001
	a, b := pair(t, uverbs.QPConfig{}, nil)
	want := a.fill(1, 0, length)
	b.recv(1, 0, 0)
	a.do(work.Send{Op: work.WriteImm, SGL: a.sgl(0, length), Remote: b.mr.Remote(0)}, work.KindWrite)
	if c := b.expect(1, work.KindRecvWrite); c.Length != length {
		t.Errorf("got %+v", c)
	}
	b.wantBytes(0, want)
	b.recv(2, length, 1<<16+1)
	a.do(work.Send{SGL: a.sgl(0, 100)}, work.KindSend)
	b.expect(2, work.KindRecv)
	b.wantBytes(length, want[:100])
}

// EFA numbers QPs and address handles from zero, and reuses a number at once.
func TestZeroIsANumberLikeAnyOther(t *testing.T) {
	dev := open(t, rdmatest.NeedDevice(t, rdmatest.EFA).Device)
	cq := Must(dev.NewCQ(uverbs.CQConfig{}))
	for tag := uint64(1); tag <= 2; tag++ {
		s := newSide(t, dev, uverbs.QPConfig{SendCQ: cq, Tag: tag})
		meet(s, s, nil)
		var e uverbs.Endpoint
		Check(t, e.UnmarshalText(Must(Must(s.qp.Endpoint()).MarshalText())))
		if e.QP != 0 || s.to.QP != 0 {
			t.Fatalf("the first QP is %d, in %v", s.to.QP, e)
		}
		s.recv(tag, 0, 8)
		Check(t, s.post(work.Send{ID: tag}))
		if tag == 1 { // Its completions stay its own, unpolled, when the next takes its number.
			eventually(t, "the send has been carried out", func() bool { return s.qp.Unpolled() == 2 })
			Check(t, s.qp.Close())
			continue
		}
		for _, want := range []uint64{1, 1, 2, 2} {
			if c := s.next(); c.Err() != nil || c.ID != want || c.Tag != want || c.QP != 0 || c.SourceQP != 0 {
				t.Errorf("got %+v, want a completion of QP 0 with tag %d", c, want)
			}
		}
	}
}

func TestAFailureOnMLX5FlushesEvenUnsignalledSends(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	write := func(id uint64, flags work.Flags) work.Send {
		return work.Send{ID: id, Op: work.Write, Flags: flags, SGL: a.sgl(0, 1), Remote: b.mr.Remote(0)}
	}
	bad := write(2, work.Unsignaled)
	bad.SGL[0].Key ^= 0x5500
	Check(t, a.post(write(1, work.Unsignaled), bad, write(3, work.Unsignaled), write(4, 0)))
	if c := a.next(); c.ID != 2 || c.Status != work.LocalProtection {
		t.Errorf("got %+v", c)
	}
	a.wantFlushed(3, 4)
}

// The queue is as full of unsignalled sends as it can be, and mlx5 frees none of them by itself.
func TestDrainOnMLX5AfterUnsignalledSends(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UD} {
		a, _ := pair(t, uverbs.QPConfig{Transport: transport, SendDepth: 4}, nil)
		var want, got []uint64
		for id := uint64(1); id < uint64(a.qp.Config().SendDepth); id++ {
			Check(t, a.post(work.Send{ID: id, Flags: work.Unsignaled}))
			want = append(want, id)
		}
		for _, c := range Must(a.qp.Drain(a.ctx)) {
			got = append(got, c.ID)
		}
		// RC's wait for the peer's receives. Of UD's, only those that had not gone yet are flushed.
		if transport == uverbs.UD {
			want = want[len(want)-len(got):]
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", transport, got, want)
		}
	}
}

func TestTimestampsComeOnlyWhenAskedFor(t *testing.T) {
	dev := open(t, rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE).Device)
	a, b := newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Timestamps: true}))}), newSide(t, dev, uverbs.QPConfig{})
	meet(a, b, nil)
	last := uint64(0)
	for range 3 {
		b.recv(0, 0, 0)
		stamp, none := a.do(work.Send{}, work.KindSend).Timestamp, b.expect(0, work.KindRecv).Timestamp
		if stamp <= last || none != 0 {
			t.Errorf("after %#x came %#x, and %#x on the plain CQ", last, stamp, none)
		}
		last = stamp
	}
	if hz := dev.Attr().ClockHz; hz != 156_250_000 {
		t.Errorf("the clock runs at %d Hz", hz)
	}
}
