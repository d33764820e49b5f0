//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func entries(t *testing.T, dir string) int {
	list, err := os.ReadDir(dir)
	Check(t, err)
	return len(list)
}

func TestManyConnections(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	n := 1000
	if !softRoCE { // Each takes about twenty of the emulated firmware's commands.
		n = 50
	}
	near, far, ln := newSide(t, local.Device), newSide(t, local.Device), listen(t, at(ipv4, 0), nil)
	files, threads, goroutines := entries(t, "/proc/self/fd"), entries(t, "/proc/self/task"), runtime.NumGoroutine()
	resources := rdmatest.Run(t, "rdma", "resource", "show")

	clients, servers := make([]end, n), make([]end, n)
	for i := range n {
		config := uverbs.QPConfig{SendDepth: 1, RecvDepth: 1, InitiatorDepth: 1, Tag: uint64(i)}
		clients[i].qp, servers[i].qp = near.qp(t, config), far.qp(t, config)
		far.post(t, servers[i].qp, 1)
	}
	began := time.Now()
	rdmatest.Concurrently(t, 2*n, func(i int) error {
		if i%2 == 0 {
			req, err := ln.Next(ctx)
			if err == nil {
				server := &servers[binary.BigEndian.Uint16(req.PrivateData)]
				server.conn, err = req.Accept(ctx, server.qp, nil)
			}
			return err
		}
		route, err := rdmacm.Resolve(ctx, ln.Addr().String(), &rdmacm.RouteConfig{Timeout: hangTimeout})
		if err == nil {
			client := &clients[i/2]
			client.conn, err = route.Connect(ctx, client.qp, &rdmacm.Params{PrivateData: binary.BigEndian.AppendUint16(nil, uint16(i/2))})
		}
		return err
	})
	t.Logf("connecting took %v", time.Since(began))
	if got := entries(t, "/proc/self/fd"); got != files {
		t.Errorf("the connections took %d files", got-files)
	}
	eventually(t, "the connections have only a goroutine for each of their devices", func() bool { return runtime.NumGoroutine() <= goroutines+2 })
	for i := range n {
		send(t, clients[i].qp, work.Send{Op: work.SendImm, Imm: uint32(i)})
	}
	for range n {
		if c := far.complete(ctx, t, 1); uint64(c.Imm) != c.Tag {
			t.Fatalf("client %d reached server %d", c.Imm, c.Tag)
		}
	}
	near.complete(ctx, t, n)

	rdmatest.Concurrently(t, n, func(i int) error {
		err := clients[i].conn.Disconnect(ctx)
		if <-servers[i].conn.Done(); !errors.Is(servers[i].conn.Err(), rdmacm.ErrDisconnected) {
			return servers[i].conn.Err()
		}
		return errors.Join(err, clients[i].conn.Close(), servers[i].conn.Close())
	})
	// The runtime never ends a thread, so this is the peak.
	grown := entries(t, "/proc/self/task") - threads
	if t.Logf("%d more threads", grown); grown > 16 {
		t.Error("that is too many")
	}
	for i := range n {
		Check(t, errors.Join(clients[i].qp.Close(), servers[i].qp.Close()))
	}
	if now := rdmatest.Run(t, "rdma", "resource", "show"); now != resources {
		t.Errorf("the kernel had\n%sand has\n%s", resources, now)
	}
	eventually(t, "the goroutines end", func() bool { return runtime.NumGoroutine() <= goroutines })
}

func TestSlowConsumer(t *testing.T) {
	ctx := start(t)
	const backlog, callers = 4, 10
	s, slow := newSide(t, local.Device), listen(t, at(ipv4, 0), &rdmacm.ListenConfig{Backlog: backlog})
	results := make(chan error, callers)
	for range callers {
		route, qp := resolve(ctx, t, slow.Addr().String(), nil), s.qp(t, uverbs.QPConfig{})
		go func() { results <- closing(route.Connect(ctx, qp, nil)) }()
	}
	for range callers - backlog {
		_ = wantRejection(t, <-results, cm.ReasonConsumer, "backlog is full")
	}
	// One request is taken and left unanswered, the rest are left unread, and so is every event.
	held := next(ctx, t, slow)
	for range 3 {
		client, server := &end{}, &end{}
		pair(ctx, t, client, server)
		say(ctx, t, client, server, "ping")
		Check(t, client.conn.Disconnect(ctx))
	}
	if len(results) != 0 {
		t.Fatalf("a waiting request ended with %v", <-results)
	}
	Check(t, slow.Close())
	for range backlog - 1 {
		_ = wantRejection(t, <-results, cm.ReasonConsumer)
	}
	conn, err := held.Accept(ctx, s.qp(t, uverbs.QPConfig{}), nil)
	Check(t, err)
	Check(t, errors.Join(<-results, conn.Close()))
}

