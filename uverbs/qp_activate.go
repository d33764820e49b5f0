package uverbs

import "github.com/goverbs/goverbs/internal/ibtime"

// Activate lets a UD or SRD QP send and receive. Where the device lets it be set, an SRD QP retries
// without limit while its peer has no receive. For fewer, go to RTS by Modify, with AttrRNRRetries.
func (qp *QP) Activate() error {
	return qp.made().obj.control("activate", func() error {
		switch {
		case !qp.datagram:
			return explain(ErrInvalid, "an %s QP is made ready by Connect", qp.granted.Transport)
		case qp.state != StateInit:
			return explain(ErrState, "it is in %s, and can be activated only from INIT", qp.state)
		}
		if _, err := qp.obj.dev.livePort(qp.port); err != nil {
			return err
		}
		if qp.obj.dev.findTransport(qp.granted.Transport).RNRRetry {
			return qp.makeReady(&QPAttr{SendPSN: qp.psn, RNRRetries: ibtime.MaxRetries}, 0, AttrRNRRetries)
		}
		return qp.makeReady(&QPAttr{SendPSN: qp.psn}, 0, 0)
	})
}
