package siw

import (
	"fmt"
	"sort"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// head is how every kind of entry begins. A ring has no shared indices: flags in each entry say
// who owns it. They are 8 or 16 bits wide, and Go has no atomics that narrow, so they are loaded
// and stored with their neighbours as one little-endian word. That is safe because only an entry's
// owner writes to it.
type head struct {
	id   uint64
	word uint32
}

// requestWord makes the word of a send or a receive.
func requestWord(flags uint32, sges int, opcode uint8) uint32 {
	return flags | uint32(sges)<<16 | uint32(opcode)<<24
}

// posted reports whether the kernel has yet to take a request. It clears the flags, and only those,
// once it has a copy, which is before the request completes.
func (h *head) posted() bool { return uint16(atomic.LoadUint32(&h.word)) != 0 }

// ring is a power of two of entries, shared with the kernel.
type ring struct {
	base    unsafe.Pointer
	stride  uintptr
	size    uint32
	next    uint32 // the entry to fill or to poll, not masked
	spare   uint32 // how many entries are never filled
	mapping *sys.Mapping
	gate    provider.Gate
}

// mapRing maps size entries of stride bytes, and the trailer after them. A send queue may have
// maxSendDepth at most, and any other provider.MaxEntries.
func mapRing(dev *sys.Device, key uint64, size, atLeast, atMost uint32, stride, trailer uintptr) (ring, error) {
	if size > atMost {
		return ring{}, fmt.Errorf("the kernel offered a ring of %d entries, and the limit is %d", size, atMost)
	}
	if size == 0 || size&(size-1) != 0 || size < atLeast {
		return ring{}, fmt.Errorf("the kernel offered a ring of %d entries, not a power of two that holds %d", size, atLeast)
	}
	mapping, err := dev.Map(key, int(uintptr(size)*stride+trailer), sys.ReadWrite)
	if err != nil {
		return ring{}, err
	}
	return ring{base: unsafe.Pointer(&mapping.Bytes[0]), stride: stride, size: size, mapping: mapping}, nil
}

func (r *ring) at(index uint32) *head {
	return (*head)(unsafe.Add(r.base, uintptr(index&(r.size-1))*r.stride))
}

// depth is how many requests the ring holds.
func (r *ring) depth() uint32 { return r.size - r.spare }

func (r *ring) full() bool { return r.at(r.next + r.spare).posted() }

// admit returns how many of want requests the gate lets through.
func (r *ring) admit(want int) int {
	if r.gate.Admits(want) {
		return want
	}
	// The kernel takes requests in order, so the free entries come first.
	return r.gate.Renew(want, sort.Search(int(r.depth()), func(i int) bool { return r.at(r.next + r.spare + uint32(i)).posted() }))
}

// publish hands the next entry to the kernel.
func (r *ring) publish(h *head, word uint32) {
	atomic.StoreUint32(&h.word, word)
	r.next++
}

// pending counts the requests that the kernel has not taken, which are the newest.
func (r *ring) pending() (n uint32) {
	for n < r.size && r.at(r.next-n-1).posted() {
		n++
	}
	return n
}

// reclaim takes those requests back, oldest first. The kernel must have finished with the ring.
func (r *ring) reclaim(each func(id uint64)) {
	for index := r.next - r.pending(); index != r.next; index++ {
		h := r.at(index)
		atomic.StoreUint32(&h.word, 0)
		each(h.id)
	}
}
