package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"syscall"
	"time"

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
	// Depths is the read depths in the peer's reply, from the peer's point of view. Only EventResponse has them.
	Depths negotiation.Offer
}

func eventOf(e *ucma.Event) Event {
	return Event{Type: EventType(e.Type), Status: int(e.Status), Depths: depthsOf(e)}
}

// depthsOf returns what the peer sent.
func depthsOf(e *ucma.Event) negotiation.Offer {
	return negotiation.Event{InitiatorDepth: negotiation.Depth(e.InitiatorDepth), ResponderResources: negotiation.Depth(e.ResponderResources)}.Offer()
}

// await waits for the event that completes a step, and turns any other into an error. It returns the
// event in either case. timeout is as for ID.Next.
func await(ctx context.Context, id *ucma.ID, want uint32, timeout time.Duration) (ucma.Event, error) {
	for {
		e, err := id.Next(ctx, timeout)
		switch {
		case err != nil, e.Type == want && e.Status == 0:
			return e, err
		case e.Type != abi.RDMA_CM_EVENT_ADDR_CHANGE:
			return e, eventError(&e)
		}
	}
}

// awaitPeer is await for an answer from the peer. It gives up if the port goes down, or after answerTimeout.
func awaitPeer(ctx context.Context, id *ucma.ID, want uint32) (ucma.Event, error) {
	for limit, start, waited := answerTimeout(ctx), time.Now(), time.Duration(0); waited < limit; waited = time.Since(start) {
		e, err := await(ctx, id, want, min(limit-waited, portCheckInterval))
		if errors.Is(err, ucma.ErrNoEvent) {
			if err = portDown(id); err == nil {
				continue
			}
		}
		return e, explainDeadline(err)
	}
	return ucma.Event{}, errNoAnswer()
}

// answerLimit is longer than all the kernel's repeats of a message. The kernel's own limit is not
// enough: it forgets a message that was flushed or could not be sent, and waits a quarter of an hour
// for a peer that has a request but does not answer it. Tests replace it.
var answerLimit = 2 * time.Minute

// answerTimeout is how long to wait for the peer. A context's deadline overrides answerLimit.
func answerTimeout(ctx context.Context) time.Duration {
	if _, ok := ctx.Deadline(); ok {
		return math.MaxInt64
	}
	return answerLimit
}

func errNoAnswer() error {
	return fmt.Errorf("%w: the peer did not answer within %v", syscall.ETIMEDOUT, answerLimit)
}

// explainDeadline says what was being waited for when a deadline passed.
func explainDeadline(err error) error {
	return advise(err, context.DeadlineExceeded, "the peer has not answered")
}
