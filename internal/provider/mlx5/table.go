package mlx5

import (
	"sync"
	"sync/atomic"
)

// qpTable finds a QP from the user index in its completions, with no lock.
type qpTable struct {
	// entries is replaced when it grows.
	entries atomic.Pointer[[]qpEntry]

	mu sync.Mutex
	// lowest is at or below the lowest free index.
	lowest int
}

type qpEntry struct {
	// qp is nil until the kernel has made it.
	qp    atomic.Pointer[QP]
	taken bool
}

// reserve returns the lowest free index. The adapter runs out of QPs before the indices do.
func (t *qpTable) reserve() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	entries := *t.entries.Load()
	for t.lowest < len(entries) && entries[t.lowest].taken {
		t.lowest++
	}
	if t.lowest == len(entries) {
		grown := make([]qpEntry, max(2*len(entries), 16))
		for i := range entries {
			grown[i].qp.Store(entries[i].qp.Load())
			grown[i].taken = true
		}
		t.entries.Store(&grown)
		entries = grown
	}
	entries[t.lowest].taken = true
	return uint32(t.lowest)
}

// set gives a reserved index its QP, or with nil frees it.
func (t *qpTable) set(index uint32, qp *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	entry := &(*t.entries.Load())[index]
	entry.qp.Store(qp)
	if qp == nil {
		entry.taken, t.lowest = false, min(t.lowest, int(index))
	}
}

func (t *qpTable) all(yield func(*QP) bool) {
	entries := *t.entries.Load()
	for i := range entries {
		if qp := entries[i].qp.Load(); qp != nil && !yield(qp) {
			return
		}
	}
}

// find returns nil if no QP has this index.
func (t *qpTable) find(index uint32) *QP {
	if entries := *t.entries.Load(); uint(index) < uint(len(entries)) {
		return entries[index].qp.Load()
	}
	return nil
}
