//go:build linux

package rsocket_test

import (
	"context"
	"errors"
	"net"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

// slowDialer returns a Dialer that waits as long as the test does.
func slowDialer(config rsocket.Config) *rsocket.Dialer {
	config.HandshakeTimeout = hangTimeout
	return &rsocket.Dialer{Config: config}
}

// reachesItself dials a listener at its own address, and at each of the hosts.
func reachesItself(t *testing.T, address string, hosts ...string) {
	t.Helper()
	ln, err := (&rsocket.ListenConfig{Config: tiny}).Listen(address)
	Check(t, err)
	defer ln.Close()
	targets := []string{ln.Addr().String()}
	for _, host := range hosts {
		targets = append(targets, net.JoinHostPort(host, portOf(ln)))
	}
	for _, target := range targets {
		client, server := keep(t)(slowDialer(tiny).Dial(testContext(t), target)), keep(t)(ln.AcceptConn())
		say(t, client, server, address)
		Check(t, errors.Join(client.Close(), server.Close()))
	}
}

func TestDialSelf(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	noLeaks(t)
	reachesItself(t, ":0", "", "localhost", "::1")
	for _, address := range []string{"0.0.0.0:0", "localhost:0", "127.0.0.1:0", "[::1]:0"} {
		reachesItself(t, address)
	}
	cmtest.AddAddress(t, local, "fe80::77/64")
	reachesItself(t, "[fe80::77%"+local.Link+"]:0")

	ln, err := (&rsocket.ListenConfig{Config: tiny}).Listen("[::]:0")
	Check(t, err)
	defer ln.Close()
	for network, want4 := range map[string]bool{"tcp4": true, "tcp6": false} {
		c, err := slowDialer(tiny).DialContext(testContext(t), network, ln.Addr().String())
		Check(t, err)
		if got := endOf(c.RemoteAddr()).Addr(); got.Is4() != want4 {
			t.Errorf("%s reached %s", network, got)
		}
		Check(t, c.Close())
	}
}

func TestDialSelfOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSIW(t)
	noLeaks(t)
	reachesItself(t, "127.0.0.1:0") // by way of Soft-RoCE
	remove, restore := cmtest.Plug(t, local)
	remove()
	defer func() {
		restore()
		eventually(t, "Soft-RoCE is back", func() bool {
			route, err := rdmacm.ResolveAddr(testContext(t), rdmacm.Addr{IP: local.Addr6, Port: 1}, nil)
			return errors.Join(err, route.Close()) == nil
		})
	}()
	reachesItself(t, ":0", "localhost", "::1")
	wantError(t, ErrOf(rsocket.Listen("127.0.0.1:0")), syscall.ENODEV, "iWARP cannot reach")
}

func TestLoopbackListenerServesNoOtherHost(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5, rdmatest.MLX5RoCE)
	noLeaks(t)
	ln, err := rsocket.Listen("127.0.0.1:0")
	Check(t, err)
	defer ln.Close()
	outsider := rsocket.Dialer{Config: tiny, Source: rdmacm.Addr{IP: a.Addr}}
	wantError(t, ErrOf(outsider.Dial(testContext(t), net.JoinHostPort(b.Addr.String(), portOf(ln)))), syscall.ECONNREFUSED, "only its own machine")
}

func requestsInKernel(t *testing.T) int {
	return strings.Count(rdmatest.Run(t, "rdma", "resource", "show", "cm_id"), " CONNECT ")
}

// Dials complete before Accept, but only as many as the backlog. The rest wait, and are not lost.
func TestDialsBeyondTheBacklogWait(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	noLeaks(t)
	const backlog, n = 16, 24
	ln := listen(t, local, rsocket.ListenConfig{Config: tiny})
	var connected atomic.Int32
	dials := make([]func() error, n)
	for i := range dials {
		dials[i] = background(func() error {
			c, err := slowDialer(tiny).Dial(testContext(t), ln.Addr().String())
			if connected.Add(1); err == nil {
				t.Cleanup(func() { c.Close() })
			}
			return err
		})
	}
	eventually(t, "every request has arrived", func() bool { return connected.Load() >= backlog && requestsInKernel(t) == 2*n })
	if qps := strings.Count(rdmatest.Run(t, "rdma", "resource", "show", "qp"), "type RC"); qps != n+backlog || connected.Load() != backlog {
		t.Errorf("the listener has %d QPs and %d dials have returned, want %d", qps-n, connected.Load(), backlog)
	}
	for range n {
		keep(t)(ln.AcceptConn())
	}
	for _, dialled := range dials {
		Check(t, dialled())
	}
}

