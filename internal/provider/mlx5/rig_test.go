//go:build linux

package mlx5_test

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/sys"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	regionSize = 1 << 16
	qkey       = 0x11223344
	allAccess  = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic | uverbs.BindWindows
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// rig is an open device with a region of random bytes.
type rig struct {
	testing.TB
	dev *uverbs.Device
	pd  *uverbs.PD
	mr  *uverbs.MR
	// gid is named in every address, or the machine's own routes would be asked.
	gid uverbs.GID
	// kernel is nil if an adapter carries out the requests. Otherwise the test plays its part.
	kernel *fakedev.Kernel
}

func openRig(t testing.TB) *rig {
	r := &rig{TB: t, dev: Must(uverbs.Open(t.Name()))}
	t.Cleanup(func() { check(r.dev.Close()) })
	r.pd, r.gid = Must(r.dev.NewPD()), Must(r.dev.GID(1, 0))
	if r.gid.Type != uverbs.GIDInfiniBand {
		r.gid = Must(r.dev.SelectGID(uverbs.GIDQuery{}))
	}
	r.mr = Must(r.pd.Alloc(regionSize, uverbs.MRConfig{Access: allAccess}))
	Must(rand.NewChaCha8([32]byte{}).Read(r.mr.Bytes()))
	return r
}

func newLoopback(t testing.TB) *rig {
	mlx5test.Install(t, t.Name(), fakedev.MLX5{})
	return openRig(t)
}

// edited is a kernel whose answers a test may change.
type edited struct {
	*fakedev.Kernel
	edit func(cmd []byte)
}

func (k edited) Ioctl(cmd []byte) error {
	err := k.Kernel.Ioctl(cmd)
	if err == nil && k.edit != nil {
		k.edit(cmd)
	}
	return err
}

// install makes a device named after the test, which fails if the device is misused or leaks.
func install(t testing.TB, k *fakedev.Kernel, as sys.Kernel) {
	remove := sys.AddFake(t.Name(), sys.Fake{Driver: k.Model.Driver(), ABI: 1, Open: func() (sys.Kernel, error) { return as, nil }})
	t.Cleanup(func() {
		remove()
		if err, live := k.Faults(), k.Live(); err != nil || len(live) > 0 {
			t.Errorf("the kernel found %v, and has %v left", err, live)
		}
	})
}

func newManual(t testing.TB, edit func(cmd []byte)) *rig {
	k := fakedev.New(fakedev.MLX5{})
	install(t, k, edited{k, edit})
	r := openRig(t)
	r.kernel = k
	return r
}

func (r *rig) newCQ(depth int) *uverbs.CQ { return Must(r.dev.NewCQ(uverbs.CQConfig{Depth: depth})) }

// end is a QP and its CQ.
type end struct {
	*uverbs.QP
	rig *rig
	cq  *uverbs.CQ
}

func (r *rig) newEnd(config uverbs.QPConfig) end {
	if config.SendCQ == nil {
		config.SendCQ = r.newCQ(1024)
	}
	if config.Transport == uverbs.RC {
		config.InitiatorDepth = 4
	}
	config.QKey, config.Source = qkey, r.gid
	return end{Must(r.pd.NewQP(config)), r, config.SendCQ}
}

func connect(a, b end) {
	check(a.Connect(Must(b.Endpoint()), nil))
	if a != b {
		check(b.Connect(Must(a.Endpoint()), nil))
	}
}

// newLoop returns a QP that is connected to itself.
func (r *rig) newLoop(config uverbs.QPConfig) end {
	e := r.newEnd(config)
	connect(e, e)
	return e
}

func (e end) send(requests ...work.Send) { Must(e.PostSend(requests)) }

func (e end) recv(id uint64, sgl ...work.SGE) { Must(e.PostRecv([]work.Recv{{ID: id, SGL: sgl}})) }

// adapter returns the fake's side of the QP.
func (e end) adapter() *fakedev.QP { return e.rig.kernel.QPs[uint32(e.Number())] }

func wait(t testing.TB, cq *uverbs.CQ) work.Completion {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var c [1]work.Completion
	Must(cq.Wait(ctx, c[:]))
	return c[0]
}

// expect waits for a completion, which must have this ID and status.
func (e end) expect(id uint64, status work.Status) work.Completion {
	e.rig.Helper()
	c := wait(e.rig, e.cq)
	if c.ID != id || c.Status != status || c.QP != e.Number() {
		e.rig.Fatalf("got %+v, and want request %d on %s with %s", c, id, e.QP, status)
	}
	return c
}

// pollAll returns all that a CQ holds.
func pollAll(cq *uverbs.CQ) (all []work.Completion) {
	for {
		var batch [5]work.Completion
		n := Must(cq.Poll(batch[:]))
		if n == 0 {
			return all
		}
		all = append(all, batch[:n]...)
	}
}

func ids(completions []work.Completion) (all []uint64) {
	for i := range completions {
		all = append(all, completions[i].ID)
	}
	return all
}

func sgl(pieces ...work.SGE) []work.SGE { return pieces }
