package uverbs

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// PostSend posts requests in order, with one doorbell for them all, and returns how many. If that
// is not all, the error says what stopped the next: ErrQueueFull, or a fault in the request. Those
// counted will complete even so. It allocates only scratch space: the first time that a batch changes
// a window, and when a batch of more than 64 datagrams is the longest so far.
func (qp *QP) PostSend(requests []work.Send) (n int, err error) {
	if qp == nil {
		return 0, errNotCreated
	}
	qp.sendMu.Lock()
	if len(requests) == 1 {
		s := &requests[0]
		if r := qp.rules.of(s.Op); r.allowsFields(s) && qp.allows(r, s.Flags, s.Remote) {
			if qp.routes(s.To) || qp.reroute(s.To) {
				if len(s.SGL) == 1 && len(s.Inline) == 0 && r.allowsSGE(s.SGL[0]) {
					if qp.direct.PostOne(s.ID, s.Op, s.Flags, s.SGL[0], s.Remote, qp.extra(s.To, s.Imm)) {
						qp.count(s.Flags)
						qp.sendMu.Unlock()
						return 1, nil
					}
				} else if len(s.SGL) == 0 && r.allowsInline(s.Inline) {
					if qp.direct.PostInline(s.ID, s.Op, s.Flags, provider.Borrow(s.Inline), s.Remote, qp.extra(s.To, s.Imm)) {
						qp.count(s.Flags)
						qp.sendMu.Unlock()
						return 1, nil
					}
				}
			}
		}
	}
	n, err = qp.postBatch(requests)
	qp.sendMu.Unlock()
	return n, err
}

// postBatch posts requests up to the first bad one. It skips checkSend if they all fit the rules.
func (qp *QP) postBatch(requests []work.Send) (int, error) {
	good, fault := len(requests), error(nil)
	run, refs, allowed := qp.allowsAll(requests)
	if !allowed {
		if !qp.ok() {
			return 0, errNotCreated
		} else if qp.noSends != nil {
			return 0, fail("post a send on", qp, qp.noSends)
		}
		good, refs, fault = qp.checkSends(requests[:min(len(requests), qp.granted.SendDepth)])
	}
	n, err := qp.provider.PostSend(provider.Borrow(requests[:good]), refs)
	if allowed && n == good && err == nil {
		qp.posted, qp.unsignaled = qp.posted+uint64(n), run
		return n, nil
	}
	if n < good {
		qp.undoChanges(requests[:good], refs, n)
		fault = nil
	}
	if errors.Is(err, provider.ErrRefused) {
		err, fault = nil, err
	}
	for i := range requests[:n] {
		qp.count(requests[i].Flags)
	}
	switch {
	case err != nil:
		return n, fail("ring the doorbell of", qp, err)
	case n == len(requests):
		return n, nil
	case fault != nil:
		return n, fail(fmt.Sprintf("post %s %d on", requests[n].Op, requests[n].ID), qp, fault)
	}
	return n, &qp.sendFull
}

// undoChanges takes back what checkSends noted about windows, for the requests from the nth on.
func (qp *QP) undoChanges(requests []work.Send, refs []provider.Ref, n int) {
	for i := len(requests) - 1; i >= n; i-- {
		if mw := qp.pd.windows.get(requests[i].Binding.Window); mw != nil && requests[i].Op == work.Bind {
			mw.unclaim(&refs[i].Bind)
		}
	}
	qp.forgetChanges(n)
}

// count records a send that has been posted.
func (qp *QP) count(flags work.Flags) {
	qp.posted, qp.unsignaled = qp.posted+1, nextRun(qp.unsignaled, flags)
}

// finishedSends counts the sends that the device is done with. The caller holds sendMu.
func (qp *QP) finishedSends() uint64 { return qp.posted - uint64(qp.provider.PendingSends()) }

// PostRecv posts receives in order, and returns how many. If that is not all, the error says what
// stopped the next: ErrQueueFull, or a fault in the request. It does not allocate, or enter the
// kernel, unless the QP has failed or, on EFA, for a PD's first request with no SGL.
func (qp *QP) PostRecv(requests []work.Recv) (n int, err error) {
	if qp == nil {
		return 0, errNotCreated
	}
	qp.recvMu.Lock()
	if len(requests) == 1 && len(requests[0].SGL) == 1 && requests[0].SGL[0].Length-1 < qp.maxDirectRecv {
		if qp.directRecv.RecvOne(requests[0].ID, requests[0].SGL[0]) {
			qp.recvMu.Unlock()
			return 1, nil
		}
	}
	if qp.provider == nil {
		err = errNotCreated
	} else if qp.noRecvs != nil {
		err = fail("post a receive on", qp, qp.noRecvs)
	} else if n = qp.provider.PostRecv(provider.Borrow(requests)); n < len(requests) {
		err = qp.refuseRecv(&requests[n])
	}
	qp.recvMu.Unlock()
	return n, err
}

func (qp *QP) refuseRecv(r *work.Recv) error {
	if len(r.SGL) == 0 {
		if err := qp.keyEmpty(); err != nil {
			return fail(fmt.Sprintf("post receive %d on", r.ID), qp, err)
		}
	}
	return refusedRecv(qp, r, qp.granted.MaxRecvSGE, &qp.recvFull)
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