func TestAbandonedRequestIsSkipped(t *testing.T) {
	ctx := start(t)
	s, ln := newSide(t, local.Device), listen(t, at(ipv4, 0), nil)
	impatient, cancel := context.WithCancel(ctx)
	connected := connecting(impatient, resolve(ctx, t, ln.Addr().String(), nil), s.qp(t, uverbs.QPConfig{}), nil)
	eventually(t, "the request arrives", func() bool { return strings.Count(kernelIDs(t), "CONNECT") == 2 })
	cancel()
	WantError(t, closing(connected()), context.Canceled)
	pair(ctx, t, &end{}, &end{}) // By now the withdrawal has been through the same queue.
	client := &end{params: &rdmacm.Params{PrivateData: []byte("second")}}
	if req := join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, client, &end{}); !bytes.HasPrefix(req.PrivateData, []byte("second")) {
		t.Errorf("got the request %q", req.PrivateData)
	}
}

func TestCloseRacesWithEverything(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRace(t)
	ctx := start(t)
	random := rand.New(rand.NewPCG(1, 2))
	outcomes := map[bool]int{}
	var mu sync.Mutex
	// The closes are spread over the time that a handshake takes here.
	ends, began := [2]end{{side: newSide(t, local.Device)}, {side: newSide(t, local.Device)}}, time.Now()
	pair(ctx, t, &ends[0], &ends[1])
	handshake := time.Since(began) / 4 // The first is much the slowest.
	for round := range 48 {
		s, ln := newSide(t, local.Device), listen(t, at(ipv4, 0), nil)
		route, qps := resolve(ctx, t, ln.Addr().String(), nil), [2]*uverbs.QP{s.qp(t, uverbs.QPConfig{}), s.qp(t, uverbs.QPConfig{})}
		step, cancel := context.WithCancel(ctx)
		var wg sync.WaitGroup
		// One thing is closed at some point in the handshake, and the rest once that is over.
		closers := []func() error{ln.Close, route.Close, qps[0].Close, qps[1].Close, s.dev.Close, func() error { cancel(); return nil }}
		closeAll := func() {
			for _, c := range append(closers[:5:5], closers[:5]...) {
				wg.Go(func() {
					if err := c(); err != nil {
						t.Error(err)
					}
				})
			}
		}
		expected := func(err error) {
			for _, known := range []error{nil, uverbs.ErrClosed, context.Canceled, syscall.ECONNREFUSED, syscall.ECONNABORTED, rdmacm.ErrDisconnected} {
				if errors.Is(err, known) {
					return
				}
			}
			t.Errorf("round %d: %v", round, err)
		}
		use := func(conn *rdmacm.Conn, err error) {
			mu.Lock()
			outcomes[err == nil]++
			mu.Unlock()
			if expected(err); err != nil {
				return
			}
			wg.Go(func() { expected(conn.Disconnect(ctx)) })
			wg.Go(func() { expected(conn.Close()) })
			wg.Go(func() { expected(conn.Close()) })
			wg.Go(func() {
				var err error
				for err == nil {
					_, err = conn.NextEvent(ctx)
				}
				<-conn.Done()
				expected(err)
			})
		}
		delay, rival := time.Duration(random.Int64N(int64(handshake))), round%7 == 0
		wg.Go(func() {
			use(route.Connect(step, qps[0], nil))
			closeAll()
		})
		for range 2 {
			wg.Go(func() {
				req, err := ln.Next(step)
				if expected(err); err != nil {
					return
				}
				if rival {
					wg.Go(func() { expected(req.Reject(nil)) })
				}
				use(req.Accept(step, qps[1], nil))
			})
		}
		time.Sleep(delay)
		Check(t, closers[round%len(closers)]())
		wg.Wait()
		cancel()
	}
	if t.Logf("%d ends connected, and %d did not", outcomes[true], outcomes[false]); outcomes[true] == 0 || outcomes[false] == 0 {
		t.Error("the races all went one way")
	}
}
