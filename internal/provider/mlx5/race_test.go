//go:build linux

package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// cut names length bytes from offset as up to most pieces, some of them empty.
func cut(random *rand.Rand, mr *uverbs.MR, offset, length, most int) (pieces []work.SGE) {
	for range random.IntN(most) {
		n := random.IntN(length+1) * random.IntN(2)
		pieces = append(pieces, mr.Slice(offset, n))
		offset, length = offset+n, length-n
	}
	return append(pieces, mr.Slice(offset, length))
}

// The queue is short and the requests of every size, so they wrap round it at every place.
func TestDataArrivesWhateverTheRequestsShape(t *testing.T) {
	eachModel(t, func(t *testing.T, r *rig) {
		const half, sges = regionSize / 2, 9
		random, memory := rand.New(rand.NewPCG(1, 2)), r.mr.Bytes()
		a, b := r.newPair(uverbs.QPConfig{SendDepth: 2, RecvDepth: 2, MaxSendSGE: sges, MaxRecvSGE: sges, MaxInline: 300})
		kinds := map[work.Op]work.Kind{work.Write: work.KindWrite, work.WriteImm: work.KindWrite, work.Read: work.KindRead}
		for id := range uint64(3000) {
			from, length := random.IntN(half/2), random.IntN(a.Config().MaxInline+1)
			clear(memory[half:][:length+1])
			s := work.Send{ID: id, Op: []work.Op{work.SendMessage, work.SendImm, work.Write, work.WriteImm, work.Read}[random.IntN(5)]}
			switch {
			case s.Op == work.Read:
				s.SGL, s.Remote = cut(random, r.mr, half, length, sges), r.mr.Remote(from)
			case random.IntN(2) == 0:
				s.Inline = memory[from:][:length]
			default:
				s.SGL = cut(random, r.mr, from, length, sges)
			}
			want := work.Completion{ID: ^id, QP: b.Number(), Kind: work.KindRecv, Length: uint32(length)}
			if s.Op == work.Write || s.Op == work.WriteImm {
				s.Remote, want.Kind = r.mr.Remote(half), work.KindRecvWrite
			}
			if s.Op == work.SendImm || s.Op == work.WriteImm {
				s.Imm = random.Uint32()
				want.Imm, want.Flags = s.Imm, work.HasImm
			}
			receives := s.Op != work.Read && s.Op != work.Write
			if receives {
				b.recv(^id, cut(random, r.mr, half, length+1, sges)...)
			}
			a.send(s)
			if c := a.expect(id, work.Success); c.Kind != kinds[s.Op] || s.Op == work.Read && c.Length != uint32(length) {
				t.Fatalf("%+v gave %+v", s, c)
			}
			if receives {
				if got := wait(t, b.cq); got != want {
					t.Fatalf("%+v arrived as %+v, not %+v", s, got, want)
				}
			}
			if !bytes.Equal(memory[half:][:length], memory[from:][:length]) || memory[half+length] != 0 {
				t.Fatalf("%+v moved the wrong bytes", s)
			}
		}
	})
}

func TestAtomics(t *testing.T) {
	r := newLoopback(t, fakedev.MLX5{})
	a, memory := r.newLoop(uverbs.QPConfig{}), r.mr.Bytes()
	const start = 0x0102030405060708
	binary.NativeEndian.PutUint64(memory, start)
	for _, step := range []struct {
		work.Send
		kind     work.Kind
		old, now uint64
	}{
		{work.Send{Op: work.FetchAdd, Value: 0xff}, work.KindFetchAdd, start, start + 0xff},
		{work.Send{Op: work.CompareSwap, Compare: start, Value: 1}, work.KindCompareSwap, start + 0xff, start + 0xff},
		{work.Send{Op: work.CompareSwap, Compare: start + 0xff, Value: 1, Flags: work.Fence}, work.KindCompareSwap, start + 0xff, 1},
	} {
		step.SGL, step.Remote = sgl(r.mr.Slice(8, 8)), r.mr.Remote(0)
		a.send(step.Send)
		c := a.expect(0, work.Success)
		now, old := binary.NativeEndian.Uint64(memory), binary.NativeEndian.Uint64(memory[8:])
		if c.Kind != step.kind || c.Length != 8 || old != step.old || now != step.now {
			t.Errorf("%+v fetched %#x, left %#x, and gave %+v", step, old, now, c)
		}
	}
}

