package efa

import (
	"maps"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// requestTable keeps a queue's outstanding requests. They complete in any order, so a place in the ring
// cannot name one. Each takes a slot, whose number the adapter returns in the completion.
//
// One poster takes slots while one poller gives them back, through a ring, so that a post needs no
// locked instruction. The free slots are a linked stack, so that a busy queue keeps reusing the few
// that are in the cache. The poller links the slots as it returns them, so room pushes them all at once.
type requestTable struct {
	slots []slot
	// returned is the ring, a power of two of numbers with room for every slot.
	returned []uint16

	// These belong to the poster. posted counts requests, and may rise to limit. collected counts
	// the slots taken from the ring.
	posted, limit, collected uint64
	top                      uint16

	// completed counts the slots put in the ring, and newest is the last of them.
	completed counter
	newest    uint16
}

type slot struct {
	// serial is the request's place among those posted, from 1, or zero if the slot is not in use.
	// Setting it publishes the request, and whoever clears it owns the slot.
	serial counter
	// These are what a completion must report and the adapter does not. Only a read needs its length.
	id     uint64
	length uint32
	kind   uint8
	// below is the next free slot. The poller links each slot to the one that it returned before.
	below uint16
}

// counter is a number that a post and a poll share. Whoever loads a value sees all that was
// written before it was published.
type counter struct{ value uint64 }

func (c *counter) load() uint64         { return atomic.LoadUint64(&c.value) }
func (c *counter) publish(value uint64) { sys.Publish64(&c.value, value) }
func (c *counter) clear() uint64        { return atomic.SwapUint64(&c.value, 0) }

func (t *requestTable) init(depth uint32) {
	t.slots, t.returned, t.limit = make([]slot, depth), make([]uint16, provider.CeilPow2(depth)), uint64(depth)
	for i := range t.slots {
		t.slots[i].below = uint16(i + 1)
	}
}

// room stacks the slots that have come back, and returns how many are free.
func (t *requestTable) room() int {
	if completed := t.completed.load(); completed != t.collected {
		mask := uint64(len(t.returned) - 1)
		t.slots[t.returned[t.collected&mask]].below = t.top
		t.top = t.returned[(completed-1)&mask]
		t.limit += completed - t.collected
		t.collected = completed
	}
	return int(t.limit - t.posted)
}

// add records a request, for which there must be room, and returns its slot's number.
func (t *requestTable) add(id uint64, kind work.Kind, length uint32) uint16 {
	number, serial := t.top, t.posted+1
	s := provider.Element(t.slots, uint32(number))
	s.id, s.length, s.kind = id, length, uint8(kind)
	t.top, t.posted = s.below, serial
	s.serial.publish(serial)
	return number
}

// claim returns the slot of an outstanding request, or nil if no request has that number. Once the
// caller has read the slot, it must call complete.
func (t *requestTable) claim(number uint16) *slot {
	if int(number) < len(t.slots) {
		if s := &t.slots[number]; s.serial.clear() != 0 {
			return s
		}
	}
	return nil
}

// complete gives a claimed slot back to the poster.
func (t *requestTable) complete(s *slot, number uint16) {
	completed := t.completed.load()
	s.below, t.newest = t.newest, number
	t.returned[completed&uint64(len(t.returned)-1)] = number
	t.completed.publish(completed + 1)
}

// span counts the requests from the oldest that is outstanding to the newest that was posted.
// Posts are excluded.
func (t *requestTable) span() int {
	oldest := t.posted + 1
	for i := range t.slots {
		if serial := t.slots[i].serial.load(); serial != 0 {
			oldest = min(oldest, serial)
		}
	}
	return int(t.posted + 1 - oldest)
}

// discard forgets every request, the newest first, as if none had been posted. It returns their IDs,
// the oldest first. Posts are excluded.
func (t *requestTable) discard() (ids []uint64) {
	numbers := map[uint64]uint16{}
	for i := range t.slots {
		if serial := t.slots[i].serial.load(); serial != 0 {
			numbers[serial] = uint16(i)
		}
	}
	t.room()
	for _, serial := range slices.Backward(slices.Sorted(maps.Keys(numbers))) {
		if s := &t.slots[numbers[serial]]; s.serial.clear() != 0 { // A poll may have claimed it. Only polls write to the ring.
			s.below, t.top = t.top, numbers[serial]
			t.limit++
			ids = append(ids, s.id)
		}
	}
	slices.Reverse(ids)
	return ids
}
