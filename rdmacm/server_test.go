//go:build linux

package rdmacm_test

import (
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestListenerNamesItsDevice(t *testing.T) {
	start(t)
	for address, want := range map[string]string{at(ipv4, 0): local.Device, at(ipv6, 0): local.Device, ":0": "", "0.0.0.0:0": "", "127.0.0.1:0": ""} {
		if got := listen(t, address, nil).Device(); got != want {
			t.Errorf("%s: got %q, want %q", address, got, want)
		}
	}
}

func TestAFlushedReceiveHasItsReason(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	for range 5 {
		client, server := &end{}, &end{}
		pair(ctx, t, client, server)
		client.post(t, client.qp, 1)
		closed := rdmatest.Background(func() (bool, error) { return true, server.conn.Close() })
		var flushed [1]work.Completion
		_, err := client.cq.Wait(ctx, flushed[:])
		reason := client.conn.Err()
		Check(t, err)
		WantError(t, flushed[0].Err(), work.Flushed)
		WantError(t, reason, rdmacm.ErrDisconnected)
		_, err = closed()
		Check(t, err)
	}
}
