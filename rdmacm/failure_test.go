//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// wantIDs checks how many IDs the kernel has. A listener keeps the file open, so that only the
// library's own clean-up can have removed the others.
func wantIDs(t *testing.T, n int) {
	t.Helper()
	soon(t, func() string {
		if ids := kernelIDs(t); strings.Count(ids, "\n") != n {
			return fmt.Sprintf("want %d IDs, and the kernel has:\n%s", n, ids)
		}
		return ""
	})
}

func TestUnreachablePeers(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	shut, open := cmtest.Gate(t, a)
	listen(t, at(ipv4, 0), nil)
	qp := newSide(t, a.Device).qp(t, uverbs.QPConfig{})
	toB := func(transport uverbs.Transport) *rdmacm.Route {
		return resolve(ctx, t, at(b.Addr, 9), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: a.Addr}, Transport: transport})
	}

	_, err := toB(uverbs.RC).Connect(ctx, qp, nil)
	_ = wantRejection(t, err, cm.ReasonInvalidServiceID, "connect to "+at(b.Addr, 9), "nothing listens")

	// The guest has no network card, and no default route.
	_, err = rdmacm.Resolve(ctx, "198.18.9.1:9", nil)
	WantError(t, err, syscall.ENETUNREACH, "resolve 198.18.9.1:9")
	rdmatest.Run(t, "sh", "-c", "ip link add plain up type dummy && ip addr add 198.18.9.2/24 dev plain")
	t.Cleanup(func() { rdmatest.Run(t, "ip", "link", "del", "plain") })
	_, err = rdmacm.Resolve(ctx, "198.18.9.1:9", nil)
	WantError(t, err, syscall.ENODEV, "no RDMA device")

	absent := at(a.Addr.Next().Next(), 9)
	_, err = rdmacm.Resolve(ctx, absent, &rdmacm.RouteConfig{Timeout: 50 * time.Millisecond})
	WantError(t, err, syscall.ETIMEDOUT, "within 50ms")
	_, err = rdmacm.Resolve(brief(ctx, t), absent, &rdmacm.RouteConfig{Timeout: time.Hour})
	WantError(t, err, context.DeadlineExceeded)

	route, lookup := toB(uverbs.RC), toB(uverbs.UD)
	shut()
	defer open()
	_, err = route.Connect(brief(ctx, t), qp, nil)
	WantError(t, err, context.DeadlineExceeded, "connect to "+at(b.Addr, 9))
	_, err = lookup.Lookup(brief(ctx, t), nil)
	WantError(t, err, context.DeadlineExceeded)
	wantState(t, qp, uverbs.StateInit)
	wantIDs(t, 1)
}

