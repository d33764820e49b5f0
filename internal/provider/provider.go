// Package provider is the contract between package uverbs and a driver's half in user space.
//
// A provider runs each kernel command itself, through package command, so it can add driver data
// and private attributes, and act before and after. uverbs checks arguments, keeps lifetimes and
// does the locking: each send queue, receive queue and CQ has one caller at a time, and none after
// Release. What a provider's Poll shares with its posts, it must keep in atomics.
//
// The data path is not in these interfaces, because a call through one makes the caller's
// requests escape to the heap. uverbs calls these methods on the concrete types instead:
//
//	// QP. Each posts as many requests as fit, in order, and rings one doorbell.
//	PostSend(requests []work.Send, refs []provider.Ref) (n int, err error)
//	// QP and SRQ. It also stops at a request with too many SGEs, or longer than MaxLength.
//	// A provider with LazyFlush reports whether the queue was empty.
//	PostRecv(requests []work.Recv) (n int, wasEmpty bool)
//	// CQ. Poll decodes into dst, in any order, and reports whether any of them failed.
//	Poll(dst []work.Completion) (n int, failed bool)
//
// uverbs has checked each send against Capabilities and the QP's capacities. How much room a
// request takes is the provider's business.
package provider

import (
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes a provider.
type Driver struct {
	// MinABI and MaxABI bound the versions of the driver's ABI that the provider speaks.
	MinABI, MaxABI uint64
	// Open creates the context on a freshly opened node.
	Open func(*sys.Device) (Context, error)
}

// Context is an open device.
type Context interface {
	Capabilities() *Capabilities
	// QPLimits returns the most that each capacity could be, with the others as in want.
	// The inline limit is left out: uverbs finds it by creating QPs, and takes EINVAL for too much.
	QPLimits(qpType uint8, want abi.QPCap) abi.QPCap

	NewPD() (Object, error)
	NewMR(command.MRSpec) (*command.MR, error)
	NewMW(pd Object, windowType uint8) (*command.MR, error)
	// NewAH is told the type of the source GID, which is InfiniBand's if there is no routing header.
	NewAH(pd Object, attr abi.AHAttr, gidType uint8) (AH, error)
	NewCQ(command.CQSpec) (CQ, error)
	NewSRQ(command.SRQSpec) (SRQ, error)
	NewQP(QPSpec) (QP, error)

	// Release frees what the context holds in user space. Its objects have been released.
	Release()
}

// Capabilities is what a device and its provider can do together.
type Capabilities struct {
	Device  abi.ExQueryDeviceResp
	Vectors int
	// Transports lists the QP types on offer.
	Transports []Transport
	// Unsignaled reports whether sends may be unsignalled.
	Unsignaled bool
	// LazyFlush means that a request posted in the error state may not be flushed until the QP is
	// moved to that state again.
	LazyFlush bool
	// EarlyFree means that a request's slot is free before its completion has been polled. QPs and
	// SRQs are then Gated, and CQs Gauged.
	EarlyFree bool
	// FixedCQDepth is zero if a CQ can be resized. Otherwise it is the depth of one for which none was chosen.
	FixedCQDepth int
	// NoQPEvents means that a QP which the peer makes fail raises no event.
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
	// FragileWindows means that the kernel is harmed by revoking a window that is not bound, and by
	// destroying a binding's QP or region while it carries that binding out.
	FragileWindows bool
	// UnguardedWindows means that the kernel does not know what a window is bound to, so uverbs must.
	// The provider calls QPSpec.Revoked, and gives a failed send its Kind.
	UnguardedWindows bool
	// NoSQD means that the driver refuses to move a QP to that state.
	NoSQD bool
	// Timestamps reports whether a CQ can stamp its completions.
	Timestamps bool
	// LastWQEGrace is zero if a failed QP always reports when it has let go of its SRQ. Otherwise
	// it is how long to wait for that report.
	LastWQEGrace time.Duration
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

// Object is anything that a provider creates.
type Object interface {
	Handle() sys.Handle
	// Destroy destroys the kernel's object. If it fails, the object is as it was.
	Destroy() error
	// Release frees what the object holds in user space. It follows Destroy, and follows even a
	// failed one when the whole device is going. A QP's CQs are polled dry in between.
	Release()
}

// Abandon undoes the creation of an object that could not be set up, and adds any failure to err.
func Abandon(o Object, err error) error {
	err = errors.Join(err, o.Destroy())
	o.Release()
	return err
}

// AH is an address handle. It need have no kernel object.
type AH interface {
	Destroy() error
}

// CQ is a completion queue.
type CQ interface {
	Object
	Depth() int
	// Capacity is the most completions that it can hold, which is more than Depth if it has several rings.
	Capacity() int
	Empty() bool
	// Peek returns nil if the provider has none. It is asked again after Resize.
	Peek() *Peek
	// Resize is called on an empty queue, which the device may go on filling.
	Resize(depth uint32) error
	// Arm asks for one event on the CQ's channel.
	Arm(solicitedOnly bool) error
	// Event tells the provider that such an event has been read.
	Event()
}

// SRQ is a shared receive queue.
type SRQ interface {
	Object
	Cap() (depth, maxSGE int)
	SetLimit(uint32) error
	Limit() (uint32, error)
}

// QPSpec describes a QP, and gives the provider its own side of the queues that it names.
type QPSpec struct {
	Command        command.QPSpec
	PD             Object
	SendCQ, RecvCQ CQ
	SRQ            SRQ
	// Flushed, which is set for iWARP, completes a request that the device will not flush. A post or Modify may call it.
	Flushed func(id uint64, send bool)
	// Revoked, which is set for UnguardedWindows, is called by a poll for each key that the peer has revoked.
	Revoked func(work.RKey)
}

// QP is a queue pair. Its posts are excluded while Modify runs.
type QP interface {
	Object
	Number() uint32
	Cap() abi.QPCap
	Modify(abi.ModifyQP) error
	Query(mask uint32) (abi.QueryQPResp, error)
	SetMulticast(gid [16]byte, lid uint16, attached bool) error
	// PendingSends counts the requests from the oldest that the device may still look at to the newest.
	PendingSends() int
	// PendingRecvs does the same for the QP's own receive queue.
	PendingRecvs() int
	// HiddenFailure returns the send that put the QP in the error state, if the device may report
	// it as merely flushed. Otherwise the status is Success. It may race with posts.
	HiddenFailure() (id uint64, status work.Status)
}

// An Auditor is a QP whose device may report success for a read or an atomic that has no result.
type Auditor interface {
	// SetAudit starts the audit, with no completion of a send in the CQ, or stops it. It excludes posts.
	SetAudit(on bool)
	// Vouch is called during the audit for each successful completion of a send, in order. It reports
	// whether that request and all before it have their results. It may race with posts.
	Vouch() bool
}

// Unguarded is a QP of a device with UnguardedWindows.
type Unguarded interface {
	// SendCounts returns how many sends have been posted, and how many of them are no longer pending.
	// The counts wrap. It needs no lock, and may race with anything.
	SendCounts() (posted, done uint32)
}

// Unflushed is a QP of a device with NoFlush.
type Unflushed interface {
	// Discarded reports each queue's requests that a reset has discarded, in order. It is called
	// between that reset and the next Modify, once the CQs have been polled dry, and excludes posts.
	Discarded(report func(id uint64, send bool))
}

// EmptyKeyed is a QP whose device wants a valid key even in a read, a write or a receive that has no SGL.
type EmptyKeyed interface {
	// KeyEmpty gets one, which takes a command the first time. It must succeed before such a read or
	// write is posted. PostRecv calls it itself, and stops if it fails.
	KeyEmpty() error
}

// Ref is what a send's handles stand for. The refs of a post are as many as its requests, or none
// if no request has a handle.
type Ref struct {
	// AH is nil only for a request that is posted to be flushed.
	AH   AH
	Bind Bind
}

// Bind describes a window's new binding. A Length of zero unbinds it.
type Bind struct {
	Type               uint8
	Addr, Length       uint64
	Access             uint32
	RegionKey          work.LKey
	CurrentKey, NewKey work.RKey
}

// PollBatch is the most requests whose slots a poll may free before it gives their entries back to the device.
const PollBatch = 64

// MaxLength is the size of the largest message.
const MaxLength = 1 << 31

// Length returns the total size of an SGL.
func Length(sgl []work.SGE) (total uint64) {
	for i := range sgl {
		total += uint64(sgl[i].Length)
	}
	return total
}

// BrokenError is a failure that has left an object unfit for anything but Destroy and Release.
type BrokenError struct{ Err error }

func (e *BrokenError) Error() string { return e.Err.Error() }
func (e *BrokenError) Unwrap() error { return e.Err }
