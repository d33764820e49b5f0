//go:build linux

package rdmacm_test

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// readTooFar posts a read past the end of the peer's region.
func readTooFar(t testing.TB, from, to *end) {
	send(t, from.qp, work.Send{Op: work.Read, SGL: []work.SGE{from.mr.Slice(0, 16)}, Remote: to.mr.Remote(len(to.mr.Bytes()) - 6)})
}

// writeWithWrongKey posts a write that fails before anything is sent, and returns its status.
func writeWithWrongKey(t testing.TB, from, to *end) work.Status {
	sge := from.mr.Slice(0, 4096)
	sge.Key ^= 0x7700
	send(t, from.qp, work.Send{Op: work.Write, SGL: []work.SGE{sge}, Remote: to.mr.Remote(0)})
	if softRoCE {
		return work.LocalOperation
	}
	return work.LocalProtection
}

func TestConnEndsWithItsQP(t *testing.T) {
	ctx := start(t)
	// The server has no receives and no sends, so no completion tells it anything.
	connect := func(t *testing.T) (client, server *end) {
		client, server = &end{config: uverbs.QPConfig{InitiatorDepth: 1}}, &end{}
		pair(ctx, t, client, server)
		return client, server
	}
	t.Run("both fail", func(t *testing.T) {
		client, server := connect(t)
		readTooFar(t, client, server)
		if c := client.next(ctx, t); c.Status != work.RemoteAccess {
			t.Fatalf("the read gave %v", c.Err())
		}
		err := ended(ctx, t, client.conn)
		WantError(t, err, rdmacm.ErrQPFailed, "remote access error")
		if failed, ok := errors.AsType[*work.Error](err); !ok || failed.Status != work.RemoteAccess || failed.QP != client.qp.Number() {
			t.Errorf("%v does not hold the read's error", err)
		}
		if err = ended(ctx, t, server.conn); softRoCE || !errors.Is(err, rdmacm.ErrDisconnected) { // An adapter's event may come second.
			WantError(t, err, rdmacm.ErrQPFailed)
		}
		Check(t, errors.Join(client.conn.Disconnect(ctx), server.conn.Disconnect(ctx)))
	})
	t.Run("the completion is never polled", func(t *testing.T) {
		client, server := connect(t)
		status := writeWithWrongKey(t, client, server)
		WantError(t, ended(ctx, t, server.conn), rdmacm.ErrDisconnected)
		WantError(t, ended(ctx, t, client.conn), rdmacm.ErrQPFailed)
		WantError(t, client.conn.Err(), status)
		if c := client.next(ctx, t); c.Status != status {
			t.Errorf("the program's own poll gave %v", c.Err())
		}
	})
	t.Run("the peer does not notice", func(t *testing.T) {
		client, server := connect(t)
		rdmacm.IgnoreQP(client.qp)
		readTooFar(t, client, server)
		if softRoCE {
			WantError(t, ended(ctx, t, server.conn), rdmacm.ErrQPFailed, "no reason")
		} else {
			WantError(t, ended(ctx, t, server.conn), rdmacm.ErrQPFailed, "access violation by the peer")
		}
	})
	for name, stop := range map[string]func(*uverbs.QP) error{
		"closed":  (*uverbs.QP).Close,
		"drained": func(qp *uverbs.QP) error { _, err := qp.Drain(ctx); return err },
		"reset":   func(qp *uverbs.QP) error { return qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState) },
	} {
		t.Run(name, func(t *testing.T) {
			client, server := connect(t)
			Check(t, stop(client.qp))
			WantError(t, ended(ctx, t, client.conn), uverbs.ErrClosed, name, "its QP")
			WantError(t, ended(ctx, t, server.conn), rdmacm.ErrDisconnected)
		})
	}
	t.Run("recovered", func(t *testing.T) {
		client, server := connect(t)
		status := writeWithWrongKey(t, client, server)
		client.next(ctx, t)
		_, err := client.qp.Recover(ctx)
		Check(t, errors.Join(err, client.conn.Close()))
		WantError(t, client.conn.Err(), status)
		wantState(t, client.qp, uverbs.StateInit)
	})
}

func (t iwarp) failedQP() {
	client, server := t.end(uverbs.QPConfig{InitiatorDepth: 1}), t.end(uverbs.QPConfig{})
	t.join(client, server)
	readTooFar(t, client, server)
	WantError(t, ended(t.ctx, t, client.conn), rdmacm.ErrDisconnected)
	WantError(t, ended(t.ctx, t, server.conn), rdmacm.ErrDisconnected)

	// Soft-iWARP ends the connection before it completes the request (siw_qp_sq_process), so
	// the cause is sometimes too late to be named.
	for range 20 {
		client, server = t.pair()
		status := writeWithWrongKey(t, client, server)
		WantError(t, ended(t.ctx, t, server.conn), rdmacm.ErrDisconnected)
		err := ended(t.ctx, t, client.conn)
		if errors.Is(err, rdmacm.ErrQPFailed) {
			WantError(t, err, status)
			return
		}
		WantError(t, err, rdmacm.ErrDisconnected)
	}
	t.Error("no connection named its failed request")
}

