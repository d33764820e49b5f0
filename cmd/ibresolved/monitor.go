package main

import (
	"context"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// A change is a reason to forget what was learned through a port, even if its
// state and its addresses are unchanged.
type change struct {
	port  portID // with the number 0, every port of the device
	cause string
}

func (id portID) concernedBy(c change) bool {
	return c.port.device == id.device && (c.port.number == 0 || c.port.number == id.number)
}

// An eventSource is an open device.
type eventSource interface {
	NextEvent(context.Context) (uverbs.Event, error)
	Close() error
}

func openDevice(name string) (eventSource, error) {
	d, err := uverbs.Open(name)
	if err != nil {
		return nil, err
	}
	return d, nil
}

// A monitor finds changes. The kernel sends a port's events only to those who
// open its device, which needs a provider for the driver. Where that fails, the
// monitor compares snapshots of the port's files in sysfs.
type monitor struct {
	events chan change

	open  func(device string) (eventSource, error)
	sysfs fs.FS // of the devices
	log   *slog.Logger

	ctx     context.Context
	cancel  context.CancelFunc
	readers sync.WaitGroup

	ports []mad.Local
	// ended has a channel for each device that was tried. It is nil if that
	// failed, and is closed when the device's events end.
	ended     map[string]chan struct{}
	snapshots map[portID]*snapshot
}

func newMonitor(open func(string) (eventSource, error), sysfs fs.FS, log *slog.Logger) *monitor {
	m := &monitor{events: make(chan change), open: open, sysfs: sysfs, log: log, ended: map[string]chan struct{}{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

func (m *monitor) close() {
	m.cancel()
	m.readers.Wait()
}

// check subscribes to the events of the ports' devices, and returns what has
// changed since the last call on ports that have none.
func (m *monitor) check(ports []mad.Local) (changes []change) {
	// Opening a device is costly, so a failure is not retried until some port changes.
	retry := !slices.Equal(ports, m.ports)
	maps.DeleteFunc(m.ended, func(_ string, ended chan struct{}) bool {
		select {
		case <-ended:
			return true
		default:
			return ended == nil && retry
		}
	})
	old := m.snapshots
	m.ports, m.snapshots = ports, map[portID]*snapshot{}
	for _, p := range ports {
		if _, tried := m.ended[p.Device]; !tried {
			m.ended[p.Device] = m.subscribe(p.Device)
		}
		if m.ended[p.Device] != nil {
			continue
		}
		id := portID{p.Device, p.Port}
		t := old[id]
		if t == nil {
			t = newSnapshot(m.sysfs, id)
		} else if file := t.changed(); file != "" {
			changes = append(changes, change{id, file})
		}
		m.snapshots[id] = t
	}
	return changes
}

func (m *monitor) subscribe(device string) (ended chan struct{}) {
	source, err := m.open(device)
	if err != nil {
		m.log.Warn("cannot get the device's events, so a subnet manager that restarts at the same LID will not empty the cache", "device", device, "error", err)
		return nil
	}
	ended = make(chan struct{})
	m.readers.Go(func() {
		err := m.forward(device, source)
		if closeErr := source.Close(); closeErr != nil {
			m.log.Warn("could not close the device", "device", device, "error", closeErr)
		}
		close(ended)
		m.send(change{portID{device, 0}, err.Error()})
	})
	return ended
}

// forward passes on every event. With nothing created on the device, each is
// about a port or the whole device.
func (m *monitor) forward(device string, source eventSource) error {
	for {
		e, err := source.NextEvent(m.ctx)
		if err != nil {
			return err
		}
		if e.Lost > 0 {
			e.Port = 0
		}
		m.send(change{portID{device, e.Port}, e.Type.String()})
	}
}

func (m *monitor) send(c change) {
	select {
	case m.events <- c:
	case <-m.ctx.Done():
	}
}
