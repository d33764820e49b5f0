package uverbs

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// PostRecv posts receives in order, and returns how many. If that is not all, the error says what
// stopped the next: ErrQueueFull, or a fault in the request. It does not allocate, or enter the
// kernel unless the QP has failed.
func (qp *QP) PostRecv(requests []work.Recv) (int, error) {
	qp.recvMu.Lock()
	if err := qp.noRecvs; err != nil {
		qp.recvMu.Unlock()
		return 0, fail("post a receive on", qp, err)
	}
	n, wasEmpty := providerPostRecv(qp.provider, requests)
	if wasEmpty && !qp.suspected {
		qp.suspect()
	}
	qp.recvMu.Unlock()
	if n < len(requests) || qp.failed.Load() {
		return n, qp.finishRecv(requests[n:])
	}
	return n, nil
}

// finishRecv is the rare end of PostRecv, which has left these requests unposted.
func (qp *QP) finishRecv(rest []work.Recv) error {
	if qp.failed.Load() {
		qp.reflush()
	}
	if len(rest) == 0 {
		return nil
	}
	return refusedRecv(qp, &rest[0], qp.granted.MaxRecvSGE, qp.recvFull)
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
			return explain(ErrInvalid, "SGE %d was sliced outside its region, or from a closed one", i)
		}
	}
	return &LimitError{"the message's length", int(length), int(maxLength)}
}
