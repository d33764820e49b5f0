package sa_test

import (
	"context"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

// TestOpenOnInfiniBand queries by LID through a real umad device. The fake
// port loops its sends back, as if from its own LID, so it is its own manager.
func TestOpenOnInfiniBand(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	rdmatest.LoadModule(t, "fakeib", "loopback=1")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	check(os.WriteFile("/sys/module/fakeib/parameters/sm_lid", []byte("2"), 0))
	c, err := sa.Open("", 0, &mad.ClientConfig{Timeout: 10 * time.Second})
	check(err)
	defer c.Close()
	local, err := c.Local()
	check(err)
	if want := (mad.Local{Device: "fakeib0", Port: 1, Active: true, LID: 2, SMLID: 2, GID: netip.MustParseAddr("fe80::1")}); local != want {
		t.Fatalf("opened %#v, want %#v", local, want)
	}

	port, err := mad.Open(local.Device, local.Port)
	check(err)
	defer port.Close()
	check(port.Listen(mad.ListenConfig{Class: mad.ClassSA, ClassVersion: sa.ClassVersion}))
	server := mad.Server{Handler: func(_ context.Context, from mad.Addr, req *mad.Message) (*mad.Message, error) {
		path, err := mad.PathRecord{SLID: from.LID, DLID: 77}.MarshalBinary()
		return req.Reply(append(req.Data[:sa.HeaderSize], path...)), err
	}}
	go func() { _ = server.Serve(t.Context(), port) }()
	if path, err := c.Path(t.Context(), mad.PathRecord{}, 0); err != nil || path != (mad.PathRecord{SLID: 2, DLID: 77}) {
		t.Errorf("got %+v, %v", path, err)
	}
}
