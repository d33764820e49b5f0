package uverbs

import (
	"cmp"
	"os"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// nextRun returns the length of a run of unsignalled sends after one more send.
func nextRun(run int, flags work.Flags) int {
	if flags&work.Unsignaled == 0 {
		return 0
	}
	return run + 1
}

// checkSends returns how many requests can be posted, what their handles stand for, and what is wrong with the next.
func (qp *QP) checkSends(requests []work.Send) (good int, refs []provider.Ref, fault error) {
	run := qp.unsignaled
	for ; good < len(requests); good++ {
		s := &requests[good]
		run = nextRun(run, s.Flags)
		if fault = qp.checkSend(s, run); fault == nil && s.Op == work.LocalInvalidate {
			qp.noteRevocation(good, s.Invalidate)
		}
		if fault != nil {
			break
		}
		if !qp.datagram && s.Op != work.Bind {
			continue
		}
		if refs == nil {
			refs = qp.emptyRefs(len(requests))
		}
		if fault = qp.resolveRef(s, good, &refs[good]); fault != nil {
			break
		}
	}
	return good, refs[:min(good, len(refs))], fault
}

// emptyRefs returns scratch space, which grows to the largest batch that has needed it.
func (qp *QP) emptyRefs(n int) []provider.Ref {
	if n > len(qp.refs) {
		qp.refs = make([]provider.Ref, n)
	}
	clear(qp.refs[:n])
	return qp.refs[:n]
}

func (qp *QP) resolveRef(s *work.Send, index int, ref *provider.Ref) error {
	if s.Op == work.Bind {
		mw := qp.pd.windows.get(s.Binding.Window)
		if mw == nil {
			return errs.Invalid("Binding is not set, or its window is closed or in another PD")
		}
		b, err := mw.claim(s.Binding.Remote.Key, qp)
		if err == nil {
			ref.Bind = b.Bind
			qp.noteChange(index, windowChange{mw: mw, mr: b.mr, serial: b.serial})
		}
		return err
	}
	ah := qp.pd.ahs.get(s.To.AH)
	switch {
	case ah == nil:
		return errs.Invalid("To is not set, or its address handle is closed or in another PD")
	case ah.address.Port != qp.port:
		return errs.Invalid("%s is for port %d, and the QP is on port %d", ah, ah.address.Port, qp.port)
	case s.To.QP > qp.maxDest:
		return &LimitError{"To.QP", count(uint32(s.To.QP)), int(qp.maxDest)}
	}
	ref.AH = ah.provider
	if len(s.SGL) == 0 && !messageOps.Has(s.Op) {
		return qp.keyEmpty()
	}
	return nil
}

// keyEmpty prepares for a request with no SGL, on a device that wants a key even then.
func (qp *QP) keyEmpty() error {
	if p, ok := qp.provider.(provider.EmptyKeyed); ok {
		if err := p.KeyEmpty(); err != nil {
			return explainQuota(explainMemlock(err, os.Getpagesize()), "hca_object")
		}
	}
	return nil
}

const (
	messageOps provider.OpSet = 1<<work.SendMessage | 1<<work.SendImm | 1<<work.SendInvalidate
	payloadOps provider.OpSet = messageOps | 1<<work.Write | 1<<work.WriteImm
	immOps     provider.OpSet = 1<<work.SendImm | 1<<work.WriteImm
	atomicOps  provider.OpSet = 1<<work.CompareSwap | 1<<work.FetchAdd | 1<<work.AtomicWrite
	// fetchingOps have a response, and so count against the read depth.
	fetchingOps provider.OpSet = atomicOps | 1<<work.Read | 1<<work.Flush | 1<<work.FlushPersistent
)

// strayField names a field that is set although the request's operation would ignore it, which
// usually means that Op has been forgotten.
func strayField(s *work.Send) string {
	switch {
	case s.Remote.Key != 0 && messageOps.Has(s.Op):
		return "Remote"
	case s.Imm != 0 && !immOps.Has(s.Op):
		return "Imm"
	case s.Invalidate != 0 && s.Op != work.SendInvalidate && s.Op != work.LocalInvalidate:
		return "Invalidate"
	case s.Binding.Window != 0 && s.Op != work.Bind:
		return "Binding"
	}
	return ""
}

const (
	knownFlags = work.Unsignaled | work.Fence | work.Solicited
	atomicSize = 8
)

// checkSend checks a request, which would make a run of this many unsignalled sends.
func (qp *QP) checkSend(s *work.Send, run int) error {
	c := &qp.granted
	switch {
	case !qp.ops.Has(s.Op):
		return errs.Unsupported("%s on this device and kernel has no %s", c.Transport, s.Op)
	case s.Flags&^knownFlags != 0:
		return errs.Invalid("Flags has unknown bits, %#x", uint8(s.Flags&^knownFlags))
	case s.Flags&qp.obj.dev.caps.NoFlags&work.Fence != 0:
		return errs.Unsupported("this device has no Fence; wait for the earlier requests' completions instead")
	case s.Flags&qp.obj.dev.caps.NoFlags != 0:
		return errs.Unsupported("this device has no Solicited messages")
	case run > 0 && !qp.obj.dev.caps.Unsignaled:
		return errs.Unsupported("this device has no unsignalled sends")
	case strayField(s) != "":
		return errs.Invalid("%s is set, and this operation does not use it; is Op set?", strayField(s))
	case isNowhere(s.Remote):
		return errs.Invalid("Remote was taken at an offset outside its region, or from a closed one")
	case run > qp.maxRun:
		return errs.Invalid("%d unsignalled sends in a row would fill the queue for good, since only a completion frees it; signal this one", run)
	case s.To.AH != 0 && !qp.datagram:
		return errs.Invalid("To is set, but %s sends only to its connected peer", c.Transport)
	case len(s.Inline) > 0 && qp.datagram && !messageOps.Has(s.Op):
		return errs.Invalid("on %s only a send can have Inline data", c.Transport)
	case len(s.Inline) > 0 && !payloadOps.Has(s.Op):
		return errs.Invalid("only a send or a write can have Inline data")
	case qp.lacksReadDepth(s.Op) && c.InitiatorDepth > 0:
		return errs.Invalid("the read depth is 0, though InitiatorDepth is %d: the peer serves no reads or atomics (see its ResponderResources)", c.InitiatorDepth)
	case qp.lacksReadDepth(s.Op):
		return errs.Invalid("the read depth is 0; set QPConfig.InitiatorDepth to issue reads and atomics")
	case !payloadOps.Has(s.Op) && s.Op != work.Read:
		return qp.checkOtherSend(s)
	}
	switch limits := qp.dataLimits(s.Op); {
	case len(s.Inline) == 0:
		return checkSGL(s.SGL, limits.maxSGE, limits.maxLength)
	case len(s.SGL) > 0:
		return errs.Invalid("both SGL and Inline are set")
	case len(s.Inline) > limits.maxInline:
		return &LimitError{"the inline data's length", len(s.Inline), limits.maxInline}
	case uint64(len(s.Inline)) > limits.maxLength:
		return &LimitError{"the message's length", len(s.Inline), int(limits.maxLength)}
	}
	return nil
}

// dataLimits bounds the data of a send, a write or a read.
type dataLimits struct {
	maxSGE, maxInline int
	maxLength         uint64
}

func (qp *QP) dataLimits(op work.Op) dataLimits {
	c := &qp.granted
	switch {
	case qp.datagram && !messageOps.Has(op):
		return dataLimits{min(c.MaxSendSGE, qp.rdma.MaxSGE), 0, qp.rdma.MaxLength}
	case op == work.Read:
		return dataLimits{min(c.MaxSendSGE, max(qp.obj.dev.attr.MaxReadSGE, 1)), 0, qp.maxLength}
	}
	return dataLimits{c.MaxSendSGE, c.MaxInline, qp.maxLength}
}

// lacksReadDepth reports whether the operation needs a read depth, and the QP has none.
func (qp *QP) lacksReadDepth(op work.Op) bool {
	return fetchingOps.Has(op) && !qp.datagram && qp.depths.InitiatorDepth == 0
}

// checkOtherSend checks a request that is not a send, a write or a read.
func (qp *QP) checkOtherSend(s *work.Send) error {
	switch {
	case atomicOps.Has(s.Op) && s.Remote.Addr%atomicSize != 0:
		return errs.Invalid("Remote.Addr is %#x, and an atomic needs a multiple of 8", s.Remote.Addr)
	case s.Op == work.CompareSwap || s.Op == work.FetchAdd:
		if len(s.SGL) != 1 || s.SGL[0].Length != atomicSize {
			return cmp.Or(checkSGL(s.SGL, len(s.SGL), provider.MaxLength), errs.Invalid("SGL must be one piece of 8 bytes, for the old value"))
		}
	case len(s.SGL) > 0:
		return errs.Invalid("this operation takes no SGL")
	case uint64(s.FlushLength) > qp.maxLength:
		return &LimitError{"FlushLength", int(s.FlushLength), int(qp.maxLength)}
	}
	return nil
}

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
