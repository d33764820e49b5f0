//go:build linux

package rdmacm_test

import (
	"bufio"
	"bytes"
	"fmt"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// gidFor returns the GID that stands for one of an end's addresses.
func gidFor(t testing.TB, on rdmatest.End, ip netip.Addr) netip.Addr {
	if !infiniBand {
		return ip
	}
	text, err := os.ReadFile("/sys/class/infiniband/" + on.Device + "/ports/1/gids/0")
	Check(t, err)
	return netip.MustParseAddr(strings.TrimSpace(string(text)))
}

// wantAddress checks where packets go. Within an InfiniBand subnet they need no routing header, and so no GID.
func wantAddress(t *testing.T, got uverbs.Address, to rdmatest.End, ip netip.Addr) {
	t.Helper()
	var lid uverbs.LID
	if infiniBand {
		ip, lid = netip.Addr{}, map[string]uverbs.LID{"mlx5_0": 2, "mlx5_1": 3}[to.Device]
	}
	if got.GID != ip || infiniBand && got.LID != lid {
		t.Errorf("packets for %s go to %+v, want GID %v and LID %d", to.Device, got, ip, lid)
	}
}

// It has no IPv6 form, since the kernel routes that through lo between any two addresses of one machine.
func TestBetweenTwoDevices(t *testing.T) {
	ctx := start(t)
	a, b := rdmatest.NeedPair(t)
	client, server := &end{config: uverbs.QPConfig{InitiatorDepth: 1}}, &end{}
	req := across(ctx, t, a, b, client, server)
	if l := client.conn.Link; l.Device != a.Device || req.Device != b.Device || req.Remote != l.Local ||
		l.Path.DGID.Unmap() != gidFor(t, b, b.Addr) || req.Path.DGID.Unmap() != gidFor(t, a, a.Addr) {
		t.Errorf("the route is %+v, and the request %+v", l, req.Link)
	}
	wantAddress(t, query(t, client.qp).Address, b, b.Addr)
	wantAddress(t, query(t, server.qp).Address, a, a.Addr)
	say(ctx, t, client, server, "ping")
	say(ctx, t, server, client, "pong")
	const size = 10_000
	written := bytes.Repeat([]byte("0123456789"), size/10)
	copy(client.mr.Bytes(), written)
	send(t, client.qp,
		work.Send{Op: work.Write, SGL: []work.SGE{client.mr.Slice(0, size)}, Remote: server.mr.Remote(size)},
		work.Send{Op: work.Read, SGL: []work.SGE{client.mr.Slice(size, size)}, Remote: server.mr.Remote(size)})
	client.complete(ctx, t, 2)
	if !bytes.Equal(server.mr.Bytes()[size:][:size], written) || !bytes.Equal(client.mr.Bytes()[size:][:size], written) {
		t.Error("the write or the read moved the wrong bytes")
	}
	Check(t, client.conn.Disconnect(ctx))
	WantError(t, ended(ctx, t, server.conn), rdmacm.ErrDisconnected)

	from, to := newSide(t, a.Device), newSide(t, b.Device)
	serving, ln := to.datagramQP(t, 1), listen(t, at(b.Addr, 0), &rdmacm.ListenConfig{Transport: uverbs.UD})
	route := resolve(ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: a.Addr}})
	answered := rdmatest.Background(func() (*rdmacm.Service, error) { return route.Lookup(ctx, nil) })
	Check(t, next(ctx, t, ln).Answer(serving, nil))
	service, err := answered()
	Check(t, err)
	wantAddress(t, service.Address, b, b.Addr)
	send(t, from.datagramQP(t, 0), work.Send{Inline: []byte("hi"), To: from.dest(t, *service)})
	to.receive(ctx, t, 1, work.GRHSize+2)
}

func TestIPv6GroupOnInfiniBand(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	ctx := start(t)
	member := func(on rdmatest.End, config *rdmacm.JoinConfig) (*end, *rdmacm.Membership) {
		e := &end{side: newSide(t, on.Device)}
		e.qp = e.datagramQP(t, 1)
		m, err := resolve(ctx, t, "[ff0e::1]:0", &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: on.Addr6}}).Join(ctx, e.qp, config)
		Check(t, err)
		t.Cleanup(func() { Check(t, m.Close()) })
		return e, m
	}
	receiver, _ := member(b, nil)
	sender, m := member(a, &rdmacm.JoinConfig{SendOnly: true})
	send(t, sender.qp, work.Send{Inline: []byte("all"), To: sender.dest(t, m.Service)})
	receiver.receive(ctx, t, 1, work.GRHSize+3)
}

// On InfiniBand an address only finds the path.
func TestConnectionOutlivesItsIPoIBAddress(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5)
	ctx := start(t)
	cmtest.AddAddress(t, local, "192.0.2.9/32")
	ln := listen(t, "192.0.2.9:0", nil)
	client, server := &end{}, &end{}
	join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, client, server)
	rdmatest.Run(t, "ip", "addr", "del", "192.0.2.9/32", "dev", local.Link)
	Check(t, ln.Err())
	say(ctx, t, client, server, "ping")
	Check(t, client.conn.Disconnect(ctx))
	WantError(t, ended(ctx, t, server.conn), rdmacm.ErrDisconnected)
}

