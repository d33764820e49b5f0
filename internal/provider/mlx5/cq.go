package mlx5

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

const entrySize = 64

// CQ is a completion queue.
type CQ struct {
	ring   *cqRing
	record *record
	owner  *device
	// consumed counts the entries polled, across every resize.
	consumed   uint32
	timestamps bool
	// failed and decoded belong to the poll in progress.
	failed  bool
	decoded int
	// copying is held while a poll may write to the program's memory.
	copying    sync.Mutex
	lastRegion *region

	command.CQ
	number uint32
	// events counts the events read. The adapter ignores an arming that does not carry this count.
	events uint32
}

// cqRing is a power of two of entries, or CQEs. It stays readable for as long as its peek is reachable.
type cqRing struct {
	base    unsafe.Pointer
	size    uint32
	logSize uint8
	peek    provider.Peek
	mapping *sys.Mapping
}

// newCQRing leaves one entry over, for the resize CQE with which the adapter ends a ring.
func newCQRing(depth uint32) (*cqRing, error) {
	size := provider.CeilPow2(uint64(max(depth, 1)) + 1)
	if size > max24+1 {
		return nil, fmt.Errorf("a queue of %d completions is too large: %w", depth, syscall.EINVAL)
	}
	mapping, err := sys.MapAnonymous(int(size) * entrySize)
	if err != nil {
		return nil, err
	}
	r := &cqRing{base: unsafe.Pointer(&mapping.Bytes[0]), size: uint32(size), logSize: uint8(bits.TrailingZeros64(size)), mapping: mapping}
	for count := range r.size {
		r.entry(count).OpOwn = abi.MLX5_CQE_INVALID << 4
	}
	return r, nil
}

// entry returns where the entry goes that has this many before it.
func (r *cqRing) entry(count uint32) *abi.Mlx5CQE {
	return (*abi.Mlx5CQE)(unsafe.Add(r.base, uintptr(count&(r.size-1))*entrySize))
}

// trailer is an entry's last word, which the adapter writes last.
type trailer uint32

const ownerBit trailer = abi.MLX5_CQE_OWNER_MASK << 24

func trailerOf(e *abi.Mlx5CQE) *uint32 { return (*uint32)(unsafe.Pointer(&e.WQECounter)) }

func (t trailer) kind() uint32    { return uint32(t >> 28) }
func (t trailer) counter() uint32 { return uint32(be16(uint16(t))) }

// load returns an entry's trailer, and whether it has been written. The owner bit flips with each lap.
func (r *cqRing) load(e *abi.Mlx5CQE, count uint32) (t trailer, written bool) {
	t = trailer(atomic.LoadUint32(trailerOf(e)))
	return t, (uint32(t)>>24^count>>(r.logSize&31))&1 == 0 && t < abi.MLX5_CQE_INVALID<<28
}

// watch points the peek at the next entry, e. The other arguments are what load returned for e.
func (r *cqRing) watch(e *abi.Mlx5CQE, t trailer, written bool) {
	if written || t == math.MaxUint32 {
		t ^= ownerBit // Any other value sends the next poll to the ring.
	}
	r.peek.Watch(trailerOf(e), uint32(t))
}

func (cq *CQ) adopt(r *cqRing) {
	cq.ring = r
	e := r.entry(cq.consumed)
	t, written := r.load(e, cq.consumed)
	r.watch(e, t, written)
}

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	ring, err := newCQRing(spec.Depth)
	if err != nil {
		return nil, err
	}
	cq := &CQ{owner: d, timestamps: spec.Timestamps}
	if cq.record, err = d.records.get(); err != nil {
		ring.mapping.Unmap()
		return nil, err
	}
	cq.adopt(ring)
	cmd := abi.Mlx5CreateCQ{BufAddr: sys.Address(ring.mapping.Bytes), DBAddr: cq.record.address(), CQESize: entrySize}
	var resp abi.Mlx5CreateCQResp
	drv := command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)}
	if uar := d.doorbells.plain.uar; uar <= math.MaxUint16 {
		cmd.Flags, cmd.UARPageIndex = abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, uint16(uar)
	} else { // Older kernels lack this attribute, and refuse it.
		drv.Attrs = []sys.Attr{sys.In(abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX, abi.Bytes(&uar))}
	}
	spec.Depth = ring.size - 1
	if cq.CQ, err = command.NewCQ(d.Dev, spec, drv); err != nil {
		cq.Release()
		return nil, err
	}
	if cq.number = resp.CQN; cq.number > max24 || cq.Depth() != int(spec.Depth) {
		return nil, provider.Abandon(cq, fmt.Errorf("the kernel made CQ %#x with a depth of %d, on a ring for %d", cq.number, cq.Depth(), spec.Depth))
	}
	return cq, nil
}

