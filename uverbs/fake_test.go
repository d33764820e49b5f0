//go:build linux

package uverbs

import (
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/rxetest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// fakeRig is one object of each kind that the fake kernel has, or as many as could be made.
type fakeRig struct {
	dev *Device
	cq  *CQ
	mr  *MR
	qp  *QP
}

const fakeDepth = 1024

func newFakeRig(k *rxetest.Kernel) (r fakeRig, err error) {
	if r.dev, err = start(&DeviceInfo{Name: "fake"}, sys.NewDevice(k, abi.RDMA_DRIVER_RXE), rxe.Driver, neverRemoved); err != nil {
		return r, err
	}
	pd, err := r.dev.NewPD()
	if err == nil {
		r.mr, err = pd.Alloc(4096, MRConfig{})
	}
	if err == nil {
		r.cq, err = r.dev.NewCQ(CQConfig{Depth: fakeDepth})
	}
	if err == nil {
		r.qp, err = pd.NewQP(QPConfig{SendCQ: r.cq, RecvDepth: fakeDepth})
	}
	return r, err
}

func TestAFailureAtAnyStepLeavesNothingHalfMade(t *testing.T) {
	files := func() int { return rdmatest.Held(t)["files"] }
	before := files()
	for step := 1; ; step++ {
		left := step
		k := &rxetest.Kernel{Fail: func() error {
			if left--; left == 0 {
				return syscall.ENOMEM
			}
			return nil
		}}
		r, err := newFakeRig(k)
		if r.dev != nil {
			if k.Objects != len(r.dev.objects) {
				t.Errorf("step %d: the kernel has %d objects and the device %d", step, k.Objects, len(r.dev.objects))
			}
			if err := r.dev.Close(); err != nil {
				t.Error(err)
			}
		}
		if k.Objects != 0 || files() > before || (left <= 0) != errors.Is(err, syscall.ENOMEM) {
			t.Fatalf("step %d gave %v, and left %d objects and %d more files", step, err, k.Objects, files()-before)
		}
		if err == nil {
			if step < 10 {
				t.Errorf("there were only %d steps", step)
			}
			return
		}
	}
}

func TestClosingNothing(t *testing.T) {
	for _, closer := range []io.Closer{
		(*Device)(nil), (*PD)(nil), (*CQ)(nil), (*QP)(nil), (*SRQ)(nil), (*MR)(nil), (*MW)(nil), (*AH)(nil), new(Device), new(QP),
	} {
		if err := closer.Close(); err != nil {
			t.Errorf("%T: %v", closer, err)
		}
	}
}

func TestAMalformedRingIsRefused(t *testing.T) {
	for name, spoil := range map[string]func(*abi.RxeQueueBuf){
		"small slots":      func(h *abi.RxeQueueBuf) { h.Log2ElemSize = 3 },
		"huge slots":       func(h *abi.RxeQueueBuf) { h.Log2ElemSize = 64 },
		"mask with a hole": func(h *abi.RxeQueueBuf) { h.IndexMask &^= 2 },
		"too few slots":    func(h *abi.RxeQueueBuf) { h.IndexMask = 1 },
		"beyond the map":   func(h *abi.RxeQueueBuf) { h.IndexMask = 1<<32 - 1 },
	} {
		k := &rxetest.Kernel{Spoil: spoil}
		r, err := newFakeRig(k)
		if err == nil || !strings.Contains(err.Error(), "cannot hold") {
			t.Errorf("%s: got %v", name, err)
		}
		if err := r.dev.Close(); err != nil || k.Objects != 0 {
			t.Errorf("%s: closing gave %v and left %d objects", name, err, k.Objects)
		}
	}
}
