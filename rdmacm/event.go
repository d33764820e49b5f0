package rdmacm

import (
	"context"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/negotiation"
)

// EventType is a kind of event, with the kernel's value. More may be added.
type EventType uint32

// The events of a connection.
const (
	// EventResponse is the peer's reply, which completes Connect except on iWARP.
	EventResponse EventType = abi.RDMA_CM_EVENT_CONNECT_RESPONSE
	// EventEstablished completes Accept, and on iWARP Connect.
	EventEstablished EventType = abi.RDMA_CM_EVENT_ESTABLISHED
	// EventRejected means that the peer gave up just as Connect succeeded.
	EventRejected     EventType = abi.RDMA_CM_EVENT_REJECTED
	EventDisconnected EventType = abi.RDMA_CM_EVENT_DISCONNECTED
	// EventDeviceRemoved also stands for a fatal error of the device.
	EventDeviceRemoved EventType = abi.RDMA_CM_EVENT_DEVICE_REMOVAL
	// EventAddressChanged means that the interface's hardware address has changed, as when a bond
	// fails over. The connection stays as it is.
	EventAddressChanged EventType = abi.RDMA_CM_EVENT_ADDR_CHANGE
	// EventTimeWaitExit means that no packet of the connection can still be in the network, so its
	// QP can be reset and used again.
	EventTimeWaitExit EventType = abi.RDMA_CM_EVENT_TIMEWAIT_EXIT
)

var eventNames = map[EventType]string{
	EventResponse: "response", EventEstablished: "established", EventRejected: "rejected",
	EventDisconnected: "disconnected", EventDeviceRemoved: "device removed",
	EventAddressChanged: "address changed", EventTimeWaitExit: "time-wait exit",
}

func (t EventType) String() string {
	if name, ok := eventNames[t]; ok {
		return name
	}
	return fmt.Sprintf("event %d", uint32(t))
}

// Event is one of a connection's events, as the kernel reported it. It need not be acknowledged.
type Event struct {
	Type EventType
	// Status is zero, a negative errno, or the reason for a rejection.
	Status int
	// Depths is the peer's reply in its own words, in EventResponse.
	Depths negotiation.Offer
}

// depthsOf returns what the peer sent.
func depthsOf(e *ucma.Event) negotiation.Offer {
	return negotiation.Event{InitiatorDepth: negotiation.Depth(e.InitiatorDepth), ResponderResources: negotiation.Depth(e.ResponderResources)}.Offer()
}

// await waits for the event that ends a step, and turns any other into an error. It returns the
// event in either case.
func await(ctx context.Context, id *ucma.ID, want uint32) (*ucma.Event, error) {
	for {
		e, err := id.Next(ctx)
		switch {
		case err != nil:
			return &e, err
		case e.Type == want && e.Status == 0:
			return &e, nil
		case e.Type != abi.RDMA_CM_EVENT_ADDR_CHANGE:
			return &e, eventError(&e)
		}
	}
}
