//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestConnect(t *testing.T) {
	ctx := start(t)
	hosts, err := os.ReadFile("/etc/hosts")
	Check(t, err)
	// The name's first address has no RDMA device.
	rdmatest.Run(t, "ip", "addr", "add", "198.51.100.99/32", "dev", "lo")
	defer rdmatest.Run(t, "ip", "addr", "del", "198.51.100.99/32", "dev", "lo")
	names := "\n198.51.100.99 storage-7\n" + ipv4.String() + " storage-7\n"
	Check(t, os.WriteFile("/etc/hosts", append(slices.Clone(hosts), names...), 0o644))
	t.Cleanup(func() { Check(t, os.WriteFile("/etc/hosts", hosts, 0o644)) })

	for _, c := range []struct {
		listen, host string
		ip           netip.Addr
	}{
		{at(ipv4, 0), ipv4.String(), ipv4},
		{at(ipv6, 0), ipv6.String(), ipv6},
		{":0", ipv4.String(), ipv4},
		{":0", ipv6.String(), ipv6},
		{"0.0.0.0:0", "storage-7", ipv4},
	} {
		t.Run(c.listen+" from "+c.host, func(t *testing.T) {
			ln := listen(t, c.listen, nil)
			service := rdmacm.Addr{IP: c.ip, Port: ln.Addr().Port}
			route := resolve(ctx, t, net.JoinHostPort(c.host, fmt.Sprint(service.Port)), nil)
			gid := gidFor(t, local, c.ip)
			if l := route.Link; l.Device != local.Device || l.Port != 1 || l.PKey != 0xffff || l.Remote != service || l.Local.IP != c.ip ||
				l.Local.Port == 0 || l.Path.DGID.Unmap() != gid || l.Path.MTU != mad.MTU4096 {
				t.Errorf("the route is %+v", l)
			}
			client, server := &end{params: &rdmacm.Params{PrivateData: []byte("hello")}}, &end{params: &rdmacm.Params{PrivateData: []byte("welcome")}}
			req := join(ctx, t, route, ln, client, server)
			if l := req.Link; l.Device != local.Device || l.Port != 1 || l.PKey != 0xffff || l.Local != service || l.Remote != route.Local || l.Path.SGID.Unmap() != gid {
				t.Errorf("the request is %+v", l)
			}
			if client.conn.Link != route.Link || server.conn.Link != req.Link {
				t.Errorf("the connections are %+v and %+v", client.conn.Link, server.conn.Link)
			}
			if !bytes.Equal(req.PrivateData, padded("hello", 56)) || !bytes.Equal(client.conn.PrivateData, padded("welcome", 196)) {
				t.Errorf("the private data is %q and %q", req.PrivateData, client.conn.PrivateData)
			}
			say(ctx, t, client, server, "ping")
			say(ctx, t, server, client, "pong")
		})
	}
}

func TestLinkLocal(t *testing.T) {
	ctx := start(t)
	cmtest.AddAddress(t, local, "fe80::77/64")
	ip := netip.MustParseAddr("fe80::77%" + local.Link)
	client, server := &end{params: &rdmacm.Params{ACKTimeout: 1 << 30}}, &end{}
	ln := listen(t, at(ip, 0), nil)
	join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, client, server)
	if ln.Addr().IP != ip || client.conn.Remote != ln.Addr() {
		t.Errorf("%s was reached at %s", ln.Addr(), client.conn.Remote)
	}
	say(ctx, t, client, server, "ping")
}

