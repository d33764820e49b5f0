package mlx5

import (
	"sync"
	"sync/atomic"
)

// qpTable finds a QP from the user index in its completions, with no lock.
type qpTable struct {
	// entries is replaced when it grows.
	entries atomic.Pointer[[]atomic.Pointer[QP]]

	mu sync.Mutex
	// lowest is at or below the lowest free index.
	lowest int
}

// reserved holds an index until the kernel has created its QP. No completion matches it.
var reserved = &QP{number: max24 + 1, recvCQ: new(CQ)}

// reserve returns the lowest free index. The adapter runs out of QPs before the indices do.
func (t *qpTable) reserve() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	entries := *t.entries.Load()
	for t.lowest < len(entries) && entries[t.lowest].Load() != nil {
		t.lowest++
	}
	if t.lowest == len(entries) {
		grown := append(entries[:t.lowest:t.lowest], make([]atomic.Pointer[QP], max(t.lowest, 16))...)
		t.entries.Store(&grown)
	}
	(*t.entries.Load())[t.lowest].Store(reserved)
	return uint32(t.lowest)
}

// set gives a reserved index its QP, or with nil frees it.
func (t *qpTable) set(index uint32, qp *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.entries.Load())[index].Store(qp)
	if qp == nil {
		t.lowest = min(t.lowest, int(index))
	}
}

// find returns nil if no QP has this index.
func (t *qpTable) find(index uint32) *QP {
	if entries := *t.entries.Load(); uint(index) < uint(len(entries)) {
		return entries[index].Load()
	}
	return nil
}
