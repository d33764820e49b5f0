package uverbs

import (
	"context"
	"errors"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
)

// Recover makes a QP usable again after a failed request or a link that went down, and returns the
// state that it is then in. The QP keeps its number, its config and its multicast groups.
//
//   - A UD or SRD QP ends in StateRTS, ready to send.
//   - So does a UC QP that has had only a send fail. It is still connected.
//   - Any other RC or UC QP that has failed has lost its connection, and ends in StateInit, as if new. The peer
//     must recover too, after Drain if it has not failed. Then connect the two again, with new Endpoints.
//   - A QP that has not failed is left as it is, so Recover can be called for every failed completion.
//
// Every outstanding request completes in the CQ, as work.Flushed, so post those receives again. A flushed
// send may have arrived, or may yet. Posts give [ErrState] meanwhile. If ctx ends first, or the error is [ErrPortDown], call Recover again.
// An iWARP QP serves one connection, so there a failed one gives errors.ErrUnsupported.
func (qp *QP) Recover(ctx context.Context) (state QPState, err error) {
	for again := false; ; again = true {
		err = qp.control("recover", func() (err error) {
			state, err = qp.beginRecovery()
			return err
		})
		if err != nil || state != StateError {
			return state, err
		}
		if again && ctx.Err() != nil { // It has failed once more.
			return state, ctx.Err()
		}
		if !qp.obj.dev.caps.NoFlush {
			err = qp.awaitFlush(ctx, "recover")
		}
		if err == nil {
			err = qp.control("recover", qp.restart)
		}
		if err != nil && !errors.Is(err, errMoved) { // Another call may have got there first.
			return state, err
		}
	}
}

var errRecovering = errs.Explain(ErrState, "it is being recovered; post once Recover has succeeded")

// beginRecovery does all that needs no waiting. It leaves a QP in StateError if that must be drained and reset.
func (qp *QP) beginRecovery() (QPState, error) {
	state, err := qp.kernelState()
	switch {
	case err != nil:
		return qp.state, err
	case state == StateSQE:
		if err := qp.modify(&QPAttr{State: StateRTS, CurrentState: StateSQE}, AttrState|AttrCurrentState); err != nil {
			return state, err
		}
		return StateRTS, nil
	case state == StateError && qp.obj.dev.caps.IWARP:
		return state, errs.Unsupported("an iWARP QP serves one connection; make a new QP")
	case state == StateError:
		if _, err := qp.obj.dev.livePort(qp.port); err != nil {
			return state, err
		}
		if qp.state != StateError {
			if err := qp.modify(&QPAttr{State: StateError}, AttrState); err != nil {
				return state, err
			}
		}
		qp.lockPosts() // The reset would discard a later request.
		defer qp.unlockPosts()
		if qp.noSends = errRecovering; qp.granted.SRQ == nil {
			qp.noRecvs = errRecovering
		}
		qp.updateRules()
		return state, nil
	case state == StateReset:
		if err := qp.initialize(qp.port, qp.pkeyIndex, qp.qkey); err != nil {
			return state, err
		}
		state = StateInit
	}
	if state == StateInit && qp.datagram {
		if err := qp.activate(qp.rnrRetries); err != nil {
			return state, err
		}
		state = StateRTS
	}
	return state, nil
}

// restart resets a QP that has been drained, or completes its requests if the device does not flush.
func (qp *QP) restart() error {
	if !errors.Is(qp.noSends, errRecovering) {
		return errMoved
	}
	if err := qp.modify(&QPAttr{State: StateReset}, AttrState); err != nil {
		return err
	}
	if p, ok := qp.provider.(provider.Unflushed); ok {
		qp.lockPosts()
		defer qp.unlockPosts()
		p.Discarded((*qpOwner)(qp).Flushed)
	}
	return nil
}

// advice says how to leave a state that a failure leads to, as the end of an error.
func (s QPState) advice() string {
	if s == StateSQE || s == StateError {
		return "; call Recover to make it usable again"
	}
	return ""
}
