package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// A fakeDevice is removed when its channel is closed.
type fakeDevice struct {
	events chan uverbs.Event
	closed atomic.Bool
}

func (d *fakeDevice) NextEvent(ctx context.Context) (uverbs.Event, error) {
	select {
	case e, ok := <-d.events:
		if !ok {
			return e, uverbs.ErrRemoved
		}
		return e, nil
	case <-ctx.Done():
		return uverbs.Event{}, ctx.Err()
	}
}

func (d *fakeDevice) Close() error {
	d.closed.Store(true)
	return nil
}

func (r *rig) openDevice(string) (eventSource, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.opens++; r.device == nil {
		return nil, errors.ErrUnsupported
	}
	return r.device, nil
}

func (r *rig) newDevice() *fakeDevice {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.device = &fakeDevice{events: make(chan uverbs.Event)}
	return r.device
}

// Open makes the rig its own sysfs.
func (r *rig) Open(name string) (fs.File, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sysfs.Open(name)
}

// setFile sets a file of port 1, or with "" removes it.
func (r *rig) setFile(name, text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	name = "fakeib0/ports/1/" + name
	if r.sysfs[name] = (&fstest.MapFile{Data: []byte(text)}); text == "" {
		delete(r.sysfs, name)
	}
}

// expectFlush checks the numbers of the ports whose caches an action empties.
func (r *rig) expectFlush(what string, action func(), want ...int) {
	r.t.Helper()
	caches := func(visit func(number int, c *cache)) {
		synctest.Wait()
		r.resolver.mu.Lock()
		defer r.resolver.mu.Unlock()
		for id, p := range r.resolver.ports {
			visit(id.number, p.cache)
		}
	}
	caches(func(_ int, c *cache) {
		if _, err := c.get(r.t.Context(), query{}); !errors.Is(err, errNoAdministrator) {
			r.t.Fatal(err)
		}
	})
	action()
	var got []int
	caches(func(number int, c *cache) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.entries) == 0 {
			got = append(got, number)
		}
	})
	if slices.Sort(got); !slices.Equal(got, want) {
		r.t.Errorf("%s emptied the caches of ports %v, want %v", what, got, want)
	}
}

func twoPorts() []mad.Local {
	second := samplePort
	second.Port, second.LID, second.GID = 2, 3, node3
	return []mad.Local{samplePort, second}
}

func TestEventsEmptyTheCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startRig(t)
		d := r.newDevice()
		r.setPorts(nil, twoPorts()...)
		r.expectFlush("a quiet minute", func() { time.Sleep(time.Minute) })
		r.expectFlush("a manager's restart", func() { d.events <- uverbs.Event{Type: uverbs.EventReregister, Port: 2} }, 2)
		r.expectFlush("lost events", func() { d.events <- uverbs.Event{Type: uverbs.EventPKeyChange, Port: 1, Lost: 1} }, 1, 2)

		next := r.newDevice()
		r.expectFlush("a replaced device", func() { close(d.events) }, 1, 2)
		r.expectFlush("its event", func() { next.events <- uverbs.Event{Type: uverbs.EventPortActive, Port: 1} }, 1)
		if r.stop(); !d.closed.Load() || !next.closed.Load() {
			t.Error("a device was left open")
		}
	})
}

func TestTracesEmptyTheCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pkeys = 128
		r, files := startRig(t), slices.Clone(watchedFiles)
		for i := range pkeys {
			files = append(files, fmt.Sprintf("pkeys/%d", i))
		}
		set := func(text string, wait time.Duration, names ...string) func() {
			return func() {
				for _, name := range names {
					r.setFile(name, text)
				}
				time.Sleep(wait)
			}
		}
		set("0", 0, files...)()
		r.setPorts(nil, twoPorts()...)
		r.expectLog("cannot get the device's events")
		r.expectFlush("a quiet minute", set("0", time.Minute))
		for _, name := range watchedFiles {
			r.expectFlush(name+" failing", set("", pollInterval, name))
			r.expectFlush(name+" recovering", set("0", pollInterval, name))
			r.expectFlush(name, set("1", pollInterval, name), 1)
		}
		for _, name := range files[len(watchedFiles):] {
			r.expectFlush(name, set("1", pkeys/pkeysPerPoll*pollInterval, name), 1)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.opens != 1 {
			t.Errorf("the device was tried %d times, want 1", r.opens)
		}
	})
}

func TestHangupEmptiesTheCacheDespiteABadFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startRig(t, samplePort)
		write(t, r.files.hosts, "nonsense\n")
		r.expectFlush("SIGHUP", r.hangUp, 1)
	})
}
