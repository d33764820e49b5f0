//go:build linux

package uverbs_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// everything has one object of each kind that its device offers.
type everything struct {
	*side
	srq *uverbs.SRQ
	mw  *uverbs.MW
	ah  *uverbs.AH
}

func newEverything(t *testing.T, dev *uverbs.Device) *everything {
	e := &everything{side: newSide(t, dev, uverbs.QPConfig{})}
	e.ah = Must(e.pd.NewAH(e.address()))
	if reliable(dev) == uverbs.SRD {
		Check(t, e.qp.Activate())
		return e
	}
	meet(e.side, e.side, nil)
	e.srq, e.mw = Must(e.pd.NewSRQ(uverbs.SRQConfig{})), Must(e.pd.NewMW(uverbs.MWType2))
	e.do(work.Send{Op: work.Bind, Binding: Must(e.mw.Bind(e.mr, 0, 8, uverbs.RemoteRead))}, work.KindBind)
	return e
}

func (e *everything) closers() []io.Closer {
	return []io.Closer{e.mw, e.ah, e.qp, e.srq, e.mr, e.cq, e.pd}
}

// wantEnded checks that every use fails with cause, and that closing again is harmless.
func (e *everything) wantEnded(cause error) {
	e.t.Helper()
	var c [1]work.Completion
	for _, err := range []error{
		e.post(work.Send{}), ErrOf(e.qp.PostRecv([]work.Recv{{}})),
		ErrOf(e.cq.Poll(c[:])), ErrOf(e.cq.Wait(e.ctx, c[:])), e.cq.Resize(8),
		ErrOf(e.qp.Query()), ErrOf(e.qp.Endpoint()), ErrOf(e.qp.Drain(e.ctx)), e.qp.Modify(uverbs.QPAttr{}, uverbs.AttrState),
		e.mr.Reregister(nil, nil, uverbs.MRConfig{}), ErrOf(e.pd.Alloc(8, uverbs.MRConfig{})), ErrOf(e.pd.NewQP(uverbs.QPConfig{SendCQ: e.cq})),
	} {
		wantError(e.t, err, cause)
	}
	if e.srq != nil {
		wantError(e.t, ErrOf(e.srq.PostRecv([]work.Recv{{}})), cause)
		wantError(e.t, e.srq.SetLimit(1), cause)
	}
	for _, closer := range e.closers() {
		Check(e.t, closer.Close())
	}
	runtime.GC()
	e.fill(1, 0, regionSize) // The memory outlives the region.
}

func TestCloseInOrder(t *testing.T) {
	rdmatest.NeedDevice(t)
	e := newEverything(t, openSubject(t))
	wantError(t, e.cq.Close(), uverbs.ErrInUse, e.cq.String(), e.qp.String())
	wantError(t, e.pd.Close(), uverbs.ErrInUse, e.ah.String(), e.mr.String(), byDevice("1 more", "1 more", e.qp.String()))
	waiter := park(e.side)
	for _, closer := range e.closers() {
		Check(t, closer.Close())
	}
	wantError(t, <-waiter, uverbs.ErrClosed)
	e.wantEnded(uverbs.ErrClosed)
	Check(t, e.dev.Err())
}

func TestDeviceCloseCascades(t *testing.T) {
	rdmatest.NeedDevice(t)
	noLeaks(t)
	e := newEverything(t, openSubject(t))
	waiter, events := park(e.side), make(chan error)
	go func() { events <- ErrOf(e.dev.NextEvent(e.ctx)) }()
	Check(t, e.dev.Close())
	<-e.dev.Done()
	for _, err := range []error{<-waiter, <-events, e.dev.Err(), ErrOf(e.dev.NewPD()), ErrOf(e.dev.Port(1))} {
		wantError(t, err, uverbs.ErrClosed)
	}
	e.wantEnded(uverbs.ErrClosed)
}

func testRemoval(t *testing.T, prepare func()) {
	rdmatest.Slow(t)
	name := "doomed"
	remove := func() { Check(t, exec.CommandContext(deadline(t), "rdma", "link", "delete", name).Run()) }
	restore := func() { rdmatest.Run(t, "rdma", "link", "add", name, "type", "rxe", "netdev", name) }
	if rdmatest.On(rdmatest.SoftRoCE) {
		addDevice(t, name, "1500", "203.0.113.1/24")
	} else {
		_, second := rdmatest.NeedPair(t)
		adapter := rdmatest.Control(t, second)
		name, remove, restore = second.Device, adapter.Remove, adapter.Restore
	}
	prepare()
	e := newEverything(t, open(t, name))
	waiter, bystander := park(e.side), openSubject(t)
	remove()
	wantError(t, <-waiter, uverbs.ErrRemoved)
	<-e.dev.Done()
	wantError(t, e.dev.Err(), uverbs.ErrRemoved, name)
	e.wantEnded(uverbs.ErrRemoved)
	Check(t, bystander.Err())

	restore()
	newEverything(t, open(t, name))
}

func TestRemoval(t *testing.T) {
	rdmatest.NeedDevice(t)
	testRemoval(t, func() {})
}

