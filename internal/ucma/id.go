package ucma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// ID is the connection manager's counterpart of a socket. It is safe for concurrent use.
type ID struct {
	channel  *channel
	uid      uint64
	datagram bool
	// table guards this group. owner receives this ID's events, and child is the reverse link.
	owner, child *ID
	// local and device are what the ID watches. losses is the channel's count when the ID was made.
	local          netip.Addr
	device         Device
	networkChanged func()
	losses         uint64

	// busy is held by every command, so that none can use a number that Close has given back.
	busy   sync.Mutex
	closed bool
	// number and exists change with busy held and the channel's gate held for reading, or with
	// the gate held for writing.
	number uint32
	exists bool

	mu      sync.Mutex
	queue   []Event
	first   [1]Event // the queue's storage, which is enough for a handshake
	backlog int
	cause   error
	// wake is made by the first caller of Next that has to wait.
	wake chan struct{}
	// handler is the function that Watch was given, while no goroutine is running it.
	handler func(Event, error)
}

var commands = NewLimiter()

// New creates an ID in a port space, for an RC or a UD QP.
//
// onLoss must be the same in every call. It is called when an address that some ID watches has been
// removed. A command that sends a message first waits for onLoss to return for every removal so far.
func New(portSpace uint16, datagram bool, onLoss func(netip.Addr)) (*ID, error) {
	id, err := allocate(datagram, onLoss)
	if err != nil {
		return nil, err
	}
	cmd := abi.UCMCreateID{UID: id.uid, PS: portSpace, QPType: abi.IB_UVERBS_QPT_RC}
	if datagram {
		cmd.QPType = abi.IB_UVERBS_QPT_UD
	}
	err = id.channel.run(func(f *file) error {
		var resp abi.UCMCreateIDResp
		err := f.send(abi.RDMA_USER_CM_CMD_CREATE_ID, quick, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(&resp))
		id.number, id.exists = resp.ID, err == nil
		return err
	})
	if err != nil {
		id.channel.remove(id)
		return nil, err
	}
	return id, nil
}

// Adopt makes the events of another new ID arrive at this one. Close then closes both.
// Call it before any other goroutine can call Close.
func (id *ID) Adopt(child *ID) {
	table.Lock()
	defer table.Unlock()
	id.child, child.owner = child, id
}

// do sends a command about the ID. pointer and buf are as for file.send.
func (id *ID) do(op uint32, how mode, body []byte, pointer *uint64, buf []byte) error {
	id.busy.Lock()
	defer id.busy.Unlock()
	if id.closed {
		return errs.ErrClosed
	}
	if how&transmits != 0 {
		id.channel.addresses.CatchUp()
	}
	if how&(quick|waitsForTCP) == 0 {
		commands <- struct{}{}
		defer func() { <-commands }()
	}
	err := id.channel.run(func(f *file) error {
		if !id.exists {
			return syscall.ENXIO
		}
		return f.send(op, how, body, pointer, buf)
	})
	if errors.Is(err, syscall.ENXIO) {
		return fmt.Errorf("%w (%w)", errs.ErrRemoved, err)
	}
	return err
}

// push queues an event, and reports whether there was room.
func (id *ID) push(e Event) bool {
	id.mu.Lock()
	room := id.cause == nil && (e.Request == nil || len(id.queue) < id.backlog)
	if room {
		id.queue = append(id.queue, e)
		id.notify()
	}
	id.mu.Unlock()
	if e.Type == abi.RDMA_CM_EVENT_DEVICE_REMOVAL {
		id.end(cmp.Or(e.Cause, errs.ErrRemoved))
	}
	return room
}

// notify wakes one caller of Next, or starts the ID's handler if it is idle. The caller holds id.mu.
func (id *ID) notify() {
	select {
	case id.wake <- struct{}{}:
	default:
	}
	if id.handler != nil {
		go id.runHandler(id.handler)
		id.handler = nil
	}
}

// end says that no more events will come.
func (id *ID) end(cause error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.cause == nil {
		id.cause = cause
		id.notify()
	}
}

// Err says why no more events will come, or is nil while they may. It takes account of every address
// that has been removed so far.
func (id *ID) Err() error {
	id.channel.addresses.CatchUp()
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.cause
}

// ErrNoEvent is the error of a Next whose timeout has passed.
var ErrNoEvent = errors.New("no event has come")

