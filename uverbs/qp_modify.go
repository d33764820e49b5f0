package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/negotiation"
)

// Modify sets the attributes that mask selects, in one call to the kernel. It is the raw verb:
// Connect and package rdmacm call it for most programs. If it fails, the error names the attribute
// that is missing, forbidden or out of range.
//
// On iWARP the kernel connects the QP, and a move to RTS only records that it has, with the two
// read depths. Such a QP has no RTR, and cannot be reset.
func (qp *QP) Modify(attr QPAttr, mask QPAttrMask) error {
	return qp.control("modify", func() error { return qp.modify(&attr, mask) })
}

// Query returns the QP's attributes as the driver reports them.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.control("query", func() error {
		resp, err := qp.provider.Query(uint32(allAttrs))
		if err == nil {
			attr, err = qp.obj.dev.qpAttrOf(&resp)
		}
		return err
	})
	return attr, err
}

// kernelState asks for the QP's state, which the device changes when a request fails.
func (qp *QP) kernelState() (QPState, error) {
	resp, err := qp.provider.Query(uint32(AttrState))
	return QPState(resp.QPState), err
}

// modify may fill in attr's defaults. The caller holds ctl, or is creating the QP.
func (qp *QP) modify(attr *QPAttr, mask QPAttrMask) (err error) {
	if qp.obj.dev.caps.IWARP {
		if err = qp.checkIWARP(attr, mask); err != nil {
			return err
		}
	}
	maxLength, err := qp.prepare(attr, mask)
	if err != nil {
		return err
	}
	resets := mask&AttrState != 0 && attr.State == StateReset
	if resets && qp.mayHoldSRQSlot() && checkTransition(qp.granted.Transport, qp.state, StateReset, mask) == nil {
		qp.leaveSRQ()
		defer qp.discarding.Store(false)
	}
	qp.lockPosts()
	if resets {
		_ = qp.sweepCQs() // A provider may need the QP's old state to decode its completions.
	}
	// After a reset, and after SQE, requests succeed again.
	restarts := mask&AttrState != 0 && (attr.State == StateReset || attr.State == StateRTS && qp.granted.Transport == UC && qp.state == StateRTS)
	if restarts {
		if attr.State == StateRTS && len(qp.changes) > 0 {
			_ = qp.sweepCQs() // A failure that is polled later would count against a later change.
		}
		qp.pendingChanges()
	}
	if err := qp.provider.Modify(attr.command(mask)); err != nil {
		qp.unlockPosts()
		return qp.explainModify(err, attr, mask)
	}
	if restarts {
		qp.abandonChanges()
	}
	qp.record(attr, mask)
	qp.maxLength = maxLength
	qp.updateRules()
	qp.unlockPosts()
	return nil
}

// prepare checks and resolves attributes, and returns the longest message that the QP will then be able to send.
func (qp *QP) prepare(attr *QPAttr, mask QPAttrMask) (maxLength uint64, err error) {
	d, port := qp.obj.dev, qp.port
	if mask&AttrPort != 0 {
		port = attr.Port
	}
	fixed, err := d.lastPort(port)
	for rest := mask; rest != 0 && err == nil; rest &= rest - 1 {
		err = attr.check(rest&-rest, d, fixed)
	}
	if err == nil && mask&AttrAddress != 0 {
		if attr.Address.Port = cmp.Or(attr.Address.Port, port); attr.Address.Port != port {
			return 0, errs.Invalid("Address.Port is %d, but the QP is on port %d", attr.Address.Port, port)
		}
		attr.Address, err = d.resolve(attr.Address)
	}
	if err == nil && mask&AttrAltPath != 0 {
		if fixed.LinkLayer != InfiniBand {
			return 0, errs.Unsupported("only InfiniBand has alternate paths")
		}
		attr.AltAddress, err = d.resolve(attr.AltAddress)
	}
	switch {
	case err != nil:
		return 0, err
	case !qp.datagram || qp.granted.Transport == SRD:
		return min(uint64(fixed.MaxMessageSize), provider.MaxLength), nil
	case mask&AttrState == 0 || attr.State != StateRTS:
		return cmp.Or(qp.maxLength, provider.MaxLength), nil
	}
	// A datagram is one packet. A device may report success for a longer one and send nothing, as rxe_requester does.
	now, err := d.cachedLivePort(port)
	if errors.Is(err, ErrPortDown) { // A port that is down still has an MTU.
		err = nil
	}
	return uint64(now.ActiveMTU), err
}