func brief(ctx context.Context, t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// fuse is a context that is cancelled the nth time that it is looked at.
type fuse struct {
	context.Context
	cancel context.CancelFunc
	left   atomic.Int32
	// places holds the stacks that have looked. How often a wait looks depends on timing, but these do not.
	places sync.Map
}

func newFuse(ctx context.Context, t *testing.T, n int) *fuse {
	f := new(fuse)
	f.Context, f.cancel = context.WithCancel(ctx)
	f.left.Store(int32(n))
	t.Cleanup(f.cancel)
	return f
}

func (f *fuse) Err() error {
	var stack [32]uintptr
	runtime.Callers(2, stack[:])
	f.places.Store(stack, true)
	if f.left.Add(-1) < 0 {
		f.cancel()
	}
	return f.Context.Err()
}

// everyStep cancels an operation at each point where it looks at its context, until it gets through.
func everyStep(ctx context.Context, t *testing.T, name string, atLeast int, op func(context.Context) error) {
	t.Helper()
	for n := 0; ; n++ {
		f := newFuse(ctx, t, n)
		if err := op(f); err != nil {
			WantError(t, err, context.Canceled, "rdmacm: ")
			continue
		}
		places := 0
		for range f.places.Range {
			places++
		}
		if places < atLeast {
			t.Errorf("%s could be cancelled at only %d places", name, places)
		}
		return
	}
}

func closing(conn *rdmacm.Conn, err error) error {
	if err != nil {
		return err
	}
	return conn.Close()
}

func TestCancelAtEveryStep(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	s := newSide(t, local.Device)
	listen(t, at(ipv4, 0), nil)
	places := 5
	if !infiniBand { // There an ACKTimeout has Connect resolve again.
		places += 3
	}
	everyStep(ctx, t, "Resolve and Connect", places, func(step context.Context) error {
		ln, qp := listen(t, at(ipv4, 0), nil), s.qp(t, uverbs.QPConfig{})
		served := rdmatest.Background(func() (*rdmacm.Conn, error) {
			req, err := ln.Next(ctx)
			if err != nil {
				return nil, err
			}
			return req.Accept(ctx, qp, nil)
		})
		defer func() {
			Check(t, ln.Close())
			if err := closing(served()); ctx.Err() != nil {
				t.Errorf("the server was left waiting: %v", err)
			}
		}()
		route, err := rdmacm.Resolve(step, ln.Addr().String(), nil)
		if err != nil {
			return err
		}
		return closing(route.Connect(step, s.qp(t, uverbs.QPConfig{}), &rdmacm.Params{ACKTimeout: time.Second}))
	})
	everyStep(ctx, t, "Next and Accept", 3, func(step context.Context) (err error) {
		ln := listen(t, at(ipv4, 0), nil)
		connected := connecting(ctx, resolve(ctx, t, ln.Addr().String(), nil), s.qp(t, uverbs.QPConfig{}), nil)
		req, err := ln.Next(step)
		if err == nil {
			err = closing(req.Accept(step, s.qp(t, uverbs.QPConfig{}), nil))
		}
		Check(t, ln.Close())
		if conn, err := connected(); err == nil {
			_ = ended(ctx, t, conn)
			Check(t, conn.Close())
		} else if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.ECONNABORTED) {
			t.Errorf("the client got %v", err)
		}
		return err
	})
	ud := s.datagramQP(t, 0)
	everyStep(ctx, t, "Join", 4, func(step context.Context) error {
		route, err := rdmacm.Resolve(step, group+":0", &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: ipv4}})
		if err != nil {
			return err
		}
		m, err := route.Join(step, ud, nil)
		if err != nil {
			return err
		}
		return m.Close()
	})
	wantIDs(t, 1)
}

func TestAPathToAnotherAddressIsRefused(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	ctx := start(t)
	for _, peer := range []netip.Addr{ipv4, ipv6} {
		remote := netip.AddrPortFrom(peer, 1).String()
		route := resolve(ctx, t, remote, nil)
		Check(t, resolve(ctx, t, remote, &rdmacm.RouteConfig{Path: &route.Path}).Close())
		for _, route.Path.DGID = range []netip.Addr{{}, netip.IPv6Unspecified(), netip.IPv6Loopback(), netip.MustParseAddr("2001:db8:5::1")} {
			_, err := rdmacm.Resolve(ctx, remote, &rdmacm.RouteConfig{Path: &route.Path})
			WantError(t, err, uverbs.ErrInvalid, "Path.DGID")
		}
		Check(t, route.Close())
	}
}

func TestLookupOfAGroupIsRefused(t *testing.T) {
	ctx := start(t)
	route := resolve(ctx, t, "239.1.2.3:0", &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: ipv4}})
	_, err := route.Lookup(ctx, nil)
	WantError(t, err, uverbs.ErrInvalid, "use Join")
}

func TestCancelDisconnect(t *testing.T) {
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	shut, open := cmtest.Gate(t, b)
	rdmacm.SetAnswerLimit(t, 50*time.Millisecond) // The clean-up need not wait for the disconnection to be repeated.
	client, server := &end{}, &end{}
	across(ctx, t, a, b, client, server)
	shut()
	defer open()
	WantError(t, client.conn.Disconnect(brief(ctx, t)), context.DeadlineExceeded)
	wantState(t, client.qp, uverbs.StateError)
	wantEvent(ctx, t, client.conn, rdmacm.EventResponse)
	_, err := client.conn.NextEvent(brief(ctx, t))
	WantError(t, err, context.DeadlineExceeded)
}

func wantLimit(t *testing.T, err error, value, limit int) {
	t.Helper()
	if e, ok := errors.AsType[*uverbs.LimitError](err); !ok || e.Value != value || e.Limit != limit {
		t.Errorf("got %v, want %d to be above a limit of %d", err, value, limit)
	}
}

