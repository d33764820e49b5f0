package peer

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// IsOwnLoss reports whether an error says that this end has lost its device, its link or its address.
func IsOwnLoss(err error) bool {
	return errors.Is(err, uverbs.ErrRemoved) || errors.Is(err, uverbs.ErrPortDown) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

// Watch runs a step, and cancels it if the device or the address of gid is removed, which an end with
// no send outstanding would not notice. gid may be zero. Watch consumes the device's events.
func Watch(ctx context.Context, dev *uverbs.Device, gid uverbs.GID, step func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	lost := make(chan error, 1)
	go func() {
		lost <- awaitLoss(ctx, dev, gid)
		cancel()
	}()
	err := step(ctx)
	cancel()
	switch loss := <-lost; {
	case loss == nil || err == nil || IsOwnLoss(err):
		return err
	case errors.Is(err, context.Canceled):
		return loss
	default:
		return fmt.Errorf("%w (%w)", loss, err)
	}
}

// awaitLoss returns nil when ctx ends.
func awaitLoss(ctx context.Context, dev *uverbs.Device, gid uverbs.GID) error {
	for {
		event, err := dev.NextEvent(ctx)
		switch {
		case errors.Is(err, uverbs.ErrRemoved):
			return err
		case err != nil:
			return nil //nolint:nilerr // The step is over.
		case event.Type != uverbs.EventGIDChange || gid.Type != uverbs.GIDRoCEv2:
			continue
		}
		if now, err := dev.GID(gid.Port, gid.Index); errors.Is(err, uverbs.ErrNoGID) || err == nil && now.Addr != gid.Addr {
			return dev.Diagnose(gid, addressRemovedError(gid))
		}
	}
}

type addressRemovedError uverbs.GID

func (e addressRemovedError) Error() string {
	return fmt.Sprintf("the local address %s was removed", e.Addr)
}

func (addressRemovedError) Unwrap() error { return syscall.EADDRNOTAVAIL }
