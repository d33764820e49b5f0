package netlinkls

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/netlink"
)

// These tests run on synctest's clock, so "at once" means that no time passes.

type datagram struct {
	messages []netlink.Message
	sender   uint32
	err      error
}

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// A fakeKernel is the other end of a server's socket.
type fakeKernel struct {
	t       *testing.T
	in      chan datagram
	out     chan netlink.Message
	closed  chan struct{}
	closing sync.Once
	served  chan error
	log     syncBuffer
	seq     uint32
}

func (k *fakeKernel) send(m netlink.Message) error {
	select {
	case <-k.closed:
		return os.ErrClosed
	default:
		k.out <- m
		return nil
	}
}

func (k *fakeKernel) receive() ([]netlink.Message, uint32, error) {
	select {
	case d := <-k.in:
		return d.messages, d.sender, d.err
	case <-k.closed:
		return nil, 0, os.ErrClosed
	}
}

func (k *fakeKernel) close() { k.closing.Do(func() { close(k.closed) }) }

func serveFake(t *testing.T, s *Server) *fakeKernel {
	k := &fakeKernel{t: t, in: make(chan datagram), out: make(chan netlink.Message, 1000), closed: make(chan struct{}), served: make(chan error, 1)}
	s.Logger = slog.New(slog.NewTextHandler(&k.log, nil))
	go func() { k.served <- s.Serve(&Conn{k}) }()
	t.Cleanup(func() { s.Close() })
	return k
}

func (k *fakeKernel) ask(kind uint16, data []byte) {
	k.seq++
	k.in <- datagram{messages: []netlink.Message{{Type: kind, Flags: 1, Seq: k.seq, Data: data}}}
}

func (k *fakeKernel) askPaths(n int) {
	for range n {
		k.ask(0x1000, fullRequest())
		synctest.Wait()
	}
}

// expect checks the replies sent since the last call, and returns them.
func (k *fakeKernel) expect(answers, failures int) []netlink.Message {
	k.t.Helper()
	synctest.Wait()
	var replies []netlink.Message
	var gotAnswers, gotFailures int
	for len(k.out) > 0 {
		m := <-k.out
		replies = append(replies, m)
		switch {
		case m.Flags == 0 && len(m.Data) > 0:
			gotAnswers++
		case m.Flags == 0x100 && len(m.Data) == 0:
			gotFailures++
		default:
			k.t.Errorf("reply %+v is neither an answer nor a failure", m)
		}
	}
	if gotAnswers != answers || gotFailures != failures {
		k.t.Fatalf("got %d answers and %d failures, want %d and %d\n%s", gotAnswers, gotFailures, answers, failures, &k.log)
	}
	return replies
}

func (k *fakeKernel) expectLog(text string, count int) {
	k.t.Helper()
	if got := strings.Count(k.log.String(), text); got != count {
		k.t.Errorf("the log has %q %d times, want %d:\n%s", text, got, count, &k.log)
	}
}

var answerSix = PathResolverFunc(func(_ context.Context, r PathRequest) ([]Path, error) { return sixPaths().For(r.Use) })

// gated answers each time the gate lets it, whatever its context says.
func gated(gate <-chan struct{}, calls *atomic.Int32) PathResolverFunc {
	return func(ctx context.Context, r PathRequest) ([]Path, error) {
		calls.Add(1)
		<-gate
		return answerSix(ctx, r)
	}
}

func TestReplies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := serveFake(t, &Server{
			Paths: answerSix,
			Addrs: AddrResolverFunc(func(context.Context, AddrRequest) (netip.Addr, error) { return peerGID, nil }),
		})
		k.askPaths(1)
		m := k.expect(1, 0)[0]
		wire, err := record(11).MarshalBinary()
		first := slices.Concat(native.AppendUint16(native.AppendUint16(nil, 76), 1), native.AppendUint32(nil, 0x2b), make([]byte, 4), wire)
		if err != nil || m.Type != 0x1000 || m.Seq != 1 || len(m.Data) != 6*76 || !bytes.HasPrefix(m.Data, first) {
			t.Errorf("got %+v, %v; want six records, starting with %v", m, err, first)
		}

		k.ask(0x1002, addrRequest(netip.MustParseAddr("203.0.113.3")))
		m = k.expect(1, 0)[0]
		if want := append(native.AppendUint16(native.AppendUint16(nil, 20), 4), peerGID.AsSlice()...); m.Type != 0x1002 || m.Seq != 2 || !bytes.Equal(m.Data, want) {
			t.Errorf("got %+v, want %v", m, want)
		}
	})
}