func TestPrivateDataLimits(t *testing.T) {
	ctx := start(t)
	ln, s := listen(t, at(ipv4, 0), nil), newSide(t, local.Device)
	qp := s.qp(t, uverbs.QPConfig{})
	data := func(n int) *rdmacm.Params { return &rdmacm.Params{PrivateData: bytes.Repeat([]byte{0xa5}, n)} }
	for _, n := range []int{57, 256, 300} {
		_, err := resolve(ctx, t, ln.Addr().String(), nil).Connect(ctx, qp, data(n))
		wantLimit(t, err, n, 56)
	}
	for limit, answer := range map[int]func(*rdmacm.Request) error{
		196: func(r *rdmacm.Request) error { return closing(r.Accept(ctx, s.qp(t, uverbs.QPConfig{}), data(197))) },
		148: func(r *rdmacm.Request) error { return r.Reject(make([]byte, 149)) },
	} {
		connected := connecting(ctx, resolve(ctx, t, ln.Addr().String(), nil), qp, nil)
		wantLimit(t, answer(next(ctx, t, ln)), limit+1, limit)
		_ = wantRejection(t, closing(connected()), cm.ReasonConsumer)
	}
	wantIDs(t, 1)

	client, server := &end{params: data(56)}, &end{params: data(196)}
	pair(ctx, t, client, server)
	if !bytes.Equal(server.conn.PrivateData, client.params.PrivateData) || !bytes.Equal(client.conn.PrivateData, server.params.PrivateData) {
		t.Errorf("the largest data arrived as %x and %x", server.conn.PrivateData, client.conn.PrivateData)
	}
}