func TestDisconnect(t *testing.T) {
	ctx := start(t)
	for _, how := range []string{"client disconnects", "server disconnects", "client closes", "server closes"} {
		t.Run(how, func(t *testing.T) {
			client, server := &end{config: uverbs.QPConfig{InitiatorDepth: 4}}, &end{}
			pair(ctx, t, client, server)
			Check(t, errors.Join(client.conn.Err(), server.conn.Err()))
			response, err := client.conn.NextEvent(ctx)
			Check(t, err)
			if want := (rdmacm.Event{Type: rdmacm.EventResponse, Depths: negotiation.Offer{ResponderResources: 4}}); response != want {
				t.Errorf("the client's first event is %+v", response)
			}
			wantEvent(ctx, t, server.conn, rdmacm.EventEstablished)

			first, second := client, server
			if strings.HasPrefix(how, "server") {
				first, second = server, client
			}
			first.post(t, first.qp, 1)
			second.post(t, second.qp, 1)
			if strings.HasSuffix(how, "closes") {
				Check(t, first.conn.Close())
			} else {
				Check(t, first.conn.Disconnect(ctx)) // The other application does nothing to answer.
				wantEvent(ctx, t, first.conn, rdmacm.EventDisconnected)
			}
			WantError(t, ended(ctx, t, first.conn), uverbs.ErrClosed, "this side")
			WantError(t, ended(ctx, t, second.conn), rdmacm.ErrDisconnected, second.conn.Remote.String())
			for _, e := range []*end{first, second} {
				wantState(t, e.qp, uverbs.StateError)
				c := e.next(ctx, t)
				WantError(t, c.Err(), work.Flushed)
			}
			wantEvent(ctx, t, second.conn, rdmacm.EventDisconnected)
			Check(t, second.conn.Disconnect(ctx))
			if how == "client closes" {
				wantEvent(ctx, t, second.conn, rdmacm.EventTimeWaitExit)
				wantIDs(t, 1) // Only the listener's is left, although the second has not been closed.
			}
			Check(t, first.conn.Close())
			for err = nil; err == nil; {
				_, err = first.conn.NextEvent(ctx)
			}
			WantError(t, err, uverbs.ErrClosed)
		})
	}
}

func wantEvent(ctx context.Context, t *testing.T, conn *rdmacm.Conn, want rdmacm.EventType) {
	t.Helper()
	e, err := conn.NextEvent(ctx)
	Check(t, err)
	if e.Type != want || e.Status != 0 {
		t.Errorf("got event %+v, want %s", e, want)
	}
}

func wantRejection(t *testing.T, err error, reason cm.Reason, words ...string) *rdmacm.RejectError {
	t.Helper()
	WantError(t, err, syscall.ECONNREFUSED, words...)
	rejection, ok := errors.AsType[*rdmacm.RejectError](err)
	if !ok || rejection.Reason != reason {
		t.Fatalf("got %v, want a rejection for %s", err, reason)
	}
	return rejection
}

func TestReject(t *testing.T) {
	ctx := start(t)
	ln, s := listen(t, at(ipv4, 0), nil), newSide(t, local.Device)
	qp := s.qp(t, uverbs.QPConfig{})
	route := resolve(ctx, t, ln.Addr().String(), nil)
	connected := connecting(ctx, route, qp, nil)
	req := next(ctx, t, ln)
	Check(t, req.Reject([]byte("wrong password")))
	_, err := connected()
	rejection := wantRejection(t, err, cm.ReasonConsumer, "rejected by the application", `"wrong password"`, ln.Addr().String())
	if !bytes.Equal(rejection.PrivateData, padded("wrong password", 148)) {
		t.Errorf("the data is %q", rejection.PrivateData)
	}
	WantError(t, req.Reject(nil), uverbs.ErrClosed, "only once")
	_, err = route.Connect(ctx, qp, nil)
	WantError(t, err, uverbs.ErrClosed, "only once")

	// The same QP can try again.
	connected = connecting(ctx, resolve(ctx, t, ln.Addr().String(), nil), qp, nil)
	accepted, err := next(ctx, t, ln).Accept(ctx, s.qp(t, uverbs.QPConfig{}), nil)
	Check(t, err)
	conn, err := connected()
	Check(t, err)
	Check(t, errors.Join(conn.Close(), accepted.Close()))
}

