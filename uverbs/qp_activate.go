package uverbs

import (
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
)

// Activate lets a UD or SRD QP send and receive. If the device supports RNR retries, an SRD QP retries
// without limit while its peer has no receive posted. To set a limit, use Modify with AttrRNRRetries instead.
func (qp *QP) Activate() error {
	return qp.control("activate", func() error {
		switch {
		case !qp.datagram:
			return errs.Invalid("an %s QP is made ready by Connect", qp.granted.Transport)
		case qp.state != StateInit:
			return qp.errNotInit("activated")
		}
		return qp.activate(ibtime.MaxRetries)
	})
}

func (qp *QP) activate(rnrRetries int) error {
	if _, err := qp.obj.dev.cachedLivePort(qp.port); err != nil {
		return err
	}
	if qp.obj.dev.findTransport(qp.granted.Transport).RNRRetry {
		return qp.makeReady(&QPAttr{SendPSN: qp.psn, RNRRetries: rnrRetries}, 0, AttrRNRRetries)
	}
	return qp.makeReady(&QPAttr{SendPSN: qp.psn}, 0, 0)
}

// errNotInit is the error for a call that needs a QP in INIT. It queries the state, since the device may have changed it.
func (qp *QP) errNotInit(verb string) error {
	state, err := qp.kernelState()
	if err != nil {
		return err
	}
	return errs.Explain(ErrState, "it is in %s, and can be %s only from INIT%s", state, verb, state.advice())
}
