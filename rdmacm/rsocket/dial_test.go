//go:build linux

package rsocket_test

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

func TestDialTriesEachAddress(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	noLeaks(t)
	v4, v6 := local.Addr.String(), local.Addr6.String()
	replace(t, rsocket.LookupHost, func(_ context.Context, host string) ([]string, error) {
		return map[string][]string{"both.test": {v6, v4}, "reversed.test": {v4, v6}}[host], nil
	})
	ln := listen(t, local, rsocket.ListenConfig{Config: tiny})
	port := portOf(ln)
	dialer := rsocket.Dialer{Config: tiny}
	dialer.HandshakeTimeout = hangTimeout
	dial := func(network, host string) (net.Conn, error) {
		return dialer.DialContext(testContext(t), network, net.JoinHostPort(host, port))
	}
	reaches := func(network, host string, ln *rsocket.Listener) {
		t.Helper()
		client, err := dial(network, host)
		Check(t, err)
		defer client.Close()
		if got := client.RemoteAddr().String(); got != ln.Addr().String() {
			t.Fatalf("%s to %s reached %s, want %s", network, host, got, ln.Addr())
		}
		say(t, client, keep(t)(ln.AcceptConn()), "hello")
	}
	reaches("tcp", "both.test", ln)
	wantError(t, ErrOf(dial("tcp6", "both.test")), syscall.ECONNREFUSED, v6)

	ln6, err := (&rsocket.ListenConfig{Config: tiny}).Listen(net.JoinHostPort(v6, port))
	Check(t, err)
	defer ln6.Close()
	reaches("rdma", "both.test", ln6)
	reaches("tcp4", "both.test", ln)
	reaches("tcp6", "reversed.test", ln6)
	Check(t, ln6.Close())

	// An address that never answers has half of the time, which is cut short here.
	silent, err := rdmacm.Listen(net.JoinHostPort(v6, port), nil)
	Check(t, err)
	defer silent.Close()
	replace(t, rsocket.AttemptContext, func(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
		if *rsocket.AttemptContext = context.WithTimeout; limit > hangTimeout/2 {
			t.Errorf("the first of two addresses has %v of %v", limit, hangTimeout)
		}
		return context.WithTimeout(ctx, 200*time.Millisecond)
	})
	reaches("tcp", "both.test", ln)

	Check(t, errors.Join(ln.Close(), silent.Close()))
	wantError(t, ErrOf(dial("tcp", "both.test")), syscall.ECONNREFUSED, v4, v6)
}

func TestDialKeepsToItsFamily(t *testing.T) {
	for address, network := range map[string]string{"[::1]:1": "tcp4", "127.0.0.1:1": "tcp6", "[::ffff:127.0.0.1]:1": "tcp6"} {
		c, err := new(rsocket.Dialer).DialContext(t.Context(), network, address)
		if _, ok := errors.AsType[*net.AddrError](err); !ok || c != nil {
			t.Errorf("%s to %s gave %v and %v, want a *net.AddrError", network, address, c, err)
		}
	}
}
