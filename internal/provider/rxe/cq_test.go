package rxe

import (
	"testing"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// plainRing is a ring in ordinary memory.
func plainRing(slots, shift uint32) ring {
	memory := make([]uint64, (ringHeadSize+uintptr(slots)<<shift)/8)
	return ring{head: (*abi.RxeQueueBuf)(unsafe.Pointer(&memory[0])), mask: slots - 1, shift: shift}
}

// A send that went unnoticed would escape the audit, and put its count out for good.
func TestOnlyReceivesSeesASendAnywhere(t *testing.T) {
	const slots, shift, polled = 8, 6, 5
	for start := range uint32(slots) {
		for send := range uint32(polled + 1) { // The last is beyond the poll.
			r := plainRing(slots, shift)
			for i := range uint32(slots) {
				(*work.Completion)(r.slot(i)).Kind = []work.Kind{work.KindRecv, work.KindRecvWrite}[i%2]
			}
			(*work.Completion)(r.slot(start + send)).Kind = work.KindRead
			r.head.ConsumerIndex, r.head.ProducerIndex = start, (start+polled+1)&r.mask
			cq := CQ{ring: &cqRing{ring: r}}
			cq.lastQP = &QP{sq: plainRing(slots, 9), sendCQ: &cq}
			cq.lastQP.restartAudit(true)
			cq.lastQP.audit.failed.Store(true) // So the audit marks each send that it sees.
			got := make([]work.Completion, polled)
			if n, seen := cq.Poll(got); n != polled || seen != (send < polled) || seen && got[send].Status != work.Flushed {
				t.Errorf("from slot %d, with a send %d on: %d completions, seen %v: %+v", start, send, n, seen, got)
			}
		}
	}
}
