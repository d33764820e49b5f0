package uverbs_test

import (
	"errors"
	"net/netip"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const qkey = 0x11223344

func datagramSide(t testing.TB, dev *uverbs.Device) *side {
	s := newSide(t, dev, uverbs.QPConfig{Transport: uverbs.UD, QKey: qkey, MaxInline: 32})
	Check(t, s.qp.Activate())
	return s
}

// addressesOf returns each form of address by which a side can be reached.
func addressesOf(s *side) []uverbs.Address {
	own := s.address()
	own.TrafficClass, own.FlowLabel = 0x68, 0x12345
	switch {
	case onEFA():
		return []uverbs.Address{s.address()}
	case !onRoCE():
		own.GRHOptional = false
		return []uverbs.Address{own, s.address(), {LID: own.LID}}
	}
	all := []uverbs.Address{own}
	for _, gid := range Must(s.dev.GIDs(1)) {
		if gid.Type == uverbs.GIDRoCEv2 && gid.Addr.Is6() && gid.Addr.IsGlobalUnicast() {
			own.GID = gid.Addr
			all = append(all, own)
		}
	}
	return all
}

func TestDatagramsAndReplies(t *testing.T) {
	rdmatest.NeedDevice(t)
	near, far := openSubjects(t)
	a, b := datagramSide(t, near), datagramSide(t, far)
	for _, address := range addressesOf(b) {
		if near != far && onRoCE() && address.GID.Is6() {
			// The kernel routes this host's IPv6 addresses by loopback, and would send to the near port's own MAC.
			wantError(t, ErrOf(a.pd.NewAH(address)), uverbs.ErrNoGID, address.GID.String())
			continue
		}
		ah := Must(a.pd.NewAH(address))
		source, routed := ah.Address().Source.Addr, address.GID.IsValid() && !address.GRHOptional && !onEFA()
		if routed && near == far && source != address.GID {
			t.Errorf("the source for %s is %s", address.GID, source)
		}
		for i, size := range []int{0, 1, 4096} {
			want := a.fill(uint64(i), 0, size)
			b.recv(1, 0, work.GRHSize+size)
			a.do(work.Send{Op: work.SendImm, Imm: 77, SGL: a.sgl(0, size), To: ah.Dest(b.qp.Number(), qkey)}, work.KindSend)
			c := b.expect(1, work.KindRecv)
			b.wantBytes(work.GRHSize, want)
			if c.HasGRH() != routed || c.SourceQP != a.qp.Number() || int(c.Length) != work.GRHSize+size || c.Imm != 77 {
				t.Fatalf("%d bytes for %+v were received as %+v", size, address, c)
			}

			back, err := b.qp.ReplyAddress(&c, b.mr.Bytes())
			if onEFA() { // Its completions do not name the sender.
				wantError(t, err, errors.ErrUnsupported)
				back, err = a.address(), nil
			}
			Check(t, err)
			if back.LID != a.address().LID || routed && (back.GID != source || back.Source.Addr != address.GID || back.TrafficClass != 0x68) {
				t.Errorf("the reply address for %+v is %+v", address, back)
			}
			a.recv(2, 0, 100)
			b.do(work.Send{Inline: []byte("reply"), To: Must(b.pd.NewAH(back)).Dest(c.SourceQP, qkey)}, work.KindSend)
			a.expect(2, work.KindRecv)
			a.wantBytes(work.GRHSize, []byte("reply"))
			if routed {
				wantError(t, ErrOf(b.qp.ReplyAddress(&c, make([]byte, 40))), uverbs.ErrInvalid, "routing header")
			}
			if routed && near == far {
				wantError(t, ErrOf(a.qp.ReplyAddress(&c, b.mr.Bytes())), uverbs.ErrInvalid, "not of a datagram")
			}
		}
	}
}

func TestADatagramWithTheWrongQKeyIsDropped(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{Transport: uverbs.UD, QKey: qkey, MaxInline: 32}, nil)
	b.recv(1, 0, 100)
	wrong := a.to
	wrong.QKey++
	a.do(work.Send{Inline: []byte("wrong"), To: wrong}, work.KindSend)
	a.do(work.Send{Inline: []byte("right")}, work.KindSend)
	b.expect(1, work.KindRecv)
	b.wantBytes(work.GRHSize, []byte("right"))
}

