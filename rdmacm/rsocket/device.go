package rsocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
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
		if offered := opened.Transports(); !slices.Contains(offered, uverbs.RC) {
			_ = opened.Close() // It holds nothing.
			return nil, &noRCError{name, offered}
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

type noRCError struct {
	device  string
	offered []uverbs.Transport
}

func (e *noRCError) Error() string {
	return fmt.Sprintf("rsockets need the RC transport, and %s offers only %v", e.device, e.offered)
}

func (*noRCError) Unwrap() error { return errors.ErrUnsupported }

// listDevices lists the devices, unless the first shows that there is RC, which is much quicker to
// find out. Tests replace it.
var listDevices = func() ([]uverbs.DeviceInfo, error) {
	if first, err := uverbs.Open(""); err == nil {
		defer first.Close()
		if slices.Contains(first.Transports(), uverbs.RC) {
			return nil, nil
		}
	}
	return uverbs.Devices()
}

// checkSomeRC fails if there are devices and none has RC. The connection manager passes over such
// a device, so it would report only that it has no route, or would listen in vain.
func checkSomeRC() error {
	infos, _ := listDevices() // Whatever stops this is the connection manager's to report.
	var lacking []error
	for _, info := range infos {
		if info.Type != uverbs.NodeUnspecified {
			return nil
		}
		d, err := holdDevice(info.Name)
		if err == nil {
			return d.release()
		}
		if _, ok := errors.AsType[*noRCError](err); !ok {
			return nil
		}
		lacking = append(lacking, err)
	}
	return errors.Join(lacking...)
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
