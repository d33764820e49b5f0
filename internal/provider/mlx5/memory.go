package mlx5

import (
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/sys"
)

// These turn a number to or from the adapter's byte order. The library runs only on little-endian processors.
func be16(v uint16) uint16 { return bits.ReverseBytes16(v) }
func be32(v uint32) uint32 { return bits.ReverseBytes32(v) }
func be64(v uint64) uint64 { return bits.ReverseBytes64(v) }

// counter is a number that a post and a poll share. Whoever loads a value sees all that was
// written before it was published.
type counter struct{ value uint32 }

func (c *counter) load() uint32         { return atomic.LoadUint32(&c.value) }
func (c *counter) publish(value uint32) { sys.Publish32(&c.value, value) }

// cacheLine is the largest that any supported processor has.
const cacheLine = 128

// record is a doorbell record: two words that the adapter reads to learn how far a queue has got.
type record [2]uint32

// The words of a record.
const (
	recordRecvs    = 0 // a QP's or an SRQ's count of receives
	recordSends    = 1 // a QP's count of send blocks
	recordConsumed = 0 // a CQ's count of entries polled
	recordArming   = 1 // a CQ's last request for an event
)

func (r *record) address() uint64 { return uint64(uintptr(unsafe.Pointer(r))) }

// records hands out records, each in a cache line of its own. They share pages, since the kernel
// pins a whole page for any record in it. It knows a page by its address, so none is unmapped early.
type records struct {
	mu    sync.Mutex
	pages []*sys.Mapping
	free  []*record
}

func (rs *records) get() (*record, error) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if len(rs.free) == 0 {
		page, err := sys.MapAnonymous(os.Getpagesize())
		if err != nil {
			return nil, err
		}
		rs.pages = append(rs.pages, page)
		for at := len(page.Bytes) - cacheLine; at >= 0; at -= cacheLine {
			rs.free = append(rs.free, (*record)(unsafe.Pointer(&page.Bytes[at])))
		}
	}
	r := rs.free[len(rs.free)-1]
	rs.free = rs.free[:len(rs.free)-1]
	*r = record{}
	return r, nil
}

func (rs *records) put(r *record) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.free = append(rs.free, r)
}

// queueMemory is the ring and the record of a QP or an SRQ.
type queueMemory struct {
	ring   *sys.Mapping
	record *record
}

func (d *device) newQueueMemory(size int) (m queueMemory, err error) {
	if m.record, err = d.records.get(); err != nil {
		return m, err
	}
	if m.ring = d.spareRing.Swap(nil); m.ring == nil || len(m.ring.Bytes) != size {
		sys.UnmapBoth(m.ring, nil)
		if m.ring, err = sys.MapAnonymous(size); err != nil {
			d.records.put(m.record)
			return m, err
		}
	}
	// The kernel pins most queues for reading only, and must pin this process's own pages, never the zero
	// page or one shared since a fork. So each is written first. A fork leaves pinned pages with the parent.
	for at, page := 0, os.Getpagesize(); at < size; at += page {
		m.ring.Bytes[at] = 0
	}
	return m, nil
}

// freeQueueMemory keeps a small ring for the next queue, which then needs no mmap, page faults or munmap.
func (d *device) freeQueueMemory(m *queueMemory) {
	const maxSpare = 256 << 10
	if len(m.ring.Bytes) <= maxSpare {
		clear(m.ring.Bytes)
		m.ring = d.spareRing.Swap(m.ring)
	}
	sys.UnmapBoth(m.ring, nil)
	d.records.put(m.record)
	*m = queueMemory{}
}
