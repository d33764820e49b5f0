//go:build linux

package rsocket_test

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

func TestVanishedPeer(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5, rdmatest.MLX5RoCE)
	noLeaks(t)
	ln := listen(t, b, rsocket.ListenConfig{Config: rsocket.Config{KeepAlive: uverbs.None, Linger: time.Millisecond}})
	vanishes(t, rdmacm.Addr{IP: a.Addr}, ln, a)
}

// vanishes connects, and then has a link lose every packet.
func vanishes(t *testing.T, source rdmacm.Addr, ln *rsocket.Listener, link rdmatest.End) {
	shut, open := cmtest.Gate(t, link)
	dial := func(config rsocket.Config) *rsocket.Conn {
		client, server := connect(t, rsocket.Dialer{Config: config, Source: source}, ln)
		say(t, server, client, "hello")
		return client
	}
	probing := dial(rsocket.Config{KeepAlive: 20 * time.Millisecond, KeepAliveTimeout: 2 * time.Second})
	lingering := dial(rsocket.Config{KeepAlive: uverbs.None, Linger: 100 * time.Millisecond})
	silent := dial(rsocket.Config{KeepAlive: uverbs.None, Linger: 100 * time.Millisecond})
	plain := dial(rsocket.Config{KeepAlive: uverbs.None})

	shut()
	defer open()
	Check(t, ErrOf(io.WriteString(lingering, "lost")))
	wantTimeout(t, lingering.Close(), syscall.ETIMEDOUT, "may be lost", "within 100ms")
	Check(t, silent.Close())
	replace(t, rsocket.DefaultLinger, 50*time.Millisecond)
	Check(t, ErrOf(io.WriteString(plain, "late")))
	wantTimeout(t, plain.CloseWrite(), syscall.ETIMEDOUT, "may be lost", "within 50ms")
	wantTimeout(t, plain.Close(), syscall.ETIMEDOUT, "may be lost", "within 50ms")
	wantTimeout(t, ErrOf(probing.Read(make([]byte, 1))), syscall.ETIMEDOUT)
	wantTimeout(t, ErrOf(probing.Write([]byte{1})), syscall.ETIMEDOUT)
	Check(t, probing.Close())
}

func TestDeviceRemoval(t *testing.T) {
	rdmatest.NeedRC(t)
	rdmatest.Slow(t)
	_, on := rdmatest.NeedPair(t)
	remove, restore := cmtest.Plug(t, on)
	noLeaks(t)
	ln, err := rsocket.Listen(":0")
	Check(t, err)
	defer ln.Close()
	port := uint16(ln.Addr().(*net.TCPAddr).Port)
	// The device comes back under the same name, and the listener on every address serves both.
	dial := func() (client, server *rsocket.Conn) {
		eventually(t, "the device works", func() bool {
			client, err = rsocket.Dial(testContext(t), rdmacm.Addr{IP: on.Addr, Port: port}.String())
			return err == nil
		})
		return keep(t)(client, nil), keep(t)(ln.AcceptConn())
	}
	client, server := dial()
	bound := listen(t, on, rsocket.ListenConfig{})
	say(t, client, server, "hello")
	read := background(func() error { return ErrOf(client.Read(make([]byte, 1))) })
	parkedIn(t, "awaitData")

	// This returns only once the device has been let go of, and the test closes nothing.
	remove()
	wantError(t, ErrOf(bound.Accept()), uverbs.ErrRemoved)
	for _, err := range []error{read(), ErrOf(server.Write([]byte{1}))} {
		// Whichever end is told first disconnects on the other.
		if !errors.Is(err, uverbs.ErrRemoved) {
			wantError(t, err, syscall.ECONNRESET)
		}
	}
	restore()
	newClient, newServer := dial()
	Check(t, errors.Join(client.Close(), server.Close()))
	say(t, newClient, newServer, "hello again")
	Check(t, errors.Join(newClient.Close(), newServer.Close(), bound.Close(), ln.Close()))
}

// beforeFirstAccept runs f just before a listener first accepts a request.
func beforeFirstAccept(t *testing.T, f func(*uverbs.QP)) {
	var once sync.Once
	replace(t, rsocket.AcceptRequest, func(r *rdmacm.Request, ctx context.Context, qp *uverbs.QP, p *rdmacm.Params) (*rdmacm.Conn, error) {
		once.Do(func() { f(qp) })
		return r.Accept(ctx, qp, p)
	})
}

// A server whose handshake fails on its own side says why, and goes on.
func testFailedAccept(t *testing.T, on rdmatest.End) {
	beforeFirstAccept(t, func(qp *uverbs.QP) { _ = qp.Close() })
	ln := listen(t, on, rsocket.ListenConfig{Config: tiny, Backlog: 1})
	defer time.AfterFunc(hangTimeout, func() { ln.Close() }).Stop()
	wantError(t, ErrOf(rsocket.Dial(testContext(t), ln.Addr().String())), syscall.ECONNREFUSED)
	_, err := ln.Accept()
	wantError(t, err, uverbs.ErrClosed, "rdmacm: accept")
	if op, _ := errors.AsType[*net.OpError](err); !op.Temporary() {
		t.Error("the error is not temporary")
	}
	client, server := connect(t, rsocket.Dialer{Config: tiny}, ln)
	say(t, client, server, "the listener goes on")
}

func TestAcceptPassesOverAPeerThatLeft(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	dialing, giveUp := context.WithCancel(testContext(t))
	defer giveUp()
	left, leave := context.WithCancel(t.Context())
	defer leave()
	beforeFirstAccept(t, func(*uverbs.QP) {
		giveUp()
		<-left.Done()
	})
	ln := listen(t, local, rsocket.ListenConfig{Config: tiny, Backlog: 1})
	wantError(t, ErrOf(rsocket.Dial(dialing, ln.Addr().String())), context.Canceled)
	leave()
	client, server := connect(t, rsocket.Dialer{Config: tiny}, ln)
	say(t, client, server, "the next one is accepted")
}
