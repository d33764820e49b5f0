package rxe

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

const ringHeadSize = unsafe.Sizeof(abi.RxeQueueBuf{})

// ring is a queue shared with the kernel. Indices are stored masked, and one slot stays empty.
type ring struct {
	head  *abi.RxeQueueBuf
	mask  uint32
	shift uint32
	// depth is how many entries were granted, which on some kernels is fewer than fit.
	depth   uint32
	mapping *sys.Mapping
	gate    provider.Gate
}

// mapRing maps a ring, and checks that it holds depth slots of slotSize bytes. It refuses more than
// provider.MaxEntries slots, and slots above 64 KiB.
func mapRing(dev *sys.Device, info abi.RxeMmapInfo, depth uint32, slotSize uintptr) (ring, error) {
	if uintptr(info.Size) < ringHeadSize {
		return ring{}, fmt.Errorf("the kernel offered a ring of only %d bytes", info.Size)
	}
	mapping, err := dev.Map(info.Offset, int(info.Size), sys.ReadWrite)
	if err != nil {
		return ring{}, err
	}
	head := (*abi.RxeQueueBuf)(unsafe.Pointer(&mapping.Bytes[0]))
	r := ring{head: head, mask: head.IndexMask, shift: head.Log2ElemSize, depth: depth, mapping: mapping}
	if r.shift > 16 || 1<<r.shift < slotSize || r.mask&(r.mask+1) != 0 || r.mask < depth || r.mask >= provider.MaxEntries ||
		(uint64(r.mask)+1)<<r.shift > uint64(info.Size)-uint64(ringHeadSize) {
		mapping.Unmap()
		return ring{}, fmt.Errorf("the kernel's ring (%d bytes, mask %#x, slots of 2^%d) cannot hold %d entries of %d bytes",
			info.Size, r.mask, r.shift, depth, slotSize)
	}
	return r, nil
}

// slot returns the slot at an index, which need not be masked.
func (r *ring) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(r.head), ringHeadSize+uintptr(index&r.mask)<<(r.shift&31))
}

// pending returns how many entries have been produced and not consumed.
func (r *ring) pending() uint32 {
	return (atomic.LoadUint32(&r.head.ProducerIndex) - atomic.LoadUint32(&r.head.ConsumerIndex)) & r.mask
}

// room returns how many of want entries can be produced now.
func (r *ring) room(want int) int { return max(min(want, int(r.depth)-int(r.pending())), 0) }

// renew returns how many of want entries may be produced, once the gate has stopped them.
func (r *ring) renew(want int) int { return r.gate.Renew(want, r.room(int(r.depth))) }

// publish hands the kernel every slot before index.
func (r *ring) publish(index uint32) { atomic.StoreUint32(&r.head.ProducerIndex, index&r.mask) }
