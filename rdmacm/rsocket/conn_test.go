//go:build linux

package rsocket_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

func TestStreams(t *testing.T) { behaves(t, rdmatest.NeedRC(t)) }

func TestBetweenTwoDevices(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5, rdmatest.MLX5RoCE)
	noLeaks(t)
	client, server := connect(t, rsocket.Dialer{Config: usual, Source: rdmacm.Addr{IP: a.Addr}}, listen(t, b, rsocket.ListenConfig{Config: usual}))
	const total = 500_000
	echoed := background(func() error { return errors.Join(ErrOf(io.Copy(server, server)), server.Close()) })
	wrote := background(func() error { return errors.Join(produce(client, total, 30_000), client.CloseWrite()) })
	Check(t, errors.Join(consume(client, total, 7000, 0), wrote(), echoed()))
	wantEOF(t, client)
}

// A completion that comes after its doorbell leaves room for a call to overtake it.
func TestLateCompletions(t *testing.T) {
	rdmatest.Slow(t)
	on := rdmatest.NeedDevice(t, rdmatest.MLX5)
	rdmatest.Control(t, on).Delay(500 * time.Microsecond)
	for name, test := range map[string]func(*testing.T, rdmatest.End){
		"ends": testEnds, "back-pressure": testBackPressure, "close delivers": testCloseDelivers, "close wakes": testCloseWakes,
	} {
		t.Run(name, func(t *testing.T) {
			noLeaks(t)
			test(t, on)
		})
	}
}

// behaves runs the tests that hold on every kind of device.
func behaves(t *testing.T, on rdmatest.End) {
	for _, test := range []struct {
		name string
		run  func(*testing.T, rdmatest.End)
	}{
		{"ends", testEnds}, {"both ways at once", testBothWays}, {"back-pressure", testBackPressure},
		{"credits with no reader", testCreditsWithNoReader}, {"close delivers", testCloseDelivers},
		{"close wakes", testCloseWakes}, {"writes do not mingle", testWritesDoNotMingle}, {"copy", testCopy},
		{"blocked copy", testBlockedCopy}, {"keep-alives", testKeepAlivesPass},
		{"listener", testListener}, {"bad handshakes", testBadHandshakes}, {"violations", testViolations},
		{"failed accept", testFailedAccept},
	} {
		t.Run(test.name, func(t *testing.T) {
			noLeaks(t)
			test.run(t, on)
		})
	}
}

func testEnds(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, usual)
	if endOf(client.LocalAddr()) != endOf(server.RemoteAddr()) || endOf(client.RemoteAddr()) != endOf(server.LocalAddr()) {
		t.Errorf("%v to %v was accepted as %v to %v", client.LocalAddr(), client.RemoteAddr(), server.RemoteAddr(), server.LocalAddr())
	}
	say(t, server, client, "the server speaks first")
	Check(t, errors.Join(ErrOf(client.Read(nil)), ErrOf(client.Write(nil))))
	Check(t, ErrOf(io.WriteString(client, "question")))
	Check(t, errors.Join(client.CloseWrite(), client.CloseWrite()))
	wantError(t, ErrOf(client.Write([]byte{1})), syscall.EPIPE, "write rdma "+client.LocalAddr().String())
	hear(t, server, "question")
	wantEOF(t, server)
	wantEOF(t, server)
	say(t, server, client, "answer")
	Check(t, server.Close())
	wantEOF(t, client)
	Check(t, client.Close())
	for _, err := range []error{
		ErrOf(client.Read(make([]byte, 1))), ErrOf(client.Write([]byte{1})), client.Close(), client.CloseWrite(),
		client.SetDeadline(time.Time{}), ErrOf(client.WriteTo(io.Discard)), ErrOf(client.ReadFrom(bytes.NewReader(nil))),
	} {
		wantError(t, err, net.ErrClosed)
	}
}

func testBothWays(t *testing.T, on rdmatest.End) {
	spinning := usual
	spinning.Spin = 20 * time.Microsecond
	ln := listen(t, on, rsocket.ListenConfig{Config: tiny})
	for _, config := range []rsocket.Config{tiny, spinning} {
		client, server := connect(t, rsocket.Dialer{Config: config}, ln)
		for _, chunk := range []int{1, 65, 1000, 30_000} {
			total := min(60*chunk, 90_000)
			var waits []func() error
			for _, c := range []net.Conn{client, server} {
				waits = append(waits, background(func() error { return produce(c, total, chunk) }),
					background(func() error { return consume(c, total, 777, 0) }))
			}
			for _, wait := range waits {
				Check(t, wait())
			}
		}
	}
}