func TestDatagramsCanBeAnswered(t *testing.T) {
	for name, test := range map[string]struct {
		model   fakedev.MLX5
		address uverbs.Address
	}{
		"InfiniBand":          {fakedev.MLX5{}, uverbs.Address{LID: 0x11, ServiceLevel: 9}},
		"InfiniBand with GRH": {fakedev.MLX5{}, uverbs.Address{LID: 0x11, GID: netip.MustParseAddr("fe80::2:c903:0:1"), FlowLabel: 0xabcde, TrafficClass: 0x28}},
		"RoCE v2":             {fakedev.MLX5{RoCE: true}, uverbs.Address{GID: netip.MustParseAddr("192.0.2.1"), TrafficClass: 0x28}},
	} {
		t.Run(name, func(t *testing.T) {
			r, config := newLoopback(t, test.model), uverbs.QPConfig{Transport: uverbs.UD, SendDepth: 2, MaxInline: uverbs.Max}
			from, to, address, memory := r.newEnd(config), r.newEnd(config), test.address, r.mr.Bytes()
			address.Source = r.gid
			check(errors.Join(from.Activate(), to.Activate()))
			for length := from.Config().MaxInline; length >= 0; length -= 47 {
				ah, data := must(r.pd.NewAH(address)), memory[4096+length:][:length]
				to.recv(1, r.mr.Slice(0, 4096))
				from.send(work.Send{ID: 2, Op: work.SendImm, Imm: 7, Inline: data, To: ah.Dest(to.Number(), qkey)})
				check(ah.Close())
				from.expect(2, work.Success)
				c := to.expect(1, work.Success)
				if !bytes.Equal(memory[work.GRHSize:c.Length], data) || c.SourceQP != from.Number() || c.Imm != 7 || c.Port != 1 {
					t.Fatalf("%d bytes arrived as %+v", length, c)
				}
				address = must(to.ReplyAddress(&c, memory))
				back := address
				if back.Port, back.Source, back.HopLimit = 0, (uverbs.GID{}), 0; back != test.address {
					t.Fatalf("the way back is %+v", address)
				}
				from, to = to, from
			}
		})
	}
}

func TestWindowsGrantAndRevoke(t *testing.T) {
	for name, test := range map[string]struct {
		windowType uverbs.MWType
		revoke     func(owner, peer end, mw *uverbs.MW, key work.RKey)
	}{
		"unbind": {uverbs.MWType1, func(owner, _ end, mw *uverbs.MW, _ work.RKey) {
			owner.send(work.Send{Op: work.Bind, Binding: must(mw.Unbind())})
			owner.expect(0, work.Success)
		}},
		"local invalidate": {uverbs.MWType2, func(owner, _ end, _ *uverbs.MW, key work.RKey) {
			owner.send(work.Send{Op: work.LocalInvalidate, Invalidate: key})
			if c := owner.expect(0, work.Success); c.Kind != work.KindLocalInvalidate {
				owner.rig.Errorf("got %+v", c)
			}
		}},
		"send with invalidate": {uverbs.MWType2, func(owner, peer end, _ *uverbs.MW, key work.RKey) {
			owner.recv(0)
			peer.send(work.Send{Op: work.SendInvalidate, Invalidate: key})
			peer.expect(0, work.Success)
			if c := owner.expect(0, work.Success); c.Flags != work.HasInvalidate || c.Imm != uint32(key) {
				owner.rig.Errorf("got %+v", c)
			}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newLoopback(t, fakedev.MLX5{})
			owner, peer := r.newPair(uverbs.QPConfig{SendDepth: 2})
			mw := must(r.pd.NewMW(test.windowType))
			var write work.Send
			for round := range 300 { // The keys and the ring both go round.
				binding := must(mw.Bind(r.mr, round, 4, uverbs.RemoteWrite))
				owner.send(work.Send{ID: 1, Op: work.Bind, Binding: binding})
				if c := owner.expect(1, work.Success); c.Kind != work.KindBind {
					t.Fatalf("got %+v", c)
				}
				write = work.Send{ID: 2, Op: work.Write, Inline: []byte{1, 2, 3, byte(round)}, Remote: binding.Remote}
				peer.send(write)
				peer.expect(2, work.Success)
				if got := r.mr.Bytes()[round:][:4]; !bytes.Equal(got, write.Inline) {
					t.Fatalf("the window holds %v", got)
				}
				test.revoke(owner, peer, mw, binding.Remote.Key)
			}
			peer.send(write)
			peer.expect(2, work.RemoteAccess)
		})
	}
}