// The kernel repeats a disconnection after about five seconds, so the cases share one outage.
func TestPeerIsToldAfterAnOutage(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	shut, open := cmtest.Gate(t, a)
	var clients, servers [4]*end
	for i := range clients {
		clients[i], servers[i] = &end{params: &rdmacm.Params{ACKTimeout: time.Millisecond, Retries: 1}}, &end{}
		if i == 1 { // This one's server is behind the gate.
			across(ctx, t, b, a, servers[i], clients[i])
		} else {
			across(ctx, t, a, b, clients[i], servers[i])
		}
	}
	closedClient, closedServer, failed, reused := clients[0], clients[1], clients[2], clients[3]
	shut()
	waiting := rdmatest.Background(func() (e rdmacm.Event, err error) {
		for err == nil {
			e, err = closedClient.conn.NextEvent(ctx)
		}
		return e, err
	})
	Check(t, errors.Join(closedClient.conn.Close(), closedClient.dev.Close(), closedServer.conn.Close(), reused.conn.Close()))
	_, err := waiting()
	WantError(t, err, uverbs.ErrClosed)
	WantError(t, closedClient.conn.Disconnect(ctx), uverbs.ErrClosed)
	send(t, failed.qp, work.Send{Op: work.Write})
	WantError(t, ended(ctx, t, failed.conn), work.RetriesExceeded)
	Check(t, failed.conn.Close())
	for _, server := range servers {
		Check(t, server.conn.Err())
	}
	open()

	// The server still has this QP's old connection, and refuses the first request as stale. Nor may
	// the old connection keep its port.
	_, err = reused.qp.Recover(ctx)
	Check(t, err)
	ln := listen(t, at(b.Addr, 0), nil)
	connected := connecting(ctx, resolve(ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Source: reused.conn.Local}), reused.qp, nil)
	served := rdmatest.Background(func() (*rdmacm.Conn, error) {
		request, err := ln.Next(ctx)
		if err != nil {
			return nil, err
		}
		return request.Accept(ctx, servers[3].side.qp(t, uverbs.QPConfig{}), nil)
	})
	conn, err := connected()
	Check(t, err)
	Check(t, errors.Join(closing(served()), conn.Close()))

	for _, server := range servers {
		WantError(t, ended(ctx, t, server.conn), rdmacm.ErrDisconnected)
	}
}

func TestNoWaitForThePeerIsEndless(t *testing.T) {
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	shut, open := cmtest.Gate(t, b)
	client, server := &end{}, &end{}
	across(ctx, t, a, b, client, server)
	ln := listen(t, at(b.Addr, 0), nil)
	toB := func(transport uverbs.Transport) *rdmacm.Route {
		return resolve(ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: a.Addr}, Transport: transport})
	}
	route, lookup := toB(uverbs.RC), toB(uverbs.UD)
	longWait, giveUp := context.WithCancel(ctx)
	defer giveUp()
	connected := connecting(longWait, toB(uverbs.RC), client.side.qp(t, uverbs.QPConfig{}), nil)
	request := next(ctx, t, ln)

	rdmacm.SetAnswerLimit(t, 50*time.Millisecond)
	shut()
	defer open()
	endless := t.Context()
	_, lookupErr := lookup.Lookup(endless, nil)
	for _, err := range []error{
		lookupErr, client.conn.Disconnect(endless),
		closing(route.Connect(endless, client.side.qp(t, uverbs.QPConfig{}), nil)),
		closing(request.Accept(endless, server.side.qp(t, uverbs.QPConfig{}), nil)),
	} {
		WantError(t, err, syscall.ETIMEDOUT, "did not answer within 50ms")
	}
	giveUp() // A call with a deadline of its own is still waiting.
	WantError(t, closing(connected()), context.Canceled)

	// Nor are their IDs kept for ever.
	Check(t, errors.Join(client.conn.Close(), server.conn.Close(), ln.Close()))
	wantIDs(t, 1)
}

func (t iwarp) silentPeer() {
	rdmacm.SetAnswerLimit(t, 50*time.Millisecond)
	address, accept := t.tcpPeer()
	err := closing(t.route(address).Connect(t.Context(), t.qp(), nil))
	WantError(t, err, syscall.ETIMEDOUT, "did not answer within 50ms")
	Check(t, accept().Close())
}
