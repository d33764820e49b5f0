package efa

import (
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

// These are the adapter's formats, all little-endian. The kernel's driver declares them in
// efa_io_defs.h, which is not among its installed headers, so they are not in package abi.

const (
	// maxRing keeps a full ring distinct from an empty one, since a doorbell counts in 16 bits.
	maxRing = 1 << 15
	// maxQPN is the largest QP number that a descriptor holds.
	maxQPN = 1<<16 - 1
	// keyMask selects the bits of a local key that a descriptor holds.
	keyMask = 1<<24 - 1
)

// wqe is an entry of a send queue. It is built in whole words, since the copy to the adapter would
// stall on a word that several stores had made.
type wqe struct {
	// head has the request's number in its low 16 bits, and then the fields below.
	head uint64
	// immAndAH has the immediate data in its low half, and then the address handle's number.
	immAndAH uint64
	qkey     uint64
	_        uint64
	// buffers are a send's pieces or its inline data, or else the remote range and then the local one.
	buffers [sendBuffers]buffer
}

// These are the first bits of the fields in a WQE's head.
const (
	wqeOp      = 16 // an operation, with the op flags
	wqeControl = 24 // the phase, with the control flags
	wqeDestQP  = 32
	wqeCount   = 48 // of inline bytes, or else of local buffers
)

type buffer struct{ lengthAndKey, addr uint64 }

const (
	wqeSize     = 64
	sendBuffers = 2
	rdmaBuffers = 1
	inlineRoom  = sendBuffers * uint32(unsafe.Sizeof(buffer{}))

	opSend  = 0
	opRead  = 1
	opWrite = 2

	opHasImm = 1 << 4
	opInline = 1 << 5
	opHeader = 1 << 7 // always set

	controlPhase = 1 << 0
	// controlWhole marks a WQE as both the first and the last of its request, and asks for a completion.
	controlWhole = 1<<2 | 1<<3 | 1<<4
)

// recvDescriptor is one piece of a receive.
type recvDescriptor struct {
	addr uint64
	// rest has 16 bits for the request's number, which is set only in the first piece, and 16 for the
	// length. Its high half is a local key, with recvFirst and recvLast.
	rest uint64
}

const (
	recvDescriptorSize = uint32(unsafe.Sizeof(recvDescriptor{}))

	recvFirst = 1 << 62
	recvLast  = 1 << 63
)

// cqe is an entry of a completion queue. The fields after qp are valid only for a receive.
type cqe struct {
	head   cqeHead
	qp     uint16
	length uint16
	// ah is the number of the local address handle for the sender, or all ones if there is none.
	ah       uint16
	sourceQP uint16
	imm      uint32
}

// wideCQE has room for the length of a write, which may pass 16 bits.
type wideCQE struct {
	cqe
	lengthHigh uint16
	_          [14]byte
}

// cqeHead is the word that says whether an entry is new.
type cqeHead uint32

const (
	cqePhase  cqeHead = 1 << 24
	cqeHasImm cqeHead = 1 << 27
	// cqeUnsolicited marks an entry that no request matches. Only a QP that asks for them gets them.
	cqeUnsolicited cqeHead = 1 << 31

	queueSend = 1
	queueRecv = 2
)

func (h cqeHead) request() uint16 { return uint16(h) }
func (h cqeHead) code() uint8     { return uint8(h >> 16) }
func (h cqeHead) queue() uint8    { return uint8(h >> 25 & 3) }
func (h cqeHead) op() uint8       { return uint8(h >> 28 & 7) }

// A CQ's doorbell holds the count of entries taken in its low 16 bits, and these.
const (
	cqEventShift = 29 // two bits that count events
	cqArm        = 1 << 31
)

// statuses translates the adapter's codes for a failure. Any other is work.General.
var statuses = [256]work.Status{
	1:  work.Flushed,        // The QP was destroyed.
	2:  work.LocalOperation, // an internal error
	3:  work.LocalOperation, // an operation that the adapter lacks
	4:  work.LocalOperation, // an unknown address handle
	5:  work.LocalProtection,
	6:  work.LocalLength,
	7:  work.RemoteAccess, // a wrong remote key or range
	8:  work.RemoteAbort,
	9:  work.RemoteNoQP, // The peer has no such QP, or it has failed.
	10: work.RNRRetriesExceeded,
	11: work.RemoteInvalidRequest, // The peer's receive was too short.
	12: work.BadResponse,
	13: work.ResponseTimeout,      // The peer has stopped answering.
	14: work.RemoteOperation,      // The target of a read or a write has no address handle for this port.
	15: work.ResponseTimeout,      // The peer never answered.
	18: work.RemoteInvalidRequest, // The peer's QP lacks a feature.
}