func TestAFailureFlushesWhatFollows(t *testing.T) {
	r := newLoopback(t, fakedev.MLX5{})
	a, _ := r.newPair(uverbs.QPConfig{})
	bad := r.mr.Slice(0, 1)
	bad.Key++
	a.recv(5)
	write := func(id uint64, flags work.Flags, pieces ...work.SGE) work.Send {
		return work.Send{ID: id, Op: work.Write, Flags: flags, SGL: pieces, Remote: r.mr.Remote(0)}
	}
	a.send(write(1, work.Unsignaled), write(2, work.Unsignaled, bad), write(3, work.Unsignaled), write(4, 0))
	if c := a.expect(2, work.LocalProtection); c.VendorError != 0x51 {
		t.Errorf("got %+v", c)
	}
	for id := range uint64(3) {
		a.expect(3+id, work.Flushed)
	}
	a.recv(6)
	a.expect(6, work.Flushed)
}

func TestDrainReturnsEveryRequest(t *testing.T) {
	for name, config := range map[string]uverbs.QPConfig{"RC": {}, "UC": {Transport: uverbs.UC}, "UD": {Transport: uverbs.UD}, "SRQ": {}} {
		t.Run(name, func(t *testing.T) {
			r := newLoopback(t, fakedev.MLX5{})
			var want []uint64
			if config.SendDepth = 4; name == "SRQ" {
				config.SRQ = must(r.pd.NewSRQ(uverbs.SRQConfig{}))
			}
			a, s := r.newEnd(config), work.Send{Flags: work.Unsignaled}
			if name == "UD" {
				check(a.Activate())
				s.To = must(r.pd.NewAH(uverbs.Address{LID: 0x11})).Dest(1, qkey)
			} else {
				connect(a, r.newEnd(uverbs.QPConfig{Transport: config.Transport}))
			}
			// The queue is as full of unsignalled sends as it can be. Only RC's wait for the peer's receives.
			for s.ID = 1; s.ID < uint64(a.Config().SendDepth); s.ID++ {
				if a.send(s); config.Transport == uverbs.RC {
					want = append(want, s.ID)
				}
			}
			for id := uint64(100); id < 100+uint64(a.Config().RecvDepth); id++ {
				a.recv(id)
				want = append(want, id)
			}
			if got := ids(must(a.Drain(t.Context()))); !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		})
	}
}

func TestCountersPassSixteenBits(t *testing.T) {
	r := newLoopback(t, fakedev.MLX5{})
	srq := must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 3}))
	a, b := r.newEnd(uverbs.QPConfig{SendCQ: r.newCQ(3)}), r.newEnd(uverbs.QPConfig{SendCQ: r.newCQ(3), SRQ: srq})
	connect(a, b)
	for id := range uint64(1<<16 + 10) {
		a.recv(id)
		must(srq.PostRecv([]work.Recv{{ID: id}}))
		a.send(work.Send{ID: id + 1})
		b.send(work.Send{ID: id + 2})
		if got := ids(append(pollAll(a.cq), pollAll(b.cq)...)); !slices.Equal(got, []uint64{id + 1, id, id, id + 2}) {
			t.Fatalf("round %d gave %v", id, got)
		}
	}
}

