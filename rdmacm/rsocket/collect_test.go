//go:build linux

package rsocket_test

import (
	"io"
	"net/netip"
	"runtime"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

func TestWhatIsDroppedIsClosed(t *testing.T) {
	on := rdmatest.NeedRC(t)
	noLeaks(t)
	before := rdmatest.Held(t)["cm_id on "+on.Device]
	var server *rsocket.Conn
	var read func() error
	func() {
		ln, err := rsocket.Listen(netip.AddrPortFrom(on.Addr, 0).String())
		check(t, err)
		client, err := rsocket.Dial(timely(t), ln.Addr().String())
		check(t, err)
		server = keep(t)(ln.AcceptConn())
		check(t, errorOf(rsocket.Dial(timely(t), ln.Addr().String()))) // It is never accepted.
		check(t, errorOf(io.WriteString(client, "last words")))
		read = background(func() error { return errorOf(client.Read(make([]byte, 1))) })
	}()

	collectUntil := func(ids int) {
		eventually(t, "the rest are freed", func() bool {
			runtime.GC()
			return rdmatest.Held(t)["cm_id on "+on.Device] == before+ids
		})
	}

	// The call that waits is all that holds the client.
	parkedIn(t, "Read")
	collectUntil(2)
	check(t, errorOf(server.Write([]byte{1})))
	check(t, read())

	collectUntil(1)
	heard, err := io.ReadAll(server)
	if check(t, err); string(heard) != "last words" {
		t.Errorf("the server read %q", heard)
	}
}
