package rsocket

import (
	"errors"

	"github.com/goverbs/goverbs/uverbs"
)

// checkSomeDevice fails if this process can open no device. A listener would otherwise learn that
// only from its first client, when it is too late to fall back to TCP.
func checkSomeDevice() error {
	devices.Lock()
	held := len(devices.byName) > 0
	devices.Unlock()
	if held {
		return nil
	}
	dev, err := uverbs.Open("")
	if errors.Is(err, uverbs.ErrNoRDMA) {
		return err
	}
	return dev.Close() // Any other failure may pass before a client comes.
}
