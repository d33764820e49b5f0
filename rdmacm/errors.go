package rdmacm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// ErrDisconnected is why a connection has ended when the peer disconnected, closed it or exited.
var ErrDisconnected = errors.New("the peer disconnected")

// ErrQPFailed is why a connection has ended when its QP failed. If a request failed, the error also
// holds its *work.Error.
var ErrQPFailed = errors.New("the QP failed")

// RejectError reports that the peer refused. It matches syscall.ECONNREFUSED.
type RejectError struct {
	// Reason is cm.ReasonInvalidServiceID if nothing listens, and cm.ReasonConsumer if the peer's
	// application refused or went away.
	Reason cm.Reason
	// PrivateData is what the peer sent, padded with zeros except on iWARP.
	PrivateData []byte
}

// Error gives the reason in words, and the peer's data without its padding.
func (e *RejectError) Error() string {
	text := "the peer refused: " + e.Reason.String()
	switch e.Reason {
	case cm.ReasonInvalidServiceID:
		text = "the peer refused: nothing listens on that port (" + e.Reason.String() + ")"
	case cm.ReasonStaleConnection:
		text += "; it still has a connection to a QP of that number, as after this side's device was reset"
	}
	if data := bytes.TrimRight(e.PrivateData, "\x00"); len(data) > 0 {
		text += fmt.Sprintf(": %q", data)
	}
	return text
}

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

// fail names the operation and the address in an error.
func fail[S string | Addr | netip.Addr](op string, subject S, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rdmacm: %s %v: %w", op, subject, err)
}

// advise adds advice to an error that matches cause.
func advise(err, cause error, advice string) error {
	if errors.Is(err, cause) {
		return fmt.Errorf("%w: %s", err, advice)
	}
	return err
}

// explainAbort explains the bare EINVAL, or on iWARP ECONNRESET, which is all that the kernel reports
// when the peer has left a handshake.
func explainAbort(err error) error {
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ECONNRESET) {
		return errs.Explain(syscall.ECONNABORTED, "the peer gave up or exited during the handshake (%w)", err)
	}
	return err
}

var lookupReasons = map[cm.SIDRStatus]cm.Reason{
	cm.SIDRUnsupported: cm.ReasonInvalidServiceID, cm.SIDRRejected: cm.ReasonConsumer, cm.SIDRNoQP: cm.ReasonNoQP,
}

// eventError turns an event other than the expected one into an error.
func eventError(e *ucma.Event) error {
	errno := syscall.Errno(-int64(e.Status))
	switch {
	case e.Type == abi.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return cmp.Or(e.Cause, uverbs.ErrRemoved)
	case e.Type == abi.RDMA_CM_EVENT_DISCONNECTED:
		return ErrDisconnected
	case e.Type == abi.RDMA_CM_EVENT_REJECTED && e.Status >= 0:
		return &RejectError{cm.Reason(e.Status), e.PrivateData}
	case e.Type == abi.RDMA_CM_EVENT_REJECTED && errno == syscall.ECONNREFUSED && len(e.PrivateData) == 0:
		return &RejectError{Reason: cm.ReasonInvalidServiceID} // iWARP has errnos for reasons.
	case e.Type == abi.RDMA_CM_EVENT_REJECTED:
		return &RejectError{cm.ReasonConsumer, e.PrivateData}
	case e.Type == abi.RDMA_CM_EVENT_UNREACHABLE && e.Status > 0:
		reason, known := lookupReasons[cm.SIDRStatus(e.Status)]
		if !known {
			reason = cm.ReasonUnsupported
		}
		return &RejectError{reason, e.PrivateData}
	case e.Type == abi.RDMA_CM_EVENT_UNREACHABLE && e.Status < 0:
		return fmt.Errorf("%w: the peer did not answer; check that it has an RDMA device on that address", errno)
	case e.Status < 0:
		return errno
	}
	return errs.Explain(syscall.EPROTO, "the kernel reported %s with status %d, which was not expected", EventType(e.Type), e.Status)
}
