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
}

func (rules *sendRules) of(op work.Op) *sendRule { return &rules[op%work.Op(len(rules))] }

// initSends sets what a new QP's sends depend on and that never changes.
func (qp *QP) initSends() {
	caps, depth := qp.obj.dev.caps, qp.granted.SendDepth
	qp.direct, _ = qp.provider.(provider.Direct)
	qp.directRecv, _ = qp.provider.(provider.DirectRecv)
	qp.badFlags = ^knownFlags | caps.NoFlags
	if caps.Unsignaled {
		qp.maxRun = depth - 1
	}
	if qp.datagram {
		qp.refs = make([]provider.Ref, min(depth, defaultQPDepth))
	}
}

// updateRules follows each change to what the QP may post. The caller excludes posts.
func (qp *QP) updateRules() {
	qp.rules, qp.route, qp.maxDirectRecv = sendRules{}, route{}, 0
	if !qp.datagram && qp.direct != nil {
		qp.route.qpns = 1
	}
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
		if immOps.Has(op) {
			rule.maxImm = math.MaxUint32
		}
		if !messageOps.Has(op) {
			rule.maxKey = nowhereKey - 1
		}
	}
}

// Subtracting one makes these refuse a length of zero, which wraps round.
func (r *sendRule) allowsSGE(sge work.SGE) bool   { return sge.Length-1 < r.maxLength }
func (r *sendRule) allowsInline(data []byte) bool { return uint(len(data)-1) < uint(r.maxInline) }

// allowsFields tests the fields that SendOne and its kin do not have.
func (r *sendRule) allowsFields(s *work.Send) bool {
	return s.Op <= work.Read && s.Imm <= r.maxImm && work.Handle(s.Invalidate)|s.Binding.Window == 0
}

// allows tests the flags and the remote key of the next request.
func (qp *QP) allows(r *sendRule, flags work.Flags, remote work.Remote) bool {
	return remote.Key <= r.maxKey && (flags == 0 || flags&qp.badFlags == 0 && nextRun(qp.unsignaled, flags) <= qp.maxRun)
}

// route is the last address handle that a QP looked up. That of a connected QP is the zero handle.
// A QP that is not a provider.Direct never has a route.
type route struct {
	handle work.Handle
	ah     provider.AH
	// qpns is one more than the highest QP number that it can send to, or zero if there is no route.
	qpns work.QPN
}

// routes reports whether qp.route leads to a request's destination.
func (qp *QP) routes(to work.Dest) bool { return to.AH == qp.route.handle && to.QP < qp.route.qpns }

// reroute looks up the destination's address handle, makes it qp.route, and reports what routes now would.
func (qp *QP) reroute(to work.Dest) bool {
	if !qp.datagram || qp.direct == nil {
		return false
	}
	ah := qp.pd.ahs.get(to.AH)
	if ah == nil || ah.address.Port != qp.port {
		return false
	}
	qp.route = route{to.AH, ah.provider, qp.maxDest + 1}
	return to.QP <= qp.maxDest
}

// allowsAll tests a batch. It returns the run of unsignalled sends after it, and the provider's refs.
func (qp *QP) allowsAll(requests []work.Send) (run int, refs []provider.Ref, ok bool) {
	if len(requests) == 0 {
		return 0, nil, false
	}
	// varies is zero while every request has the first one's address handle.
	first, varies, maxDest := requests[0].To.AH, work.Handle(0), qp.maxDest
	run = qp.unsignaled
	for i := range requests {
		s := &requests[i]
		r := qp.rules.of(s.Op)
		if !r.allowsFields(s) || s.Remote.Key > r.maxKey || s.To.QP > maxDest {
			return 0, nil, false
		}
		if len(s.SGL) == 1 {
			if len(s.Inline) != 0 || !r.allowsSGE(s.SGL[0]) {
				return 0, nil, false
			}
		} else if len(s.SGL) != 0 || !r.allowsInline(s.Inline) && (len(s.Inline) != 0 || r.maxLength == 0 || qp.datagram) {
			// A request with no data fits any operation that has a rule, but a datagram may need keyEmpty.
			return 0, nil, false
		}
		if varies |= s.To.AH ^ first; s.Flags == 0 {
			run = 0
		} else if run = nextRun(run, s.Flags); s.Flags&qp.badFlags != 0 || run > qp.maxRun {
			return 0, nil, false
		}
	}
	if !qp.datagram {
		return run, nil, first|varies == 0
	} else if varies == 0 {
		requests = requests[:1]
	} else if len(requests) > len(qp.refs) {
		return 0, nil, false
	}
	for i := range requests {
		if to := requests[i].To; !qp.routes(to) && !qp.reroute(to) {
			return 0, nil, false
		}
		qp.refs[i].AH = qp.route.ah
	}
	return run, qp.refs[:len(requests)], true
}