func TestWhatCannotBeAnsweredFailsAtOnce(t *testing.T) {
	paths := func(p []Path, err error) PathResolverFunc {
		return func(context.Context, PathRequest) ([]Path, error) { return p, err }
	}
	ip := netip.MustParseAddr("203.0.113.3")
	echo := AddrResolverFunc(func(_ context.Context, r AddrRequest) (netip.Addr, error) { return r.IP, nil })
	for name, test := range map[string]struct {
		server *Server
		kind   uint16
		data   []byte
	}{
		"no path resolver":    {&Server{}, 0x1000, fullRequest()},
		"no address resolver": {&Server{}, 0x1002, addrRequest(ip)},
		"an error":            {&Server{Paths: paths(nil, errors.New("unknown"))}, 0x1000, fullRequest()},
		"no paths":            {&Server{Paths: paths(nil, nil)}, 0x1000, fullRequest()},
		"unflagged paths":     {&Server{Paths: paths([]Path{{Record: *record(3)}}, nil)}, 0x1000, fullRequest()},
		"not a GID":           {&Server{Addrs: echo}, 0x1002, addrRequest(ip)},
		"a truncated request": {&Server{Paths: answerSix}, 0x1000, fullRequest()[:90]},
		"an unknown request":  {&Server{Paths: answerSix}, 0x1003, fullRequest()},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				k := serveFake(t, test.server)
				k.ask(test.kind, test.data)
				if m := k.expect(0, 1)[0]; m.Type != test.kind || m.Seq != 1 {
					t.Errorf("the failure %+v does not match the request", m)
				}
			})
		})
	}
}

func TestConcurrencyIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		gate := make(chan struct{})
		k := serveFake(t, &Server{Paths: gated(gate, &calls), MaxInFlight: 3, MaxWaiting: 5})
		k.askPaths(10)
		if failed := k.expect(0, 2); calls.Load() != 3 || failed[0].Seq != 9 || failed[1].Seq != 10 {
			t.Fatalf("%d calls under way, and failures %+v", calls.Load(), failed)
		}
		gate <- struct{}{}
		if k.expect(1, 0); calls.Load() != 4 {
			t.Fatalf("%d calls after one returned, want 4", calls.Load())
		}
		close(gate)
		k.expect(7, 0)
	})
}

func TestOnlyTheKernelIsBelieved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := serveFake(t, &Server{Paths: answerSix})
		k.in <- datagram{sender: 4242, messages: []netlink.Message{{Type: 0x1000, Flags: 1, Data: fullRequest()}}}
		k.in <- datagram{messages: []netlink.Message{{Type: 0x1000, Data: fullRequest()}}} // not a request
		k.expect(0, 0)
		k.expectLog("sender=4242", 1)
		k.askPaths(1)
		k.expect(1, 0)
	})
}

func TestSocketFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := serveFake(t, &Server{Paths: answerSix})
		for range 100 {
			k.in <- datagram{err: errOverrun}
			k.in <- datagram{err: errMalformed}
		}
		code := -int32(syscall.EPERM)
		k.in <- datagram{messages: []netlink.Message{{Type: 2, Data: native.AppendUint32(nil, uint32(code))}}}
		k.askPaths(1)
		k.expect(1, 0)
		k.expectLog("requests were lost", 1)
		k.expectLog("the kernel refused a reply", 1)

		k.in <- datagram{err: syscall.EBADF}
		if err := <-k.served; !errors.Is(err, syscall.EBADF) {
			t.Errorf("Serve returned %v", err)
		}
	})
}

