package work

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
)

// Completion reports the end of a request. If it failed, only ID, Status, VendorError, QP and Tag
// are valid. Kind is not, so a program that must tell failed sends from failed receives does it by ID.
type Completion struct {
	// The fields up to Port have the kernel's layout, so that a provider can copy them whole.

	// ID is the request's.
	ID     uint64
	Status Status
	Kind   Kind
	// VendorError is the device's own code for a failure.
	VendorError uint32
	// Length is the size of a received message, including a datagram's GRH space, or of a read.
	Length uint32
	// Imm is the immediate data, if Flags has HasImm.
	Imm uint32
	// QP is the local queue pair. Its number may be reused once it is closed; see Tag.
	QP QPN
	// SourceQP is a datagram's sender.
	SourceQP QPN
	Flags    CompletionFlags
	// PKeyIndex, SourceLID, ServiceLevel, PathBits and Port tell how a datagram arrived. On EFA,
	// SourceLID is the device's number for the local address handle of the sender, or 0xffff if there is none.
	PKeyIndex    uint16
	SourceLID    uint16
	ServiceLevel uint8
	PathBits     uint8
	Port         uint8
	_            uint8

	// Tag is the QP's QPConfig.Tag, even if the QP has since been closed.
	Tag uint64
	// Timestamp is the device's clock at completion, or zero if it gives none.
	Timestamp uint64
}

// GRHSize is the space at the start of every UD datagram's receive buffer for its routing header.
// The payload follows it, whether or not a header came. SRD has none.
const GRHSize = 40

// HasGRH reports whether the first GRHSize bytes of a received datagram's buffer hold its routing header.
func (c *Completion) HasGRH() bool {
	// Soft-RoCE sets the flag on connected QPs too, but gives only datagrams a source.
	return c.Flags&abi.IB_WC_GRH != 0 && c.SourceQP != 0
}

// Invalidated returns the key that the peer's SendInvalidate revoked, if this receive was one.
func (c *Completion) Invalidated() (key RKey, ok bool) {
	if c.Flags&HasInvalidate == 0 {
		return 0, false
	}
	return RKey(c.Imm), true
}

// Err returns nil if the request succeeded, and otherwise an [*Error].
func (c *Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return &Error{ID: c.ID, QP: c.QP, Status: c.Status, VendorError: c.VendorError}
}

// CompletionFlags say what came with a received message.
type CompletionFlags uint32

// A message may come with Completion.Imm, or with a key to revoke: see [Completion.Invalidated].
const (
	HasImm        CompletionFlags = abi.IB_WC_WITH_IMM
	HasInvalidate CompletionFlags = abi.IB_WC_WITH_INVALIDATE
)

// Kind says what has completed.
type Kind uint32

// The kinds of completion.
const (
	KindSend            Kind = abi.IB_WC_SEND
	KindWrite           Kind = abi.IB_WC_RDMA_WRITE
	KindRead            Kind = abi.IB_WC_RDMA_READ
	KindCompareSwap     Kind = abi.IB_WC_COMP_SWAP
	KindFetchAdd        Kind = abi.IB_WC_FETCH_ADD
	KindBind            Kind = abi.IB_WC_BIND_MW
	KindLocalInvalidate Kind = abi.IB_WC_LOCAL_INV
	KindFlush           Kind = abi.IB_WC_FLUSH
	KindAtomicWrite     Kind = abi.IB_WC_ATOMIC_WRITE
	// KindRecv is a message placed in a receive's memory.
	KindRecv Kind = abi.IB_WC_RECV
	// KindRecvWrite is a receive used up by the peer's WriteImm. Its memory is untouched.
	KindRecvWrite Kind = abi.IB_WC_RECV_RDMA_WITH_IMM
)

var kindNames = map[Kind]string{
	KindSend: "send", KindWrite: "write", KindRead: "read", KindCompareSwap: "compare-and-swap",
	KindFetchAdd: "fetch-and-add", KindBind: "bind", KindLocalInvalidate: "local invalidate", KindFlush: "flush",
	KindAtomicWrite: "atomic write", KindRecv: "receive", KindRecvWrite: "receive of a write",
}

func (k Kind) String() string { return cmp.Or(kindNames[k], fmt.Sprintf("kind %d", uint32(k))) }
