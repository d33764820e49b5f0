package provider

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Capabilities is what a device and its provider can do together.
type Capabilities struct {
	Device  abi.ExQueryDeviceResp
	Vectors int
	// Transports lists the QP types on offer.
	Transports []Transport
	// Unsignaled reports whether sends may be unsignalled.
	Unsignaled bool
	// ExtraCompletions is nil if only a poll frees a request's slot. Otherwise each queue needs a Gate,
	// each CQ is a Gauge, and this returns how much room each queue needs in its CQ beyond its own depth.
	ExtraCompletions func(readDepth int) (sends, recvs int)
	// FixedCQDepth is zero if a CQ can be resized. Otherwise it is the depth of one for which none was chosen.
	FixedCQDepth int
	// NoQPEvents means that a QP can fail with neither an event nor a completion, so only a query tells.
	NoQPEvents bool
	// NoFlush means that the error state does not flush requests at all, so a QP cannot be drained.
	NoFlush bool
	// IWARP means that the kernel's connection manager moves a QP from INIT to RTS, and that a QP
	// serves one connection. Query must then report the read depths that the driver agreed.
	IWARP bool
	// NoEvents means that CQs have no channel and cannot be armed, so a waiter must poll.
	NoEvents bool
	// NoFlags holds those of work.Fence and work.Solicited that the device lacks.
	NoFlags work.Flags
	// NoAccess holds the access flags that a region cannot have.
	NoAccess uint32
	// MaxWindow is the most bytes that a window covers, or zero for any number.
	MaxWindow uint64
	// UnguardedWindows means that the kernel does not know what a window is bound to, so uverbs must.
	// The provider calls QPSpec.Revoked, and gives a failed send its Kind.
	UnguardedWindows bool
	// NoSQD means that the driver refuses to move a QP to that state.
	NoSQD bool
	// InterfaceMTU means that a RoCE port's MTU follows its interface's by iboe_get_mtu, and is cheaper to find that way.
	InterfaceMTU bool
	// Timestamps reports whether a CQ can stamp its completions.
	Timestamps bool
}

// Transport is a QP type and what it can do.
type Transport struct {
	Type uint8
	Ops  OpSet
	// Datagram means that every request names its destination.
	Datagram bool
	// RDMA bounds the reads and writes of a datagram transport that has them.
	RDMA RDMALimits
	// MaxQPN is the largest QP number that a datagram can be sent to, or zero for any of 24 bits.
	MaxQPN work.QPN
	// RNRRetry means that a datagram transport may be given RNR retries on its way to RTS.
	RNRRetry bool
}

// RDMALimits bounds reads and writes that need no connection, and so no read depth. They cannot be inline.
type RDMALimits struct {
	MaxLength uint64
	MaxSGE    int
}

// OpSet is a set of operations.
type OpSet uint64

// Ops returns the set of these operations.
func Ops(ops ...work.Op) (set OpSet) {
	for _, op := range ops {
		set |= 1 << op
	}
	return set
}

// Has reports whether op is in the set.
func (s OpSet) Has(op work.Op) bool { return s>>op&1 != 0 }
