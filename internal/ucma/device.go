package ucma

import (
	"errors"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// An adapter that has had a fatal error stays registered until its driver recovers it, which may be
// never. The kernel tells only those who have the device open; the connection manager sends no event.

// Device is an open *uverbs.Device.
type Device interface {
	Done() <-chan struct{}
	Err() error
}

// WatchDevice makes the ID end if the device is removed or has a fatal error. Call it at most once,
// and before Close. All the IDs that watch one device share one goroutine.
func (id *ID) WatchDevice(dev Device) {
	table.Lock()
	defer table.Unlock()
	if c := id.channel; !c.devices[dev] {
		c.devices[dev] = true
		go c.awaitRemoval(dev)
	}
	id.device = dev
	id.checkDevice()
}

func (c *channel) awaitRemoval(dev Device) {
	select {
	case <-c.done:
	case <-dev.Done():
		table.Lock()
		defer table.Unlock()
		delete(c.devices, dev)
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
