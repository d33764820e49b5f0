//go:build linux

package mlx5

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/uverbs/work"
)

// intercepted is a kernel whose commands go through a test.
type intercepted struct {
	*fakedev.Kernel
	ioctl func(cmd []byte) error
}

func (k *intercepted) Ioctl(cmd []byte) error {
	if k.ioctl != nil {
		return k.ioctl(cmd)
	}
	return k.Kernel.Ioctl(cmd)
}

func openDevice(t *testing.T, k sys.Kernel) *device {
	dev := sys.NewDevice(k, abi.RDMA_DRIVER_MLX5)
	context, err := open(dev)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		context.Release()
		dev.Close()
	})
	return context.(*device)
}

// holds reports whether an address is mapped, and has these bytes.
func holds(t *testing.T, memory *byte, want []byte) bool {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	_, _, errno := syscall.Syscall(syscall.SYS_WRITE, w.Fd(), uintptr(unsafe.Pointer(memory)), uintptr(len(want)))
	w.Close()
	got, _ := io.ReadAll(r)
	return errno == 0 && bytes.Equal(got, want)
}

func TestARefusedQueueGivesBackItsMemory(t *testing.T) {
	k := &intercepted{Kernel: fakedev.New(fakedev.MLX5{})}
	d := openDevice(t, k)
	cq, err := d.NewCQ(command.CQSpec{Depth: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer cq.Release()
	d.doorbells.put(d.doorbells.get())
	records, bells := len(d.records.free), len(d.doorbells.free)

	marker := []byte("this was a ring")
	var ring *byte
	k.ioctl = func(cmd []byte) error {
		hdr := (*abi.IoctlHdr)(unsafe.Pointer(&cmd[0]))
		if hdr.ObjectID == abi.UVERBS_OBJECT_DEVICE && hdr.MethodID == abi.UVERBS_METHOD_QUERY_PORT { // This asks whether the device has failed.
			return k.Kernel.Ioctl(cmd)
		}
		ring = *mlx5test.Output[*byte](cmd, hdr.ObjectID, hdr.MethodID, abi.UVERBS_ATTR_UHW_IN) // Each begins with the ring's address.
		if copy(unsafe.Slice(ring, len(marker)), marker); !holds(t, ring, marker) {
			t.Error("the marker cannot be read")
		}
		return syscall.ENOMEM
	}
	_, cqErr := d.NewCQ(command.CQSpec{Depth: 1})
	left := func(name string, err error) {
		if !errors.Is(err, syscall.ENOMEM) || holds(t, ring, marker) {
			t.Errorf("%s gave %v, or left its ring", name, err)
		}
	}
	left("NewCQ", cqErr)
	left("Resize", cq.Resize(100))
	_, err = d.NewSRQ(command.SRQSpec{Depth: 1}, nil)
	left("NewSRQ", err)
	_, err = d.NewQP(provider.QPSpec{SendCQ: cq, RecvCQ: cq})
	left("NewQP", err)
	k.ioctl = nil
	if len(d.records.free) != records || len(d.doorbells.free) != bells || d.qps.reserve() != 0 {
		t.Error("a record, a doorbell or an index was kept")
	}
}

func TestARingIsReusedOnlyClearedAndAtItsOwnSize(t *testing.T) {
	d := openDevice(t, fakedev.New(fakedev.MLX5{}))
	var last *sys.Mapping
	for _, step := range []struct {
		size   int
		reused bool
	}{{8192, false}, {8192, true}, {4096, false}, {1 << 20, false}, {1 << 20, false}} {
		m, err := d.newQueueMemory(step.size)
		if err != nil {
			t.Fatal(err)
		}
		if (m.ring == last) != step.reused || !bytes.Equal(m.ring.Bytes, make([]byte, step.size)) {
			t.Errorf("%+v: the ring has the wrong size, contents or origin", step)
		}
		last, m.ring.Bytes[step.size-1] = m.ring, 1
		d.freeQueueMemory(&m)
	}
}

// bigPages is a kernel with pages of 64 KiB, on an adapter whose UARs have high numbers.
type bigPages struct {
	sys.Kernel
	pages  uint32
	cqUARs []uint32
}

func (k *bigPages) Mmap(_ uint64, length int, _ sys.Protection) ([]byte, error) {
	m, err := sys.MapAnonymous(length)
	if err != nil {
		return nil, err
	}
	return m.Bytes, nil
}

func (k *bigPages) Ioctl(cmd []byte) error {
	hdr := (*abi.IoctlHdr)(unsafe.Pointer(&cmd[0]))
	if hdr.ObjectID == abi.UVERBS_OBJECT_CQ {
		for _, attr := range unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&cmd[unsafe.Sizeof(*hdr)])), hdr.NumAttrs) {
			if attr.AttrID == abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX {
				k.cqUARs = append(k.cqUARs, uint32(attr.Data))
			}
		}
		return syscall.EPROTONOSUPPORT
	}
	err := k.Kernel.Ioctl(cmd)
	if resp := mlx5test.Output[abi.Mlx5AllocUcontextResp](cmd, abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT, abi.UVERBS_ATTR_UHW_OUT); resp != nil {
		resp.NumUARsPerPage = 16
	}
	if id := mlx5test.Output[uint32](cmd, abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID); id != nil {
		*id = 0x10000 + 16*k.pages
		*mlx5test.Output[uint32](cmd, hdr.ObjectID, hdr.MethodID, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH) = 64 << 10
		k.pages++
	}
	return err
}

