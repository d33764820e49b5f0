package removal

import (
	"bytes"
	"context"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An srdPair is an SRD QP on each of two EFAs, of which the first sends.
type srdPair struct {
	from, to *qpState
	dest     work.Dest
}

func newSRDPair(t *testing.T, from, to rdmatest.End) srdPair {
	open := func(end rdmatest.End) *qpState {
		dev, err := uverbs.Open(end.Device)
		Check(t, err)
		l := &qpState{dev: dev}
		t.Cleanup(l.close)
		pd, err := dev.NewPD()
		Check(t, err)
		l.cq, err = dev.NewCQ(uverbs.CQConfig{})
		Check(t, err)
		l.mr, err = pd.Alloc(4096, uverbs.MRConfig{})
		Check(t, err)
		l.qp, err = pd.NewQP(uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: l.cq})
		Check(t, err)
		Check(t, l.qp.Activate())
		return l
	}
	p := srdPair{from: open(from), to: open(to)}
	peer, err := p.to.qp.Endpoint()
	Check(t, err)
	ah, err := p.from.qp.PD().NewAH(peer.Address())
	Check(t, err)
	p.dest = ah.Dest(peer.QP, peer.QKey)
	return p
}

func (p srdPair) transfer(ctx context.Context) error {
	out := make([]byte, 4096)
	pattern(out)
	copy(p.from.mr.Bytes(), out)
	if _, err := p.to.qp.PostRecv([]work.Recv{{SGL: []work.SGE{p.to.mr.Slice(0, len(out))}}}); err != nil {
		return err
	}
	if _, err := p.from.qp.PostSend([]work.Send{{SGL: []work.SGE{p.from.mr.Slice(0, len(out))}, To: p.dest}}); err != nil {
		return err
	}
	for _, l := range []*qpState{p.from, p.to} {
		if err := l.wait(ctx); err != nil {
			return err
		}
	}
	if !bytes.Equal(p.to.mr.Bytes(), out) {
		return errCorrupt
	}
	return nil
}

// The efa driver cannot take a device from a program, so the library must notice the removal and let go.
func TestEFARemoved(t *testing.T) {
	near, far := rdmatest.NeedPair(t, rdmatest.EFA)
	adapter := rdmatest.Control(t, near)
	rdmatest.NoLeaks(t)
	ctx := t.Context()
	for range rdmatest.Rounds(t, 1, hangTimeout/3) {
		adapter.Delay(doorbellDelay)
		busy, idle := newSRDPair(t, near, far), newSRDPair(t, far, near)
		Check(t, busy.transfer(ctx))
		Check(t, idle.transfer(ctx))
		calls := map[string]func() error{
			"traffic":          func() error { return busy.transfer(ctx) },
			"CQ.Wait":          func() error { return idle.to.wait(ctx) },
			"Device.NextEvent": func() error { return ErrOf(idle.to.dev.NextEvent(ctx)) },
		}
		ended := map[string]chan error{}
		for name, call := range calls {
			done := make(chan error, 1)
			ended[name] = done
			go func() { done <- repeat(call) }()
		}
		adapter.Remove()
		for name, done := range ended {
			if err := await(t, name, done); !removed.explains(err) {
				t.Errorf("%s does not name the cause: %v", name, err)
			}
		}
		adapter.Restore() // It waits for the removal to finish, and the test has closed nothing.
		Check(t, idle.from.dev.Err())
		again := newSRDPair(t, near, far)
		Check(t, again.transfer(ctx))
		for _, p := range []srdPair{busy, idle, again} {
			p.from.close()
			p.to.close()
		}
	}
}