func TestSourceAddressAndTOS(t *testing.T) {
	ctx := start(t)
	source := rdmacm.Addr{IP: netip.AddrFrom4([4]byte(append(ipv4.AsSlice()[:3], 9))), Port: 4000}
	cmtest.AddAddress(t, local, source.IP.String()+"/24")
	client, server := &end{}, &end{}
	ln := listen(t, at(ipv4, 0), nil)
	config := &rdmacm.RouteConfig{Source: source, TrafficClass: 0x68, ReuseAddr: true}
	// An ACKTimeout makes Connect resolve again, which must lose none of this.
	client.params = &rdmacm.Params{ACKTimeout: 1 << 30}
	if req := join(ctx, t, resolve(ctx, t, ln.Addr().String(), config), ln, client, server); req.Remote != source {
		t.Errorf("the request came from %s", req.Remote)
	}
	there, back := query(t, client.qp).Address, query(t, server.qp).Address
	wantAddress(t, there, local, ipv4)
	wantAddress(t, back, local, source.IP)
	// On InfiniBand the class goes only into the query for a path.
	if !infiniBand && (there.Source.Addr != source.IP || there.TrafficClass != 0x68 || back.TrafficClass != 0x68) {
		t.Errorf("the client sends to %+v, and the server to %+v", there, back)
	}
	say(ctx, t, client, server, "ping")

	resolve(ctx, t, ln.Addr().String(), config)
	_, err := rdmacm.Resolve(ctx, ln.Addr().String(), &rdmacm.RouteConfig{Source: source})
	WantError(t, err, syscall.EADDRINUSE)
}

func TestListenAgain(t *testing.T) {
	ctx := start(t)
	ln := listen(t, ":0", nil)
	address := at(ipv4, ln.Addr().Port)
	_, err := rdmacm.ListenAddr(ln.Addr(), nil)
	WantError(t, err, syscall.EADDRINUSE)
	_, err = rdmacm.Listen("192.0.2.77:0", nil)
	WantError(t, err, syscall.EADDRNOTAVAIL, "192.0.2.77 is this machine's")
	listen(t, address, &rdmacm.ListenConfig{Transport: uverbs.UD})

	client, server := &end{}, &end{}
	join(ctx, t, resolve(ctx, t, address, nil), ln, client, server)
	Check(t, ln.Close())
	_, err = ln.Next(ctx)
	WantError(t, err, uverbs.ErrClosed)
	listen(t, address, nil)
	say(ctx, t, client, server, "still here")
}

func TestSuppliedPath(t *testing.T) {
	ctx := start(t)
	ln := listen(t, at(ipv4, 0), nil)
	path := resolve(ctx, t, ln.Addr().String(), nil).Path
	path.MTU, path.TClass = mad.MTU512, 0x20
	if infiniBand { // A path that may leave the subnet has a routing header, which carries the class.
		path.HopLimit = 2
	}
	route := resolve(ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Path: &path})
	if route.Path != path {
		t.Errorf("the path is %+v, want %+v", route.Path, path)
	}
	client, server := &end{}, &end{}
	join(ctx, t, route, ln, client, server)
	for _, e := range []*end{client, server} {
		if attr := query(t, e.qp); attr.PathMTU != 512 || attr.Address.TrafficClass != 0x20 {
			t.Errorf("the QP has %+v", attr)
		}
	}
	say(ctx, t, client, server, "ping")
}

// The examples need a device, so they have no output comments and are run here.
func TestExamples(t *testing.T) {
	start(t)
	cmtest.AddAddress(t, local, "192.0.2.1/32")
	got := rdmatest.Printed(t, Example) + rdmatest.Printed(t, ExampleRoute_Lookup)
	if want := "hello, from a peer that may have 8 reads in flight\nhello\n"; got != want {
		t.Errorf("the examples printed %q", got)
	}
	eventually(t, "their goroutines close everything", func() bool { return len(managerFiles(t)) == 0 })
}
