//go:build linux

package uverbs_test

import (
	"bytes"
	"fmt"
	"os"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A message of up to 32 bytes reaches its buffer only when it is polled, which shows that the adapter
// has put it in the CQE. A longer one is there before.
func TestScatterToCQE(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC} {
		for _, shared := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, SRQ %t", transport, shared), func(t *testing.T) {
				dev := openSubject(t)
				config := uverbs.QPConfig{Transport: transport, MaxRecvSGE: 2}
				a, b := newSide(t, dev, config), newSide(t, dev, config)
				post := b.qp.PostRecv
				if shared {
					config.SendCQ, config.SRQ, config.MaxRecvSGE = b.cq, Must(b.pd.NewSRQ(uverbs.SRQConfig{MaxSGE: 2})), 0
					b.qp, post = Must(b.pd.NewQP(config)), config.SRQ.PostRecv
				}
				meet(a, b, nil)
				mr := Must(b.pd.Alloc(128, uverbs.MRConfig{IOVA: 1 << 40}))
				for _, length := range []int{1, 5, 6, 31, 32, 33} {
					clear(mr.Bytes())
					data, want := a.fill(1, 0, length), make([]byte, 128)
					copy(want[:64], data[copy(want[100:105], data):])
					Must(post([]work.Recv{{SGL: []work.SGE{mr.Slice(100, 5), mr.Slice(0, 64)}}}))
					a.do(work.Send{SGL: a.sgl(0, length)}, work.KindSend)
					if early := bytes.Equal(mr.Bytes(), want); early != (length > 32) {
						t.Errorf("before the poll of %d bytes, the region holds %x", length, mr.Bytes())
					}
					if c := b.expect(0, work.KindRecv); int(c.Length) != length || c.HasGRH() || !bytes.Equal(mr.Bytes(), want) {
						t.Errorf("%d bytes gave %+v, and the region holds %x", length, c, mr.Bytes())
					}
				}
			})
		}
	}
}

// The adapter has checked the receive by then, so only the poll can tell that its region has changed.
func TestScatterToARegionThatHasChanged(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	for name, change := range map[string]func(*uverbs.MR) error{
		"closed":    (*uverbs.MR).Close,
		"read-only": func(mr *uverbs.MR) error { return mr.Reregister(nil, nil, uverbs.MRConfig{Access: uverbs.LocalRead}) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, uverbs.QPConfig{}, nil)
			for id := range uint64(3) {
				b.recv(id, 100*int(id), 8)
			}
			memory, data := b.mr.Bytes(), a.fill(1, 0, 8)
			a.do(work.Send{SGL: a.sgl(0, 8)}, work.KindSend)
			b.expect(0, work.KindRecv)
			a.do(work.Send{SGL: a.sgl(0, 8)}, work.KindSend)
			Check(t, change(b.mr))
			for _, want := range []work.Status{work.LocalProtection, work.Flushed} {
				var c [1]work.Completion
				Must(b.cq.Wait(b.ctx, c[:]))
				wantError(t, c[0].Err(), want)
			}
			if !bytes.Equal(memory[:8], data) || !bytes.Equal(memory[100:108], make([]byte, 8)) {
				t.Errorf("the region holds %x", memory[:108])
			}
			Check(t, b.qp.Close())
		})
	}
}

// The adapter can reach memory that the CPU cannot write to, and small messages must get there too.
func TestSmallMessagesReachMemoryThatTheCPUCannot(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	for name, register := range map[string]func(*testing.T, *uverbs.PD) (*uverbs.MR, []byte){
		"dma-buf": func(t *testing.T, pd *uverbs.PD) (*uverbs.MR, []byte) {
			file, memory := rdmatest.NewDMABuf(t, os.Getpagesize())
			return Must(pd.RegisterDMABuf(uverbs.DMABuf{FD: int(file.Fd()), Length: len(memory)}, uverbs.MRConfig{})), memory
		},
		"read-only mapping": func(t *testing.T, pd *uverbs.PD) (*uverbs.MR, []byte) {
			memory := Must(syscall.Mmap(-1, 0, os.Getpagesize(), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED|syscall.MAP_ANON))
			t.Cleanup(func() { Check(t, syscall.Munmap(memory)) })
			mr := Must(pd.Register(memory, uverbs.MRConfig{}))
			Check(t, syscall.Mprotect(memory, syscall.PROT_READ))
			return mr, memory
		},
	} {
		t.Run(name, func(t *testing.T) {
			noLeaks(t)
			a, b := pair(t, uverbs.QPConfig{MaxRecvSGE: 2}, nil)
			mr, memory := register(t, b.pd)
			want := make([]byte, len(memory))
			for i, length := range []int{1, 20, 32} {
				data := a.fill(1, 0, length)
				copy(want[100*i+50:], data[copy(want[100*i:][:7], data):])
				Must(b.qp.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(100*i, 7), mr.Slice(100*i+50, 40)}}}))
				a.do(work.Send{SGL: a.sgl(0, length)}, work.KindSend)
				if c := b.expect(0, work.KindRecv); int(c.Length) != length || !bytes.Equal(memory, want) {
					t.Fatalf("%d bytes gave %+v, and the memory holds %x", length, c, memory[:300])
				}
			}
			// The PD would be in use if the private QP outlived the one that it served.
			for _, object := range []interface{ Close() error }{b.qp, mr, b.mr, b.pd} {
				Check(t, object.Close())
			}
		})
	}
}
