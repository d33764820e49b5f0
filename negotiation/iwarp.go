package negotiation

// ForIWARP returns the offer to send on iWARP. There the driver programs the QP from the handshake
// itself, and rounds up to a power of two, so what this side will issue is rounded down beforehand.
func (o Offer) ForIWARP() Offer {
	o.InitiatorDepth = Agreement{InitiatorDepth: o.InitiatorDepth}.MaxRdAtomic()
	return o
}

// SettleIWARP takes the place of [Confirm] on iWARP, where the drivers choose the final depths. It
// returns what the side that sent o has agreed, given the depths that its driver gave the QP.
// That side may then serve more than it offered: Soft-iWARP serves whatever a request asks for.
func (o Offer) SettleIWARP(programmed Agreement) Agreement {
	return Agreement{InitiatorDepth: min(o.InitiatorDepth, programmed.InitiatorDepth), ResponderResources: programmed.ResponderResources}
}