func TestNativeAddress(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	ctx := start(t)
	shut, open := cmtest.Gate(t, a)
	from, to := rdmacm.Addr{GID: gidFor(t, a, a.Addr)}, rdmacm.Addr{GID: gidFor(t, b, b.Addr)}
	serve := func(transport uverbs.Transport) (*rdmacm.Listener, func() *rdmacm.Route) {
		ln, err := rdmacm.ListenAddr(to, &rdmacm.ListenConfig{Transport: transport})
		Check(t, err)
		t.Cleanup(func() { Check(t, ln.Close()) })
		service := ln.Addr()
		if service.GID != to.GID || service.PKey != 0xffff || service.ServiceID>>16 != 0x13f || uint16(service.ServiceID) == 0 || ln.Device() != b.Device {
			t.Errorf("the listener is at %s, on %q", service, ln.Device())
		}
		return ln, func() *rdmacm.Route {
			route, err := rdmacm.ResolveAddr(ctx, service, &rdmacm.RouteConfig{Transport: transport, Source: from})
			Check(t, err)
			if l := route.Link; l.Device != a.Device || l.Port != 1 || l.PKey != 0xffff || l.Remote != service || l.Local.GID != from.GID || l.Path.DLID != 3 {
				t.Errorf("the route is %+v", l)
			}
			return route
		}
	}
	question := bytes.Repeat([]byte{7}, 216)
	ln, route := serve(uverbs.UD)
	_, err := route().Lookup(ctx, question)
	WantError(t, err, uverbs.ErrInvalid, "must begin with a zero byte")
	question[0] = 0
	asking := route()
	answered := rdmatest.Background(func() (*rdmacm.Service, error) { return asking.Lookup(ctx, question) })
	req := next(ctx, t, ln)
	if req.Device != b.Device || req.Local != ln.Addr() || !bytes.Equal(req.PrivateData, question) {
		t.Errorf("the request is %+v", req)
	}
	Check(t, req.Reject([]byte("no QP")))
	_, err = answered()
	_ = wantRejection(t, err, cm.ReasonConsumer, "no QP")

	ln, route = serve(uverbs.RC)
	client, server := &end{side: newSide(t, a.Device), params: &rdmacm.Params{PrivateData: question[:92]}}, &end{side: newSide(t, b.Device)}
	if req := join(ctx, t, route(), ln, client, server); !bytes.Equal(req.PrivateData, question[:92]) {
		t.Errorf("the request is %+v", req)
	}
	say(ctx, t, client, server, "ping")

	_, err = rdmacm.ListenAddr(rdmacm.Addr{GID: to.GID, ServiceID: 1 << 40}, nil)
	WantError(t, err, uverbs.ErrInvalid, "ServiceID")

	shut()
	defer open()
	_, err = rdmacm.ResolveAddr(ctx, ln.Addr(), &rdmacm.RouteConfig{Source: from, Timeout: 100 * time.Millisecond})
	WantError(t, err, syscall.ETIMEDOUT, "find the path", "subnet manager")
}

// Each side creates a QP and modifies it three times. The client also asks for its state first.
func TestFirmwareCommandsOfAHandshake(t *testing.T) {
	rdmatest.Slow(t)
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE))
	ctx := start(t)
	// The driver has commands of its own now and then.
	least := func(handshake func()) int {
		handshake()
		n, before := math.MaxInt, adapter.Commands()
		for range 3 {
			handshake()
			after := adapter.Commands()
			n, before = min(n, after-before), after
		}
		return n
	}
	s, ln := newSide(t, local.Device), listen(t, at(ipv4, 0), nil)
	ours := least(func() { join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, &end{side: s}, &end{side: s}) })
	theirs := least(librdmacmHandshakes(t))
	if t.Logf("a handshake takes %d commands, and %d with librdmacm", ours, theirs); ours > theirs || ours < 8 {
		t.Error("want 8 at least, and no more than librdmacm")
	}
	if n := least(func() { listen(t, ":0", nil) }); n != 0 {
		t.Errorf("Listen takes %d commands", n)
	}
}

// librdmacmHandshakes returns what has a C program make one more connection to itself.
func librdmacmHandshakes(t *testing.T) func() {
	cmd := exec.Command(rdmatest.CProgram(t, "handshake"), ipv4.String(), "7471")
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	Check(t, err)
	out, err := cmd.StdoutPipe()
	Check(t, err)
	Check(t, cmd.Start())
	t.Cleanup(func() {
		Check(t, in.Close())
		Check(t, cmd.Wait())
	})
	lines := bufio.NewScanner(out)
	hear := func(want string) {
		if !lines.Scan() || lines.Text() != want {
			t.Fatalf("the program said %q, want %q", lines.Text(), want)
		}
	}
	hear("ready")
	return func() {
		_, err := fmt.Fprintln(in)
		Check(t, err)
		hear("connected")
	}
}
