package uverbs_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestAFatalErrorEndsTheDevice(t *testing.T) {
	rdmatest.Slow(t)
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE))
	a, b := pair(t, uverbs.QPConfig{}, nil)
	exchange(a, b, 1, 100)
	waiter := park(a)
	adapter.Fatal()
	wantError(t, <-waiter, uverbs.ErrRemoved, "fatal error")
	<-a.dev.Done()
	wantError(t, a.dev.Err(), uverbs.ErrRemoved, "fatal error", "kernel's log")
	wantError(t, a.post(work.Send{}), uverbs.ErrRemoved)
	wantError(t, ErrOf(b.qp.PostRecv([]work.Recv{{}})), uverbs.ErrRemoved)
	wantError(t, ErrOf(a.qp.Recover(a.ctx)), uverbs.ErrRemoved)
	wantError(t, ErrOf(uverbs.Open(a.dev.Name())), uverbs.ErrRemoved, "fatal error")
	var last uverbs.Event
	for {
		e, err := a.dev.NextEvent(a.ctx)
		if err != nil {
			wantError(t, err, uverbs.ErrRemoved)
			break
		}
		last = e
	}
	if last.Type != uverbs.EventDeviceFatal {
		t.Errorf("the last event was %v", last)
	}
}

// A command may meet the loss before the device's event has been read.
func TestCommandsNameTheLossOfTheDevice(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5)
	for says, lose := range map[string]func(rdmatest.Adapter){"was removed": rdmatest.Adapter.Remove, "fatal error": rdmatest.Adapter.Fatal} {
		t.Run(says, func(t *testing.T) {
			adapter := rdmatest.Control(t, end)
			dev := open(t, end.Device)
			release := dev.HoldOffItsEnd()
			defer release()
			lose(adapter)
			var err error
			eventually(t, "a command fails", func() bool {
				err = dev.TryCommand()
				return err != nil
			})
			wantError(t, err, uverbs.ErrRemoved, says)
		})
	}
}

// Neither a cgroup nor RLIMIT_MEMLOCK is to blame when the firmware refuses.
func TestAdviceWhenTheFirmwareRunsOut(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	adapter := rdmatest.Control(t, end)
	s := newSide(t, open(t, end.Device), uverbs.QPConfig{})
	address, errno := s.address(), syscall.EAGAIN
	calls := map[string]func() error{
		"Open":  func() error { return ErrOf(uverbs.Open(end.Device)) },
		"NewPD": func() error { return ErrOf(s.dev.NewPD()) },
		"NewCQ": func() error { return ErrOf(s.dev.NewCQ(uverbs.CQConfig{})) },
		"NewQP": func() error { return ErrOf(s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq, Transport: uverbs.UD})) },
		"Alloc": func() error { // mlx5 serves regions from a cache of keys, while that lasts.
			for range 1000 {
				if _, err := s.pd.Alloc(1, uverbs.MRConfig{}); err != nil {
					return err
				}
			}
			return nil
		},
	}
	if onEFA() {
		errno = syscall.ENOMEM
		calls["NewAH"] = func() error { return ErrOf(s.pd.NewAH(address)) }
		calls["an empty receive"] = func() error { return ErrOf(s.qp.PostRecv([]work.Recv{{}})) }
	} else {
		calls["NewMW"] = func() error { return ErrOf(s.pd.NewMW(uverbs.MWType1)) }
		calls["NewSRQ"] = func() error { return ErrOf(s.pd.NewSRQ(uverbs.SRQConfig{})) }
	}
	adapter.Exhaust()
	for name, call := range calls {
		err := call()
		t.Logf("%s: %v", name, err)
		if !errors.Is(err, errno) || strings.Count(err.Error(), "other programs that share it") != 1 ||
			strings.Contains(err.Error(), "rdma.max") || strings.Contains(err.Error(), "MEMLOCK") {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestRequestsWithNoSGL(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	a.do(work.Send{Op: work.Read, Remote: b.mr.Remote(0)}, work.KindRead)
	a.do(work.Send{Op: work.Write, Remote: b.mr.Remote(0)}, work.KindWrite)
	Check(t, ErrOf(b.qp.PostRecv([]work.Recv{{ID: 1}, {ID: 2}})))
	a.do(work.Send{}, work.KindSend)
	b.expect(1, work.KindRecv)
	a.do(work.Send{Op: work.WriteImm, Imm: 7, Remote: b.mr.Remote(0)}, work.KindWrite)
	if c := b.expect(2, work.KindRecvWrite); c.Imm != 7 || c.Length != 0 {
		t.Errorf("got %+v", c)
	}
	s := newSide(t, a.dev, uverbs.QPConfig{}) // What EFA registers for them goes with the PD.
	Check(t, ErrOf(s.qp.PostRecv([]work.Recv{{}})))
	Check(t, errors.Join(s.qp.Close(), s.mr.Close(), s.pd.Close()))
}

func TestCQsTakeTheVectorsInTurn(t *testing.T) {
	name := rdmatest.NeedDevice(t).Device
	devices := []*uverbs.Device{open(t, name), open(t, name)}
	vectors := devices[0].Attr().CompletionVectors
	uses := make([]int, vectors)
	for i := range 2 * vectors {
		cq := Must(devices[i%2].NewCQ(uverbs.CQConfig{}))
		uses[cq.Vector()]++
		s := newSide(t, devices[i%2], uverbs.QPConfig{SendCQ: cq, Transport: uverbs.UD})
		meet(s, s, nil)
		waiter := park(s)
		Check(t, s.post(work.Send{}))
		Check(t, <-waiter)
	}
	t.Logf("uses of each vector: %v", uses)
	for vector, n := range uses {
		chosen := vector
		if vector == 0 {
			chosen = uverbs.None
		}
		if got := Must(devices[0].NewCQ(uverbs.CQConfig{Vector: chosen})).Vector(); n != 2 || got != vector {
			t.Errorf("vector %d was used %d times, and choosing it gave %d", vector, n, got)
		}
	}
}
