//go:build linux

package rsocket_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

const hangTimeout = 5 * time.Minute

var (
	local = rdmatest.Device()
	// tiny is the least of everything, so that a little data meets every limit.
	tiny  = rsocket.Config{SendBuffer: 4096, RecvBuffer: 4096, SendDepth: 4, RecvDepth: 4, Linger: hangTimeout}
	usual = rsocket.Config{Linger: hangTimeout}
)

// wantError is WantError for an error that must also be a *net.OpError.
func wantError(t testing.TB, err, cause error, words ...string) {
	t.Helper()
	WantError(t, err, cause, words...)
	if _, ok := errors.AsType[*net.OpError](err); !ok {
		t.Fatalf("got a %T, want a *net.OpError: %v", err, err)
	}
}

func wantTimeout(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if wantError(t, err, target, words...); !os.IsTimeout(err) {
		t.Errorf("%v is not a timeout", err)
	}
}

// replace changes a variable until the test ends.
func replace[T any](t testing.TB, variable *T, value T) {
	old := *variable
	*variable = value
	t.Cleanup(func() { *variable = old })
}

func endOf(a net.Addr) netip.AddrPort { return a.(*net.TCPAddr).AddrPort() }

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	rdmatest.Eventually(t, hangTimeout, what, done)
}

func stacks() string {
	buf := make([]byte, 256<<10)
	return string(buf[:runtime.Stack(buf, true)])
}

// parkedIn waits until a goroutine is parked in a function of the package.
func parkedIn(t testing.TB, function string) {
	t.Helper()
	eventually(t, "a goroutine parks in "+function, func() bool {
		for stack := range strings.SplitSeq(stacks(), "\n\n") {
			if strings.Contains(stack, ")."+function+"(") && (strings.Contains(stack, "[IO wait") || strings.Contains(stack, "[sync.Cond.Wait")) {
				return true
			}
		}
		return false
	})
}

// rdmaFiles counts the open devices, CQs and files of the connection manager.
func rdmaFiles(t testing.TB) (n int) {
	entries, err := os.ReadDir("/proc/self/fd")
	Check(t, err)
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.Contains(target, "infiniband") {
			n++
		}
	}
	return n
}

// noLeaks makes a test end with no RDMA file open, and so no object in the kernel, and no goroutine of the library.
func noLeaks(t *testing.T) {
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		eventually(t, "every file is closed", func() bool { return rdmaFiles(t) == 0 })
		eventually(t, "the library's goroutines end", func() bool {
			all := stacks()
			return !strings.Contains(all, "/rsocket.") && !strings.Contains(all, "/uverbs.") && !strings.Contains(all, "/ucma.")
		})
	})
}

// background runs f, and returns a function that waits for its error.
func background(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return sync.OnceValue(func() error { return <-result })
}

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	return ctx
}

func listen(t testing.TB, on rdmatest.End, config rsocket.ListenConfig) *rsocket.Listener {
	t.Helper()
	ln, err := config.Listen(netip.AddrPortFrom(on.Addr, 0).String())
	Check(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

// keep closes a new connection at the end of the test, and bounds its calls.
func keep(t testing.TB) func(*rsocket.Conn, error) *rsocket.Conn {
	return func(c *rsocket.Conn, err error) *rsocket.Conn {
		t.Helper()
		Check(t, err)
		t.Cleanup(func() { c.Close() })
		Check(t, c.SetDeadline(time.Now().Add(hangTimeout)))
		return c
	}
}

func connect(t testing.TB, d rsocket.Dialer, ln *rsocket.Listener) (client, server *rsocket.Conn) {
	t.Helper()
	return keep(t)(d.Dial(testContext(t), ln.Addr().String())), keep(t)(ln.AcceptConn())
}

func pair(t testing.TB, on rdmatest.End, config rsocket.Config) (client, server *rsocket.Conn) {
	t.Helper()
	return connect(t, rsocket.Dialer{Config: config}, listen(t, on, rsocket.ListenConfig{Config: config}))
}

func say(t testing.TB, from, to net.Conn, text string) {
	t.Helper()
	Check(t, ErrOf(io.WriteString(from, text)))
	hear(t, to, text)
}

func hear(t testing.TB, c io.Reader, text string) {
	t.Helper()
	got := make([]byte, len(text))
	if Check(t, ErrOf(io.ReadFull(c, got))); string(got) != text {
		t.Fatalf("read %q, want %q", got, text)
	}
}

func wantEOF(t testing.TB, c io.Reader) {
	t.Helper()
	if n, err := c.Read(make([]byte, 1)); n != 0 || err != io.EOF {
		t.Fatalf("read %d bytes and %v, want io.EOF", n, err)
	}
}

// A checked stream repeats a random pattern, whose prime length lines up with no buffer.
// testdata/peer.c makes the same.
const period, longestChunk = 100_003, 1 << 20

var pattern = sync.OnceValue(func() []byte {
	b, state := make([]byte, period), uint32(1)
	for i := range b {
		state = state*1664525 + 1013904223
		b[i] = byte(state >> 24)
	}
	return bytes.Repeat(b, longestChunk/period+2)
})

func patternAt(offset, n int) []byte { return pattern()[offset%period:][:n] }

// produce writes the start of the checked stream.
func produce(w io.Writer, total, chunk int) error {
	for at := 0; at < total; at += chunk {
		if _, err := w.Write(patternAt(at, min(chunk, total-at))); err != nil {
			return fmt.Errorf("at byte %d: %w", at, err)
		}
	}
	return nil
}

// consume reads and checks it.
func consume(r io.Reader, total, chunk int, pause time.Duration) error {
	buf := make([]byte, chunk)
	for at := 0; at < total; {
		time.Sleep(pause)
		n, err := r.Read(buf[:min(chunk, total-at)])
		if err != nil {
			return fmt.Errorf("at byte %d: %w", at, err)
		}
		if !bytes.Equal(buf[:n], patternAt(at, n)) {
			return fmt.Errorf("the %d bytes at %d are wrong", n, at)
		}
		at += n
	}
	return nil
}
