package efa

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// qpTable finds a QP from the number in a completion, with no lock.
type qpTable struct {
	pages [1 << 8]atomic.Pointer[qpPage]

	mu      sync.Mutex
	changed sync.Cond
}

type qpPage [1 << 8]atomic.Pointer[QP]

// find returns nil if there is no such QP.
func (t *qpTable) find(number uint16) *QP {
	if page := t.pages[number>>8].Load(); page != nil {
		return page[uint8(number)].Load()
	}
	return nil
}

// add lists a new QP. The adapter may reuse a number as soon as its owner is destroyed, which is
// before that one's completions have been taken from its CQs. So this waits for its release.
func (t *qpTable) add(qp *QP) error {
	if qp.Number() > maxQPN {
		return fmt.Errorf("the kernel numbered a QP %d, which no completion can name", qp.Number())
	}
	number := uint16(qp.Number())
	t.mu.Lock()
	defer t.mu.Unlock()
	for old := t.find(number); old != nil; old = t.find(number) {
		if !old.leaving {
			return fmt.Errorf("the kernel numbered a QP %d, which is in use", number)
		}
		t.changed.Wait()
	}
	page := &t.pages[number>>8]
	if page.Load() == nil {
		page.Store(new(qpPage))
	}
	page.Load()[uint8(number)].Store(qp)
	return nil
}

// setLeaving says whether a QP's number may have been given up.
func (t *qpTable) setLeaving(qp *QP, leaving bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	qp.leaving = leaving
	t.changed.Broadcast()
}

// remove does nothing if the QP is not listed.
func (t *qpTable) remove(qp *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if number := uint16(qp.Number()); t.find(number) == qp {
		t.pages[number>>8].Load()[uint8(number)].Store(nil)
		t.changed.Broadcast()
	}
}
