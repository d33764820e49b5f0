// Package ucma speaks to the kernel's connection manager. All of a process's IDs share one file,
// which is open while there are any, and one goroutine that sorts its events into a queue for each.
// A socket and a goroutine beside them watch for the loss of the IDs' addresses.
package ucma

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

// Locks are taken in this order: ID.busy, a Limiter, channel.gate, the address watcher's, table, ID.mu.
var (
	// table guards shared, lastUID, followed and every channel's ids.
	table   sync.Mutex
	shared  *channel
	lastUID uint64
)

type channel struct {
	ids map[uint64]*ID
	// addresses watches for the loss of addresses, and losses counts its reports under the table's lock.
	addresses *ifaddr.Watcher
	losses    uint64
	// outlasting is the IDs that outlast their addresses, with what to call when the network changes.
	outlasting map[*ID]func()

	// gate is held for reading by every command, and for writing to change what follows.
	gate sync.RWMutex
	file *file
	// thread runs every command once the process's credentials have changed.
	thread thread
	ended  error
}

// enroll makes an ID, which the kernel does not know yet, on the shared channel.
func enroll(datagram bool) (*ID, error) {
	table.Lock()
	defer table.Unlock()
	if shared == nil {
		f, err := openFile(nil)
		if err != nil {
			return nil, err
		}
		c := &channel{ids: map[uint64]*ID{}, outlasting: map[*ID]func(){}, file: f}
		if c.addresses, err = ifaddr.Watch(c.endStranded, c.announce); err != nil {
			_ = f.Close() // It holds nothing yet.
			return nil, err
		}
		shared = c
		go shared.read(f)
	}
	return shared.add(datagram), nil
}

// add needs the table's lock. The kernel reuses its numbers at once, so events are sorted by uid,
// which is never reused and never zero.
func (c *channel) add(datagram bool) *ID {
	lastUID++
	id := &ID{channel: c, uid: lastUID, losses: c.losses, datagram: datagram, wake: make(chan struct{}, 1), ended: make(chan struct{})}
	c.ids[id.uid] = id
	return id
}

// remove closes the channel with its last ID.
func (c *channel) remove(id *ID) {
	table.Lock()
	delete(c.ids, id.uid)
	delete(c.outlasting, id)
	id.unfollow()
	last := len(c.ids) == 0
	if last && shared == c {
		shared = nil
	}
	table.Unlock()
	if last {
		c.gate.Lock()
		defer c.gate.Unlock()
		c.end(uverbs.ErrClosed)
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

// read delivers the events of one file, until that is closed.
func (c *channel) read(f *file) {
	var (
		unwanted *ID
		err      error
	)
	// drain goes back to the poller when the file is empty. Whatever needs to wait for the gate is
	// left to the loop below, because closing the file holds the gate and waits for drain.
	drain := func(uintptr) bool {
		for unwanted == nil && err == nil && c.gate.TryRLock() {
			var raw abi.UCMEventResp
			if err = f.nextEvent(&raw); err == nil {
				unwanted = c.deliver(&raw)
			}
			c.gate.RUnlock()
		}
		if errors.Is(err, syscall.EAGAIN) {
			err = nil
			return false
		}
		return true
	}
	for err == nil {
		if failure := f.Wait(context.Background(), drain); failure != nil {
			err = failure
		}
		// Refusing here, and not in a goroutine, bounds what a flood of requests can cost.
		unwanted.turnAway()
		unwanted = nil
		if c.outlived(f) {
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

// outlived reports whether a file has been replaced or closed.
func (c *channel) outlived(f *file) bool {
	c.gate.RLock()
	defer c.gate.RUnlock()
	return c.file != f || c.ended != nil
}

// deliver queues an event. It returns the new ID of a request for which there is no room.
func (c *channel) deliver(raw *abi.UCMEventResp) (unwanted *ID) {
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

// Do calls f when there is room, which the nil Limiter always has.
func (l Limiter) Do(f func() error) error {
	if l == nil {
		return f()
	}
	l <- struct{}{}
	defer func() { <-l }()
	return f()
}
