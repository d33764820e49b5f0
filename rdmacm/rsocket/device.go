package rsocket

import (
	"context"
	"errors"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// A device is open for as long as a connection or a listener holds it.
type device struct {
	*uverbs.Device
	holders int
}

var devices = struct {
	sync.Mutex
	byName map[string]*device
}{byName: map[string]*device{}}

// holdDevice opens a device, or shares one that is open. A removed device is not shared, since its name
// may now belong to another.
func holdDevice(name string) (*device, error) {
	devices.Lock()
	defer devices.Unlock()
	d := devices.byName[name]
	if d == nil || d.Err() != nil {
		opened, err := uverbs.Open(name)
		if err != nil {
			return nil, err
		}
		d = &device{Device: opened}
		devices.byName[name] = d
	}
	d.holders++
	return d, nil
}

// release does nothing to a nil device.
func (d *device) release() error {
	if d == nil {
		return nil
	}
	devices.Lock()
	defer devices.Unlock()
	if d.holders--; d.holders > 0 {
		return nil
	}
	if devices.byName[d.Name()] == d {
		delete(devices.byName, d.Name())
	}
	return d.Close()
}

func anyDeviceHeld() bool {
	devices.Lock()
	defer devices.Unlock()
	return len(devices.byName) > 0
}

// checkSomeDevice fails if this process can open no device. A listener would otherwise learn that
// only from its first client, when it is too late to fall back to TCP.
func checkSomeDevice() error {
	if anyDeviceHeld() {
		return nil
	}
	dev, err := uverbs.Open("")
	if errors.Is(err, uverbs.ErrNoRDMA) {
		return err
	}
	return dev.Close() // Any other failure may pass before a client comes.
}

// kernelSlots bounds the goroutines that are creating or destroying objects. Each blocks a thread,
// and the runtime never ends one.
var kernelSlots = make(chan struct{}, 4)

func inKernel(ctx context.Context, f func() error) error {
	select {
	case kernelSlots <- struct{}{}:
		defer func() { <-kernelSlots }()
		return f()
	case <-ctx.Done():
		return ctx.Err()
	}
}
