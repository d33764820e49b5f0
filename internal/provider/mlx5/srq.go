package mlx5

import (
	"fmt"
	"math/bits"
	"runtime"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// SRQ is a shared receive queue. Its receives complete in any order, so its slots form a list: each
// names the next, and the adapter follows them. A posted slot must name one, so one is always free.
//
// The free slots are a queue from head to tail. Posts take from the head, and the polls of any
// number of CQs add at the tail, with no lock.
type SRQ struct {
	slots  []srqSlot
	memory queueMemory
	shift  uint32
	maxSGE int
	head   uint32
	posted uint32
	tail   atomic.Uint32

	command.SRQ
	owner *device
	pd    sys.Handle
}

type srqSlot struct {
	id uint64
	// next is the index of the next free slot, or one of the values below.
	next counter
}

const (
	slotIsLast   = ^uint32(0)
	slotIsPosted = ^uint32(1)
	// mostSlots is as many as the adapter's links can name.
	mostSlots = 1 << 16
)

func (d *device) NewSRQ(spec command.SRQSpec, _ func()) (provider.SRQ, error) {
	slots, size := provider.CeilPow2(uint64(spec.Depth)+1), provider.CeilPow2(uint64(max(spec.MaxSGE, 1))+1)*segmentSize
	if slots > mostSlots || size > uint64(d.limits.recvSize) {
		return nil, fmt.Errorf("a queue of %d receives with %d SGEs is too large: %w", spec.Depth, spec.MaxSGE, syscall.EINVAL)
	}
	memory, err := d.newQueueMemory(int(slots * size))
	if err != nil {
		return nil, err
	}
	srq := &SRQ{owner: d, pd: spec.PD, memory: memory, slots: make([]srqSlot, slots), shift: uint32(bits.TrailingZeros64(size)), maxSGE: int(size/segmentSize) - 1}
	last := uint32(slots - 1)
	for index := range last {
		srq.slots[index].next.publish(index + 1)
		srq.link(index, index+1)
	}
	srq.slots[last].next.publish(slotIsLast)
	srq.tail.Store(last)

	// The kernel works out the ring's shape from these, as above.
	spec.Depth, spec.MaxSGE = last, uint32(srq.maxSGE)
	cmd := abi.Mlx5CreateSRQ{BufAddr: sys.Address(memory.ring.Bytes), DBAddr: memory.record.address()}
	var resp abi.Mlx5CreateSRQResp
	if srq.SRQ, err = command.NewSRQ(d.Dev, spec, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)}); err != nil {
		srq.Release()
		return nil, err
	}
	return srq, nil
}

func (srq *SRQ) wqe(index uint32) unsafe.Pointer {
	return unsafe.Pointer(&srq.memory.ring.Bytes[index<<(srq.shift&31)])
}

// link makes a slot name the next, and returns where its SGEs go.
func (srq *SRQ) link(index, next uint32) unsafe.Pointer {
	slot := srq.wqe(index)
	(*abi.Mlx5SRQNextSeg)(slot).NextWQEIndex = be16(uint16(next))
	return unsafe.Add(slot, segmentSize)
}

// Cap returns how many receives the queue holds, and how many SGEs each may have.
func (srq *SRQ) Cap() (depth, maxSGE int) { return len(srq.slots) - 1, srq.maxSGE }

// SetLimit arms the limit event.
func (srq *SRQ) SetLimit(limit uint32) error { return srq.SetLimitWith(limit, command.Driver{}) }

// Release frees the queue's memory.
func (srq *SRQ) Release() { srq.owner.freeQueueMemory(&srq.memory) }

// PostRecv posts as many receives as fit. The adapter finds them with no doorbell.
func (srq *SRQ) PostRecv(requests []work.Recv) (n int) {
	for ; n < len(requests); n++ {
		r, slot := &requests[n], &srq.slots[srq.head]
		next := slot.next.load()
		if next >= mostSlots {
			if next = srq.awaitLink(slot); next >= mostSlots {
				break
			}
		}
		if sges := srq.link(srq.head, next); isSimple(r.SGL) {
			putSimple(sges, r.SGL[0], srq.maxSGE)
		} else if !putScatter(sges, r.SGL, srq.maxSGE) {
			break
		}
		slot.id = r.ID
		slot.next.publish(slotIsPosted)
		srq.head = next
	}
	if n > 0 {
		srq.posted += uint32(n)
		sys.ToDevice()
		srq.memory.record[recordRecvs] = be32(srq.posted & 0xffff)
	}
	return n
}

// awaitLink returns what follows the head. A poll may have moved the tail past it and not yet linked
// it, while another has already reported a later slot as free, so the queue is not full.
func (srq *SRQ) awaitLink(head *srqSlot) uint32 {
	for {
		isTail := srq.tail.Load() == srq.head
		if next := head.next.load(); next != slotIsLast || isTail {
			return next
		}
		runtime.Gosched()
	}
}

func (srq *SRQ) isPosted(index uint32) bool {
	return uint(index) < uint(len(srq.slots)) && srq.slots[index].next.load() == slotIsPosted
}

// complete frees a posted slot, and returns its receive's ID.
func (srq *SRQ) complete(index uint32) uint64 {
	slot := &srq.slots[index]
	id := slot.id
	slot.next.publish(slotIsLast)
	srq.slots[srq.tail.Swap(index)].next.publish(index)
	return id
}