func testBackPressure(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, usual)
	const buffer = 128 << 10
	Check(t, produce(client, buffer, buffer))
	Check(t, client.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	n, err := client.Write([]byte{0})
	if wantTimeout(t, err, os.ErrDeadlineExceeded); n != 0 {
		t.Error("a byte went beyond the peer's buffer")
	}
	Check(t, client.SetWriteDeadline(time.Time{}))
	wrote := background(func() error { return produce(client, buffer, buffer) })
	Check(t, errors.Join(consume(server, buffer, 5000, 0), consume(server, buffer, 5000, 0), wrote()))

	// A writer that waits for room is told when the peer closes instead.
	wrote = background(func() error { return produce(client, 2*buffer, buffer) })
	parkedIn(t, "awaitRoom")
	Check(t, server.Close())
	wantError(t, wrote(), syscall.EPIPE)
}

// As on TCP, small writes go on until the buffer is full, though the peer is in no call.
func testCreditsWithNoReader(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, tiny)
	Check(t, produce(client, 100, 1))
	Check(t, consume(server, 100, 100, 0))
	say(t, client, server, "and the reader takes over")
}

func testCloseDelivers(t *testing.T, on rdmatest.End) {
	ln := listen(t, on, rsocket.ListenConfig{Config: usual})
	for _, total := range []int{0, 1, 128 << 10} {
		for _, passive := range []bool{false, true} {
			from, to := connect(t, rsocket.Dialer{Config: usual}, ln)
			if passive {
				from, to = to, from
			}
			Check(t, ErrOf(io.WriteString(to, "never read")))
			Check(t, errors.Join(produce(from, total, 50_000), from.Close()))
			Check(t, consume(to, total, 4096, 0))
			wantEOF(t, to)
			wantError(t, ErrOf(to.Write([]byte{1})), syscall.EPIPE)
			Check(t, to.Close())
		}
	}
}

func testCloseWakes(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, tiny)
	var waits []func() error
	for range 2 {
		waits = append(waits, background(func() error { return ErrOf(client.Read(make([]byte, 1))) }),
			background(func() error { return produce(client, 8192, 8192) }))
	}
	parkedIn(t, "awaitData")
	parkedIn(t, "awaitRoom")
	Check(t, client.CloseWrite())
	wantError(t, waits[1](), syscall.EPIPE)
	wantError(t, waits[3](), syscall.EPIPE)
	Check(t, client.Close())
	wantError(t, waits[0](), net.ErrClosed)
	wantError(t, waits[2](), net.ErrClosed)
	Check(t, ErrOf(io.Copy(io.Discard, server)))
}

func testWritesDoNotMingle(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, tiny)
	const writers, each, size = 4, 3, 5000
	var wg sync.WaitGroup
	defer wg.Wait()
	for i := range writers * each {
		wg.Go(func() {
			if _, err := client.Write(bytes.Repeat([]byte{byte(i % writers)}, size)); err != nil {
				t.Error(err)
			}
		})
	}
	for range writers * each {
		got := make([]byte, size)
		if Check(t, ErrOf(io.ReadFull(server, got))); bytes.Count(got, got[:1]) != size {
			t.Error("two writes mingled")
		}
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func testCopy(t *testing.T, on rdmatest.End) {
	for total, config := range map[int]rsocket.Config{30_001: tiny, 500_001: usual} {
		client, server := pair(t, on, config)
		echoed := background(func() error { return errors.Join(ErrOf(io.Copy(server, server)), server.CloseWrite()) })
		var sent int64
		wrote := background(func() (err error) {
			sent, err = client.ReadFrom(iotest.HalfReader(bytes.NewReader(patternAt(0, total))))
			return errors.Join(err, client.CloseWrite())
		})
		var got bytes.Buffer
		received, err := client.WriteTo(&got)
		Check(t, errors.Join(err, wrote(), echoed()))
		if int(sent) != total || received != sent || !bytes.Equal(got.Bytes(), patternAt(0, total)) {
			t.Errorf("of %d bytes, %d were sent and %d came back, or they differ", total, sent, received)
		}
	}

	client, server := pair(t, on, tiny)
	failure := errors.New("the other stream failed")
	n, err := client.ReadFrom(readerFunc(func(p []byte) (int, error) { return copy(p, "abcdef"), failure }))
	if n != 6 || !errors.Is(err, failure) {
		t.Errorf("a failing reader gave %d and %v", n, err)
	}
	if n, err = server.WriteTo(writerFunc(func([]byte) (int, error) { return 2, failure })); n != 2 || !errors.Is(err, failure) {
		t.Errorf("a failing writer gave %d and %v", n, err)
	}
	if n, err = server.WriteTo(writerFunc(func([]byte) (int, error) { return 1, nil })); n != 1 || !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a short writer gave %d and %v", n, err)
	}
	tooMany := func(p []byte) (int, error) { return len(p) + 1, nil }
	if ErrOf(server.WriteTo(writerFunc(tooMany))) == nil || ErrOf(client.ReadFrom(readerFunc(tooMany))) == nil {
		t.Error("an impossible count was believed")
	}
	hear(t, server, "def")
	say(t, client, server, "nothing else was sent")
}