func TestUnsuitableQPs(t *testing.T) {
	ctx := start(t)
	_, other := rdmatest.NeedPair(t)
	ln, s := listen(t, at(ipv4, 0), nil), newSide(t, local.Device)
	closed, failed := s.qp(t, uverbs.QPConfig{}), s.qp(t, uverbs.QPConfig{})
	Check(t, closed.Close())
	Check(t, failed.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	good, busy := s.qp(t, uverbs.QPConfig{}), s.qp(t, uverbs.QPConfig{})
	itself, err := busy.Endpoint()
	Check(t, err)
	Check(t, busy.Connect(itself, nil))
	for _, c := range []struct {
		qp    *uverbs.QP
		want  error
		words string
	}{
		{newSide(t, other.Device).qp(t, uverbs.QPConfig{}), uverbs.ErrInvalid, "is on port 1 of " + other.Device + ", but the peer is reached through port 1 of " + local.Device},
		{s.qp(t, uverbs.QPConfig{Transport: uverbs.UC}), uverbs.ErrInvalid, "is UC, and must be RC"},
		{nil, uverbs.ErrInvalid, "nil"},
		{closed, uverbs.ErrClosed, closed.String()},
		{failed, uverbs.ErrState, "only from INIT; call Recover"},
		{busy, uverbs.ErrState, "is in RTS"},
	} {
		WantError(t, closing(resolve(ctx, t, ln.Addr().String(), nil).Connect(ctx, c.qp, nil)), c.want, c.words)
		connected := connecting(ctx, resolve(ctx, t, ln.Addr().String(), nil), good, nil)
		WantError(t, closing(next(ctx, t, ln).Accept(ctx, c.qp, nil)), c.want, c.words)
		_ = wantRejection(t, closing(connected()), cm.ReasonConsumer)
	}
	wantState(t, busy, uverbs.StateRTS)
	wantIDs(t, 1)
}

func TestPeerKilled(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	ln, s := listen(t, at(ipv4, 7000), nil), newSide(t, local.Device)
	client := "rdma_client -s " + ipv4.String() + " -p 7000"
	stop := func(p *process) {
		Check(t, p.Process.Signal(syscall.SIGSTOP))
		var status syscall.WaitStatus
		for _, err := syscall.Wait4(p.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil; _, err = syscall.Wait4(p.Process.Pid, &status, syscall.WUNTRACED, nil) {
			WantError(t, err, syscall.EINTR)
		}
	}
	// The kernel may or may not have heard of it by the time that it is asked.
	wantGone := func(t *testing.T, err error) {
		t.Helper()
		if !errors.Is(err, syscall.ECONNREFUSED) {
			WantError(t, err, syscall.ECONNABORTED, "gave up or exited")
		}
	}

	t.Run("the client, before the reply", func(t *testing.T) {
		p := peer(ctx, t, client)
		req := next(ctx, t, ln)
		p.kill()
		wantIDs(t, 2)
		wantGone(t, closing(req.Accept(ctx, s.qp(t, uverbs.QPConfig{}), nil)))
	})
	t.Run("the client, before it confirms", func(t *testing.T) {
		p, qp := peer(ctx, t, client), s.qp(t, uverbs.QPConfig{})
		req := next(ctx, t, ln)
		stop(p)
		accepted := rdmatest.Background(func() (*rdmacm.Conn, error) { return req.Accept(ctx, qp, nil) })
		eventually(t, "the QP is ready", func() bool { return query(t, qp).State == uverbs.StateRTS })
		p.kill()
		wantGone(t, closing(accepted()))
		wantState(t, qp, uverbs.StateError)
	})
	t.Run("the server, before the reply", func(t *testing.T) {
		p := peer(ctx, t, "rdma_server -s "+ipv4.String())
		eventually(t, "it listens", func() bool { return strings.Count(kernelIDs(t), "LISTEN") == 2 })
		stop(p)
		qp := s.qp(t, uverbs.QPConfig{})
		connected := connecting(ctx, resolve(ctx, t, at(ipv4, 7471), nil), qp, nil)
		eventually(t, "it has the request", func() bool { return strings.Count(kernelIDs(t), "CONNECT") == 2 })
		p.kill()
		_ = wantRejection(t, closing(connected()), cm.ReasonConsumer)
		wantState(t, qp, uverbs.StateInit)
	})
	t.Run("the client, once connected", func(t *testing.T) {
		p, qp := peer(ctx, t, client), s.qp(t, uverbs.QPConfig{})
		conn, err := next(ctx, t, ln).Accept(ctx, qp, nil)
		Check(t, err)
		defer conn.Close()
		p.kill()
		WantError(t, ended(ctx, t, conn), rdmacm.ErrDisconnected)
	})
	wantIDs(t, 1)
}

func TestDeviceRemoval(t *testing.T) {
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	remove, _ := cmtest.Plug(t, b)
	client, server := &end{}, &end{}
	across(ctx, t, a, b, client, server)
	bound, wildcard := listen(t, at(b.Addr, 0), nil), listen(t, ":0", nil)
	waiting := rdmatest.Background(func() (*rdmacm.Request, error) { return bound.Next(ctx) })
	qp := server.side.qp(t, uverbs.QPConfig{})
	route := resolve(ctx, t, at(a.Addr, 9), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: b.Addr}})
	member := joinGroup(ctx, t, b.Addr, server.datagramQP(t, 0), nil)

	// This returns only once everything has let go of the device, and the test closes nothing.
	remove()
	WantError(t, ended(ctx, t, server.conn), uverbs.ErrRemoved)
	wantEvent(ctx, t, server.conn, rdmacm.EventEstablished)
	wantEvent(ctx, t, server.conn, rdmacm.EventDeviceRemoved)
	<-member.Done()
	WantError(t, member.Err(), uverbs.ErrRemoved)
	_, err := waiting()
	WantError(t, err, uverbs.ErrRemoved)
	_, err = bound.Next(ctx)
	WantError(t, err, uverbs.ErrRemoved)
	WantError(t, closing(route.Connect(ctx, qp, nil)), uverbs.ErrRemoved)

	client, server = &end{}, &end{}
	join(ctx, t, resolve(ctx, t, at(ipv4, wildcard.Addr().Port), nil), wildcard, client, server)
	say(ctx, t, client, server, "the wildcard lives on")
}

func TestRoutesFollowDeviceChanges(t *testing.T) {
	ctx := start(t)
	listen(t, at(ipv4, 0), nil)
	resolve(ctx, t, at(ipv4, 9), nil)
	a, b := rdmatest.NeedPair(t)
	device := func() string {
		return resolve(ctx, t, at(b.Addr, 9), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: a.Addr}}).Device
	}
	if got := device(); got != a.Device {
		t.Errorf("the route is through %s, want the new device, %s", got, a.Device)
	}
	rdmatest.Run(t, "rdma", "dev", "set", a.Device, "name", "renamed")
	defer rdmatest.Run(t, "rdma", "dev", "set", "renamed", "name", a.Device)
	eventually(t, "routes give the new name", func() bool { return device() == "renamed" })
}

func TestDroppedRouteIsFreed(t *testing.T) {
	ctx := start(t)
	_, err := rdmacm.Resolve(ctx, at(ipv4, 9), nil)
	Check(t, err)
	eventually(t, "the route is collected", func() bool {
		runtime.GC()
		return len(managerFiles(t)) == 0
	})
}