func TestRemovalWithoutSysfs(t *testing.T) {
	rdmatest.NeedSoftRoCE(t) // An adapter is removed through sysfs.
	rdmatest.Slow(t)
	if inChild(t, "unshare", "--mount") {
		testRemoval(t, func() { Check(t, syscall.Mount("none", "/sys", "tmpfs", 0, "")) })
	}
}

func TestAfterDroppingPrivileges(t *testing.T) {
	if !inChild(t) {
		return
	}
	a, b := pair(t, uverbs.QPConfig{}, nil)
	exchange(a, b, 1, 100)
	Check(t, syscall.Chroot("/dev/shm"))
	Check(t, os.Setenv("TMPDIR", "/")) // A build with coverage needs one as it exits.
	Check(t, syscall.Setgid(65534))
	Check(t, syscall.Setuid(65534))
	for round := range uint64(20) {
		exchange(a, b, round, 5000)
	}
	waiter := park(b)
	b.recv(1, 0, 0)
	a.do(work.Send{}, work.KindSend)
	Check(t, <-waiter)
	e := newEverything(t, a.dev)
	for _, closer := range e.closers() {
		Check(t, closer.Close())
	}
	Check(t, a.dev.Err())
}

func TestOneForbiddenDeviceHidesNoOther(t *testing.T) {
	first, second := "aaa", rdmatest.NeedDevice(t).Device
	rdmatest.Slow(t)
	if !rdmatest.On(rdmatest.SoftRoCE) {
		x, y := rdmatest.NeedPair(t)
		first, second = x.Device, y.Device
	} else if os.Getenv(childEnv) == "" {
		addDevice(t, first, "1500", "203.0.113.1/24")
	}
	if os.Getenv(childEnv) == "" {
		for _, info := range Must(uverbs.Devices()) {
			mode := fs.FileMode(0o600)
			if info.Name == second {
				mode = 0o666
			}
			usual := Must(os.Stat(info.DevicePath)).Mode()
			t.Cleanup(func() { Check(t, os.Chmod(info.DevicePath, usual)) })
			Check(t, os.Chmod(info.DevicePath, mode))
		}
	}
	if !inChild(t) {
		return
	}
	Check(t, syscall.Setuid(65534))
	wantError(t, ErrOf(uverbs.Open(first)), fs.ErrPermission, device(t, first).DevicePath, "udev")
	if got := open(t, "").Name(); got != second {
		t.Errorf("opened %s", got)
	}
}

func TestExecDuringTraffic(t *testing.T) {
	rdmatest.NeedDevice(t)
	rdmatest.Slow(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	done := make(chan struct{})
	var children sync.WaitGroup
	children.Go(func() {
		defer close(done)
		for i := range 6 {
			cmd := exec.Command("ls", "-l", "/proc/self/fd")
			if i%2 == 1 { // With a new user namespace Go makes a true fork, which copies the pinned pages.
				cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
			}
			if out, err := cmd.Output(); err != nil || bytes.Contains(out, []byte("infiniband")) {
				t.Errorf("the child: %v, with the files\n%s", err, out)
			}
		}
	})
	defer children.Wait()
	for round, running := uint64(0), true; running; round++ {
		select {
		case <-done:
			running = false
		default:
		}
		exchange(a, b, round, 8000)
	}
}

func TestForgottenClose(t *testing.T) {
	if !inChild(t) {
		return
	}
	a := newSide(t, openSubject(t), uverbs.QPConfig{InitiatorDepth: 1})
	remote := func() work.Remote { // Nothing of this device is closed, or reachable afterwards.
		b := newSide(t, Must(uverbs.Open(a.dev.Name())), uverbs.QPConfig{})
		meet(a, b, nil)
		b.fill(1, 0, regionSize)
		return b.mr.Remote(0)
	}()
	for range 5 {
		runtime.GC()
		pattern(2, regionSize) // This would take the region's memory, had it been collected.
	}
	a.do(work.Send{Op: work.Read, SGL: a.sgl(0, regionSize), Remote: remote}, work.KindRead)
	a.wantBytes(0, pattern(1, regionSize))
}

func TestOutOfFileDescriptors(t *testing.T) {
	if !inChild(t) {
		return
	}
	name := openSubject(t).Name()
	rdmatest.NoLeaks(t)
	var limit syscall.Rlimit
	Check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	attempt := func(files uint64) error {
		Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: files, Max: limit.Max}))
		defer func() { Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		dev, err := uverbs.Open(name)
		if err != nil {
			return err
		}
		defer dev.Close()
		return ErrOf(dev.NewCQ(uverbs.CQConfig{}))
	}
	failures := 0
	for err := attempt(3); err != nil; err = attempt(uint64(3 + failures)) {
		wantError(t, err, syscall.EMFILE, "ulimit -n")
		failures++
	}
	if failures < 4 {
		t.Errorf("only %d attempts failed", failures)
	}
}

func ended(err error) bool { return errors.Is(err, uverbs.ErrClosed) }
