package uverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// removalCheck tells whether a device is being removed, and is asked at each tick. If the driver has no
// disassociate_ucontext, ib_uverbs_remove_one sends no event, and waits until every user has closed the
// device. The check holds its fd from the start, so that it keeps working after a chroot or a change of user.
type removalCheck struct {
	removed func() bool
	close   func() error
}

var neverRemoved = removalCheck{func() bool { return false }, func() error { return nil }}

func newRemovalCheck(info *DeviceInfo) (removalCheck, error) {
	file, err := os.Open(path.Join(sysClass().Path, "infiniband_verbs", path.Base(info.DevicePath), "dev"))
	if err == nil || info.index == nil {
		var buf [16]byte
		return removalCheck{func() bool { _, err := file.ReadAt(buf[:], 0); return errors.Is(err, syscall.ENODEV) }, file.Close}, err
	}
	conn, err := nldev.Dial()
	if err != nil {
		return removalCheck{}, err
	}
	return removalCheck{func() bool { _, err := conn.Node(*info.index); return errors.Is(err, nldev.ErrNoNode) }, conn.Close}, nil
}

// watch reads the device's events until it is closed, and ends it if it fails or is removed.
func (d *Device) watch(gone removalCheck) {
	_ = d.end(d.readEvents(gone)) // Destroying objects on a removed device may well fail.
	_ = gone.close()
}

// readEvents returns why the device must end.
func (d *Device) readEvents(gone removalCheck) error {
	var (
		raw     abi.AsyncEventDesc
		got     bool
		readErr error
	)
	read := func(fd uintptr) bool {
		got, readErr = sys.ReadEvent(fd, abi.Bytes(&raw))
		return got || readErr != nil
	}
	monitor, _ := d.provider.(provider.Monitor)
	for {
		if !got { // This is the start, or a tick.
			if gone.removed() {
				return ErrRemoved
			}
			if monitor != nil {
				monitor.Tick()
			}
			d.checkWatches()
		}
		got = false
		if err := cmp.Or(d.async.Wait(context.Background(), read), readErr); err != nil {
			// Either Close has ended the device already, or the kernel has taken it away.
			return fmt.Errorf("%w (%w)", ErrRemoved, err)
		}
		if !got {
			continue
		}
		if monitor != nil {
			monitor.Event(raw)
		}
		// The kernel sends EventDeviceFatal after a fatal error (mlx5_ib_handle_sys_error_event) and on removal
		// (uverbs_async_event_destroy_uobj). Either way nothing more will complete, or be flushed.
		if d.handleEvent(raw); EventType(raw.EventType) == EventDeviceFatal {
			if gone.removed() {
				return ErrRemoved
			}
			return sys.ErrFatal
		}
	}
}
