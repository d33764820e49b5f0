package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// MRConfig describes a memory region.
type MRConfig struct {
	// Access is LocalWrite if zero.
	Access Access
	// IOVA is the address by which requests name the region's first byte. Zero means the address
	// that it has in this process, and ZeroIOVA means zero. It must have the same offset within a
	// page as the memory does, which Alloc arranges.
	IOVA uint64
	// Alignment is a power of two that Alloc aligns the memory to. It always aligns to a page.
	Alignment int
	// HugePages makes Alloc ask the kernel for transparent huge pages. It then takes a multiple of 2 MiB.
	HugePages bool
}

// ZeroIOVA, as an MRConfig's IOVA, makes a region's addresses its offsets, and hides from peers
// where it lies in this process.
const ZeroIOVA = math.MaxUint64

// MR is a memory region: memory that the device may reach.
type MR struct {
	obj    object
	kernel provider.MR
	pin    runtime.Pinner
	// region is replaced whole, so that it can be read with no lock. After Close it points to closed.
	region atomic.Pointer[region]
	closed region
	// bindMu keeps binds to the region from being posted while it is destroyed or changed. admitted counts the posted binds.
	bindMu   sync.Mutex
	admitted atomic.Uint64
	// allocated is what the region has added to the global allocated.
	allocated atomic.Int64
}

type region struct {
	pd     *PD
	buf    []byte
	iova   uint64
	access Access
	lkey   work.LKey
	rkey   work.RKey
	// size is -1 once the region is closed.
	size int
}

// Alloc returns a region of size zeroed bytes. They are ordinary Go memory, so a slice of them
// that is kept past Close stays valid. For a large pool, prefer mmap and Register, so that
// the pool does not raise the garbage collector's target. If the regions that Alloc has made would
// exceed the machine's memory or the cgroup's limit, the error matches syscall.ENOMEM.
func (pd *PD) Alloc(size int, config MRConfig) (*MR, error) {
	if !pd.ok() {
		return nil, errNotCreated
	}
	if err := countAllocation(size, config.Alignment); err != nil {
		return nil, fail("allocate a region in", pd, err)
	}
	buf, err := allocate(size, config)
	if err != nil {
		allocated.Add(-int64(size))
		return nil, fail("allocate a region in", pd, err)
	}
	config.Alignment, config.HugePages = 0, false
	mr, err := pd.Register(buf, config)
	if err != nil {
		allocated.Add(-int64(size))
		return nil, err
	}
	if mr.allocated.Store(int64(size)); mr.region.Load().closed() { // Its device was closed meanwhile.
		mr.releaseQuota()
	}
	return mr, nil
}

// allocated counts the bytes of the open regions that Alloc made.
var allocated atomic.Int64

func (mr *MR) releaseQuota() { allocated.Add(-mr.allocated.Swap(0)) }

// countAllocation adds a region to allocated, unless the total would exceed the memory available.
// Pinning touches each page for the first time, so the OOM killer would end the process.
func countAllocation(size, alignment int) error {
	memory, holder := min(sys.PhysicalMemory(), math.MaxInt/4), "the machine has"
	if err := cmp.Or(bounded("the size", size, int(memory)), bounded("Alignment", alignment, int(memory))); err != nil {
		return err
	}
	total := allocated.Add(int64(size))
	const step = 1 << 20 // Finding the quota reads several files, so small regions share one check.
	if total/step != (total-int64(size))/step {
		if quota := sys.MemoryQuota(); quota < memory {
			memory, holder = quota, "its cgroup's limit on memory is"
		}
	}
	if uint64(total) > memory {
		allocated.Add(-int64(size))
		return errs.Explain(syscall.ENOMEM, "with its %d bytes, the process's regions would take %d, and %s %d", size, total, holder, memory)
	}
	return nil
}

func allocate(size int, config MRConfig) ([]byte, error) {
	if config.Alignment&(config.Alignment-1) != 0 {
		return nil, errs.Invalid("Alignment is %d, and must be a power of two", config.Alignment)
	}
	page := os.Getpagesize()
	unit, align := page, page
	if config.HugePages {
		unit, align = hugePages(size, page)
	}
	shift := 0
	if config.IOVA != ZeroIOVA {
		shift = int(config.IOVA % uint64(page))
	}
	if config.Alignment > 0 && shift%config.Alignment != 0 {
		return nil, errs.Invalid("IOVA %#x is not a multiple of the Alignment, %d", config.IOVA, config.Alignment)
	}
	// The kernel pins whole pages, so the region is given pages that no other object shares.
	align, whole := max(align, config.Alignment), (shift+size+unit-1)/unit*unit
	if err := checkHeapRoom(whole + align); err != nil {
		return nil, err
	}
	block := make([]byte, whole+align-1)
	block = block[-sys.Address(block)%uint64(align):][:whole]
	if config.HugePages && whole > 0 {
		if err := sys.AdviseHugePages(block); err != nil {
			return nil, errs.Unsupported("this kernel has no transparent huge pages (%w)", err)
		}
	}
	return block[shift : shift+size : shift+size], nil
}

