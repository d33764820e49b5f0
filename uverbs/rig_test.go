package uverbs_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	everyAccess = uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic | uverbs.BindWindows
	regionSize  = 256 << 10
	// hangTimeout only turns a hang into a failure. No test depends on being faster than it.
	hangTimeout = 60 * time.Second
)

// wantError is WantError for an error that must also be one line.
func wantError(t testing.TB, err, cause error, words ...string) {
	t.Helper()
	WantError(t, err, cause, words...)
	if strings.Contains(err.Error(), "\n") {
		t.Errorf("the error is not one line: %q", err)
	}
}

func wantLimit(t testing.TB, err error, field string, value, limit int) {
	t.Helper()
	got, ok := errors.AsType[*uverbs.LimitError](err)
	if !ok || !strings.Contains(got.Field, field) || got.Value != value || got.Limit != limit {
		t.Fatalf("got error %v, want a LimitError for %s with %d above %d", err, field, value, limit)
	}
}

func deadline(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	rdmatest.Eventually(t, hangTimeout, what, done)
}

func open(t testing.TB, name string) *uverbs.Device {
	t.Helper()
	dev, err := uverbs.Open(name)
	Check(t, err)
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	return dev
}

// onMLX5 reports whether the guest's devices are mlx5 adapters, on either link layer.
func onMLX5() bool { return rdmatest.On(rdmatest.MLX5, rdmatest.MLX5RoCE) }

func onEFA() bool { return rdmatest.On(rdmatest.EFA) }

// onRoCE reports whether the guest's first device has IP addresses for GIDs.
func onRoCE() bool { return rdmatest.On(rdmatest.SoftRoCE, rdmatest.MLX5RoCE) }

// byDevice returns the value that is right for the guest's kind of device.
func byDevice[T any](software, mlx5, efa T) T {
	switch {
	case onMLX5():
		return mlx5
	case onEFA():
		return efa
	}
	return software
}

// rounds cuts a long loop down for the quick tier, and for an emulated adapter, whose commands are slow.
func rounds(n int) int {
	if testing.Short() || onMLX5() || onEFA() {
		return n / 10
	}
	return n
}

// subjects holds the two devices on which [pair] puts its sides, while a test has chosen others
// than the guest's first.
var subjects []rdmatest.End

// useSubjects has the test's subtests run on these devices.
func useSubjects(t *testing.T, near, far rdmatest.End) {
	subjects = []rdmatest.End{near, far}
	t.Cleanup(func() { subjects = nil })
}

// subjectName returns the device that a test is about.
func subjectName(t testing.TB) string {
	t.Helper()
	switch {
	case onSIW(t):
		return rdmatest.NeedSIW(t).Device
	case subjects != nil:
		return subjects[0].Device
	}
	return rdmatest.NeedDevice(t).Device
}

func openSubject(t testing.TB) *uverbs.Device {
	t.Helper()
	return open(t, subjectName(t))
}

// openSubjects opens a device for each side. Unless [useSubjects] has named two, they are the same.
func openSubjects(t testing.TB) (near, far *uverbs.Device) {
	t.Helper()
	if near = openSubject(t); subjects == nil {
		return near, near
	}
	return near, open(t, subjects[1].Device)
}

// noLeaks is rdmatest.NoLeaks, on a device that has been warmed up.
func noLeaks(t testing.TB) {
	cmtest.WarmUp(t, subjectName(t))
	rdmatest.NoLeaks(t)
}

// accessOf returns all the access that the device can give a region.
func accessOf(dev *uverbs.Device) uverbs.Access {
	if reliable(dev) == uverbs.SRD {
		return everyAccess &^ (uverbs.RemoteAtomic | uverbs.BindWindows)
	}
	return everyAccess
}

// reliable returns the device's reliable transport.
func reliable(dev *uverbs.Device) uverbs.Transport {
	if dev.Supports(uverbs.SRD, work.SendMessage) {
		return uverbs.SRD
	}
	return uverbs.RC
}

