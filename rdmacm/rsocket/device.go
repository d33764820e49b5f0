package rsocket

import (
	"context"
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

// holdDevice opens a device, or shares it. One that was removed is left to its holders, since its
// name may now be another's.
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

// share adds a holder to a device that the caller holds.
func (d *device) share() {
	devices.Lock()
	defer devices.Unlock()
	d.holders++
}

func (d *device) release() error {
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

// kernelTurns bounds the goroutines that are creating or destroying objects. Each blocks a thread,
// and the runtime never ends one.
var kernelTurns = make(chan struct{}, 4)

func inKernel(ctx context.Context, f func() error) error {
	select {
	case kernelTurns <- struct{}{}:
		defer func() { <-kernelTurns }()
		return f()
	case <-ctx.Done():
		return ctx.Err()
	}
}
