// Package provider is the contract between package uverbs and a driver's half in user space.
//
// A provider is one package below this one. It exports a Driver, which uverbs/dispatch.go lists. It
// runs each kernel command itself, through package command, so it can add driver data and act before
// and after. It also works round its driver's bugs: uverbs knows only what Capabilities says.
//
// uverbs checks arguments, keeps lifetimes and does the locking. Each send queue, receive queue and
// CQ has one caller at a time, and none after Release. A provider must guard what its polls share
// with its posts. PostSend, PostRecv and Poll must not allocate, or let their slices escape: see Borrow.
package provider

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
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

// Context is an open device. Base has the methods that many drivers need no code for.
type Context interface {
	Capabilities() *Capabilities
	// QPLimits returns the most that each capacity could be, with the others as in want.
	// The inline limit is left out: uverbs finds it by creating QPs, and takes EINVAL for too much.
	QPLimits(qpType uint8, want abi.QPCap) abi.QPCap

	NewPD() (Object, error)
	NewMR(command.MRSpec) (MR, error)
	// NewMW is given the name by which errors refer to the window.
	NewMW(pd Object, windowType uint8, name string) (MR, error)
	// NewAH is told the type of the source GID, which is InfiniBand's if there is no routing header.
	NewAH(pd Object, attr abi.AHAttr, gidType uint8) (AH, error)
	NewCQ(command.CQSpec) (CQ, error)
	// NewSRQ is given the function for its Gate, if it needs one.
	NewSRQ(spec command.SRQSpec, makeRoom func()) (SRQ, error)
	NewQP(QPSpec) (QP, error)

	// Release frees what the context holds in user space. Its objects have been released.
	Release()
}

// Monitor is a Context that has work to do in the background. One goroutine calls both methods,
// perhaps during or after Release.
type Monitor interface {
	// Tick is called twice a second.
	Tick()
	// Event is given each asynchronous event before uverbs acts on it.
	Event(abi.AsyncEventDesc)
}

// Base is a part of a Context, for a driver whose PDs and regions need no driver data.
type Base struct {
	Dev  *sys.Device
	Caps Capabilities
}

// Open creates the kernel's context, and adds the device's attributes to Caps.
func (b *Base) Open(drv command.Driver) error {
	vectors, err := command.GetContext(b.Dev, drv)
	if err == nil {
		b.Caps.Vectors = int(vectors)
		b.Caps.Device, err = command.QueryDevice(b.Dev, command.Driver{})
	}
	return err
}

// Capabilities implements Context.
func (b *Base) Capabilities() *Capabilities { return &b.Caps }

// NewPD implements Context.
func (b *Base) NewPD() (Object, error) { return command.NewPD(b.Dev, command.Driver{}) }

// Release implements Context.
func (*Base) Release() {}

// Object is anything that a provider creates.
type Object interface {
	Handle() sys.Handle
	// Destroy destroys the kernel's object. If it fails, the object is as it was.
	Destroy() error
	// Release frees what the object holds in user space. It follows Destroy, and follows even a
	// failed one when the whole device is going. A QP's CQs are swept in between.
	Release()
}

// Abandon undoes the creation of an object that could not be set up or was only a trial, and adds any failure to err.
func Abandon(o Object, err error) error {
	err = errors.Join(err, o.Destroy())
	o.Release()
	return err
}

// MR is a memory region, or a window, which is never re-registered. *command.MR is one.
type MR interface {
	Keys() (lkey, rkey uint32)
	Reregister(flags uint32, spec command.MRSpec) error
	Destroy() error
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
	// Poll decodes completions into dst, and reports whether any shows that a QP has failed.
	Poll(dst []work.Completion) (n int, failed bool)
	Empty() bool
	// Peek is asked again after Resize.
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
	// PostRecv is like that of a QP.
	PostRecv(requests []work.Recv) (n int)
	SetLimit(uint32) error
	Limit() (uint32, error)
}

// QPSpec describes a QP, and gives the provider its own side of the queues that it names.
type QPSpec struct {
	Command        command.QPSpec
	PD             Object
	SendCQ, RecvCQ CQ
	SRQ            SRQ
	// Owner is nil for a QP that is created only to find a limit, and destroyed at once.
	Owner Owner
	// MakeSendRoom and MakeRecvRoom are for each queue's Gate. They are nil if it needs none.
	MakeSendRoom, MakeRecvRoom func()
}

// Owner is uverbs' side of a QP. It lets a provider do what its driver does not.
type Owner interface {
	// Flushed completes a request that the device will not flush. A post or Modify may call it.
	Flushed(id uint64, send bool)
	// Revoked reports a key that the peer has revoked. With UnguardedWindows, Poll must call it.
	Revoked(work.RKey)
	// LastWQE stands for the event that a failed QP takes no more receives from its SRQ.
	LastWQE()
	// Sweep polls the QP's CQs dry, and keeps the completions for the program. Poll may not call it.
	Sweep()
	// Fail moves the QP to the error state, through Modify. Only Destroy may call it.
	Fail() error
}

// QP is a queue pair. Its posts are excluded while Modify or Destroy runs.
type QP interface {
	Object
	Number() uint32
	Cap() abi.QPCap
	// PostSend posts as many requests as fit, in order, and rings one doorbell. uverbs has checked
	// them. An error that matches ErrRefused is about requests[n], and any other is the doorbell's.
	PostSend(requests []work.Send, refs []Ref) (n int, err error)
	// PostRecv does the same. It also stops at a request with too many SGEs, or longer than MaxLength.
	PostRecv(requests []work.Recv) (n int)
	Modify(abi.ModifyQP) error
	Query(mask uint32) (abi.QueryQPResp, error)
	SetMulticast(gid [16]byte, lid uint16, attached bool) error
	// PendingSends counts the requests from the oldest that the device may still look at to the newest.
	PendingSends() int
	// PendingRecvs does the same for the QP's own receive queue.
	PendingRecvs() int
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
	// between that reset and the next Modify, once the CQs have been swept, and excludes posts.
	Discarded(report func(id uint64, send bool))
}

// EmptyKeyed is a QP whose device wants a valid key even in a read, a write or a receive that has no SGL.
type EmptyKeyed interface {
	// KeyEmpty gets one, which takes a command the first time. It must succeed before such a read or
	// write is posted. PostRecv calls it itself, and stops if it fails.
	KeyEmpty() error
}

// Ref is what a send's handles stand for. The refs of a post are as many as its requests, or none
// if no request has a handle. A Direct QP is given only one if every request has the same address handle.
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

// KeyVariant masks the part of a window's key that each binding chooses. The rest names the window.
const KeyVariant = 0xff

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

// These mark an error, through errs.Match.
var (
	// ErrRefused says that PostSend will not post a request. It has posted those before it.
	ErrRefused = errors.New("the provider refused the request")
	// ErrBroken says that a failure has left an object unfit for anything but Destroy and Release.
	ErrBroken = errors.New("the object is broken")
)

// InUse returns an ErrInUse that names the first few of the objects in the way, and says what to do.
func InUse(holders []string, advice string) error {
	const shown = 4
	if slices.Sort(holders); len(holders) == 0 {
		holders = []string{"an object that is being created or closed"}
	} else if len(holders) > shown {
		holders = append(holders[:shown], fmt.Sprintf("and %d more", len(holders)-shown))
	}
	return fmt.Errorf("%w by %s; %s", errs.ErrInUse, strings.Join(holders, ", "), advice)
}