// A handshake that stalls does not keep a waiting Accept from the next client.
func TestAcceptGoesPastASlowHandshake(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	noLeaks(t)
	var calls atomic.Int32
	replace(t, rsocket.HandshakeContext, func(ctx context.Context, _ time.Duration) (context.Context, context.CancelFunc) {
		return context.WithCancel(ctx)
	})
	stallFirstAccept(t, &calls)
	ln := listen(t, local, rsocket.ListenConfig{Config: tiny, Backlog: 1})
	stalled := background(func() error { return ErrOf(slowDialer(tiny).Dial(testContext(t), ln.Addr().String())) })
	eventually(t, "the handshake stalls", func() bool { return calls.Load() == 1 })
	served := background(func() error {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		return c.Close()
	})
	keep(t)(slowDialer(tiny).Dial(testContext(t), ln.Addr().String()))
	Check(t, errors.Join(served(), ln.Close()))
	wantError(t, stalled(), syscall.ECONNREFUSED)
}

func TestListenersDefaultTimeout(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	var got atomic.Int64
	replace(t, rsocket.HandshakeContext, func(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
		got.Store(int64(timeout))
		return context.WithCancel(ctx)
	})
	connect(t, *slowDialer(tiny), listen(t, local, rsocket.ListenConfig{}))
	if timeout := time.Duration(got.Load()); timeout != time.Minute {
		t.Errorf("the handshake was given %v", timeout)
	}
}

// Soft-iWARP gives a server 10 s to answer.
func TestDialOutwaitsTheDriverOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	ln := listen(t, siw, rsocket.ListenConfig{Config: tiny, Backlog: 1})
	keep(t)(slowDialer(tiny).Dial(testContext(t), ln.Addr().String()))
	var attempts atomic.Int32
	replace(t, rsocket.ResolveRoute, func(ctx context.Context, address string, config *rdmacm.RouteConfig) (*rdmacm.Route, error) {
		attempts.Add(1)
		return rdmacm.Resolve(ctx, address, config)
	})
	var client *rsocket.Conn
	dialled := background(func() (err error) {
		client, err = slowDialer(tiny).Dial(testContext(t), ln.Addr().String())
		return err
	})
	eventually(t, "the client asks again", func() bool { return attempts.Load() > 1 })
	keep(t)(ln.AcceptConn())
	err := dialled()
	say(t, keep(t)(client, err), keep(t)(ln.AcceptConn()), "at last")
}

func TestDialAsksAgainAtAFullListener(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	noLeaks(t)
	ln, err := rdmacm.ListenAddr(rdmacm.Addr{IP: local.Addr}, nil)
	Check(t, err)
	defer ln.Close()
	dialled := background(func() error { return ErrOf(slowDialer(tiny).Dial(testContext(t), ln.Addr().String())) })
	for _, reason := range []string{ucma.BacklogFull, ucma.BacklogFull, "go away"} {
		request, err := ln.Next(testContext(t))
		Check(t, err)
		Check(t, request.Reject([]byte(reason)))
	}
	wantError(t, dialled(), syscall.ECONNREFUSED, "go away")
}

func TestDialAsksAgainIfNoAnswerComes(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	noLeaks(t)
	replace(t, rsocket.AnswerLimit, 100*time.Millisecond)
	ln, err := rdmacm.ListenAddr(rdmacm.Addr{IP: local.Addr}, nil)
	Check(t, err)
	defer ln.Close()
	dialling, giveUp := context.WithCancel(testContext(t))
	defer giveUp()
	dialled := background(func() error { return ErrOf(slowDialer(tiny).Dial(dialling, ln.Addr().String())) })
	for range 2 {
		request, err := ln.Next(testContext(t))
		Check(t, err)
		t.Cleanup(func() { _ = request.Reject(nil) })
	}
	giveUp()
	wantError(t, dialled(), context.Canceled, "before that", "has not answered")
}

func temporary(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Temporary()
}

