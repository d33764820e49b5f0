//go:build linux

package mlx5_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// makeEverything makes one object of each kind, or as many as it can, and closes the device.
func makeEverything(name string) error {
	dev, err := uverbs.Open(name)
	if err != nil {
		return err
	}
	var (
		pd  *uverbs.PD
		cq  *uverbs.CQ
		srq *uverbs.SRQ
		gid uverbs.GID
	)
	for _, step := range []func(){
		func() { pd, err = dev.NewPD() },
		func() { _, err = pd.Alloc(4096, uverbs.MRConfig{}) },
		func() { _, err = pd.RegisterDMABuf(uverbs.DMABuf{Length: 4096}, uverbs.MRConfig{}) },
		func() { _, err = pd.NewMW(uverbs.MWType2) },
		func() { gid, err = dev.GID(1, 3) },
		func() { _, err = pd.NewAH(uverbs.Address{GID: gid.Addr, Source: gid}) },
		func() { cq, err = dev.NewCQ(uverbs.CQConfig{}) },
		func() { err = cq.Resize(1000) },
		func() { srq, err = pd.NewSRQ(uverbs.SRQConfig{}) },
		func() { _, err = pd.NewQP(uverbs.QPConfig{SendCQ: cq}) },
		func() { _, err = pd.NewQP(uverbs.QPConfig{SendCQ: cq, SRQ: srq}) },
	} {
		if step(); err != nil {
			break
		}
	}
	return errors.Join(err, dev.Close())
}

func TestAFailureAtAnyStepLeavesNothingBehind(t *testing.T) {
	for step, more := 1, true; more; step++ {
		t.Run(fmt.Sprint(step), func(t *testing.T) {
			k, fail := fakedev.New(fakedev.MLX5{RoCE: true}), fakedev.FailAt(step, syscall.ENOMEM)
			failed, uars := "", 0
			k.Fail = func(name string) (err error) {
				if err = fail(name); err != nil {
					failed = name
				}
				if name == "create UAR" && failed == "" {
					uars++
				}
				return err
			}
			install(t, k, k)
			err := makeEverything(t.Name())
			// A QP does without a BlueFlame register, which comes from the second UAR.
			spared := failed == "" || failed == "create UAR" && uars == 1 || failed == "mmap" && uars == 2
			if spared && err != nil || !spared && !errors.Is(err, syscall.ENOMEM) {
				t.Errorf("a failure of %q gave %v", failed, err)
			}
			if more = failed != ""; !more && step < 20 {
				t.Error("there were too few steps")
			}
		})
	}
}

// answer changes one output of one method.
func answer[T any](object, method, attr uint16, change func(*T)) func([]byte) {
	return func(cmd []byte) {
		if out := mlx5test.Output[T](cmd, object, method, attr); out != nil {
			change(out)
		}
	}
}

type contextResp = abi.Mlx5AllocUcontextResp

func contextAnswer(change func(*contextResp)) func([]byte) {
	return answer(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT, abi.UVERBS_ATTR_UHW_OUT, change)
}

