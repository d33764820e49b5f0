//go:build linux

package uverbs_test

import (
	"bytes"
	"errors"
	"os"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestDMABuf(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	const size, offset, length = 64 << 10, 4096 + 100, 40000
	for iova, start := range map[uint64]uint64{0: offset, 1<<40 + 100: 1<<40 + 100} {
		file, memory := rdmatest.NewDMABuf(t, size)
		mr, err := b.pd.RegisterDMABuf(uverbs.DMABuf{FD: int(file.Fd()), Offset: offset, Length: length},
			uverbs.MRConfig{Access: uverbs.RemoteRead | uverbs.RemoteWrite, IOVA: iova})
		Check(t, errors.Join(err, file.Close())) // The region keeps the dma-buf.
		if mr.Bytes() != nil || mr.Remote(0).Addr != start {
			t.Errorf("IOVA %#x gave %+v, with %d bytes", iova, mr.Remote(0), len(mr.Bytes()))
		}

		want := make([]byte, size)
		copy(want[offset:], a.fill(1, 0, length))
		a.do(work.Send{Op: work.Write, SGL: a.sgl(0, length), Remote: mr.Remote(0)}, work.KindWrite)
		copy(want[offset+3000:], a.fill(2, 0, 5000))
		Must(b.qp.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(3000, 5000)}}}))
		a.do(work.Send{SGL: a.sgl(0, 5000)}, work.KindSend)
		b.expect(0, work.KindRecv)
		if !bytes.Equal(memory, want) {
			t.Fatal("a write and a send did not land in just their parts of the dma-buf")
		}

		copy(memory, pattern(3, size))
		a.do(work.Send{Op: work.Read, SGL: a.sgl(0, length), Remote: mr.Remote(0)}, work.KindRead)
		a.wantBytes(0, memory[offset:][:length])
		a.recv(0, 0, 5000)
		b.do(work.Send{SGL: []work.SGE{mr.Slice(length-5000, 5000)}}, work.KindSend)
		a.expect(0, work.KindRecv)
		a.wantBytes(0, memory[offset+length-5000:][:5000])

		wantError(t, mr.Reregister(nil, nil, uverbs.MRConfig{}), errors.ErrUnsupported, "dma-buf")
		Check(t, mr.Close())
	}
}

func TestDMABufRefusals(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	file, memory := rdmatest.NewDMABuf(t, 8192)
	register := func(fd uintptr, offset, length int) (*uverbs.MR, error) {
		return b.pd.RegisterDMABuf(uverbs.DMABuf{FD: int(fd), Offset: offset, Length: length}, uverbs.MRConfig{Access: uverbs.RemoteWrite})
	}
	mr, err := register(file.Fd(), 0, 4096)
	if rdmatest.On(rdmatest.SoftRoCE) {
		wantError(t, err, errors.ErrUnsupported, "call Register")
		return
	}
	Check(t, err)
	wantError(t, ErrOf(register(file.Fd(), 4096, 4097)), syscall.EINVAL, "Offset+Length")
	wantError(t, ErrOf(register(os.Stderr.Fd(), 0, 1)), syscall.EINVAL, "open dma-buf")
	wantError(t, ErrOf(register(9999, 0, 1)), syscall.EBADF, "open dma-buf")
	a.fill(1, 0, 8)
	wantError(t, a.outcome(work.Send{Op: work.Write, SGL: a.sgl(0, 8), Remote: mr.Remote(4092)}), work.RemoteAccess)
	if !bytes.Equal(memory[4096:], make([]byte, 4096)) {
		t.Error("a write reached the dma-buf beyond its region")
	}
}
