package ucma

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// ucma_write takes commands only under the very credentials that opened the file. Threads share
// theirs until a call such as setuid, after which each has its own. From then on, one locked thread
// opens a new file, migrates the IDs to it, and runs every command.

var errStale = fmt.Errorf("the process's credentials keep changing: %w", syscall.EACCES)

// maxRenewals is far more than the few calls with which a process drops its privileges.
const maxRenewals = 32

// thread is a goroutine locked to its thread. The nil thread runs a function on the caller's.
type thread chan func()

func startThread() thread {
	t := make(thread)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for f := range t {
			f()
		}
	}()
	return t
}

func (t thread) run(f func() error) error {
	if t == nil {
		return f()
	}
	result := make(chan error, 1)
	t <- func() { result <- f() }
	return <-result
}

func (t thread) stop() {
	if t != nil {
		close(t)
	}
}

// renew replaces a file that has refused a command, unless that has been done.
func (c *channel) renew(stale *file) {
	c.gate.Lock()
	defer c.gate.Unlock()
	if c.file != stale || c.ended != nil {
		return
	}
	if c.thread == nil {
		c.thread = startThread()
	}
	var old []*file
	err := errStale
	for errors.Is(err, errStale) && len(old) < maxRenewals {
		var f *file
		if f, err = openFile(c.thread); err == nil {
			old, c.file = append(old, c.file), f
			err = c.migrate(old)
		}
	}
	for _, f := range old {
		_ = f.Close() // The kernel's release cannot fail.
	}
	if err != nil {
		c.end(fmt.Errorf("the process's credentials changed, and its connections could not be carried over: %w", err))
		return
	}
	go c.read(c.file)
}

// migrate moves all IDs and events from the old files to the current one.
func (c *channel) migrate(old []*file) error {
	table.Lock()
	ids := slices.Collect(maps.Values(c.ids))
	table.Unlock()
	for _, id := range ids {
		if !id.exists {
			continue
		}
		switch err := c.file.migrateID(id.number, old); {
		case errors.Is(err, syscall.ENXIO):
			// An ID whose device has gone cannot move. It ends with its file, and so does its event.
			id.exists = false
			id.push(Event{Type: abi.RDMA_CM_EVENT_DEVICE_REMOVAL})
		case err != nil:
			return err
		}
	}
	// A listener's unread requests have moved with it, but their IDs have not (ucma_migrate_id).
	for {
		var raw abi.UCMEventResp
		err := c.file.nextEvent(&raw)
		if errors.Is(err, syscall.EAGAIN) {
			return nil
		}
		if err != nil {
			return err
		}
		if raw.Event == abi.RDMA_CM_EVENT_CONNECT_REQUEST {
			if err = c.file.migrateID(raw.ID, old); errors.Is(err, syscall.ENXIO) {
				continue
			}
		}
		// Even if the ID has not moved, it is recorded, so that the next attempt finds it.
		if overflow := c.deliver(&raw); overflow != nil {
			go overflow.rejectOverflow()
		}
		if err != nil {
			return err
		}
	}
}

// migrateID moves an ID from whichever old file has it. If none has, it is here already.
func (f *file) migrateID(number uint32, old []*file) error {
	for _, from := range old {
		cmd := abi.UCMMigrateID{ID: number, FD: uint32(from.fd)}
		err := f.send(abi.RDMA_USER_CM_CMD_MIGRATE_ID, 0, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(new(abi.UCMMigrateResp)))
		if !errors.Is(err, syscall.EINVAL) {
			return err
		}
	}
	return nil
}