// hugePages returns the unit of a region of huge pages, and its alignment. The largest transparent huge
// page is a page of pointers to pages: 2 MiB with pages of 4 KiB, but 512 MiB with pages of 64 KiB. A region
// that cannot fill one gets 2 MiB, which such a kernel makes of contiguous pages.
func hugePages(size, page int) (unit, align int) {
	unit = 2 << 20
	if largest := page * (page / 8); size >= largest {
		return unit, largest
	}
	return unit, unit
}

// checkHeapRoom tries a large mapping first, because the runtime ends the process if the heap cannot grow.
func checkHeapRoom(size int) error {
	const arena = 64 << 20 // The heap grows by this much at a time.
	if size < arena {
		return nil
	}
	trial, err := sys.MapAnonymous(size + 2*arena)
	if err == nil {
		trial.Unmap()
	}
	return err
}

// Register makes a region of the caller's memory, from Go's heap or from mmap. Heap memory is kept
// alive until Close. Mapped memory should stay mapped until then.
func (pd *PD) Register(buf []byte, config MRConfig) (*MR, error) {
	if !pd.ok() {
		return nil, errNotCreated
	}
	d, mr := pd.obj.dev, new(MR)
	err := d.create(&mr.obj, mr, kindMR, []*object{&pd.obj}, func() error {
		r, err := pd.newRegion(buf, sys.Address(buf), len(buf), config)
		if err != nil {
			return err
		}
		mr.pin.Pin(&buf[0])
		if mr.kernel, err = d.newKey(func() (provider.MR, error) { return d.provider.NewMR(r.spec()) }); err != nil {
			mr.pin.Unpin()
			return r.explain(err)
		}
		mr.adopt(r)
		return nil
	})
	if err != nil {
		return nil, fail(fmt.Sprintf("register %d bytes in", len(buf)), pd, err)
	}
	return mr, nil
}

// newRegion checks a config for the memory in buf, or with a nil buf for a range of a dma-buf.
func (pd *PD) newRegion(buf []byte, start uint64, size int, config MRConfig) (*region, error) {
	d := pd.obj.dev
	err := cmp.Or(d.checkAccess(config.Access, regionAccess), bounded("the size", size, int(min(d.attr.MaxMRSize, math.MaxInt))))
	switch {
	case err != nil:
		return nil, err
	case size == 0:
		return nil, errs.Invalid("a region cannot be empty")
	case config.Alignment != 0 || config.HugePages:
		return nil, errs.Invalid("Alignment and HugePages apply only to Alloc")
	}
	r := &region{pd: pd, buf: buf, size: size, iova: config.IOVA, access: config.Access &^ LocalRead}
	if config.Access&^RelaxedOrdering == 0 || config.Access&(RemoteWrite|RemoteAtomic) != 0 {
		r.access |= LocalWrite
	}
	switch config.IOVA {
	case 0:
		r.iova = start
	case ZeroIOVA:
		r.iova = 0
	}
	switch page := uint64(os.Getpagesize()); {
	case r.iova%page != start%page:
		return nil, errs.Invalid("IOVA %#x lies %d bytes into a page, but the memory lies %d", r.iova, r.iova%page, start%page)
	case r.iova+uint64(size) < r.iova:
		return nil, errs.Invalid("a region at IOVA %#x would run past the last address", r.iova)
	}
	return r, nil
}

func (r *region) spec() command.MRSpec {
	return command.MRSpec{PD: r.pd.provider.Handle(), Start: sys.Address(r.buf), Length: uint64(r.size), IOVA: r.iova, Access: uint32(r.access)}
}

func (r *region) explain(err error) error {
	if errors.Is(err, syscall.EFAULT) {
		return fmt.Errorf("%w: the memory is not all mapped, or is read-only and needs Access LocalRead or RemoteRead alone", err)
	}
	if errors.Is(err, syscall.EINVAL) && r.access&RemoteFlushPersistent != 0 {
		return fmt.Errorf("%w: RemoteFlushPersistent needs persistent memory", err)
	}
	return explainMemlock(err, len(r.buf))
}

// adopt publishes a region that the kernel has accepted.
func (mr *MR) adopt(r *region) {
	lkey, rkey := mr.kernel.Keys()
	r.lkey, r.rkey = work.LKey(lkey), work.RKey(rkey)
	mr.region.Store(r)
}