// addDevice adds a Soft-RoCE device on a dummy link of the same name, with these addresses.
func addDevice(t testing.TB, name string, mtu string, addresses ...string) {
	rdmatest.NeedSoftRoCE(t)
	rdmatest.Run(t, "ip", "link", "add", name, "mtu", mtu, "up", "type", "dummy")
	t.Cleanup(func() {
		_ = exec.Command("rdma", "link", "delete", name).Run() // The test may have deleted it.
		rdmatest.Run(t, "ip", "link", "delete", name)
	})
	for _, a := range addresses {
		rdmatest.Run(t, "ip", "addr", "add", a, "dev", name)
	}
	rdmatest.Run(t, "rdma", "link", "add", name, "type", "rxe", "netdev", name)
}

// side is one end of a test: a QP with its own PD, CQ and region.
type side struct {
	t   testing.TB
	ctx context.Context
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	mr  *uverbs.MR
	qp  *uverbs.QP
	// to is where requests go that name no destination, once a datagram side has met its peer.
	to work.Dest
}

// newSide makes a side whose QP is in INIT. Where the device has SRD, that stands in for RC.
func newSide(t testing.TB, dev *uverbs.Device, config uverbs.QPConfig) *side {
	t.Helper()
	s := &side{t: t, ctx: deadline(t), dev: dev, pd: Must(dev.NewPD()), cq: config.SendCQ}
	if s.cq == nil {
		s.cq = Must(dev.NewCQ(uverbs.CQConfig{}))
	}
	s.mr = Must(s.pd.Alloc(regionSize, uverbs.MRConfig{Access: accessOf(dev)}))
	if config.Transport == uverbs.RC {
		config.Transport = reliable(dev)
	}
	config.SendCQ = s.cq
	var err error
	s.qp, err = s.pd.NewQP(config)
	Check(t, err)
	return s
}

func connect(t testing.TB, a, b *uverbs.QP, options *uverbs.ConnectConfig) {
	t.Helper()
	if onSIW(t) {
		connectByAddress(t, a, b)
		return
	}
	Check(t, a.Connect(Must(b.Endpoint()), options))
	Check(t, b.Connect(Must(a.Endpoint()), options))
}

// meet has two sides send to each other, or one to itself: it connects them, or else activates
// them and gives each an address handle for the other.
func meet(a, b *side, options *uverbs.ConnectConfig) {
	a.t.Helper()
	switch transport := a.qp.Config().Transport; {
	case transport == uverbs.UD || transport == uverbs.SRD:
		for from, to := range map[*side]*side{a: b, b: a} {
			Check(a.t, from.qp.Activate())
			peer := Must(to.qp.Endpoint())
			from.to = Must(from.pd.NewAH(peer.Address())).Dest(peer.QP, peer.QKey)
		}
	case a == b:
		Check(a.t, a.qp.Connect(Must(a.qp.Endpoint()), options))
	default:
		connect(a.t, a.qp, b.qp, options)
	}
}

// pair returns two sides that have met.
func pair(t testing.TB, config uverbs.QPConfig, options *uverbs.ConnectConfig) (a, b *side) {
	t.Helper()
	near, far := openSubjects(t)
	a, b = newSide(t, near, config), newSide(t, far, config)
	meet(a, b, options)
	return a, b
}

// address returns the address at which others reach the side.
func (s *side) address() uverbs.Address { return Must(s.qp.Endpoint()).Address() }

func (s *side) sgl(offset, length int) []work.SGE { return []work.SGE{s.mr.Slice(offset, length)} }

func (s *side) recv(id uint64, offset, length int) {
	s.t.Helper()
	Check(s.t, ErrOf(s.qp.PostRecv([]work.Recv{{ID: id, SGL: s.sgl(offset, length)}})))
}

func (s *side) post(requests ...work.Send) error {
	for i := range requests {
		requests[i].To = cmp.Or(requests[i].To, s.to)
	}
	return ErrOf(s.qp.PostSend(requests))
}

func (s *side) next() work.Completion {
	s.t.Helper()
	var c [1]work.Completion
	Check(s.t, ErrOf(s.cq.Wait(s.ctx, c[:])))
	return c[0]
}

