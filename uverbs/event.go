package uverbs

import (
	"context"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
)

// Event is something that happened outside any request. It need not be acknowledged.
type Event struct {
	Type EventType
	// One of these says what the event concerns, unless that is the whole device. The object may
	// have been closed since.
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Port int
	// Lost counts older events that were dropped to make room for this one.
	Lost int
}

func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%s: %s", e.QP, e.Type)
	case e.CQ != nil:
		return fmt.Sprintf("%s: %s", e.CQ, e.Type)
	case e.SRQ != nil:
		return fmt.Sprintf("%s: %s", e.SRQ, e.Type)
	case e.Port != 0:
		return fmt.Sprintf("port %d: %s", e.Port, e.Type)
	}
	return e.Type.String()
}

// EventType is a kind of event. More may be added.
type EventType uint32

// The kinds of event. EventDeviceFatal is a device's last: it ends the device, with [ErrRemoved].
const (
	EventCQError          EventType = abi.IB_EVENT_CQ_ERR
	EventQPFatal          EventType = abi.IB_EVENT_QP_FATAL
	EventQPRequestError   EventType = abi.IB_EVENT_QP_REQ_ERR
	EventQPAccessError    EventType = abi.IB_EVENT_QP_ACCESS_ERR
	EventEstablished      EventType = abi.IB_EVENT_COMM_EST
	EventSendQueueDrained EventType = abi.IB_EVENT_SQ_DRAINED
	EventPathMigrated     EventType = abi.IB_EVENT_PATH_MIG
	EventMigrationError   EventType = abi.IB_EVENT_PATH_MIG_ERR
	EventLastWQE          EventType = abi.IB_EVENT_QP_LAST_WQE_REACHED
	EventSRQError         EventType = abi.IB_EVENT_SRQ_ERR
	EventSRQLimit         EventType = abi.IB_EVENT_SRQ_LIMIT_REACHED
	EventPortActive       EventType = abi.IB_EVENT_PORT_ACTIVE
	EventPortDown         EventType = abi.IB_EVENT_PORT_ERR
	EventLIDChange        EventType = abi.IB_EVENT_LID_CHANGE
	EventPKeyChange       EventType = abi.IB_EVENT_PKEY_CHANGE
	EventGIDChange        EventType = abi.IB_EVENT_GID_CHANGE
	EventSMChange         EventType = abi.IB_EVENT_SM_CHANGE
	EventReregister       EventType = abi.IB_EVENT_CLIENT_REREGISTER
	EventDeviceFatal      EventType = abi.IB_EVENT_DEVICE_FATAL
)

var eventNames = map[EventType]string{
	EventCQError: "CQ error", EventQPFatal: "fatal QP error", EventQPRequestError: "invalid request from the peer",
	EventQPAccessError: "access violation by the peer", EventEstablished: "communication established",
	EventSendQueueDrained: "send queue drained", EventPathMigrated: "path migrated", EventMigrationError: "path migration failed",
	EventLastWQE: "last SRQ receive taken", EventSRQError: "SRQ error", EventSRQLimit: "SRQ limit reached",
	EventPortActive: "port active", EventPortDown: "port down", EventLIDChange: "LID changed", EventPKeyChange: "P_Key table changed",
	EventGIDChange: "GID table changed", EventSMChange: "subnet manager changed", EventReregister: "re-registration requested",
	EventDeviceFatal: "fatal device error",
}

func (t EventType) String() string { return enumName(eventNames, "event", t) }

// eventBacklog is how many events a device keeps for NextEvent.
const eventBacklog = 256

// NextEvent waits for the device's next event. Nothing depends on its being called: the device
// keeps the newest 256 events. Each goes to one caller.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	if !d.ok() {
		return Event{}, errNotCreated
	}
	select {
	case e := <-d.events:
		return e, nil
	default:
	}
	select {
	case e := <-d.events:
		return e, nil
	case <-d.done:
		return Event{}, fail("wait for an event on", d, d.ended)
	case <-ctx.Done():
		return Event{}, ctx.Err()
	}
}

// handleEvent acts on an event from the kernel, and queues it for the application.
func (d *Device) handleEvent(raw abi.AsyncEventDesc) {
	e := Event{Type: EventType(raw.EventType)}
	switch e.Type {
	case EventPortActive, EventPortDown, EventLIDChange, EventPKeyChange, EventGIDChange, EventSMChange, EventReregister:
		e.Port = int(raw.Element)
		d.portEvents.Add(1)
	case EventCQError, EventQPFatal, EventQPRequestError, EventQPAccessError, EventEstablished, EventSendQueueDrained,
		EventPathMigrated, EventMigrationError, EventLastWQE, EventSRQError, EventSRQLimit:
		if !d.tellObject(&e, raw.Element) {
			return
		}
	}
	for {
		select {
		case d.events <- e:
			return
		default:
		}
		select {
		case oldest := <-d.events:
			e.Lost += 1 + oldest.Lost
		default:
		}
	}
}

// tellObject gives an event its object, if that is still open, and lets the object act on it. It
// reports whether the application is to have the event.
func (d *Device) tellObject(e *Event, id uint64) bool {
	d.mu.Lock()
	o := d.objects[id]
	d.mu.Unlock()
	if o == nil {
		return false
	}
	switch self := o.self.(type) {
	case *CQ:
		e.CQ = self
		self.overran()
	case *SRQ:
		e.SRQ = self
	case *QP:
		e.QP = self
		switch e.Type {
		case EventLastWQE:
			private := self.discarding.Load() // Only leaveSRQ has asked for it.
			self.lastWQE.Store(true)
			return !private
		case EventQPFatal, EventQPRequestError, EventQPAccessError:
			if self.granted.SRQ == nil {
				self.noteFailureEvent(e.Type)
			} else { // leaveSRQ may hold the QP's lock while it waits for the next event.
				event := e.Type
				d.watcher.Go(func() { self.noteFailureEvent(event) })
			}
		}
	}
	return true
}