func TestRefusedDatagrams(t *testing.T) {
	rdmatest.NeedDevice(t)
	dev := openSubject(t)
	a, b := datagramSide(t, dev), datagramSide(t, dev)
	address := Must(b.qp.Endpoint()).Address()
	ah, foreign := Must(a.pd.NewAH(address)), Must(b.pd.NewAH(address))
	to := ah.Dest(b.qp.Number(), qkey)
	wantLimit(t, a.post(work.Send{SGL: a.sgl(0, 4097), To: to}), "length", 4097, 4096)
	wantError(t, a.post(work.Send{}), uverbs.ErrInvalid, "To is not set")
	wantError(t, a.post(work.Send{To: foreign.Dest(1, qkey)}), uverbs.ErrInvalid, "another PD")
	wantError(t, a.post(work.Send{Op: work.Write, To: to}), errors.ErrUnsupported, "UD", "write")
	wantError(t, a.qp.Connect(Must(b.qp.Endpoint()), nil), uverbs.ErrInvalid, "Activate")
	wantError(t, a.qp.Activate(), uverbs.ErrState)
	Check(t, ah.Close())
	Must(a.pd.NewAH(address)) // It takes the closed handle's slot.
	wantError(t, a.post(work.Send{To: to}), uverbs.ErrInvalid, "closed")
}

func TestClosingAnAHSparesSendsInFlight(t *testing.T) {
	hold := holder(t)
	dev := openSubject(t)
	a, b := datagramSide(t, dev), datagramSide(t, dev)
	release := hold(a.qp)
	ah := Must(a.pd.NewAH(b.address()))
	for i := range 10 {
		b.recv(uint64(i), i*100, 100)
		Check(t, a.post(work.Send{ID: uint64(i), Inline: pattern(uint64(i), 20), To: ah.Dest(b.qp.Number(), qkey)}))
	}
	Check(t, ah.Close())
	if a.pd.ClosedAHs() != 1 {
		t.Fatal("the handle was destroyed under its sends")
	}
	release()
	other := Must(a.pd.NewAH(b.address()))
	Check(t, a.post(work.Send{ID: 10, To: other.Dest(b.qp.Number(), qkey)})) // for its doorbell
	for i := range 10 {
		a.expect(uint64(i), work.KindSend)
		b.expect(uint64(i), work.KindRecv)
		b.wantBytes(i*100+work.GRHSize, pattern(uint64(i), 20))
	}
	a.expect(10, work.KindSend)
	Check(t, other.Close())
	if n := a.pd.ClosedAHs(); n != 0 {
		t.Errorf("%d handles have outlived their sends", n)
	}
}

func someGroup() uverbs.MulticastGroup {
	if onRoCE() {
		return uverbs.MulticastGroup{GID: netip.MustParseAddr("239.1.2.3")}
	}
	return uverbs.MulticastGroup{GID: netip.MustParseAddr("ff12::1:2:3"), LID: 0xc100}
}

func TestMulticast(t *testing.T) {
	x, y := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5, rdmatest.MLX5RoCE)
	group := someGroup()
	if rdmatest.On(rdmatest.SoftRoCE) { // It joins only the link-layer group. The IP stack must be told to accept the address.
		rdmatest.Run(t, "ip", "addr", "add", group.GID.String()+"/32", "dev", y.Link, "autojoin")
	}
	sender, receivers := datagramSide(t, open(t, x.Device)), open(t, y.Device)
	a, b := datagramSide(t, receivers), datagramSide(t, receivers)
	ah := Must(sender.pd.NewAH(uverbs.Address{GID: group.GID, LID: group.LID}))
	send := func(text string) {
		sender.do(work.Send{Inline: []byte(text), To: ah.Dest(uverbs.MulticastQP, qkey)}, work.KindSend)
	}
	for _, s := range []*side{a, b} {
		Check(t, s.qp.Attach(group))
		s.recv(1, 0, 100)
		s.recv(2, 100, 100)
	}
	send("both")
	for _, s := range []*side{a, b} {
		c := s.expect(1, work.KindRecv)
		s.wantBytes(work.GRHSize, []byte("both"))
		if got := Must(s.qp.ReplyAddress(&c, s.mr.Bytes())).GID; got != sender.address().GID {
			t.Errorf("the sender is %s, want %s", got, sender.address().GID)
		}
	}
	Check(t, a.qp.Detach(group))
	send("only b")
	b.expect(2, work.KindRecv)
	b.wantBytes(100+work.GRHSize, []byte("only b"))
	a.wantEmpty()

	wantError(t, a.qp.Detach(group), uverbs.ErrInvalid, "not attached")
	wantError(t, a.qp.Attach(uverbs.MulticastGroup{GID: addr4}), uverbs.ErrInvalid, "not a multicast")
	wantError(t, newSide(t, receivers, uverbs.QPConfig{}).qp.Attach(group), uverbs.ErrInvalid, "needs a UD QP")
	Check(t, b.qp.Close()) // It is still attached.
}