// Copies whose readers block hold up neither writes nor Close.
func testBlockedCopy(t *testing.T, on rdmatest.End) {
	client, server := pair(t, on, tiny)
	const copies = 5
	entered, release := make(chan struct{}), make(chan struct{})
	var waits []func() error
	for range copies {
		waits = append(waits, background(func() error {
			return ErrOf(client.ReadFrom(readerFunc(func(p []byte) (int, error) {
				clear(p)
				entered <- struct{}{}
				<-release
				return len(p), nil
			})))
		}))
		<-entered
	}
	wrote := background(func() error { return produce(client, 30_000, 700) })
	Check(t, errors.Join(consume(server, 30_000, 4096, 0), wrote(), client.Close()))
	close(release)
	for _, wait := range waits {
		wantError(t, wait(), net.ErrClosed)
	}
	wantEOF(t, server)
}

func TestNoAllocation(t *testing.T) {
	rdmatest.NeedNoCover(t)
	testNoAllocation(t, rdmatest.NeedRC(t))
}

func TestNoAllocationOnIWARP(t *testing.T) {
	rdmatest.NeedNoCover(t)
	testNoAllocation(t, rdmatest.NeedSIW(t))
}

// testNoAllocation counts every allocation in the process, over enough round trips to renew
// credits and buffers, with both sides parking and a deadline moved each time.
func testNoAllocation(t *testing.T, on rdmatest.End) {
	noLeaks(t)
	ln := listen(t, on, rsocket.ListenConfig{Config: usual})
	client, server := connect(t, rsocket.Dialer{Config: usual}, ln)
	Check(t, ln.Close()) // It allocates when it looks at its port.
	const longest = 20_000
	echoed := background(func() error {
		return ErrOf(io.CopyBuffer(struct{ io.Writer }{server}, struct{ io.Reader }{server}, make([]byte, longest)))
	})
	buf := make([]byte, longest)
	trips := func() {
		for i := range 130 {
			size := 64
			if i%10 == 0 {
				size = longest
			}
			Check(t, client.SetDeadline(time.Now().Add(hangTimeout)))
			Check(t, ErrOf(client.Write(buf[:size])))
			Check(t, ErrOf(io.ReadFull(client, buf[:size])))
		}
	}
	// The runtime allocates now and then for itself, which a fault here would do every time.
	var least uint64
	for try := range 20 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		trips()
		runtime.ReadMemStats(&after)
		if n := after.Mallocs - before.Mallocs; try == 0 || n < least {
			least = n
		}
		if least == 0 {
			break
		}
	}
	if least != 0 {
		t.Errorf("130 round trips made %d allocations at the least", least)
	}
	Check(t, errors.Join(client.Close(), echoed()))
}

// A peer that is idle, or not reading, still answers keep-alives.
func testKeepAlivesPass(t *testing.T, on rdmatest.End) {
	config := tiny
	config.KeepAlive, config.KeepAliveTimeout = 20*time.Millisecond, time.Minute
	client, server := pair(t, on, config)
	Check(t, produce(client, 4096, 4096))
	// Five sends are not probes, and each probe follows only once the last has been answered.
	eventually(t, "both sides' probes are answered", func() bool { return min(client.Delivered(), server.Delivered()) >= 8 })
	Check(t, consume(server, 4096, 4096, 0))
	say(t, server, client, "still here")
}

func testListener(t *testing.T, on rdmatest.End) {
	ln := listen(t, on, rsocket.ListenConfig{Config: tiny})
	address, dialer := ln.Addr().String(), rsocket.Dialer{Config: tiny}
	wantError(t, ErrOf(rsocket.Listen(address)), syscall.EADDRINUSE)
	client, server := connect(t, dialer, ln)
	unaccepted := keep(t)(dialer.Dial(testContext(t), address))
	Check(t, ln.Close())
	wantError(t, ln.Close(), net.ErrClosed)
	if c, err := ln.Accept(); c != nil {
		t.Error("a closed listener returned a connection")
	} else {
		wantError(t, err, net.ErrClosed)
	}
	wantError(t, ErrOf(unaccepted.Read(make([]byte, 1))), syscall.ECONNRESET)
	say(t, client, server, "accepted connections go on")

	wantError(t, ErrOf(dialer.DialContext(testContext(t), "tcp", address)), syscall.ECONNREFUSED, address)
	wantError(t, ErrOf(dialer.DialContext(testContext(t), "udp", address)), net.UnknownNetworkError("udp"))
	past, cancel := context.WithDeadline(t.Context(), time.Unix(1, 0))
	defer cancel()
	wantTimeout(t, ErrOf(dialer.Dial(past, address)), context.DeadlineExceeded)

	ln = listen(t, on, rsocket.ListenConfig{})
	accepted := background(func() error { return ErrOf(ln.Accept()) })
	Check(t, ln.Close())
	wantError(t, accepted(), net.ErrClosed)
	wantError(t, ErrOf((&rsocket.ListenConfig{Backlog: -1}).Listen(address)), uverbs.ErrInvalid, "Backlog")
}
