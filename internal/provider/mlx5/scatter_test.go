//go:build linux

package mlx5_test

import (
	"bytes"
	"os"
	"sync"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var message = []byte("thirty-two bytes fit in one CQE.")

// scatter plays an adapter that puts a message in a CQE, and checks nothing of its receive.
func (e end) scatter(data []byte) {
	e.rig.kernel.Lock()
	defer e.rig.kernel.Unlock()
	recv, ok := e.adapter().NextRecv()
	if !ok || !e.adapter().Scatters {
		e.rig.Fatal("the adapter has no receive, or may not scatter")
	}
	e.adapter().CompleteRecv(recv, fakedev.Result{Length: uint32(len(data)), Scattered: data})
}

func TestAScatteredMessageNeedsAValidSGE(t *testing.T) {
	alloc := func(pd *uverbs.PD, access uverbs.Access) *uverbs.MR {
		return Must(pd.Alloc(64, uverbs.MRConfig{Access: access}))
	}
	for name, c := range map[string]struct {
		// receive returns a region that must stay zero, and what to post.
		receive func(*rig) (*uverbs.MR, []work.SGE)
		// meanwhile, if set, runs between the message's arrival and the poll.
		meanwhile func(*uverbs.MR) error
		want      work.Status
	}{
		"wrong key": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, 0)
			return mr, sgl(work.SGE{Addr: mr.Slice(0, 1).Addr, Length: 64, Key: mr.Slice(0, 1).Key ^ 1})
		}},
		"another region's key": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, 0)
			return mr, sgl(work.SGE{Addr: mr.Slice(0, 1).Addr, Length: 64, Key: r.mr.Slice(0, 1).Key})
		}},
		"another PD": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(Must(r.dev.NewPD()), 0)
			return mr, sgl(mr.Slice(0, 64))
		}},
		"no LocalWrite": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, uverbs.LocalRead)
			return mr, sgl(mr.Slice(0, 64))
		}},
		"past the end": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, 0)
			sge := mr.Slice(33, 31)
			sge.Length++
			return mr, sgl(sge)
		}},
		"before the start": {want: work.LocalProtection, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, 0)
			sge := mr.Slice(0, 64)
			sge.Addr--
			return mr, sgl(sge)
		}},
		"closed": {want: work.LocalProtection, meanwhile: (*uverbs.MR).Close, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			mr := alloc(r.pd, 0)
			return mr, sgl(mr.Slice(0, 64))
		}},
		"too short": {want: work.LocalLength, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			return alloc(r.pd, 0), sgl(r.mr.Slice(0, 31))
		}},
		"too short, in a full slot": {want: work.LocalLength, receive: func(r *rig) (*uverbs.MR, []work.SGE) {
			return alloc(r.pd, 0), sgl(r.mr.Slice(0, 8), r.mr.Slice(8, 8))
		}},
		"no SGE": {want: work.LocalLength, receive: func(r *rig) (*uverbs.MR, []work.SGE) { return alloc(r.pd, 0), nil }},
	} {
		t.Run(name, func(t *testing.T) {
			r := newManual(t, nil)
			e := r.newLoop(uverbs.QPConfig{MaxRecvSGE: 2})
			mr, list := c.receive(r)
			memory := mr.Bytes()
			if c.meanwhile != nil { // The CQ then remembers the region.
				e.recv(1, list...)
				e.scatter([]byte{0})
				e.expect(1, work.Success)
			}
			e.recv(2, list...)
			e.scatter(message)
			if c.meanwhile != nil {
				Check(t, c.meanwhile(mr))
			}
			if e.expect(2, c.want); !bytes.Equal(memory, make([]byte, 64)) {
				t.Errorf("the poll wrote %q", memory)
			}
			if state := e.adapter().Attr.QPState; state != abi.IB_QPS_ERR {
				t.Errorf("the QP is in state %d, and a failed receive should have put it in the error state", state)
			}
		})
	}
}

func TestACQECannotClaimMoreThanItHolds(t *testing.T) {
	r := newManual(t, nil)
	e := r.newLoop(uverbs.QPConfig{})
	before := bytes.Clone(r.mr.Bytes())
	e.recv(1, r.mr.Slice(0, regionSize))
	e.scatter(make([]byte, fakedev.MaxScattered+1))
	if e.expect(1, work.LocalLength); !bytes.Equal(r.mr.Bytes(), before) {
		t.Error("the poll wrote to the buffer")
	}
}

// Whatever takes a completion from the ring copies its message first.
func TestSweepsCopyScatteredMessages(t *testing.T) {
	for name, sweep := range map[string]func(end) error{
		"close":  func(e end) error { return e.Close() },
		"reset":  func(e end) error { return e.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState) },
		"resize": func(e end) error { return e.cq.Resize(4096) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newManual(t, nil)
			e := r.newLoop(uverbs.QPConfig{MaxRecvSGE: 2})
			mr := Must(r.pd.Alloc(64, uverbs.MRConfig{IOVA: uverbs.ZeroIOVA}))
			memory := mr.Bytes()
			e.recv(1, mr.Slice(40, 20), mr.Slice(0, 40))
			e.scatter(message)
			Check(t, sweep(e))
			Check(t, mr.Close())
			if c := wait(t, e.cq); c.Status != work.Success || c.Length != 32 || !bytes.Equal(memory[40:60], message[:20]) || !bytes.Equal(memory[:12], message[20:]) {
				t.Errorf("got %+v, and %q", c, memory)
			}
		})
	}
}

