package work

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
)

// Status is a request's outcome. It is also an error, so that errors.Is(c.Err(), work.Flushed) works.
type Status uint32

// The outcomes. Any but Success leaves an RC QP in the error state. A failed send may stop a UC or UD QP
// too, so that its later sends are flushed. QP.Recover in package uverbs makes any of them usable again.
//
// A send that fails or is flushed has an unknown outcome. It may have arrived, in whole or in part, and
// may arrive even after its QP is closed. Only the target can fence it: see docs/lifetimes.md.
const (
	Success              Status = abi.IB_WC_SUCCESS
	LocalLength          Status = abi.IB_WC_LOC_LEN_ERR
	LocalOperation       Status = abi.IB_WC_LOC_QP_OP_ERR
	LocalProtection      Status = abi.IB_WC_LOC_PROT_ERR
	Flushed              Status = abi.IB_WC_WR_FLUSH_ERR
	BindFailed           Status = abi.IB_WC_MW_BIND_ERR
	BadResponse          Status = abi.IB_WC_BAD_RESP_ERR
	LocalAccess          Status = abi.IB_WC_LOC_ACCESS_ERR
	RemoteInvalidRequest Status = abi.IB_WC_REM_INV_REQ_ERR
	RemoteAccess         Status = abi.IB_WC_REM_ACCESS_ERR
	RemoteOperation      Status = abi.IB_WC_REM_OP_ERR
	RetriesExceeded      Status = abi.IB_WC_RETRY_EXC_ERR
	RNRRetriesExceeded   Status = abi.IB_WC_RNR_RETRY_EXC_ERR
	RemoteNoQP           Status = abi.IB_WC_REM_INV_RD_REQ_ERR
	RemoteAbort          Status = abi.IB_WC_REM_ABORT_ERR
	Fatal                Status = abi.IB_WC_FATAL_ERR
	ResponseTimeout      Status = abi.IB_WC_RESP_TIMEOUT_ERR
	General              Status = abi.IB_WC_GENERAL_ERR
)

var statuses = map[Status]struct{ name, cause string }{
	Success:              {"success", ""},
	LocalLength:          {"local length error", "the message was longer than the receive's buffer, or than the port allows"},
	LocalOperation:       {"local operation error", "an SGE has a wrong key or lies outside its region (on Soft-RoCE), the message was too long for the receive, the key to invalidate is not bound, or the local address was removed or its interface is down"},
	LocalProtection:      {"local protection error", "an SGE has a wrong key, lies outside its region, is in another PD, or is written to without LocalWrite"},
	Flushed:              {"flushed", "the QP is in the error state or SQE, because an earlier request failed, it was drained or disconnected, or the link went down; a send may have arrived all the same; QP.Recover makes it usable again"},
	BindFailed:           {"window bind error", "the window is still bound, or its region does not allow this binding"},
	BadResponse:          {"bad response", "the peer answered with a packet that does not fit the request, or Soft-RoCE lost the result of this or an earlier read or atomic"},
	LocalAccess:          {"local access error", "the peer's write with immediate data named memory that it may not write"},
	RemoteInvalidRequest: {"remote invalid request", "the receive was too short for the message, the target QP does not allow this operation, an atomic was misaligned, or the path MTUs differ"},
	RemoteAccess:         {"remote access error", "the remote key is wrong or revoked, the range lies outside the peer's region, the region does not allow this access, or the peer's process is ending"},
	RemoteOperation:      {"remote operation error", "the peer could not complete the request, usually because its receive was too short or names bad memory, or its process is ending, or on SRD because it has no address handle for this port"},
	RetriesExceeded:      {"transport retries exceeded", "the peer did not answer: it is gone or not yet connected, the link is down, or the GID, QP number or PSN is wrong"},
	RNRRetriesExceeded:   {"RNR retries exceeded", "the peer had no receive posted; post receives earlier, or allow more RNR retries"},
	RemoteNoQP:           {"no such remote QP", "the datagram's destination QP does not exist, or is in the error state"},
	RemoteAbort:          {"remote abort", "the peer gave up on the operation"},
	Fatal:                {"fatal error", "the device has failed; see the kernel's log"},
	ResponseTimeout:      {"response timeout", "the peer did not answer in time"},
	General:              {"general error", "the device gave no reason; see the kernel's log"},
}

func (s Status) String() string { return cmp.Or(statuses[s].name, fmt.Sprintf("status %d", uint32(s))) }

// Error returns the status's name.
func (s Status) Error() string { return s.String() }

// Error is a failed request. It unwraps to its Status.
type Error struct {
	ID          uint64
	QP          QPN
	Status      Status
	VendorError uint32
}

// Error names the request and its status, and says what that status usually means.
func (e *Error) Error() string {
	text := fmt.Sprintf("request %d on QP %d: %s", e.ID, e.QP, e.Status)
	if e.VendorError != 0 {
		text += fmt.Sprintf(" (vendor code %#x)", e.VendorError)
	}
	if cause := statuses[e.Status].cause; cause != "" {
		text += ": " + cause
	}
	return text
}

func (e *Error) Unwrap() error { return e.Status }
