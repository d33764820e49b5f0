package rxe

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
)

// When packets are lost or late, the driver can take a plain acknowledgement for the answer to a
// read or an atomic, and report success for a result that it has not stored. The request's slot
// then still counts the bytes that are missing. Completions come in the order of the slots, so
// counting those that are signalled tells which completion is the false one, whatever the IDs.

// audit reads each slot that the kernel has finished with, before a post reuses it.
type audit struct {
	// on changes only while nothing is being posted.
	on bool

	mu sync.Mutex
	// next is the first slot that has not been read.
	next uint32
	// sound counts the completions still to come from the slots before a short one.
	sound int
	// short is set once a slot lacks its result, as one that has been flushed does too.
	short bool
}

// SetAudit starts the audit afresh, or stops it.
func (qp *QP) SetAudit(on bool) {
	a := &qp.audit
	a.mu.Lock()
	defer a.mu.Unlock()
	a.on, a.next, a.sound, a.short = on, atomic.LoadUint32(&qp.sq.head.ConsumerIndex), 0, false
}

// Vouch reports whether the next successful completion of a send is true.
func (qp *QP) Vouch() bool {
	a := &qp.audit
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.sound == 0 {
		a.read(&qp.sq)
	}
	if a.sound == 0 {
		return !a.short
	}
	a.sound--
	return true
}

func (a *audit) catchUp(sq *ring) {
	a.mu.Lock()
	a.read(sq)
	a.mu.Unlock()
}

func (a *audit) read(sq *ring) {
	for end := atomic.LoadUint32(&sq.head.ConsumerIndex); !a.short && (end-a.next)&sq.mask != 0; a.next++ {
		wqe := (*abi.RxeSendWQE)(sq.slot(a.next))
		switch wqe.Opcode {
		case abi.IB_UVERBS_WR_RDMA_READ, abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP, abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD:
			a.short = wqe.DMA.Resid != 0
		}
		if !a.short && wqe.SendFlags&abi.IB_SEND_SIGNALED != 0 {
			a.sound++
		}
	}
}