var (
	errNotReadyToSend = errs.Explain(ErrState, "it is not ready to send; connect it first, or for UD call Activate")
	errReset          = errs.Explain(ErrState, "it is in RESET; call Recover, or move it to INIT")
	errNoFlush        = errs.Explain(ErrState, "it is in the error state, where this device would never complete the request; call Recover, or close it")
	errDraining       = errs.Explain(ErrState, "in SQD it can go only to ERR until its sends have drained; wait until Query clears Draining")
	errHasSRQ         = errs.Invalid("it takes its receives from an SRQ; post them there")
)

// record stores the attributes that the data path needs, after a successful modify.
func (qp *QP) record(attr *QPAttr, mask QPAttrMask) {
	if mask&AttrPort != 0 {
		qp.port = attr.Port
	}
	if mask&AttrPKeyIndex != 0 {
		qp.pkeyIndex = attr.PKeyIndex
	}
	if mask&AttrQKey != 0 {
		qp.qkey = attr.QKey
	}
	if mask&AttrRNRRetries != 0 {
		qp.rnrRetries = attr.RNRRetries
	}
	if mask&AttrInitiatorDepth != 0 {
		qp.depths.InitiatorDepth = negotiation.Depth(attr.InitiatorDepth)
	}
	if mask&AttrResponderResources != 0 {
		qp.depths.ResponderResources = negotiation.Depth(attr.ResponderResources)
	}
	if mask&AttrState == 0 {
		return
	}
	qp.state, qp.noSends, qp.noRecvs = attr.State, nil, nil
	switch attr.State {
	case StateReset:
		qp.noSends, qp.noRecvs = errReset, errReset
		qp.forgetConnection()
	case StateInit, StateRTR:
		qp.noSends = errNotReadyToSend
	case StateError:
		qp.noteStop(errQPMoved, nil)
		if qp.obj.dev.caps.NoFlush {
			qp.noSends, qp.noRecvs = errNoFlush, errNoFlush
		}
	}
	if qp.granted.SRQ != nil {
		qp.noRecvs = errHasSRQ
	}
}

// forgetConnection clears the QP's state after a reset, which discards every request.
func (qp *QP) forgetConnection() {
	_ = qp.sweepCQs() // A broken CQ is its poller's concern.
	qp.granted.SendCQ.mu.Lock()
	qp.failedChanges = 0
	qp.granted.SendCQ.mu.Unlock()
	qp.forgetStop()
	qp.markers.Store(0)
	qp.lastWQE.Store(false)
	qp.depths, qp.unsignaled = negotiation.Agreement{}, 0
	qp.psn, qp.local, qp.source = rand.N[PSN](max24+1), Endpoint{}, qp.granted.Source
	qp.unroutedPeer = netip.Addr{}
}

func (qp *QP) explainModify(err error, attr *QPAttr, mask QPAttrMask) error {
	if mask&AttrAddress != 0 {
		err = attr.Address.explainUnreachable(err)
	}
	from, stateErr := qp.kernelState()
	if stateErr != nil {
		return err
	}
	to, number := from, qp.port
	if mask&AttrState != 0 {
		to = attr.State
	}
	if mask&AttrPort != 0 { // A new QP has no port yet.
		number = attr.Port
	}
	if from == StateError && qp.state != StateError { // In Linux 6.12, rxe_flush_qps fails even a new QP when its link goes down.
		if down := linkloss.Cause(func() error { _, err := qp.obj.dev.livePort(number); return err }, netip.Addr{}); down != nil {
			return errs.Explain(err, "%w", down)
		}
	}
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) { // EFA gives the second for an attribute that it lacks.
		if to == StateSQD && qp.obj.dev.caps.NoSQD {
			return errs.Unsupported("this device's driver has no SQD; stop posting and wait for the sends' completions instead (%w)", err)
		}
		if fault := checkTransition(qp.granted.Transport, from, to, mask); fault != nil {
			return errs.Explain(err, "%w", fault)
		}
		if port, portErr := qp.obj.dev.port(number); portErr == nil && mask&AttrPathMTU != 0 && attr.PathMTU > port.ActiveMTU {
			return errs.Explain(err, "%w", &LimitError{"PathMTU", int(attr.PathMTU), int(port.ActiveMTU)})
		}
		if qp.state == StateSQD && mask&AttrState != 0 && to != StateError { // It may have drained, or failed, since.
			return errs.Explain(err, "%w", errDraining)
		}
	}
	return fmt.Errorf("%s to %s: %w%s", from, to, err, from.advice())
}
