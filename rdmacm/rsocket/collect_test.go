//go:build linux

package rsocket_test

import (
	"io"
	"net/netip"
	"runtime"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

func TestWhatIsDroppedIsClosed(t *testing.T) {
	on := rdmatest.NeedRC(t)
	noLeaks(t)
	var server *rsocket.Conn
	var read func() error
	var address string
	func() {
		ln, err := rsocket.Listen(netip.AddrPortFrom(on.Addr, 0).String())
		Check(t, err)
		defer runtime.KeepAlive(ln)
		address = ln.Addr().String()
		client, err := rsocket.Dial(testContext(t), address)
		Check(t, err)
		server = keep(t)(ln.AcceptConn())
		Check(t, ErrOf(rsocket.Dial(testContext(t), address))) // It is never accepted.
		Check(t, ErrOf(io.WriteString(client, "last words")))
		read = background(func() error { return ErrOf(client.Read(make([]byte, 1))) })
	}()

	// The call that waits is all that holds the client.
	parkedIn(t, "Read")
	eventually(t, "the listener's port is free", func() bool {
		runtime.GC()
		again, err := rsocket.Listen(address)
		return err == nil && again.Close() == nil
	})
	Check(t, ErrOf(server.Write([]byte{1})))
	Check(t, read())

	heard := make(chan string, 1)
	ended := background(func() error {
		all, err := io.ReadAll(server)
		heard <- string(all)
		return err
	})
	eventually(t, "the client's stream ends", func() bool { runtime.GC(); return len(heard) > 0 })
	if Check(t, ended()); <-heard != "last words" {
		t.Error("the server did not read what the client wrote")
	}
	Check(t, server.Close())
	eventually(t, "the rest are freed", func() bool { runtime.GC(); return rdmaFiles(t) == 0 })
}
