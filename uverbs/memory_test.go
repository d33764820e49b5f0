//go:build linux

package uverbs_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/sys"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// wantWritable checks that a write from a lands in the region, at offset 5.
func wantWritable(a *side, mr *uverbs.MR, seed uint64) {
	a.t.Helper()
	want := a.fill(seed, 0, 5000)
	a.do(work.Send{Op: work.Write, SGL: a.sgl(0, 5000), Remote: mr.Remote(5)}, work.KindWrite)
	if onSIW(a.t) { // There a write completes once TCP has it.
		eventually(a.t, "the write has landed", func() bool { return bytes.Equal(mr.Bytes()[5:5005], want) })
	}
	if !bytes.Equal(mr.Bytes()[5:5005], want) {
		a.t.Fatal("the write did not land in the region")
	}
}

func TestRegisterOwnMemory(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	mapped := Must(syscall.Mmap(-1, 0, 16384, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE))
	defer func() { Check(t, syscall.Munmap(mapped)) }()
	var onStack [6000]byte
	for i, buf := range [][]byte{make([]byte, 9000)[123:], mapped[1:], onStack[:]} {
		mr := Must(b.pd.Register(buf, uverbs.MRConfig{Access: uverbs.RemoteWrite}))
		runtime.GC()
		wantWritable(a, mr, uint64(i))
		if &mr.Bytes()[0] != &buf[0] {
			t.Error("the region is not the caller's memory")
		}
		Check(t, mr.Close())
	}

	Check(t, syscall.Mprotect(mapped, syscall.PROT_READ))
	wantError(t, ErrOf(b.pd.Register(mapped, uverbs.MRConfig{})), syscall.EFAULT, "read-only")
	wantError(t, ErrOf(b.pd.Register(nil, uverbs.MRConfig{})), uverbs.ErrInvalid, "empty")
	wantError(t, ErrOf(b.pd.Register(mapped, uverbs.MRConfig{HugePages: true})), uverbs.ErrInvalid, "only to Alloc")
	wantError(t, ErrOf(b.pd.Register(mapped, uverbs.MRConfig{IOVA: 0x1008})), uverbs.ErrInvalid, "8 bytes into a page")
	wantError(t, ErrOf(b.pd.Register(mapped, uverbs.MRConfig{Access: 1 << 6})), uverbs.ErrInvalid, "0x40")
	wantError(t, ErrOf(b.pd.Alloc(0, uverbs.MRConfig{})), uverbs.ErrInvalid, "empty")
	wantError(t, ErrOf(b.pd.Alloc(-1, uverbs.MRConfig{})), uverbs.ErrInvalid, "negative")
	wantError(t, ErrOf(b.pd.Alloc(uverbs.Max, uverbs.MRConfig{})), uverbs.ErrInvalid, "above the limit")
	wantError(t, ErrOf(b.pd.Alloc(int(sys.PhysicalMemory())-4096, uverbs.MRConfig{})), syscall.ENOMEM)
	wantError(t, ErrOf(b.pd.Alloc(1, uverbs.MRConfig{Alignment: 3})), uverbs.ErrInvalid, "power of two")
}

func TestRegionsThatOnlyTogetherExceedMemoryAreRefused(t *testing.T) {
	rdmatest.NeedDevice(t)
	const size = 1 << 20
	dev := openSubject(t)
	pd := Must(dev.NewPD())
	// Other regions seem to leave room for one and a half.
	others := int64(sys.PhysicalMemory()) - uverbs.Allocated.Load() - size*3/2
	before := uverbs.Allocated.Add(others)
	defer uverbs.Allocated.Add(-others)
	first := Must(pd.Alloc(size, uverbs.MRConfig{}))
	wantError(t, ErrOf(pd.Alloc(size, uverbs.MRConfig{})), syscall.ENOMEM, "the machine has")
	Check(t, first.Close())
	wantError(t, ErrOf(pd.Alloc(size, uverbs.MRConfig{Access: 1 << 6})), uverbs.ErrInvalid)
	Must(pd.Alloc(size, uverbs.MRConfig{}))
	Check(t, dev.Close())
	if now := uverbs.Allocated.Load(); now != before {
		t.Errorf("%d bytes still count after Close", now-before)
	}
}

// The list of an EFA region's pages goes in the command, in one buffer or in a chain of them, by its length.
func TestLongTransfers(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	for _, size := range []int{10000, 1 << 20, 6 << 20} {
		config := uverbs.MRConfig{Access: uverbs.RemoteRead | uverbs.RemoteWrite}
		local, remote := Must(a.pd.Alloc(size, config)), Must(b.pd.Alloc(size, config))
		want := bytes.Repeat(pattern(1, 4099), size/4099+1)[:size]
		copy(local.Bytes(), want)
		a.do(work.Send{Op: work.Write, SGL: []work.SGE{local.Slice(0, size)}, Remote: remote.Remote(0)}, work.KindWrite)
		a.do(work.Send{Op: work.Read, SGL: []work.SGE{local.Slice(0, size-1)}, Remote: remote.Remote(1)}, work.KindRead)
		if !bytes.Equal(remote.Bytes(), want) || !bytes.Equal(local.Bytes()[:size-1], want[1:]) {
			t.Errorf("%d bytes changed on their way", size)
		}
	}
}