func TestTimestampsComeOnlyWhenAskedFor(t *testing.T) {
	r := newLoopback(t, fakedev.MLX5{})
	a, b := r.newEnd(uverbs.QPConfig{SendCQ: must(r.dev.NewCQ(uverbs.CQConfig{Timestamps: true}))}), r.newEnd(uverbs.QPConfig{})
	connect(a, b)
	last := uint64(1 << 40)
	for range 3 {
		b.recv(0)
		a.send(work.Send{})
		stamp, none := a.expect(0, work.Success).Timestamp, b.expect(0, work.Success).Timestamp
		if stamp < last || stamp > 2<<40 || none != 0 {
			t.Errorf("after %#x came %#x, and %#x on the plain CQ", last, stamp, none)
		}
		last = stamp
	}
	if hz := r.dev.Attr().ClockHz; hz != 156_250_000 {
		t.Errorf("the clock runs at %d Hz", hz)
	}
}

// Each receiver reposts at once to an SRQ that has no slot to spare, while its CQ is resized.
func TestManyGoroutinesShareAnSRQ(t *testing.T) {
	const pairs, messages = 4, 1000
	r := newLoopback(t, fakedev.MLX5{})
	srq := must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 15}))
	post := func(slot uint64) { must(srq.PostRecv([]work.Recv{{ID: slot, SGL: sgl(r.mr.Slice(int(slot)*8, 8))}})) }
	for slot := range srq.Config().Depth {
		post(uint64(slot))
	}
	var group sync.WaitGroup
	defer group.Wait()
	for range pairs {
		a, b := r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{SRQ: srq})
		connect(a, b)
		room := make(chan struct{}, a.Config().SendDepth)
		group.Go(func() {
			for id := range uint64(messages) {
				room <- struct{}{}
				a.send(work.Send{ID: id, Inline: binary.BigEndian.AppendUint64(nil, id)})
			}
		})
		group.Go(func() {
			for id := range uint64(messages) {
				if c := wait(t, a.cq); c.ID != id || c.Status != work.Success {
					t.Errorf("send %d gave %+v", id, c)
				}
				<-room
			}
		})
		group.Go(func() {
			for id := range uint64(messages) {
				c := wait(t, b.cq)
				if got := binary.BigEndian.Uint64(r.mr.Bytes()[c.ID*8:]); got != id {
					t.Errorf("message %d arrived as %d", id, got)
				}
				post(c.ID)
			}
		})
		group.Go(func() {
			for round := range 50 {
				check(b.cq.Resize(32 << (round % 3)))
			}
		})
	}
}

func TestCloseRacesWithPostsAndPolls(t *testing.T) {
	r := newLoopback(t, fakedev.MLX5{})
	for round := range uint64(50) {
		cq := r.newCQ(4096)
		var group sync.WaitGroup
		group.Go(func() {
			var batch [4]work.Completion
			for {
				n, err := cq.Wait(t.Context(), batch[:])
				if err != nil {
					return
				}
				for _, c := range batch[:n] {
					if c.ID != c.Tag || c.Status != work.Success {
						t.Errorf("got %+v", c)
					}
				}
			}
		})
		for tag := 3*round + 1; tag <= 3*round+3; tag++ { // Each takes the index of the one before.
			a, started := r.newLoop(uverbs.QPConfig{SendCQ: cq, Tag: tag}), make(chan struct{})
			group.Go(func() {
				for i := range 1000 {
					_, err := a.PostSend([]work.Send{{ID: tag, Op: work.Write, Remote: r.mr.Remote(0)}})
					if i == 0 {
						close(started)
					}
					if err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
						return
					}
				}
			})
			<-started
			check(a.Close())
		}
		check(cq.Close())
		group.Wait()
	}
}