// Release lets go of the ring.
func (cq *CQ) Release() {
	cq.ring.mapping.Retire()
	cq.owner.records.put(cq.record)
	cq.ring, cq.record = nil, nil
}

// Empty reports whether there is nothing to poll.
func (cq *CQ) Empty() bool {
	_, written := cq.ring.load(cq.ring.entry(cq.consumed), cq.consumed)
	return !written
}

// Peek watches the end of the next entry.
func (cq *CQ) Peek() *provider.Peek { return &cq.ring.peek }

// Arm asks for an event. The adapter raises it at once if it has written more than has been polled.
func (cq *CQ) Arm(solicitedOnly bool) error {
	request := cq.events&3<<28 | cq.consumed&max24
	if solicitedOnly {
		request |= abi.MLX5_CQ_DB_REQ_NOT_SOL
	}
	cq.record[recordArming] = be32(request)
	cq.owner.doorbells.plain.page.Store64(abi.MLX5_CQ_DOORBELL, be64(uint64(request)<<32|uint64(cq.number)))
	return nil
}

// Event counts an event.
func (cq *CQ) Event() { cq.events++ }

// Resize gives the CQ a new ring. The adapter ends the old one with a resize CQE, and goes on counting in the new.
func (cq *CQ) Resize(depth uint32) error {
	old := cq.ring
	if provider.CeilPow2(uint64(max(depth, 1))+1) == uint64(old.size) {
		return nil
	}
	ring, err := newCQRing(depth)
	if err != nil {
		return err
	}
	cmd := abi.Mlx5ResizeCQ{BufAddr: sys.Address(ring.mapping.Bytes), CQESize: entrySize}
	if err := cq.ResizeWith(ring.size-1, command.Driver{In: abi.Bytes(&cmd)}); err != nil {
		ring.mapping.Unmap()
		if errors.Is(err, syscall.ENOSYS) {
			return fmt.Errorf("the adapter's firmware cannot resize a CQ: %w", err)
		}
		return err
	}
	if cq.Depth() != int(ring.size-1) {
		err = fmt.Errorf("the kernel gave the CQ a depth of %d, on a ring for %d", cq.Depth(), ring.size-1)
	} else {
		err = carryOver(ring, old, cq.consumed)
	}
	old.mapping.Retire()
	cq.consumed++ // the resize CQE
	cq.adopt(ring)
	if err != nil {
		return errs.Match(err, provider.ErrBroken)
	}
	sys.ToDevice()
	cq.record[recordConsumed] = be32(cq.consumed & max24)
	return nil
}

// resizeTimeout is how long to wait for the resize CQE, which should be there before the kernel answers.
const resizeTimeout = 100 * time.Millisecond

// carryOver copies the entries before the resize CQE to the new ring. That CQE uses up an index, so each
// entry moves to the next index.
func carryOver(to, from *cqRing, count uint32) error {
	deadline := time.Now().Add(resizeTimeout)
	for copied := uint32(0); copied < min(from.size, to.size); {
		e := from.entry(count)
		t, written := from.load(e, count)
		if !written {
			if time.Now().After(deadline) {
				break
			}
			time.Sleep(time.Millisecond)
			continue
		}
		if t.kind() == abi.MLX5_CQE_RESIZE_CQ {
			return nil
		}
		sys.FromDevice()
		count++
		copied++
		moved := to.entry(count)
		*moved = *e
		if moved.OpOwn &^= abi.MLX5_CQE_OWNER_MASK; count&to.size != 0 {
			moved.OpOwn |= abi.MLX5_CQE_OWNER_MASK
		}
	}
	return errors.New("the adapter did not mark the end of the CQ's old ring, so completions may have been lost")
}
