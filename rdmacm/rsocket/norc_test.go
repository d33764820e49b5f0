//go:build linux

package rsocket_test

import (
	"errors"
	"testing"

	"github.com/goverbs/goverbs/internal/provider/efa/efatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

func TestDeviceWithNoRC(t *testing.T) {
	adapter := efatest.New(efatest.Full, 1)
	defer adapter.Install("efa0")()
	defer func(real func() ([]uverbs.DeviceInfo, error)) { *rsocket.ListDevices = real }(*rsocket.ListDevices)
	*rsocket.ListDevices = func() ([]uverbs.DeviceInfo, error) {
		return []uverbs.DeviceInfo{{Name: "efa0", Type: uverbs.NodeUnspecified}}, nil
	}
	// With no port there is no route on any machine, and nothing is sent.
	for _, err := range []error{errorOf(rsocket.Listen("127.0.0.1:0")), errorOf(rsocket.Dial(t.Context(), "127.0.0.1"))} {
		wantError(t, err, errors.ErrUnsupported, "need the RC transport", "efa0 offers only [UD SRD]")
	}
	check(t, adapter.Check())
}
