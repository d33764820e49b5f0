package ucma

import (
	"errors"
	"net/netip"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
)

// WatchAddress makes the ID end with an [*ifaddr.Error] if the machine loses an address, or has lost
// it since the ID was made. It replaces any earlier address, and the zero Addr stands for none.
func (id *ID) WatchAddress(local netip.Addr) {
	if local.IsValid() {
		id.channel.addresses.CatchUp() // An old notification must not end the ID if the address is back.
	}
	table.Lock()
	id.local = local
	missedOne := id.losses != id.channel.losses && id.networkChanged == nil
	table.Unlock()
	if missedOne && local.IsValid() && id.channel.addresses.Missing()(local) {
		id.end(&ifaddr.Error{Addr: local})
	}
}

// WatchNetwork keeps the ID from ending with its address. Instead, changed is called whenever any
// address or interface has changed. It must not block, nor call this package. Call WatchNetwork first.
func (id *ID) WatchNetwork(changed func()) {
	table.Lock()
	defer table.Unlock()
	id.networkChanged = changed
}

func (c *channel) networkChanged() {
	table.Lock()
	defer table.Unlock()
	for _, id := range c.ids {
		if id.networkChanged != nil {
			id.networkChanged()
		}
	}
}

// addressesLost ends the IDs whose addresses have been removed.
func (c *channel) addressesLost(lost ifaddr.Test) {
	users := map[netip.Addr][]*ID{}
	table.Lock()
	c.losses++
	for _, id := range c.ids {
		if id.local.IsValid() {
			users[id.local] = append(users[id.local], id)
		}
	}
	table.Unlock()
	for local, ids := range users {
		if lost(local) { // This may ask the kernel, so table is not held.
			c.onLoss(local)
			for _, id := range ids {
				if id.networkChanged == nil { // It was set before local.
					id.end(&ifaddr.Error{Addr: local})
				}
			}
		}
	}
}

// An adapter that has had a fatal error stays registered until its driver recovers it, which may be
// never. The kernel tells only those who have the device open; the connection manager sends no event.

// Device is an open *uverbs.Device.
type Device interface {
	Done() <-chan struct{}
	Err() error
}

// deviceWatch counts the IDs that watch a device. unused is closed with the last of them.
type deviceWatch struct {
	ids    int
	unused chan struct{}
}

// WatchDevice makes the ID end if the device is removed or has a fatal error. Call it at most once,
// and before Close. All the IDs that watch one device share one goroutine.
func (id *ID) WatchDevice(dev Device) {
	table.Lock()
	defer table.Unlock()
	c := id.channel
	if c.devices[dev] == nil {
		c.devices[dev] = &deviceWatch{unused: make(chan struct{})}
		go c.awaitRemoval(dev, c.devices[dev].unused)
	}
	c.devices[dev].ids++
	id.device = dev
	id.checkDevice() // The goroutine may have finished already.
}

func (c *channel) awaitRemoval(dev Device, unused <-chan struct{}) {
	select {
	case <-unused:
	case <-dev.Done():
		table.Lock()
		defer table.Unlock()
		for _, id := range c.ids {
			if id.device == dev {
				id.checkDevice()
			}
		}
	}
}

func (id *ID) checkDevice() {
	if cause := id.device.Err(); errors.Is(cause, errs.ErrRemoved) {
		id.DeviceRemoved(cause)
	}
}

// DeviceRemoved queues the event of a device's removal, with a cause that matches ErrRemoved.
func (id *ID) DeviceRemoved(cause error) {
	id.push(Event{Type: abi.RDMA_CM_EVENT_DEVICE_REMOVAL, Cause: cause})
}