// Next waits for the ID's next event, for at most timeout unless that is zero. Each event goes to one
// caller. After the last event, the error says why there will be no more.
func (id *ID) Next(ctx context.Context, timeout time.Duration) (Event, error) {
	var expired <-chan time.Time
	// The kernel often has the event already. Reading it here saves a switch to the channel's
	// goroutine and back. The limit keeps other IDs' events from holding the caller.
	for reads := 4; ctx.Err() == nil; reads-- {
		id.mu.Lock()
		e, ok, cause := id.pop()
		if reads == 0 && id.wake == nil {
			id.wake = make(chan struct{}, 1)
		}
		id.mu.Unlock()
		if ok || cause != nil {
			return e, cause
		}
		if reads > 0 {
			overflow, err := id.channel.readEvent(false)
			if overflow.rejectOverflow(); err != nil { // The channel's goroutine deals with a failure.
				reads = 1
			}
			continue
		}
		if expired == nil && timeout > 0 {
			timer := time.NewTimer(timeout)
			defer timer.Stop()
			expired = timer.C
		}
		select {
		case <-id.wake:
		case <-ctx.Done():
		case <-expired:
			return Event{}, ErrNoEvent
		}
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	id.notify() // This caller may have taken the wake-up for an event that it leaves to another.
	return Event{}, ctx.Err()
}

// Unread puts a request back, for the next call of Next. If the ID has ended, it closes the request.
func (id *ID) Unread(e Event) {
	id.mu.Lock()
	if id.cause == nil {
		id.queue, e.Request = append([]Event{e}, id.queue...), nil
		id.notify()
	}
	id.mu.Unlock()
	_ = e.Request.Close() // There is nobody to tell.
}

// Watch takes the place of Next. It calls handle with each event in turn, and finally with the reason
// why there will be no more. A goroutine exists only while there is a call to make.
func (id *ID) Watch(handle func(Event, error)) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.handler = handle; len(id.queue) > 0 || id.cause != nil {
		id.notify()
	}
}

func (id *ID) runHandler(handle func(Event, error)) {
	for ok := true; ok; {
		var (
			e     Event
			cause error
		)
		id.mu.Lock()
		if e, ok, cause = id.pop(); !ok && cause == nil {
			id.handler = handle
		}
		id.mu.Unlock()
		if ok || cause != nil {
			handle(e, cause)
		}
	}
}

// pop takes the oldest event, and passes the wake-up on if another caller of Next has something to
// return. The caller holds id.mu.
func (id *ID) pop() (e Event, ok bool, cause error) {
	if ok = len(id.queue) > 0; ok {
		e, id.queue[0] = id.queue[0], Event{}
		id.queue = id.queue[1:]
	} else {
		cause = id.cause
	}
	if len(id.queue) == 0 {
		id.queue = id.first[:0]
	}
	if len(id.queue) > 0 || id.cause != nil {
		id.notify()
	}
	return e, ok, cause
}

// Close destroys the ID and the requests in its queue, and wakes its waiters. The kernel tells the
// peer, with a rejection or a disconnection as the state demands. id may be nil.
func (id *ID) Close() error {
	if id == nil {
		return nil
	}
	id.busy.Lock()
	defer id.busy.Unlock()
	if id.closed {
		return nil
	}
	id.closed = true
	id.mu.Lock()
	unread := id.queue
	id.queue, id.cause = nil, errs.ErrClosed
	id.notify()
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
			err := f.send(abi.RDMA_USER_CM_CMD_DESTROY_ID, 0, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(new(abi.UCMDestroyIDResp)))
			if !errors.Is(err, errStale) {
				id.exists, refused = false, err
			}
			return err
		})
	})
	for _, e := range unread {
		refused = errors.Join(refused, e.Request.Close())
	}
	refused = errors.Join(refused, id.child.Close())
	id.channel.remove(id)
	return refused
}

// BacklogFull is the private data with which rejectOverflow rejects.
const BacklogFull = "the listener's backlog is full, or it has closed"

// rejectOverflow rejects a request that no listener has room for. id may be nil.
func (id *ID) rejectOverflow() {
	if id != nil {
		// Nobody could act on a failure, and Close rejects too.
		_ = id.Reject([]byte(BacklogFull))
		_ = id.Close()
	}
}
