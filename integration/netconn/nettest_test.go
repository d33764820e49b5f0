package netconn

import (
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

func TestConn(t *testing.T) {
	rdmatest.Slow(t)
	nettest.TestConn(t, pipes(t, rdmatest.NeedRC(t).Addr.String(), rsocket.Config{}))
}

func TestConnOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	nettest.TestConn(t, pipes(t, rdmatest.NeedSIW(t).Addr.String(), rsocket.Config{}))
}

func TestConnUnderRace(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRace(t)
	nettest.TestConn(t, pipes(t, rdmatest.NeedRC(t).Addr.String(), rsocket.Config{}))
}

func pipes(t *testing.T, host string, config rsocket.Config) nettest.MakePipe {
	ln, err := (&rsocket.ListenConfig{Config: config}).Listen(host + ":0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ln.Close() })
	return func() (client, server net.Conn, stop func(), err error) {
		if client, err = (&rsocket.Dialer{Config: config}).DialConn(t.Context(), ln.Addr().String()); err != nil {
			return nil, nil, nil, err
		}
		if server, err = ln.Accept(); err != nil {
			return nil, nil, nil, errors.Join(err, client.Close())
		}
		return client, server, func() { _, _ = client.Close(), server.Close() }, nil
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// TestCloseRacesWithEverything covers what nettest does not know of: the copies, CloseWrite and the timers.
func TestCloseRacesWithEverything(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRace(t)
	random := rand.New(rand.NewPCG(1, 2))
	pipe := pipes(t, rdmatest.NeedRC(t).Addr.String(), rsocket.Config{SendBuffer: 4096, RecvBuffer: 4096, SendDepth: 4, RecvDepth: 4, KeepAlive: 10 * time.Millisecond})
	// busy repeats a call until the connection has ended.
	busy := func(call func() error) {
		for {
			err := call()
			for _, end := range []error{io.EOF, net.ErrClosed, syscall.EPIPE, syscall.ECONNRESET} {
				if errors.Is(err, end) {
					return
				}
			}
			if errors.Is(err, os.ErrDeadlineExceeded) {
				time.Sleep(time.Millisecond)
			} else if err != nil {
				t.Error(err)
				return
			}
		}
	}
	for range 8 {
		client, server, stop, err := pipe()
		if err != nil {
			t.Fatal(err)
		}
		var wg sync.WaitGroup
		for _, end := range []net.Conn{client, server} {
			c, in, out := end.(*rsocket.Conn), make([]byte, 100), make([]byte, 3000)
			for _, call := range []func() error{
				func() error { _, err := c.Read(in); return err },
				func() error { _, err := c.Write(out); return err },
				func() error { _, err := c.ReadFrom(zeros{}); return err },
				func() error { _, err := c.WriteTo(io.Discard); return cmp.Or(err, io.EOF) },
				func() error {
					time.Sleep(20 * time.Millisecond)
					return c.SetDeadline(time.Now().Add(15 * time.Millisecond))
				},
			} {
				wg.Go(func() { busy(call) })
			}
			for _, ending := range []func() error{c.CloseWrite, c.Close, c.Close} {
				delay := time.Duration(random.Int64N(int64(300 * time.Millisecond)))
				wg.Go(func() {
					time.Sleep(delay)
					busy(func() error { return cmp.Or(ending(), io.EOF) })
				})
			}
		}
		wg.Wait()
		stop()
	}
}
