package ucma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs"
)

// ID is the connection manager's counterpart of a socket. It is safe for concurrent use.
type ID struct {
	channel  *channel
	uid      uint64
	datagram bool
	// owner takes this ID's events, and twin is the reverse. Both are guarded by the table's lock.
	owner, twin *ID
	// local is the address without which the ID ends, and losses the channel's count when the ID
	// was made. The table's lock guards them too.
	local  netip.Addr
	losses uint64
	// device is what the ID follows, under the same lock.
	device *uverbs.Device

	// busy is held by every command, so that none can use a number that Close has given back.
	busy   sync.Mutex
	closed bool
	// number and exists change with busy held and the channel's gate held for reading, or with
	// the gate held for writing.
	number uint32
	exists bool

	mu      sync.Mutex
	queue   []Event
	backlog int
	cause   error
	wake    chan struct{}
	ended   chan struct{}
	// idle is the handler that Watch was given, while no goroutine is running it.
	idle func(Event, error)
}

var commands = NewLimiter()

// New creates an ID in a port space, for an RC or a UD QP.
func New(portSpace uint16, datagram bool) (*ID, error) {
	id, err := enroll(datagram)
	if err != nil {
		return nil, err
	}
	cmd := abi.UCMCreateID{UID: id.uid, PS: portSpace, QPType: abi.IB_UVERBS_QPT_RC}
	if datagram {
		cmd.QPType = abi.IB_UVERBS_QPT_UD
	}
	err = id.channel.run(func(f *file) error {
		var resp abi.UCMCreateIDResp
		err := f.send(abi.RDMA_USER_CM_CMD_CREATE_ID, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(&resp))
		id.number, id.exists = resp.ID, err == nil
		return err
	})
	if err != nil {
		id.channel.remove(id)
		return nil, err
	}
	return id, nil
}

// Absorb makes the events of another new ID arrive at this one, and Close close both.
func (id *ID) Absorb(twin *ID) {
	table.Lock()
	defer table.Unlock()
	id.twin, twin.owner = twin, id
}

// do sends a command about the ID. pointer and buf are as for file.send.
func (id *ID) do(op uint32, body []byte, pointer *uint64, buf []byte) error {
	if brief(op) {
		return id.doWithin(nil, op, body, pointer, buf)
	}
	return id.doWithin(commands, op, body, pointer, buf)
}

func (id *ID) doWithin(limit Limiter, op uint32, body []byte, pointer *uint64, buf []byte) error {
	id.busy.Lock()
	defer id.busy.Unlock()
	if id.closed {
		return uverbs.ErrClosed
	}
	if sendsMessage(op) {
		id.channel.addresses.CatchUp()
	}
	err := limit.Do(func() error {
		return id.channel.run(func(f *file) error {
			if !id.exists {
				return syscall.ENXIO
			}
			return f.send(op, body, pointer, buf)
		})
	})
	if errors.Is(err, syscall.ENXIO) {
		return fmt.Errorf("%w (%w)", uverbs.ErrRemoved, err)
	}
	return err
}

// push queues an event, and reports whether there was room.
func (id *ID) push(e Event) bool {
	id.mu.Lock()
	room := id.cause == nil && (e.Request == nil || len(id.queue) < id.backlog)
	if room {
		id.queue = append(id.queue, e)
		id.signal()
		id.rouse()
	}
	id.mu.Unlock()
	if e.Type == abi.RDMA_CM_EVENT_DEVICE_REMOVAL {
		id.end(cmp.Or(e.Cause, uverbs.ErrRemoved))
	}
	return room
}

func (id *ID) signal() {
	select {
	case id.wake <- struct{}{}:
	default:
	}
}

// end says that no more events will come.
func (id *ID) end(cause error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.cause == nil {
		id.cause = cause
		close(id.ended)
		id.rouse()
	}
}

// Err says why no more events will come, or is nil while they may. It knows of any address that
// has been removed by now.
func (id *ID) Err() error {
	id.channel.addresses.CatchUp()
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.cause
}

// Next waits for the ID's next event. Each goes to one caller. After the last, the error says why
// there will be no more.
func (id *ID) Next(ctx context.Context) (Event, error) {
	for ctx.Err() == nil {
		id.mu.Lock()
		e, ok, cause := id.pop()
		id.mu.Unlock()
		if ok || cause != nil {
			return e, cause
		}
		select {
		case <-id.wake:
		case <-id.ended:
		case <-ctx.Done():
		}
	}
	id.signal() // This waiter may have taken the wake-up for an event that it leaves to another.
	return Event{}, ctx.Err()
}

// Watch takes the place of Next. It gives handle each event in turn, and at last the reason why
// there will be no more, on a goroutine that exists only while there is something to give.
func (id *ID) Watch(handle func(Event, error)) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.idle = handle; len(id.queue) > 0 || id.cause != nil {
		id.rouse()
	}
}

// rouse needs mu.
func (id *ID) rouse() {
	if id.idle != nil {
		go id.feed(id.idle)
		id.idle = nil
	}
}

func (id *ID) feed(handle func(Event, error)) {
	for {
		id.mu.Lock()
		e, ok, cause := id.pop()
		if !ok && cause == nil {
			id.idle = handle
		}
		id.mu.Unlock()
		if ok || cause != nil {
			handle(e, cause)
		}
		if !ok {
			return
		}
	}
}

// pop needs mu.
func (id *ID) pop() (e Event, ok bool, cause error) {
	if len(id.queue) == 0 {
		return Event{}, false, id.cause
	}
	e, id.queue[0] = id.queue[0], Event{}
	if id.queue = id.queue[1:]; len(id.queue) > 0 {
		id.signal()
	}
	return e, true, nil
}

// Close destroys the ID and the requests in its queue, and wakes its waiters. The kernel tells the
// peer, with a rejection or a disconnection as the state demands.
func (id *ID) Close() error {
	id.busy.Lock()
	defer id.busy.Unlock()
	if id.closed {
		return nil
	}
	id.closed = true
	id.mu.Lock()
	unread := id.queue
	if id.cause == nil {
		close(id.ended)
	}
	id.queue, id.cause = nil, uverbs.ErrClosed
	id.rouse()
	id.mu.Unlock()

	id.channel.addresses.CatchUp() // Destroying an ID sends a message too.
	var refused error
	// The channel's own failure needs no report, because closing its file destroys the ID.
	_ = commands.Do(func() error {
		return id.channel.run(func(f *file) error {
			if !id.exists {
				return nil
			}
			cmd := abi.UCMDestroyID{ID: id.number}
			err := f.send(abi.RDMA_USER_CM_CMD_DESTROY_ID, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(new(abi.UCMDestroyIDResp)))
			if !errors.Is(err, errStale) {
				id.exists, refused = false, err
			}
			return err
		})
	})
	table.Lock()
	twin := id.twin
	table.Unlock()
	if twin != nil {
		refused = errors.Join(refused, twin.Close())
	}
	for _, e := range unread {
		if e.Request != nil {
			refused = errors.Join(refused, e.Request.Close())
		}
	}
	id.channel.remove(id)
	return refused
}

// BacklogFull is what turnAway tells the peer.
const BacklogFull = "the listener's backlog is full, or it has closed"

// turnAway rejects a request that no listener has room for. id may be nil.
func (id *ID) turnAway() {
	if id != nil {
		// Nobody could act on a failure, and Close rejects too.
		_ = id.Reject([]byte(BacklogFull))
		_ = id.Close()
	}
}