// expect waits for a successful completion.
func (s *side) expect(id uint64, kind work.Kind) work.Completion {
	s.t.Helper()
	c := s.next()
	Check(s.t, c.Err())
	if c.ID != id || c.Kind != kind {
		s.t.Fatalf("got %s %d, want %s %d", c.Kind, c.ID, kind, id)
	}
	return c
}

// do posts one request and waits for it to succeed.
func (s *side) do(request work.Send, kind work.Kind) work.Completion {
	s.t.Helper()
	Check(s.t, s.post(request))
	return s.expect(request.ID, kind)
}

// outcome posts one request and returns its completion's error.
func (s *side) outcome(request work.Send) error {
	s.t.Helper()
	Check(s.t, s.post(request))
	c := s.next()
	return c.Err()
}

func (s *side) wantEmpty() {
	s.t.Helper()
	var c [1]work.Completion
	if n := Must(s.cq.Poll(c[:])); n != 0 {
		s.t.Fatalf("an unexpected completion: %+v", c[0])
	}
}

func pattern(seed uint64, length int) []byte {
	b := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// fill writes a pattern into the side's region, and returns it.
func (s *side) fill(seed uint64, offset, length int) []byte {
	p := pattern(seed, length)
	copy(s.mr.Bytes()[offset:], p)
	return p
}

func (s *side) wantBytes(offset int, want []byte) {
	s.t.Helper()
	if !bytes.Equal(s.mr.Bytes()[offset:offset+len(want)], want) {
		s.t.Fatalf("the %d bytes at offset %d are not as expected", len(want), offset)
	}
}

// exchange sends one checked message.
func exchange(from, to *side, seed uint64, length int) {
	from.t.Helper()
	want := from.fill(seed, 0, length)
	to.recv(seed, 0, length)
	from.do(work.Send{ID: seed, SGL: from.sgl(0, length)}, work.KindSend)
	to.expect(seed, work.KindRecv)
	to.wantBytes(0, want)
}

// holder returns a function that keeps a QP's sends in their queue until they are released.
// Call it before opening the device.
func holder(t *testing.T) (hold func(*uverbs.QP) (release func())) {
	if end := rdmatest.NeedDevice(t); !rdmatest.On(rdmatest.SoftRoCE) {
		adapter := rdmatest.Control(t, end)
		return func(*uverbs.QP) func() {
			adapter.Hold()
			return adapter.Release
		}
	}
	return func(qp *uverbs.QP) func() {
		Check(t, qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState))
		return func() { Check(t, qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState)) }
	}
}

const childEnv = "UVERBS_TEST_CHILD"

// inChild reports whether this is a process of its own for the test. If not, it runs one, under
// the wrapper command if there is one, and fails the test if that fails.
func inChild(t *testing.T, wrapper ...string) bool {
	t.Helper()
	rdmatest.NeedDevice(t)
	if os.Getenv(childEnv) == t.Name() {
		return true
	}
	args := append(wrapper, Must(os.Executable()), "-test.v", "-test.run=^"+t.Name()+"$")
	cmd := exec.CommandContext(deadline(t), args[0], args[1:]...)
	cmd.Env = append(os.Environ(), childEnv+"="+t.Name())
	if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
		t.Fatalf("the child: %v\n%s", err, out)
	}
	return false
}

// park starts a goroutine that waits for one completion, and returns once it is parked on the poller.
func park(s *side) <-chan error {
	s.t.Helper()
	parked := func() int { return rdmatest.Parked("(*CQ).park") }
	before, result := parked(), make(chan error, 1)
	go func() { result <- ErrOf(s.cq.Wait(s.ctx, make([]work.Completion, 1))) }()
	eventually(s.t, "the waiter is parked", func() bool { return parked() > before })
	return result
}

func device(t testing.TB, name string) uverbs.DeviceInfo {
	t.Helper()
	for _, info := range Must(uverbs.Devices()) {
		if info.Name == name {
			return info
		}
	}
	t.Fatalf("there is no device %s", name)
	return uverbs.DeviceInfo{}
}
