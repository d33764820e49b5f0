//go:build linux

package mlx5_test

import (
	"context"
	"errors"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// postEachOne makes each call that posts one request. The receive is last.
func (e end) postEachOne() [6]error {
	piece, remote, onStack := e.rig.mr.Slice(0, 8), e.rig.mr.Remote(0), [8]byte{}
	return [...]error{
		e.SendOne(0, piece, 0), e.SendInline(0, onStack[:], 0), e.WriteOne(0, piece, remote, 0),
		e.WriteInline(0, onStack[:], remote, 0), e.ReadOne(0, piece, remote, 0), e.RecvOne(0, piece),
	}
}

func TestOneRequestCallsFollowTheState(t *testing.T) {
	e := newManual(t, nil).newEnd(uverbs.QPConfig{})
	want := func(state string, sends, recvs error) {
		t.Helper()
		all := e.postEachOne()
		for i, err := range all[:5] {
			if !errors.Is(err, sends) {
				t.Errorf("%s: send %d gave %v, want %v", state, i, err, sends)
			}
		}
		if !errors.Is(all[5], recvs) {
			t.Errorf("%s: the receive gave %v, want %v", state, all[5], recvs)
		}
	}
	moveTo := func(state uverbs.QPState) { Check(t, e.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState)) }
	want("new", uverbs.ErrState, nil)
	connect(e, e)
	want("connected", nil, nil)
	for range max(e.Config().SendDepth, e.Config().RecvDepth) {
		e.postEachOne()
	}
	want("full", uverbs.ErrQueueFull, uverbs.ErrQueueFull)
	moveTo(uverbs.StateReset)
	want("reset", uverbs.ErrState, uverbs.ErrState)
	Must(e.Recover(t.Context()))
	want("recovered", uverbs.ErrState, nil)
	connect(e, e)
	moveTo(uverbs.StateError)
	want("failed", nil, nil)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := e.Recover(ended); !errors.Is(err, context.Canceled) {
		t.Fatalf("Recover gave %v, though nothing has been flushed", err)
	}
	want("recovering", uverbs.ErrState, uverbs.ErrState)
	moveTo(uverbs.StateReset)
	Must(e.Recover(t.Context()))
	connect(e, e)
	want("connected again", nil, nil)
	Check(t, e.Close())
	want("closed", uverbs.ErrClosed, uverbs.ErrClosed)
}

func TestOneRequestCallsAllocateNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	const runs = 20
	r := newTimed(t)
	rc, srq := r.newLoop(uverbs.QPConfig{SendDepth: 8 * runs, RecvDepth: 2 * runs}), Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 2 * runs}))
	ud := r.newEnd(uverbs.QPConfig{Transport: uverbs.UD, SendDepth: 4 * runs, SRQ: srq})
	Check(t, ud.Activate())
	to, piece := Must(r.pd.NewAH(uverbs.Address{LID: 1})).Dest(1, 1), r.mr.Slice(0, 8)
	allocs := testing.AllocsPerRun(runs, func() {
		all, onStack := rc.postEachOne(), [8]byte{}
		Check(t, errors.Join(all[:]...))
		Check(t, errors.Join(ud.To(to).SendOne(0, piece, 0), ud.To(to).SendInline(0, onStack[:], 0), srq.RecvOne(0, piece)))
	})
	if allocs != 0 {
		t.Errorf("%v allocations a run", allocs)
	}
}