func TestChosenIOVA(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	for iova, want := range map[uint64]uint64{uverbs.ZeroIOVA: 0, 0x7000_0000_0123: 0x7000_0000_0123} {
		mr := Must(b.pd.Alloc(8192, uverbs.MRConfig{Access: uverbs.RemoteWrite | uverbs.RelaxedOrdering, IOVA: iova}))
		if mr.Remote(0).Addr != want || mr.Slice(1, 1).Addr != want+1 {
			t.Errorf("IOVA %#x gave %+v", iova, mr.Remote(0))
		}
		wantWritable(a, mr, want)
		a.recv(1, 0, 100)
		b.do(work.Send{SGL: []work.SGE{mr.Slice(4000, 100)}}, work.KindSend)
		a.expect(1, work.KindRecv)
		a.wantBytes(0, mr.Bytes()[4000:4100])
	}
}

func TestAllocAlignment(t *testing.T) {
	rdmatest.NeedDevice(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	for align, config := range map[uint64]uverbs.MRConfig{4096: {}, 1 << 16: {Alignment: 1 << 16}, 2 << 20: {HugePages: true}} {
		config.Access = uverbs.RemoteWrite
		mr := Must(b.pd.Alloc(6000, config))
		start := sys.Address(mr.Bytes())
		if start%align != 0 || len(mr.Bytes()) != 6000 || cap(mr.Bytes()) != 6000 {
			t.Errorf("%+v gave %d bytes at %#x", config, len(mr.Bytes()), start)
		}
		wantWritable(a, mr, align)
		if config.HugePages {
			_, mapping, _ := strings.Cut(string(Must(os.ReadFile("/proc/self/smaps"))), fmt.Sprintf("\n%x-", start))
			_, flags, _ := strings.Cut(mapping, "VmFlags:")
			if flags, _, _ = strings.Cut(flags, "\n"); !strings.Contains(flags, " hg") {
				t.Errorf("the mapping's flags, %q, do not ask for huge pages", flags)
			}
		}
	}
}

func TestReregister(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{}, nil)
	first := Must(b.dev.NewPD())
	mr := Must(first.Alloc(8192, uverbs.MRConfig{}))
	writable := uverbs.MRConfig{Access: uverbs.RemoteWrite}
	before := mr.Slice(0, 8192)
	if onMLX5() {
		readOnly := Must(syscall.Mmap(-1, 0, 8192, syscall.PROT_READ, syscall.MAP_ANON|syscall.MAP_PRIVATE))
		defer func() { Check(t, syscall.Munmap(readOnly)) }()
		wantError(t, mr.Reregister(b.pd, readOnly, writable), syscall.EFAULT, "read-only")
	} else { // Neither kernel's Soft-RoCE can change a region's memory.
		wantError(t, mr.Reregister(b.pd, make([]byte, 100), writable), errors.ErrUnsupported, "register a new region")
	}
	if mr.Slice(0, 8192) != before {
		t.Error("a failed re-registration changed the region")
	}
	wantError(t, first.Close(), uverbs.ErrInUse, mr.String())
	err := mr.Reregister(b.pd, nil, writable)
	if rdmatest.OnKernel("6.1") && !onMLX5() {
		wantError(t, err, errors.ErrUnsupported)
		return
	}
	Check(t, err)
	Check(t, first.Close())
	wantWritable(a, mr, 1)
	if onMLX5() {
		for _, size := range []int{6000, 1 << 20} { // The driver reuses the key for the first, and makes another for the second.
			buf := make([]byte, size)
			Check(t, mr.Reregister(nil, buf, writable))
			if wantWritable(a, mr, uint64(size)); &mr.Bytes()[0] != &buf[0] {
				t.Error("the region is not the new memory")
			}
		}
	}
	Check(t, mr.Reregister(nil, nil, uverbs.MRConfig{}))
	wantError(t, a.outcome(work.Send{Op: work.Write, SGL: a.sgl(0, 1), Remote: mr.Remote(0)}), work.RemoteAccess)
}

func TestMemlockError(t *testing.T) {
	if !inChild(t) {
		return
	}
	const rlimitMemlock = 8
	pd := Must(openSubject(t).NewPD())
	Check(t, syscall.Setuid(65534))
	for _, test := range []struct {
		limit uint64
		errno syscall.Errno
	}{{65536, syscall.ENOMEM}, {0, syscall.EPERM}} {
		Check(t, syscall.Setrlimit(rlimitMemlock, &syscall.Rlimit{Cur: test.limit, Max: test.limit}))
		wantError(t, ErrOf(pd.Alloc(1<<20, uverbs.MRConfig{})), test.errno, "1048576", fmt.Sprintf("RLIMIT_MEMLOCK is %d ", test.limit), "ulimit -l")
	}
}

func TestReregisterCannotMakeMemoryWritable(t *testing.T) {
	if rdmatest.NeedRC(t); !onMLX5() {
		rdmatest.NeedKernel(t, "6.12")
	}
	pd := Must(openSubject(t).NewPD())
	mr := Must(pd.Alloc(64, uverbs.MRConfig{Access: uverbs.RemoteRead}))
	wantError(t, mr.Reregister(nil, nil, uverbs.MRConfig{Access: uverbs.LocalWrite}), syscall.EACCES, "register a new region")
}

func TestRemoteRefusesAnOffsetOutsideTheRegion(t *testing.T) {
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	closed := Must(b.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteWrite}))
	Check(t, closed.Close())
	for _, remote := range []work.Remote{b.mr.Remote(-1), b.mr.Remote(regionSize + 1), b.mr.Remote(-8).Add(8), closed.Remote(0)} {
		for _, op := range []work.Op{work.Write, work.Read} {
			wantError(t, a.post(work.Send{Op: op, SGL: a.sgl(0, 1), Remote: remote}), uverbs.ErrInvalid, "outside its region")
		}
	}
	want := a.fill(1, 0, 1)
	a.do(work.Send{Op: work.Write, SGL: a.sgl(0, 1), Remote: b.mr.Remote(regionSize).Add(-1)}, work.KindWrite)
	b.wantBytes(regionSize-1, want)
}