// Reregister changes the region's PD, memory or access in place, and may change its keys. A nil pd
// or buf keeps the present one, but config replaces the old config whole. If it fails, the region is unchanged.
// On an adapter it gives [ErrInUse] while a window is bound to the region, as Close does.
func (mr *MR) Reregister(pd *PD, buf []byte, config MRConfig) error {
	return orZero(mr).obj.control("re-register", func() error {
		old := mr.region.Load()
		if old.buf == nil {
			return errs.Unsupported("a dma-buf's region cannot be changed; register a new one")
		}
		pd = cmp.Or(pd, old.pd)
		if buf == nil {
			buf = old.buf
		}
		if err := mr.obj.use(&pd.obj); err != nil {
			return err
		}
		if err := mr.reregister(old, pd, buf, config); err != nil {
			mr.obj.stopUsing(&pd.obj)
			return err
		}
		mr.obj.stopUsing(&old.pd.obj)
		return nil
	})
}

func (mr *MR) reregister(old *region, pd *PD, buf []byte, config MRConfig) error {
	r, err := pd.newRegion(buf, sys.Address(buf), len(buf), config)
	if err != nil {
		return err
	}
	if err := mr.excludeBindings(false); err != nil {
		return err
	}
	defer mr.bindMu.Unlock()
	var during runtime.Pinner
	during.Pin(&buf[0])
	defer during.Unpin()
	was, now := old.spec(), r.spec()
	flags := uint32(abi.IB_MR_REREG_ACCESS)
	if pd != old.pd {
		flags |= abi.IB_MR_REREG_PD
	}
	if now.Start != was.Start || now.Length != was.Length || now.IOVA != was.IOVA {
		flags |= abi.IB_MR_REREG_TRANS
	}
	switch err := mr.kernel.Reregister(flags, now); {
	case errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("%w: this driver cannot make that change; register a new region instead", err)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%w: memory that was registered only to be read cannot be made writable; register a new region instead", err)
	case err != nil:
		return explainQuota(r.explain(err), "hca_object")
	}
	mr.pin.Unpin()
	mr.pin.Pin(&buf[0])
	mr.adopt(r)
	return nil
}

// Bytes returns the region's memory, or nil for a dma-buf.
func (mr *MR) Bytes() []byte { return orZero(orZero(mr).region.Load()).buf }

// outOfBounds is the length of an SGE that Slice has refused. No message is that long.
const outOfBounds = math.MaxUint32

// Slice returns length bytes of the region, from offset on, for use in a request. If they do not
// lie within an open region, the result is refused at the post.
func (mr *MR) Slice(offset, length int) work.SGE {
	// This is written to stay within the compiler's budget for inlining.
	if mr != nil && uint64(offset)>>62|uint64(length)>>32 == 0 {
		if r := mr.region.Load(); r != nil && offset+length <= r.size {
			return work.SGE{Addr: r.iova + uint64(offset), Length: uint32(length), Key: r.lkey}
		}
	}
	return work.SGE{Length: outOfBounds}
}

func (r *region) closed() bool { return r.size < 0 }

// Remote returns what a peer needs to reach the region's byte at offset, which may also be the region's
// end. If that does not lie within an open region, the result names no memory, and is refused at the post.
func (mr *MR) Remote(offset int) work.Remote {
	if mr != nil && offset >= 0 {
		if r := mr.region.Load(); r != nil && offset <= r.size {
			return work.Remote{Addr: r.iova + uint64(offset), Key: r.rkey}
		}
	}
	return work.Remote{Addr: nowhereAddr, Key: nowhereKey}
}

// Remote returns these for an offset outside the region. No process has such an address.
const (
	nowhereAddr = 1<<63 + 1<<62
	nowhereKey  = math.MaxUint32
)

// isNowhere reports whether r came from a bad offset, even if the caller has added to its Addr.
func isNowhere(r work.Remote) bool { return r.Key == nowhereKey && r.Addr>>63 != 0 }

func (mr *MR) String() string { return fmt.Sprintf("MR %d", orZero(mr).obj.id) }

// Close deregisters the region. A request that still names it fails.
//
// Close gives [ErrInUse] while a window is bound to the region, or a bind is pending. On an adapter, a window
// counts as bound until the completion of its invalidation has been polled or, if a bind failed, until the
// window is closed. On Soft-RoCE, once a QP's CQ has overrun, every region that its peer could write is in
// use until that QP is closed.
func (mr *MR) Close() error { return orZero(mr).obj.close() }

// leaked keeps pinned for ever the memory of regions that the kernel failed to deregister.
var leaked sync.Map // The keys are the regions' Pinners.

func (mr *MR) destroy(end teardown) error {
	if err := mr.excludeBindings(end.final); err != nil {
		return err
	}
	err := mr.kernel.Destroy()
	if !end.survives(err) {
		mr.closed = *mr.region.Load()
		mr.closed.size = -1
		mr.region.Store(&mr.closed)
		mr.releaseQuota()
	}
	mr.bindMu.Unlock()
	switch {
	case err == nil, end.final && errors.Is(err, syscall.EIO): // EIO: the device was removed.
		mr.pin.Unpin()
	case end.final:
		leaked.Store(&mr.pin, nil)
	default:
		return mr.obj.dev.explainWindows(err, func(b *binding) bool { return b.mr == mr })
	}
	return err
}
