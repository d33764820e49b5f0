// Package ucma speaks to the kernel's connection manager. All of a process's IDs share one file,
// which is open while there are any, and one goroutine that sorts its events into a queue for each ID.
// A netlink socket and a second goroutine watch for the removal of the IDs' addresses.
package ucma

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
)

// Locks are taken in this order: ID.busy, a Limiter, channel.gate, channel.reading, the address
// watcher's, table, ID.mu.
var (
	// table guards shared, lastUID and every channel's maps and counts.
	table   sync.Mutex
	shared  *channel
	lastUID uint64
)

// A channel is the kernel's event channel: an open file and the IDs on it.
type channel struct {
	ids map[uint64]*ID
	// addresses watches for the removal of addresses, and losses counts its reports.
	addresses *ifaddr.Watcher
	losses    uint64
	// onLoss is the function that New was given.
	onLoss  func(netip.Addr)
	devices map[Device]*deviceWatch

	// reading is held from reading an event until it is queued, which keeps events in order.
	reading sync.Mutex
	// gate is held for reading by every command, and for writing to change what follows.
	gate sync.RWMutex
	file *file
	// thread runs every command once the process's credentials have changed.
	thread thread
	ended  error
}

// allocate adds an ID to the shared channel. The kernel does not know the ID yet.
func allocate(datagram bool, onLoss func(netip.Addr)) (*ID, error) {
	table.Lock()
	defer table.Unlock()
	if shared == nil {
		f, err := openFile(nil)
		if err != nil {
			return nil, err
		}
		c := &channel{ids: map[uint64]*ID{}, devices: map[Device]*deviceWatch{}, onLoss: onLoss, file: f}
		if c.addresses, err = ifaddr.Watch(c.addressesLost, c.networkChanged); err != nil {
			_ = f.Close() // It holds nothing yet.
			return nil, err
		}
		shared = c
		go shared.read(f)
	}
	return shared.add(datagram), nil
}

// add makes an ID. The kernel reuses its numbers at once, so events are sorted by uid, which is
// never reused and never zero. The caller holds table.
func (c *channel) add(datagram bool) *ID {
	lastUID++
	id := &ID{channel: c, uid: lastUID, losses: c.losses, datagram: datagram}
	id.queue = id.first[:0]
	c.ids[id.uid] = id
	return id
}

// remove closes the channel with its last ID.
func (c *channel) remove(id *ID) {
	table.Lock()
	delete(c.ids, id.uid)
	if w := c.devices[id.device]; w != nil {
		if w.ids--; w.ids == 0 {
			delete(c.devices, id.device)
			close(w.unused)
		}
	}
	last := len(c.ids) == 0
	if last && shared == c {
		shared = nil
	}
	table.Unlock()
	if last {
		c.gate.Lock()
		defer c.gate.Unlock()
		c.end(errs.ErrClosed)
	}
}

// end closes the file, which destroys its IDs. The caller holds the gate.
func (c *channel) end(cause error) {
	if c.ended != nil {
		return
	}
	c.ended = cause
	_, _ = c.file.Close(), c.addresses.Close() // The kernel's release cannot fail.
	c.thread.stop()
	table.Lock()
	defer table.Unlock()
	if shared == c {
		shared = nil
	}
	for _, id := range c.ids {
		id.end(cause)
	}
}

// run calls command with the current file, and again if that had to be replaced.
func (c *channel) run(command func(*file) error) error {
	for range maxRenewals {
		c.gate.RLock()
		f, err := c.file, c.ended
		if err == nil {
			err = command(f)
		}
		c.gate.RUnlock()
		if !errors.Is(err, errStale) {
			return err
		}
		c.renew(f)
	}
	return errStale
}

// readEvent moves one event from the kernel to its ID's queue. It returns the new ID of a request for
// which there is no room. It never waits for the gate, because closing the file holds the gate and
// waits for the reader. It waits for the thread, which a command may hold for minutes, only if mayWait is set.
func (c *channel) readEvent(mayWait bool) (overflow *ID, err error) {
	if !c.gate.TryRLock() {
		return nil, errBusy
	}
	defer c.gate.RUnlock()
	if c.ended != nil || c.thread != nil && !mayWait {
		return nil, cmp.Or(c.ended, errBusy)
	}
	c.reading.Lock()
	defer c.reading.Unlock()
	var raw abi.UCMEventResp
	if err := c.file.nextEvent(&raw); err != nil {
		return nil, err
	}
	return c.deliver(&raw), nil
}

var errBusy = errors.New("the file cannot be read without waiting")

// read delivers events until f is closed.
func (c *channel) read(f *file) {
	var (
		overflow *ID
		err      error
	)
	drain := func(uintptr) bool {
		for overflow, err = nil, nil; overflow == nil && err == nil; {
			overflow, err = c.readEvent(true)
		}
		return !errors.Is(err, syscall.EAGAIN)
	}
	for err == nil || errors.Is(err, errBusy) {
		if failure := f.Wait(context.Background(), drain); failure != nil {
			err = failure
		}
		// Rejecting here, and not in a goroutine, bounds what a flood of requests can cost.
		overflow.rejectOverflow()
		if c.replaced(f) {
			return
		}
	}
	if errors.Is(err, errStale) {
		c.renew(f)
		return
	}
	c.gate.Lock()
	defer c.gate.Unlock()
	if c.file == f {
		c.end(err)
	}
}

// replaced reports whether a file has been replaced or closed.
func (c *channel) replaced(f *file) bool {
	c.gate.RLock()
	defer c.gate.RUnlock()
	return c.file != f || c.ended != nil
}

// deliver queues an event. It returns the new ID of a request for which there is no room.
func (c *channel) deliver(raw *abi.UCMEventResp) (overflow *ID) {
	table.Lock()
	defer table.Unlock()
	id := c.ids[raw.UID]
	if id != nil && id.owner != nil {
		id = id.owner
	}
	event := decodeEvent(raw, id != nil && id.datagram)
	if event.Type == abi.RDMA_CM_EVENT_CONNECT_REQUEST {
		event.Request = c.add(id != nil && id.datagram)
		event.Request.number, event.Request.exists = raw.ID, true
	}
	if id == nil || !id.push(event) {
		return event.Request
	}
	return nil
}

// Limiter bounds how many goroutines are in the kernel at once, since each takes a thread there.
type Limiter chan struct{}

// NewLimiter returns a Limiter for a few threads.
func NewLimiter() Limiter { return make(Limiter, 4) }

// Do calls f when there is room.
func (l Limiter) Do(f func() error) error {
	l <- struct{}{}
	defer func() { <-l }()
	return f()
}
