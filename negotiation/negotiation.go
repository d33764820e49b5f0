// Package negotiation works out how many RDMA reads and atomics each side of a connection may
// have in flight. An application states only what it will issue; these functions do the rest.
//
// The active side sends [Local.Request]. The passive side answers with [Local.Reply]. The active
// side checks that answer with [Confirm]. Peers that swap requests at the same time, with no
// connection manager, both call [Exchange].
//
// iWARP adds [Offer.ForIWARP] and [Offer.SettleIWARP].
package negotiation

import (
	"fmt"
	"math"
	"math/bits"
)

// None, as [Local.ResponderResources], serves no reads or atomics at all.
const None = -1

// Depth counts RDMA reads and atomics in flight. The wire gives it eight bits.
type Depth uint8

// Local holds one side's limits. Every field is a ceiling.
type Local struct {
	// InitiatorDepth is how many the application will issue at once. Zero means none.
	InitiatorDepth int
	// ResponderResources caps how many it will serve. Zero means as many as the peer asks for,
	// and None means none.
	ResponderResources int
	// DeviceInitiatorDepth and DeviceResponderResources are the device's limits for one QP:
	// max_qp_init_rd_atom and max_qp_rd_atom.
	DeviceInitiatorDepth, DeviceResponderResources int
}

// Offer is a request or a reply as it is on the wire, from the sender's point of view.
type Offer struct {
	// InitiatorDepth is how many the sender will issue.
	InitiatorDepth Depth
	// ResponderResources is how many the sender will serve.
	ResponderResources Depth
}

// Event is the peer's offer as the kernel's connection manager reports it: under the same two
// names, but swapped. It cannot be converted to an [Offer] except by [Event.Offer].
type Event struct {
	_ [0]*Event
	// InitiatorDepth is how many the receiver may issue.
	InitiatorDepth Depth
	// ResponderResources is how many the receiver is asked to serve.
	ResponderResources Depth
}

// Offer undoes the kernel's swap, and returns what the peer sent.
func (e Event) Offer() Offer {
	return Offer{InitiatorDepth: e.ResponderResources, ResponderResources: e.InitiatorDepth}
}

// Agreement is the outcome for one side. It cannot be converted to or from an [Offer].
type Agreement struct {
	_ [0]*Agreement
	// InitiatorDepth is how many this side may have in flight.
	InitiatorDepth Depth
	// ResponderResources is how many its peer may.
	ResponderResources Depth
}

func (a Agreement) String() string {
	return fmt.Sprintf("issues %d and serves %d", a.InitiatorDepth, a.ResponderResources)
}

// Request returns the active side's offer.
func (l Local) Request() Offer {
	serve := l.DeviceResponderResources
	if l.ResponderResources != 0 {
		serve = min(serve, l.ResponderResources)
	}
	return Offer{
		InitiatorDepth:     saturate(min(l.InitiatorDepth, l.DeviceInitiatorDepth)),
		ResponderResources: saturate(serve),
	}
}

func saturate(n int) Depth { return Depth(min(max(n, 0), math.MaxUint8)) }

// Reply returns the passive side's answer to a request, and what that side has then agreed.
func (l Local) Reply(request Offer) (Offer, Agreement) {
	a := Exchange(l.Request(), request)
	return Offer{InitiatorDepth: a.InitiatorDepth, ResponderResources: a.ResponderResources}, a
}

// Confirm checks the reply to a request, and returns what the active side has agreed. If the
// reply would issue more than the request offered to serve, the error is a [*ReplyError] and the
// connection must be rejected. A reply that serves more than was asked is harmless.
func Confirm(request, reply Offer) (Agreement, error) {
	if reply.InitiatorDepth > request.ResponderResources {
		return Agreement{}, &ReplyError{Request: request, Reply: reply}
	}
	return Exchange(request, reply), nil
}

// Exchange returns what a side has agreed when it and its peer have each sent the other a request.
func Exchange(sent, received Offer) Agreement {
	return Agreement{
		InitiatorDepth:     min(sent.InitiatorDepth, received.ResponderResources),
		ResponderResources: min(sent.ResponderResources, received.InitiatorDepth),
	}
}

// MaxRdAtomic returns the QP's max_rd_atomic, the depth in effect. Drivers round this attribute
// up to a power of two, which would exceed the agreement, so it is rounded down first.
func (a Agreement) MaxRdAtomic() Depth {
	if a.InitiatorDepth == 0 {
		return 0
	}
	return 1 << (bits.Len8(uint8(a.InitiatorDepth)) - 1)
}

// MaxDestRdAtomic returns the QP's max_dest_rd_atomic. A driver may safely round it up.
func (a Agreement) MaxDestRdAtomic() Depth { return a.ResponderResources }

// Access is a QP's access flags, with the values that verbs gives them.
type Access uint32

// What a peer may do through a QP.
const (
	RemoteWrite  Access = 1 << 1
	RemoteRead   Access = 1 << 2
	RemoteAtomic Access = 1 << 3
)

// Access returns the QP's access flags: a side that serves nothing allows no reads or atomics.
func (a Agreement) Access() Access {
	if a.ResponderResources == 0 {
		return RemoteWrite
	}
	return RemoteWrite | RemoteRead | RemoteAtomic
}

// ReplyError reports a reply that asks for more than the request offered.
type ReplyError struct {
	Request, Reply Offer
}

func (e *ReplyError) Error() string {
	return fmt.Sprintf("the peer would issue more RDMA reads than it was offered: "+
		"the request had initiator depth %d and responder resources %d, the reply initiator depth %d and responder resources %d",
		e.Request.InitiatorDepth, e.Request.ResponderResources, e.Reply.InitiatorDepth, e.Reply.ResponderResources)
}
