package uverbs

import (
	"cmp"

	"github.com/goverbs/goverbs/internal/errs"
)

// On iWARP a QP is one TCP connection. The kernel's connection manager makes it, and itself moves
// the QP from INIT to RTS.

var errNeedsManager = errs.Unsupported("an iWARP QP can be connected only by IP address, through package rdmacm")

// checkIWARP checks a modify, because iWARP drivers ignore much that they cannot do.
func (qp *QP) checkIWARP(attr *QPAttr, mask QPAttrMask) error {
	from, to := qp.state, qp.state
	if mask&AttrState != 0 {
		to = attr.State
	}
	allowed := AttrState
	switch {
	case to == StateError:
	case to == StateInit && from <= StateInit:
		allowed |= AttrPort | AttrPKeyIndex | AttrAccess
	case to == StateRTR && from == StateInit:
		return errNeedsManager
	case to == StateRTS && from == StateInit:
		allowed |= AttrInitiatorDepth | AttrResponderResources
		if state, err := qp.kernelState(); err != nil || state == StateInit {
			return cmp.Or(err, errNeedsManager)
		}
	default:
		return errs.Unsupported("an iWARP QP cannot go from %s to %s: it serves one connection, and then can only fail; make a new QP", from, to)
	}
	if extra := mask &^ allowed; extra != 0 {
		return errs.Invalid("on iWARP, going from %s to %s does not allow %s", from, to, extra)
	}
	return nil
}