func TestMalformedAnswersAreRefused(t *testing.T) {
	set := func(object, method, attr uint16, value uint32) func([]byte) {
		return answer(object, method, attr, func(out *uint32) { *out = value })
	}
	for name, test := range map[string]struct {
		edit func([]byte)
		want string
	}{
		"static UARs":   {contextAnswer(func(r *contextResp) { r.TotBfregs = 16 }), "no dynamic UARs"},
		"old CQEs":      {contextAnswer(func(r *contextResp) { r.CQEVersion = 0 }), "have format 0"},
		"tiny sends":    {contextAnswer(func(r *contextResp) { r.MaxSQDescSz = 64 }), "too small to use"},
		"no receives":   {contextAnswer(func(r *contextResp) { r.MaxRQDescSz = 0 }), "too small to use"},
		"no blocks":     {contextAnswer(func(r *contextResp) { r.MaxSendWQEBB = 0 }), "too small to use"},
		"too many UARs": {contextAnswer(func(r *contextResp) { r.NumUARsPerPage = 1 << 20 }), "cannot hold 1048576 UARs"},
		"short UAR":     {set(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, 2048), "a page of 2048 bytes"},
		"CQ depth":      {set(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, 1023), "depth of 1023, on a ring for 511"},
		"CQ number":     {set(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE, abi.UVERBS_ATTR_UHW_OUT, 1<<24), "CQ 0x1000000"},
		"QP number":     {set(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, 1<<24), "more than 24 bits"},
	} {
		t.Run(name, func(t *testing.T) {
			k := fakedev.New(fakedev.MLX5{RoCE: true})
			install(t, k, edited{k, test.edit})
			if err := makeEverything(t.Name()); err == nil || !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestLimitsAreExact(t *testing.T) {
	r := newManual(t, nil)
	cq := r.newCQ(1)
	for transport, want := range map[uverbs.Transport]uverbs.QPLimits{
		uverbs.RC: {SendDepth: 8192, RecvDepth: 32768, MaxSendSGE: 30, MaxRecvSGE: 32, MaxInline: 828},
		uverbs.UD: {SendDepth: 16384, RecvDepth: 32768, MaxSendSGE: 30, MaxRecvSGE: 32, MaxInline: 940},
	} {
		if got := Must(r.dev.QPLimits(uverbs.QPConfig{Transport: transport})); got != want {
			t.Errorf("%s has %+v, want %+v", transport, got, want)
		}
	}
	random := rand.New(rand.NewPCG(3, 4))
	for range 20 {
		config := uverbs.QPConfig{
			SendCQ: cq, Transport: uverbs.Transport(random.IntN(3)), SendDepth: uverbs.Max,
			MaxSendSGE: 1 + random.IntN(30), MaxRecvSGE: 1 + random.IntN(32), MaxInline: random.IntN(829),
		}
		limits, qp := Must(r.dev.QPLimits(config)), Must(r.pd.NewQP(config))
		if got := qp.Config(); got.SendDepth != limits.SendDepth || got.MaxInline < config.MaxInline {
			t.Errorf("%+v gave %+v, with limits of %+v", config, got, limits)
		}
		check(qp.Close())
		deeper, wider, longer := config, config, config
		longer.SendDepth, longer.MaxSendSGE = limits.SendDepth, limits.MaxSendSGE
		check(Must(r.pd.NewQP(longer)).Close())
		longer.MaxSendSGE++
		deeper.SendDepth, wider.SendDepth, wider.MaxInline = limits.SendDepth+1, limits.SendDepth, limits.MaxInline+1
		for _, beyond := range []uverbs.QPConfig{deeper, wider, longer} {
			if _, err := r.pd.NewQP(beyond); !errors.As(err, new(*uverbs.LimitError)) {
				t.Errorf("%+v gave %v", beyond, err)
			}
		}
	}
}

func TestQPsShareNoBlueFlameRegister(t *testing.T) {
	r := newManual(t, nil)
	var last fakedev.Store
	r.kernel.Store = func(s fakedev.Store) { last = s }
	registers, plain := map[string]bool{}, 0
	var ends []end
	ring := func() {
		e := r.newLoop(uverbs.QPConfig{})
		ends = append(ends, e)
		e.send(work.Send{Inline: []byte("a")})
		if last.Caching == fakedev.Uncached {
			plain++
		} else {
			registers[fmt.Sprint(last.Area, last.At/512)] = true
		}
	}
	for range 40 {
		ring()
	}
	check(ends[0].Close())
	ring() // This takes over the closed QP's register, and its other buffer.
	if len(registers) != 32 || plain != 8 || last.At != 0x900 || len(last.Data) != 64 {
		t.Errorf("%d registers and %d plain doorbells were used, and the last store was of %d bytes at %#x", len(registers), plain, len(last.Data), last.At)
	}
}

func TestWindowsAndPiecesEndAtTwoGiB(t *testing.T) {
	r := newManual(t, nil)
	// The address space is never touched, and the fake pins nothing.
	space := Must(syscall.Mmap(-1, 0, 1<<31+1, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON|syscall.MAP_NORESERVE))
	defer func() { check(syscall.Munmap(space)) }()
	mr, mw := Must(r.pd.Register(space, uverbs.MRConfig{Access: uverbs.BindWindows})), Must(r.pd.NewMW(uverbs.MWType1))
	defer mr.Close()
	a := r.newLoop(uverbs.QPConfig{})
	if _, err := mw.Bind(mr, 0, len(space), uverbs.RemoteRead); !errors.As(err, new(*uverbs.LimitError)) {
		t.Errorf("a larger window gave %v", err)
	}
	a.send(work.Send{Op: work.Bind, Binding: Must(mw.Bind(mr, 1, 1<<31, uverbs.RemoteRead))})

	// An SGE's length has 31 bits, and the next bit would make it inline data.
	a.recv(0, mr.Slice(0, 1<<31))
	if recv, _ := a.adapter().NextRecv(); len(recv.SGL) != 1 || recv.SGL[0].Length != 0 {
		t.Errorf("2 GiB were posted as %+v", recv.SGL)
	}
}

func TestRoCEv2SourcePortFollowsTheFlowLabel(t *testing.T) {
	k := fakedev.New(fakedev.MLX5{RoCE: true})
	install(t, k, k)
	r := openRig(t)
	r.kernel = k
	a := r.newEnd(uverbs.QPConfig{Transport: uverbs.UD})
	check(a.Activate())
	port := func(index int, label uint32) uint16 {
		ah := Must(r.pd.NewAH(uverbs.Address{GID: netip.MustParseAddr("192.0.2.1"), Source: Must(r.dev.GID(1, index)), FlowLabel: label}))
		a.send(work.Send{To: ah.Dest(1, 1)})
		s, _ := a.adapter().NextSend()
		return uint16(s.WQE[30])<<8 | uint16(s.WQE[31])
	}
	if v1, folded, unlabelled := port(2, 0xabcde), port(3, 0xabcde), port(3, 0); v1 != 0 || folded != 0xfcf4 || unlabelled < 0xc000 {
		t.Errorf("RoCE v1 has port %#x, and v2 has %#x with a label and %#x without", v1, folded, unlabelled)
	}
}

func TestAQPNamesItsECEVersionOnlyToFirmwareThatHasECE(t *testing.T) {
	for mask, want := range map[uint32]uint32{0: 0, abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE: 0x10000000} {
		t.Run(fmt.Sprint(mask), func(t *testing.T) {
			r := newManual(t, contextAnswer(func(r *contextResp) { r.CompMask = mask }))
			var cmd abi.Mlx5CreateQP
			r.kernel.Called = func(c fakedev.Call) {
				if c.Name == "create QP" {
					copy(abi.Bytes(&cmd), c.Args["driver data"])
				}
			}
			if r.newEnd(uverbs.QPConfig{}); cmd.ECEOptions != want || cmd.SQWQECount == 0 {
				t.Errorf("the command was %+v", cmd)
			}
		})
	}
}

// The driver asks for a vector's interrupt when its first CQ is made.
func TestACQFallsBackToTheFirstVector(t *testing.T) {
	r := newManual(t, nil)
	for r.newCQ(1).Vector() != 0 {
	}
	r.kernel.Fail = func(name string) error {
		if name != "create CQ" {
			return nil
		}
		r.kernel.Fail = nil
		return syscall.ENOSPC
	}
	fail := r.kernel.Fail
	if got := r.newCQ(1).Vector(); got != 0 || r.kernel.Fail != nil {
		t.Errorf("got vector %d", got)
	}
	r.kernel.Fail = fail
	if _, err := r.dev.NewCQ(uverbs.CQConfig{Vector: 1}); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("a vector that was chosen gave %v", err)
	}
}
