package uverbs

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A work.Handle holds a slot of a PD's table in its low bits, and above them a serial number that is
// unique in the process. So a handle that is stale, or from another PD, matches nothing.
const (
	slotBits = 24
	slotMask = 1<<slotBits - 1
)

var lastSerial atomic.Uint64

type handleEntry[T any] struct {
	handle work.Handle
	value  *T
}

// handleTable finds objects by handle without a lock.
type handleTable[T any] struct {
	// slots is the slice all, for readers that do not hold mu.
	slots atomic.Pointer[[]atomic.Pointer[handleEntry[T]]]

	mu   sync.Mutex
	all  []atomic.Pointer[handleEntry[T]]
	free []int
}

// get returns nil if there is no such object.
func (t *handleTable[T]) get(h work.Handle) *T {
	if slots := t.slots.Load(); slots != nil && int(h&slotMask) < len(*slots) {
		if e := (*slots)[h&slotMask].Load(); e != nil && e.handle == h {
			return e.value
		}
	}
	return nil
}

func (t *handleTable[T]) add(value *T) (work.Handle, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	slot := len(t.all)
	switch last := len(t.free) - 1; {
	case last >= 0:
		slot, t.free = t.free[last], t.free[:last]
	case slot > slotMask:
		return 0, &LimitError{"the number in one PD", slot + 1, slotMask + 1}
	default:
		t.all = append(t.all, atomic.Pointer[handleEntry[T]]{})
		t.slots.Store(new(t.all))
	}
	h := work.Handle(lastSerial.Add(1)<<slotBits | uint64(slot))
	t.all[slot].Store(&handleEntry[T]{h, value})
	return h, nil
}

func (t *handleTable[T]) remove(h work.Handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all[h&slotMask].Store(nil)
	t.free = append(t.free, int(h&slotMask))
}
