package uverbs

import (
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Soft-RoCE can report success for a read or an atomic whose result it has lost. This file makes
// that the failure which an adapter would report: BadResponse, and the QP in the error state.

// audit is guarded by the send CQ's lock.
type audit struct {
	// auditor is nil unless the QP may issue reads, and its provider has doubts of them.
	auditor provider.Auditor
	failed  bool
	// resetting is set while the kernel may wipe what the auditor reads.
	resetting bool
}

// setAudit starts the audit, or ends it. The caller holds ctl and excludes posts.
func (qp *QP) setAudit(on bool) {
	auditor, ok := qp.provider.(provider.Auditor)
	if !ok {
		return
	}
	cq := qp.granted.SendCQ
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if on == (qp.audit.auditor != nil) {
		return
	}
	if qp.posted > 0 {
		cq.sweepLocked() // The audit knows nothing of earlier requests.
	}
	auditor.SetAudit(on)
	cq.countInspected(qp, -1)
	if qp.audit = (audit{}); on {
		qp.audit.auditor = auditor
	}
	cq.countInspected(qp, +1)
}

// doubtResults has the sends that complete during a reset reported as flushed, since none can be checked.
func (qp *QP) doubtResults(resetting bool) {
	cq := qp.granted.SendCQ
	cq.mu.Lock()
	defer cq.mu.Unlock()
	qp.audit.resetting = resetting && qp.audit.auditor != nil
}

func (cq *CQ) audits(qp *QP) bool { return cq == qp.granted.SendCQ && qp.audit.auditor != nil }

// checkResults looks up the QP only of a successful send, so that receives cost little.
func (cq *CQ) checkResults(completions []work.Completion) {
	for i := range completions {
		if c := &completions[i]; c.Kind < work.KindRecv && c.Status == work.Success {
			if qp := cq.owner(c.QP); qp != nil && cq.audits(qp) {
				qp.checkResult(c)
			}
		}
	}
}

// checkResult takes each of the QP's successful completions of sends, in order.
func (qp *QP) checkResult(c *work.Completion) {
	switch a := &qp.audit; {
	case a.failed:
		c.Status = work.Flushed
	case !a.auditor.Vouch():
		c.Status, a.failed = work.BadResponse, true
		go qp.haltAfterAudit()
	case a.resetting:
		c.Status = work.Flushed
	}
}

func (qp *QP) haltAfterAudit() {
	// This fails only if the QP or its device has been closed.
	_ = qp.obj.control("halt", func() error {
		cq := qp.granted.SendCQ
		cq.mu.Lock()
		failed := qp.audit.failed
		cq.mu.Unlock()
		if !failed { // It has been reset since.
			return nil
		}
		return qp.modify(&QPAttr{State: StateError}, AttrState)
	})
}
