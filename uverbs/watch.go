package uverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// removalInterval is how often an open device is checked for removal. If its driver has no
// disassociate_ucontext, ib_uverbs_remove_one sends no event, and waits until every user has closed it.
const removalInterval = 500 * time.Millisecond

// removalCheck tells whether a device is being removed. It holds its fd from the start, so that it
// keeps working after a chroot or a change of user.
type removalCheck interface {
	removed() bool
	io.Closer
}

func newRemovalCheck(info *DeviceInfo) (removalCheck, error) {
	file, err := os.Open(path.Join(sysClass().Path, "infiniband_verbs", path.Base(info.DevicePath), "dev"))
	switch {
	case err == nil:
		return sysfsCheck{file}, nil
	case info.index == nil:
		return nil, err
	}
	conn, err := nldev.Dial()
	return netlinkCheck{conn, *info.index}, err
}

type neverRemoved struct{}

func (neverRemoved) removed() bool { return false }
func (neverRemoved) Close() error  { return nil }

type sysfsCheck struct{ *os.File }

func (c sysfsCheck) removed() bool {
	var buf [16]byte
	_, err := c.ReadAt(buf[:], 0)
	return errors.Is(err, syscall.ENODEV)
}

type netlinkCheck struct {
	*nldev.Conn
	index uint32
}

func (c netlinkCheck) removed() bool {
	_, err := c.Node(c.index)
	return errors.Is(err, nldev.ErrNoNode)
}

// watch reads the device's events until it is closed, and ends it if it fails or is removed.
func (d *Device) watch(gone removalCheck) {
	defer gone.Close()
	var (
		raw     abi.AsyncEventDesc
		got     bool
		readErr error
		due     time.Time
	)
	monitor, _ := d.provider.(provider.Monitor)
	read := func(fd uintptr) bool {
		got, readErr = sys.ReadEvent(fd, abi.Bytes(&raw))
		return got || readErr != nil
	}
	for {
		if now := time.Now(); !now.Before(due) {
			if gone.removed() {
				_ = d.end(ErrRemoved) // Destroying objects on a removed device may well fail.
				return
			}
			if monitor != nil {
				monitor.Tick()
			}
			d.checkWatches()
			due = now.Add(removalInterval)
		}
		got = false
		d.async.InterruptAt(due)
		if err := cmp.Or(d.async.Wait(context.Background(), read), readErr); err != nil {
			// Either Close has ended the device already, or the kernel has taken it away.
			_ = d.end(fmt.Errorf("%w (%w)", ErrRemoved, err))
			return
		}
		if got {
			if monitor != nil {
				monitor.Event(raw)
			}
			d.handleEvent(raw)
		}
		// The kernel sends this after a fatal error (mlx5_ib_handle_sys_error_event) and on removal
		// (uverbs_async_event_destroy_uobj). Either way nothing more will complete, or be flushed.
		if got && EventType(raw.EventType) == EventDeviceFatal {
			cause := errFatal
			if gone.removed() {
				cause = ErrRemoved
			}
			_ = d.end(cause)
			return
		}
	}
}

var errFatal = sys.ErrFatal