func TestShortageOfLockedMemory(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	runtime.LockOSThread() // The thread ends with the test, and the loss of the capability with it.
	if held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_IPC_LOCK, 0, 0, 0); held != 0 {
		Check(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_IPC_LOCK, 0, 0, 0))
	}
	if !rdmatest.InChild(t) {
		return
	}
	runtime.UnlockOSThread()
	// There is room for one large end, and for many tiny ones.
	defer rdmatest.SetLimit(t, unix.RLIMIT_MEMLOCK, 7<<20)()
	large, tooLarge := tiny, tiny
	large.RecvBuffer, tooLarge.RecvBuffer, large.HandshakeTimeout = 4<<20, 8<<20, hangTimeout
	waiting := func(t *testing.T, n int) {
		eventually(t, "they wait for memory", func() bool { return rsocket.Waitlisted() == n })
	}
	visit := func(ctx context.Context, config rsocket.Config, ln net.Listener) func() error {
		return background(func() error {
			c, err := slowDialer(config).Dial(ctx, ln.Addr().String())
			if err != nil {
				return err
			}
			return c.Close()
		})
	}

	t.Run("at the server", func(t *testing.T) {
		noLeaks(t)
		ln := listen(t, local, rsocket.ListenConfig{Config: large})
		_, hog := connect(t, *slowDialer(tiny), ln)
		leaving, leave := context.WithCancel(t.Context())
		defer leave()
		leavers := []func() error{visit(leaving, tiny, ln), visit(leaving, tiny, ln)}
		waiting(t, 2)
		stayers := []func() error{visit(testContext(t), tiny, ln), visit(testContext(t), tiny, ln)}
		waiting(t, 4)
		leave()
		for _, left := range leavers {
			wantError(t, left(), context.Canceled)
		}
		Check(t, hog.Close())
		for range stayers {
			Check(t, keep(t)(ln.AcceptConn()).Close())
		}
		Check(t, errors.Join(stayers[0](), stayers[1]()))
	})
	t.Run("for longer than the server waits", func(t *testing.T) {
		noLeaks(t)
		replace(t, rsocket.HandshakeContext, func(ctx context.Context, _ time.Duration) (context.Context, context.CancelFunc) {
			return context.WithCancel(ctx)
		})
		_, hog := connect(t, *slowDialer(tiny), listen(t, local, rsocket.ListenConfig{Config: large}))
		hasty := large
		hasty.HandshakeTimeout = 100 * time.Millisecond
		ln := listen(t, local, rsocket.ListenConfig{Config: hasty})
		visited := visit(testContext(t), tiny, ln)
		_, err := ln.Accept()
		if wantError(t, err, syscall.ENOMEM, "RLIMIT_MEMLOCK"); !temporary(err) {
			t.Error("the error is not temporary")
		}
		Check(t, errors.Join(hog.Close(), visited()))
		eventually(t, "the client is accepted", func() bool {
			c, err := ln.Accept()
			return err == nil && c.Close() == nil
		})
	})
	t.Run("at the client", func(t *testing.T) {
		noLeaks(t)
		ln := listen(t, local, rsocket.ListenConfig{Config: tiny})
		hog, _ := connect(t, *slowDialer(large), ln)
		leaving, leave := context.WithCancel(t.Context())
		defer leave()
		left, stayed := visit(leaving, large, ln), visit(testContext(t), large, ln)
		waiting(t, 2)
		leave()
		wantError(t, left(), context.Canceled)
		wantError(t, left(), syscall.ENOMEM, "RLIMIT_MEMLOCK")
		wantError(t, visit(testContext(t), tooLarge, ln)(), syscall.ENOMEM, "RLIMIT_MEMLOCK")
		Check(t, errors.Join(hog.Close(), stayed()))
	})
	t.Run("that can never end", func(t *testing.T) {
		noLeaks(t)
		ln := listen(t, local, rsocket.ListenConfig{Config: tooLarge})
		for range 3 {
			wantError(t, visit(testContext(t), tiny, ln)(), syscall.ECONNREFUSED, "could not set up")
		}
		wantError(t, ErrOf(ln.Accept()), syscall.ENOMEM, "RLIMIT_MEMLOCK")
	})
}

// The connection manager's file must be opened again after a change of credentials, and here cannot be.
func TestEndedListenerIsNotTemporary(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	if !rdmatest.InChild(t) {
		return
	}
	ln := listen(t, local, rsocket.ListenConfig{})
	lift := rdmatest.SetLimit(t, syscall.RLIMIT_NOFILE, 0)
	Check(t, syscall.Setgid(65534))
	_, _ = rsocket.Dial(testContext(t), ln.Addr().String())
	lift()
	for range 2 {
		_, err := ln.Accept()
		if wantError(t, err, syscall.EMFILE, "credentials changed"); temporary(err) {
			t.Errorf("%v is temporary", err)
		}
	}
}

// stallFirstAccept has the first handshake wait until its listener is closed.
func stallFirstAccept(t *testing.T, calls *atomic.Int32) {
	replace(t, rsocket.AcceptRequest, func(r *rdmacm.Request, ctx context.Context, qp *uverbs.QP, p *rdmacm.Params) (*rdmacm.Conn, error) {
		if calls.Add(1) == 1 {
			<-ctx.Done()
		}
		return r.Accept(ctx, qp, p)
	})
}
