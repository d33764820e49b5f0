package rxe

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestAuditFindsEachKindOfShortResult(t *testing.T) {
	for op, fetches := range map[work.Op]bool{work.Read: true, work.CompareSwap: true, work.FetchAdd: true, work.Write: false} {
		for _, flags := range []work.Flags{0, work.Unsignaled} {
			qp := QP{sq: plainRing(8, 9), sendCQ: new(CQ)}
			qp.sq.head.ConsumerIndex = 6
			qp.restartAudit(true)
			// Only the third has bytes left over.
			for i, s := range []work.Send{{Op: op}, {Op: op, Flags: work.Unsignaled}, {Op: op, Flags: flags}, {}} {
				putSend(qp.sq.slot(uint32(6+i)), &s)
			}
			(*abi.RxeSendWQE)(qp.sq.slot(8)).DMA.Resid = 1
			qp.sq.head.ConsumerIndex = 2
			if got, want := []bool{qp.audit.resultsValid(&qp.sq), qp.audit.resultsValid(&qp.sq)}, []bool{true, !fetches}; !slices.Equal(got, want) {
				t.Errorf("%v with flags %d: valid: %v, want %v", op, flags, got, want)
			}
		}
	}
}
