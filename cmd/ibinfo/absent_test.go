package main

import (
	"errors"
	"io"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/netlinkls"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

// wantNoRDMA wants every package's first call to match ErrNoRDMA, but for those that are named.
// It is here because ibinfo's tests take the devices and the modules away.
func wantNoRDMA(t *testing.T, but ...string) {
	t.Helper()
	closed := func(c io.Closer, err error) error {
		if err == nil {
			return c.Close()
		}
		return err
	}
	peer := "192.0.2.1:7" // the guest's own
	dev, _, err := uverbs.OpenFor("", uverbs.GIDQuery{Peer: rdmatest.Device().Addr})
	results := map[string]error{
		"uverbs.OpenFor":   closed(dev, err),
		"uverbs.Open":      closed(uverbs.Open("")),
		"uverbs.Open name": closed(uverbs.Open(rdmatest.Device().Device)),
		"rdmacm.Listen":    closed(rdmacm.Listen(":0", nil)),
		"rdmacm.Resolve":   closed(rdmacm.Resolve(t.Context(), peer, nil)),
		"rsocket.Listen":   closed(rsocket.Listen(":0")),
		"rsocket.Dial":     closed(rsocket.Dial(t.Context(), peer)),
		"mad.Open":         closed(mad.Open("", 0)),
		"netlinkls.Listen": closed(netlinkls.Listen()),
	}
	for _, call := range but {
		if err := results[call]; errors.Is(err, uverbs.ErrNoRDMA) {
			t.Errorf("%s matches ErrNoRDMA: %v", call, err)
		}
		delete(results, call)
	}
	for call, err := range results {
		if !errors.Is(err, uverbs.ErrNoRDMA) {
			t.Errorf("%s gave %v, which does not match ErrNoRDMA", call, err)
		}
	}
}

func TestNoRDMAWithoutDeviceFiles(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	if _, err := uverbs.Open("misspelt0"); !errors.Is(err, uverbs.ErrNoDevice) || errors.Is(err, uverbs.ErrNoRDMA) {
		t.Errorf("a wrong name gave %v", err)
	}
	cmdtest.Change(t, "cp -a /dev/infiniband/rdma_cm /dev; mount -t tmpfs none /dev/infiniband", "umount /dev/infiniband; rm /dev/rdma_cm")
	wantNoRDMA(t, "netlinkls.Listen")
	cmdtest.Shell(t, "cp -a /dev/rdma_cm /dev/infiniband")
	wantNoRDMA(t, "netlinkls.Listen", "rdmacm.Listen", "rdmacm.Resolve")
}
