package uverbs

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// refuseRecvs and finishRecv are the rare ends of PostRecv, kept apart so that the usual one is short.
// Each releases the lock.
func (qp *QP) refuseRecvs() error {
	defer qp.recvMu.Unlock()
	return fail("post a receive on", qp, qp.noRecvs)
}

func (qp *QP) finishRecv(requests []work.Recv, n int) error {
	if len(requests[n].SGL) == 0 {
		if err := qp.keyEmpty(); err != nil {
			qp.recvMu.Unlock()
			return fail(fmt.Sprintf("post receive %d on", requests[n].ID), qp, err)
		}
	}
	qp.recvMu.Unlock()
	return refusedRecv(qp, &requests[n], qp.granted.MaxRecvSGE, &qp.recvFull)
}

// refusedRecv says why a provider stopped at a request.
func refusedRecv(queue fmt.Stringer, r *work.Recv, maxSGE int, full error) error {
	if err := checkSGL(r.SGL, maxSGE, provider.MaxLength); err != nil {
		return fail(fmt.Sprintf("post receive %d on", r.ID), queue, err)
	}
	return full
}

// queueFullError is made once for each queue, because a full queue is part of normal running.
type queueFullError struct {
	op    string
	queue fmt.Stringer
	field string
	depth int
}

func (e *queueFullError) Error() string {
	return fmt.Sprintf("uverbs: %s %s: %v with %d requests; poll for completions first, or raise %s", e.op, e.queue, ErrQueueFull, e.depth, e.field)
}

func (*queueFullError) Unwrap() error { return ErrQueueFull }

func checkSGL(sgl []work.SGE, maxSGE int, maxLength uint64) error {
	if len(sgl) > maxSGE {
		return &LimitError{"the number of SGEs", len(sgl), maxSGE}
	}
	length := provider.Length(sgl)
	if length <= maxLength {
		return nil
	}
	for i := range sgl {
		if sgl[i].Length == outOfBounds {
			return errs.Invalid("SGE %d was sliced outside its region, or from a closed one", i)
		}
	}
	return &LimitError{"the message's length", int(length), int(maxLength)}
}
