package negotiation

// ForIWARP returns the offer to send on iWARP. There the driver programs the QP from the handshake
// itself, and rounds up to a power of two, so what this side will issue is rounded down beforehand.
func (o Offer) ForIWARP() Offer {
	o.InitiatorDepth = Agreement{Issue: o.InitiatorDepth}.MaxRdAtomic()
	return o
}

// ReversedEvent is the event with which Soft-iWARP reports a connection established. The driver
// gives its own values where the kernel expects the peer's, so after the kernel's swap they are
// the reverse of an [Event]'s. A request on iWARP is an ordinary Event.
type ReversedEvent struct {
	_ [0]*ReversedEvent
	// InitiatorDepth is how many the receiver serves.
	InitiatorDepth Depth
	// ResponderResources is how many the receiver may issue.
	ResponderResources Depth
}

// Offer returns the peer's side of the connection, for [Confirm] or [Exchange].
func (e ReversedEvent) Offer() Offer {
	return Offer{InitiatorDepth: e.InitiatorDepth, ResponderResources: e.ResponderResources}
}
