package uverbs

import (
	"math"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sendRules is a table of the sends, writes and reads that checkSend is sure to allow in the QP's
// present state. A request that fits it goes straight to the provider. The table never
// refuses a request: one that does not fit is left to checkSend. The zero table fits nothing.
type sendRules [8]sendRule

// sendRule holds the most that each field of one operation may be.
type sendRule struct {
	maxLength, maxInline, maxImm uint32
	maxKey                       work.RKey
	maxAH                        work.Handle
	_                            uint64
}

func (rules *sendRules) of(op work.Op) *sendRule { return &rules[op%work.Op(len(rules))] }

// initSends sets what a new QP's sends depend on and that never changes.
func (qp *QP) initSends() {
	caps, depth := qp.obj.dev.caps, qp.granted.SendDepth
	qp.directRecv, _ = qp.provider.(provider.DirectReceiver)
	qp.badFlags = ^knownFlags | caps.NoFlags
	if caps.Unsignaled {
		qp.maxRun = depth - 1
	}
	if qp.datagram {
		qp.directTo, _ = qp.provider.(provider.DirectDatagramSender)
		qp.refs = make([]provider.Ref, min(depth, defaultQPDepth))
	} else {
		qp.direct, _ = qp.provider.(provider.DirectSender)
	}
}

// updateSendRules follows each change to what checkSend allows. The caller holds sendMu.
func (qp *QP) updateSendRules() {
	qp.rules, qp.maxDirectRecv = sendRules{}, 0
	if qp.directRecv != nil && qp.noRecvs == nil {
		qp.maxDirectRecv = provider.MaxLength
	}
	if qp.noSends != nil {
		return
	}
	for _, op := range [...]work.Op{work.SendMessage, work.SendImm, work.Write, work.WriteImm, work.Read} {
		limits := qp.dataLimits(op)
		if !qp.ops.Has(op) || limits.maxSGE == 0 || qp.lacksReadDepth(op) {
			continue
		}
		rule := qp.rules.of(op)
		rule.maxLength, rule.maxInline = uint32(limits.maxLength), uint32(min(uint64(limits.maxInline), limits.maxLength))
		if qp.datagram {
			rule.maxAH = math.MaxUint64
		}
		if immOps.Has(op) {
			rule.maxImm = math.MaxUint32
		}
		if !messageOps.Has(op) {
			rule.maxKey = nowhereKey - 1
		}
	}
}

func (r *sendRule) allowsSGE(sge work.SGE) bool   { return sge.Length-1 < r.maxLength }
func (r *sendRule) allowsInline(data []byte) bool { return uint(len(data)-1) < uint(r.maxInline) }

func (r *sendRule) allowsData(s *work.Send) bool {
	if len(s.SGL) == 1 {
		return r.allowsSGE(s.SGL[0]) && len(s.Inline) == 0
	}
	return len(s.SGL) == 0 && r.allowsInline(s.Inline)
}

// allowsFields tests the fields that SendOne and its kin do not have.
func (r *sendRule) allowsFields(s *work.Send) bool {
	return s.Op <= work.Read && s.Imm <= r.maxImm && s.To.AH <= r.maxAH && s.Invalidate == 0 && s.Binding.Window == 0
}

// allows tests the flags and the remote key of the next request.
func (qp *QP) allows(r *sendRule, flags work.Flags, remote work.Remote) bool {
	return remote.Key <= r.maxKey && (flags == 0 || flags&qp.badFlags == 0 && nextRun(qp.unsignaled, flags) <= qp.maxRun)
}

// reaches tests a datagram's destination, whose address handle is nil if there is none.
func (qp *QP) reaches(ah *AH, to work.Dest) bool {
	return ah != nil && ah.address.Port == qp.port && to.QP <= qp.maxDest
}

// allowsAll tests a batch, and returns the run of unsignalled sends after it. On a datagram QP it
// leaves each request's address handle in qp.refs.
func (qp *QP) allowsAll(requests []work.Send) (run int, ok bool) {
	run = qp.unsignaled
	for i := range requests {
		s := &requests[i]
		r := qp.rules.of(s.Op)
		if run = nextRun(run, s.Flags); !r.allowsFields(s) || !r.allowsData(s) || s.Remote.Key > r.maxKey || s.Flags&qp.badFlags != 0 || run > qp.maxRun {
			return 0, false
		}
	}
	if !qp.datagram || len(requests) > len(qp.refs) {
		return run, !qp.datagram && len(requests) > 0
	}
	var ah *AH
	for i := range requests {
		to := requests[i].To
		if ah == nil || to.AH != ah.handle {
			ah = qp.pd.ahs.get(to.AH)
		}
		if !qp.reaches(ah, to) {
			return 0, false
		}
		qp.refs[i].AH = ah.provider
	}
	return run, len(requests) > 0
}