func TestALargePageHoldsSixteenUARs(t *testing.T) {
	k := &bigPages{Kernel: fakedev.New(fakedev.MLX5{})}
	d := openDevice(t, k)
	for i := range 32 {
		if bell := d.doorbells.get(); bell.uar != 0x10010+uint32(i/2) || bell.at != i/2*4096+0x800+i%2*512 || bell.half != 256 {
			t.Errorf("register %d is %+v", i, bell)
		}
	}
	if bell := d.doorbells.get(); bell != d.doorbells.plain || k.pages != 2 {
		t.Errorf("the next is %+v, after %d pages", bell, k.pages)
	}
	if _, err := d.NewCQ(command.CQSpec{Depth: 1}); !errors.Is(err, errors.ErrUnsupported) || len(k.cqUARs) != 1 || k.cqUARs[0] != 0x10000 {
		t.Errorf("a CQ named the UARs %#x, and gave %v", k.cqUARs, err)
	}
}

// revoker is an Owner that runs a function when the peer revokes a key.
type revoker struct {
	provider.Owner
	revoked func()
}

func (r revoker) Revoked(work.RKey) { r.revoked() }

// In uverbs, Revoked takes a window's lock. A post that binds the window holds that lock while it waits
// for the region's Close. So a region's Destroy must not wait for a poll that is in Revoked.
func TestARegionCanBeDestroyedDuringARevocation(t *testing.T) {
	d := openDevice(t, fakedev.New(fakedev.MLX5{}))
	memory := Must(sys.MapAnonymous(os.Getpagesize()))
	defer memory.Unmap()
	pd, cq, at := Must(d.NewPD()), Must(d.NewCQ(command.CQSpec{Depth: 1})).(*CQ), sys.Address(memory.Bytes)
	defer cq.Release()
	mr := Must(d.NewMR(command.MRSpec{PD: pd.Handle(), Start: at, IOVA: at, Length: 64, Access: abi.IB_UVERBS_ACCESS_LOCAL_WRITE}))
	destroyed := false
	owner := revoker{revoked: func() {
		done := make(chan error, 1)
		go func() { done <- mr.Destroy() }()
		select {
		case err := <-done:
			destroyed = err == nil
		case <-time.After(time.Minute):
		}
	}}
	qp := Must(d.NewQP(provider.QPSpec{SendCQ: cq, RecvCQ: cq, Owner: owner, Command: command.QPSpec{
		Type: abi.IB_UVERBS_QPT_RC, PD: pd.Handle(), SendCQ: cq.Handle(), RecvCQ: cq.Handle(), Cap: abi.QPCap{MaxRecvWR: 1, MaxRecvSGE: 1},
	}})).(*QP)
	defer qp.Release()
	lkey, _ := mr.Keys()
	qp.RecvOne(1, work.SGE{Addr: at, Length: 64, Key: work.LKey(lkey)})
	e := cq.ring.entry(0)
	*e = abi.Mlx5CQE{UserIndex: be32(qp.index), OpcodeQPN: be32(qp.number), ByteCnt: be32(2), OpOwn: abi.MLX5_CQE_RESP_SEND_INV<<4 | uint8(scatterBit>>24)}
	copy(abi.Bytes(e), "hi")
	var got [1]work.Completion
	if n, failed := cq.Poll(got[:]); n != 1 || failed || !destroyed || string(memory.Bytes[:2]) != "hi" {
		t.Errorf("polled %+v, which left %q; the region was destroyed: %t", got[:n], memory.Bytes[:2], destroyed)
	}
}
