package reach

import (
	"context"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
)

// Watch runs a step, and ends it if the device goes, or the address of gid, which may be zero. An
// end that is waiting for its peer has no request that would fail. Watch takes the device's events.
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
			return Blame(dev, gid, addressRemoved(gid))
		}
	}
}