func TestResolverThatPanics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		k := serveFake(t, &Server{MaxInFlight: 1, Paths: PathResolverFunc(func(ctx context.Context, r PathRequest) ([]Path, error) {
			switch calls.Add(1) {
			case 1:
				panic("on purpose")
			case 2:
				runtime.Goexit()
			}
			return answerSix(ctx, r)
		})})
		k.askPaths(2)
		k.expect(0, 2)
		k.expectLog(`panic="on purpose"`, 1)
		k.askPaths(1)
		k.expect(1, 0)
	})
}

func TestResolverThatStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		gate := make(chan struct{})
		stall := gated(gate, &calls)
		k := serveFake(t, &Server{MaxInFlight: 2, Paths: PathResolverFunc(func(ctx context.Context, r PathRequest) ([]Path, error) {
			if r.Use == UseAll {
				return stall(ctx, r)
			}
			return answerSix(ctx, r)
		})})
		healthy := append(pathHeader(UseUnidirectional), mandatory(4, peerGID.AsSlice())...)

		k.askPaths(1)
		time.Sleep(time.Second - 1)
		k.expect(0, 0)
		time.Sleep(time.Nanosecond)
		k.expect(0, 1)
		k.ask(0x1000, healthy) // The other slot still serves.
		k.expect(1, 0)

		k.askPaths(2) // One stalls, and one times out waiting behind it.
		time.Sleep(time.Second)
		k.expect(0, 2)
		k.ask(0x1000, healthy) // With every slot stalled there is no point in waiting.
		if k.expect(0, 1); calls.Load() != 2 {
			t.Errorf("%d calls are stalled, want 2", calls.Load())
		}

		close(gate) // Late answers are dropped, and free their slots.
		k.expect(0, 0)
		k.askPaths(3)
		k.expect(3, 0)
	})
}

func TestCloseFailsWhatIsUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cancelled atomic.Int32
		gate := make(chan struct{})
		defer close(gate)
		s := &Server{MaxInFlight: 2, Paths: PathResolverFunc(func(ctx context.Context, _ PathRequest) ([]Path, error) {
			<-ctx.Done()
			cancelled.Add(1)
			<-gate
			return nil, ctx.Err()
		})}
		k := serveFake(t, s)
		k.askPaths(5)
		start := time.Now()
		if err := errors.Join(s.Close(), s.Close()); err != nil {
			t.Error(err)
		}
		k.expect(0, 5)
		if err := <-k.served; !errors.Is(err, ErrServerClosed) || cancelled.Load() != 2 || time.Since(start) != 0 {
			t.Errorf("Serve returned %v after %v, with %d calls cancelled", err, time.Since(start), cancelled.Load())
		}
		if err := s.Serve(&Conn{k}); !errors.Is(err, ErrServerClosed) {
			t.Errorf("Serve after Close returned %v", err)
		}
	})
}

func TestShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{})
		defer close(gate)
		s := &Server{Paths: gated(gate, new(atomic.Int32))}
		k := serveFake(t, s)
		k.askPaths(2)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- s.Shutdown(ctx) }()
		k.expect(0, 0)
		k.askPaths(1)
		k.expect(0, 1)
		gate <- struct{}{}
		k.expect(1, 0)
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Errorf("Shutdown returned %v", err)
		}
		k.expect(0, 1)
		if err := errors.Join(s.Shutdown(t.Context()), <-k.served); err.Error() != ErrServerClosed.Error() {
			t.Errorf("a second Shutdown, and Serve, returned %v", err)
		}
	})
}

func TestBadSettings(t *testing.T) {
	for field, s := range map[string]*Server{"MaxInFlight": {MaxInFlight: -1}, "MaxWaiting": {MaxWaiting: -1}, "Timeout": {Timeout: -1}} {
		k := serveFake(t, s)
		if err := <-k.served; !strings.Contains(err.Error(), "Server."+field) {
			t.Errorf("%s: Serve returned %v", field, err)
		}
		<-k.closed
	}
	for _, d := range []time.Duration{0, MinKernelTimeout - 1, MaxKernelTimeout + 1} {
		if err := SetKernelTimeout(d); err == nil || !strings.Contains(err.Error(), "want 100ms to 3m20s") {
			t.Errorf("SetKernelTimeout(%v) = %v", d, err)
		}
	}
}