// The fake adapter reaches memory as the CPU does, so the test makes it writable again for the relay.
func TestMemoryThatFaultsIsLeftToTheAdapter(t *testing.T) {
	for _, works := range []bool{true, false} {
		t.Run(map[bool]string{true: "relayed", false: "no QP to spare"}[works], func(t *testing.T) {
			r := newManual(t, nil)
			e := r.newLoop(uverbs.QPConfig{})
			memory := Must(syscall.Mmap(-1, 0, os.Getpagesize(), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
			defer func() { Check(t, syscall.Munmap(memory)) }()
			mr := Must(r.pd.Register(memory, uverbs.MRConfig{}))
			r.kernel.Fail = func(name string) error {
				if !works && name == "create QP" {
					return syscall.ENOMEM
				}
				return nil
			}
			relayed := 0
			r.kernel.SendDoorbell = func(qp *fakedev.QP) {
				send, _ := qp.NextSend()
				recv, _ := qp.NextRecv()
				const inlineData = 20
				Check(t, syscall.Mprotect(memory, syscall.PROT_READ|syscall.PROT_WRITE))
				copy(r.kernel.Regions[recv.SGL[0].LKey].Slice(recv.SGL[0].Addr, recv.SGL[0].Length), send.WQE[inlineData:])
				if relayed++; qp.Scatters || qp.Attr.DestQPNum != qp.Number {
					t.Errorf("the relay's QP scatters, or is not connected to itself: %+v", qp.Attr)
				}
				qp.CompleteRecv(recv, fakedev.Result{})
				qp.CompleteSend(send, fakedev.Result{})
			}
			for id := range uint64(2) {
				Check(t, syscall.Mprotect(memory, syscall.PROT_NONE))
				e.recv(id, mr.Slice(100*int(id), 64))
				if e.scatter(message); !works {
					e.expect(id, work.General)
					return
				}
				if e.expect(id, work.Success); !bytes.HasPrefix(memory[100*id:], message) {
					t.Errorf("the buffer holds %q", memory[100*id:][:32])
				}
			}
			if relayed != 2 || len(r.kernel.QPs) != 2 {
				t.Errorf("%d messages were relayed, with %d QPs in all; want 2 and 2", relayed, len(r.kernel.QPs))
			}
		})
	}
}

func TestPollingScatteredMessagesAllocatesNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	const runs = 20
	r := newManual(t, nil)
	e, other := r.newLoop(uverbs.QPConfig{RecvDepth: 4 * runs, MaxRecvSGE: 2}), Must(r.pd.Alloc(64, uverbs.MRConfig{}))
	for range runs + 1 {
		e.recv(0, r.mr.Slice(0, 8), other.Slice(0, 64))
		e.recv(0, other.Slice(0, 64))
		e.scatter(message)
		e.scatter(message)
	}
	polled := 0
	allocs := testing.AllocsPerRun(runs, func() {
		var batch [2]work.Completion
		if Must(e.cq.Poll(batch[:])) == 2 && batch[0].Status == work.Success && batch[1].Status == work.Success {
			polled++
		}
	})
	if allocs != 0 || polled != runs+1 {
		t.Errorf("%v allocations a poll, and %d polls succeeded", allocs, polled)
	}
}

// Once Close has returned, no poll writes to the region. The race detector would see one that did.
func TestClosingARegionWaitsForPolls(t *testing.T) {
	r := newManual(t, nil)
	for range 200 {
		e, mr := r.newLoop(uverbs.QPConfig{}), Must(r.pd.Alloc(64, uverbs.MRConfig{}))
		memory := mr.Bytes()
		for id := range uint64(16) {
			e.recv(id, mr.Slice(0, 64))
			e.scatter(message)
		}
		var poller sync.WaitGroup
		poller.Go(func() { pollAll(e.cq) })
		Check(t, mr.Close())
		clear(memory)
		if poller.Wait(); !bytes.Equal(memory, make([]byte, 64)) {
			t.Fatalf("a poll wrote %q to a closed region", memory)
		}
		Check(t, e.Close())
		Check(t, e.cq.Close())
	}
}

func TestTheEnvironmentCanTurnScatterOff(t *testing.T) {
	for value, want := range map[string]bool{"": true, "1": true, "0": false} {
		t.Run("value "+value, func(t *testing.T) {
			t.Setenv("MLX5_SCATTER_TO_CQE", value)
			if got := newManual(t, nil).newLoop(uverbs.QPConfig{}).adapter().Scatters; got != want {
				t.Errorf("the QP scatters: %t", got)
			}
		})
	}
}
