//go:build linux

package walk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

var cmSteps = []step{
	{3, func(w *walker) { w.listen(w.cmTransport()) }, "rdmacm.Listen ListenAddr"},
	{3, func(w *walker) { w.resolve(w.listener(w.cmTransport())) }, "Resolve ResolveAddr"},
	{10, func(w *walker) { w.handshake(uverbs.RC) }, "Route.Connect Request.Accept Reject Conn.NextEvent Disconnect"},
	{4, func(w *walker) { w.handshake(uverbs.UD) }, "Lookup Answer"},
	{2, (*walker).next, "Listener.Next"},
	{4, func(w *walker) { w.answerRequest(w.requests.pick(w, nil, nil)) }, "Request.Accept Answer Reject"},
	{3, (*walker).join, "Join"},
	{4, (*walker).useConn, "Conn.NextEvent Disconnect"},
	{2, func(w *walker) {
		for _, object := range []any{w.listeners.pick(w, nil, nil).v, w.conns.pick(w, nil, nil).v, w.groups.pick(w, nil, nil).v} {
			w.callGetters(object)
		}
	}, "Done Err Listener.Addr Listener.Device"},
	{2, func(w *walker) { closeOne(w, "rdmacm.Listener.Close", &w.listeners, (*rdmacm.Listener).Close) }, "rdmacm.Listener.Close"},
	{2, func(w *walker) { closeOne(w, "rdmacm.Route.Close", &w.routes, (*rdmacm.Route).Close) }, "Route.Close"},
	{3, func(w *walker) { closeOne(w, "rdmacm.Conn.Close", &w.conns, (*rdmacm.Conn).Close) }, "rdmacm.Conn.Close"},
	{2, func(w *walker) { closeOne(w, "rdmacm.Membership.Close", &w.groups, (*rdmacm.Membership).Close) }, "Membership.Close"},
}

// badAddresses need no name service.
var badAddresses = []string{"", "192.0.2.1", "192.0.2.1:65536", "192.0.2.1:-1", "[fe80::1]:7", "[fe80::1%nowhere]:7", "[::1"}

func (w *walker) cmTransport() uverbs.Transport {
	return oneOf(w, uverbs.RC, uverbs.RC, uverbs.UD)
}

func (w *walker) badAddr(good rdmacm.Addr) rdmacm.Addr {
	return orBad(w, "Addr", good, rdmacm.Addr{}, rdmacm.Addr{IP: ownIPv4, GID: ownIPv6}, rdmacm.Addr{IP: ownIPv4, ServiceID: 1})
}

func (w *walker) listen(transport uverbs.Transport) *listener {
	config := &rdmacm.ListenConfig{
		Transport: orBad(w, "Transport", transport, uverbs.UC, 255), Backlog: orBad(w, "Backlog", mayBe(w, 0, 1, 1<<32, math.MaxInt), -1, math.MinInt),
	}
	if *config == (rdmacm.ListenConfig{}) {
		config = nil
	}
	local := rdmacm.Addr{IP: orBad(w, "address", oneOf(w, ownIPv4, ownIPv6, netip.IPv6Unspecified()), vacant)}
	if other := w.listeners.find(w, nil); other != nil {
		local.Port = mayBe(w, 0, other.v.Addr().Port)
	}
	it, call := &listener{facts: facts{transport: transport}}, "rdmacm.Listen"
	var err error
	if w.chance(2) {
		it.v, err = rdmacm.Listen(orBad(w, "address", local.String(), badAddresses...), config)
	} else {
		call = "rdmacm.ListenAddr"
		it.v, err = rdmacm.ListenAddr(w.badAddr(local), config)
	}
	return keep(w, call, &w.listeners, it, err)
}

func (w *walker) listener(transport uverbs.Transport) *listener {
	return w.listeners.pick(w, func(l *listener) bool { return l.transport == transport }, func(w *walker) *listener { return w.listen(transport) })
}

// reachable replaces a wildcard, and the address of a listener that was never made.
func reachable(a rdmacm.Addr) rdmacm.Addr {
	if !a.IP.IsValid() || a.IP.IsUnspecified() {
		a.IP = ownIPv4
	}
	return a
}

func (w *walker) resolve(l *listener) *route {
	w.mustFail = ""
	remote := reachable(l.v.Addr())
	if d := w.socketListeners.find(w, nil); d != nil {
		remote = mayBe(w, remote, reachable(cmAddr(d.v.Addr())))
	}
	remote.IP = mayBe(w, remote.IP, vacant, netip.IPv6Loopback(), unrouted)
	return w.resolveAddr(remote, l.transport)
}

func (w *walker) resolveAddr(remote rdmacm.Addr, transport uverbs.Transport) *route {
	config := &rdmacm.RouteConfig{
		Transport: orBad(w, "Transport", transport, uverbs.UC), Timeout: w.duration("Timeout", mayBe[time.Duration](w, 0, 1, math.MaxInt64)),
		Source: mayBe(w, rdmacm.Addr{}, rdmacm.Addr{IP: ownIPv6}, rdmacm.Addr{IP: vacant}), ReuseAddr: w.chance(4),
		TrafficClass: mayBe[uint8](w, 0, 255), Path: orBad(w, "Path", nil, new(mad.PathRecord)),
	}
	it := &route{facts: facts{transport: transport, multicast: remote.IP.IsMulticast()}}
	if it.multicast {
		config.Source.IP = ownIPv4
	}
	if *config == (rdmacm.RouteConfig{}) {
		config = nil
	}
	call := "rdmacm.Resolve"
	var err error
	if w.chance(2) {
		it.v, err = rdmacm.Resolve(w.context(w.ctx), orBad(w, "address", remote.String(), badAddresses...), config)
	} else {
		call = "rdmacm.ResolveAddr"
		it.v, err = rdmacm.ResolveAddr(w.context(w.ctx), w.badAddr(remote), config)
	}
	return keep(w, call, &w.routes, it, err)
}

const (
	privateMark = "walk"
	privateSize = 40
)

func (w *walker) privateData() []byte {
	return orBad(w, "PrivateData", oneOf(w, nil, append([]byte(privateMark), content(w.Uint64(), privateSize)...)), noise[:300])
}

func (w *walker) checkPrivateData(data []byte) {
	if data, ours := bytes.CutPrefix(data, []byte(privateMark)); ours {
		if len(data) < privateSize || !bytes.Equal(data[:privateSize], content(binary.LittleEndian.Uint64(data), privateSize)) || !zeros(data[privateSize:]) {
			w.fail("private data arrived as %x", data)
		}
		w.counts.add("pieces of private data checked", 1)
	}
}

func (w *walker) params() *rdmacm.Params {
	if w.chance(4) {
		return nil
	}
	return &rdmacm.Params{
		PrivateData: w.privateData(), MinRNRTimer: w.duration("MinRNRTimer", 50*time.Millisecond),
		ACKTimeout: w.duration("ACKTimeout", oneOf(w, 0, 0, time.Second)), Retries: w.number("Retries", w.IntN(8)),
	}
}

// handshake sends a request to a listener, and usually has the listener answer it.
func (w *walker) handshake(transport uverbs.Transport) {
	l := w.careful().listener(transport)
	r := w.routes.pick(w, func(*route) bool { return w.careless() }, func(w *walker) *route { return w.resolve(l) })
	ctx := w.context(w.ctx)
	if transport == uverbs.UD {
		data := w.privateData()
		w.inBackground(func(w *walker) {
			service, err := r.v.Lookup(ctx, data)
			if r.closed.Store(true); w.checkHandshake("rdmacm.Route.Lookup", err) {
				w.checkPrivateData(service.PrivateData)
			}
		})
	} else {
		qp, params := w.freshQP(&transport), w.params()
		w.inBackground(func(w *walker) {
			c, err := r.v.Connect(ctx, qp.v, params)
			r.closed.Store(true)
			w.connected("rdmacm.Route.Connect", qp, c, err)
		})
	}
	if w.misuses() {
		return
	}
	soon, cancel := context.WithTimeout(w.ctx, 3*w.callTime())
	defer cancel()
	if req := w.careful().takeRequest(soon, l); req != nil && !w.misuses() {
		w.answerRequest(req)
	}
}

func (w *walker) checkHandshake(call string, err error) bool {
	if rejection, ok := errors.AsType[*rdmacm.RejectError](err); ok {
		w.checkPrivateData(rejection.PrivateData)
	}
	return w.did(call, err)
}

func (w *walker) connected(call string, qp *queuePair, c *rdmacm.Conn, err error) {
	if !w.checkHandshake(call, err) {
		return
	}
	w.checkPrivateData(c.PrivateData)
	w.conns.add(&conn{v: c})
	attr, _ := qp.v.Query() // It may be closed.
	if peer := w.qps.find(w, func(other *queuePair) bool { return other.v.Number() == attr.DestQP }); peer != nil {
		qp.peer.Store(peer)
		qp.ready.Store(true)
	}
}

func (w *walker) takeRequest(ctx context.Context, l *listener) *request {
	req, err := l.v.Next(ctx)
	if err == nil {
		w.checkPrivateData(req.PrivateData)
	}
	return keep(w, "rdmacm.Listener.Next", &w.requests, &request{v: req, facts: facts{transport: l.transport}}, err)
}

func (w *walker) next() {
	l, ctx := w.listener(w.cmTransport()), w.context(context.Background())
	w.inBackground(func(w *walker) { w.takeRequest(ctx, l) })
}

func (w *walker) answerRequest(req *request) {
	switch {
	case w.chance(5):
		w.did("rdmacm.Request.Reject", req.v.Reject(w.privateData()))
	case (req.transport == uverbs.UD) != w.misuses():
		qp := w.datagramQP()
		w.mustFail = "" // Only its number is wanted.
		w.did("rdmacm.Request.Answer", req.v.Answer(qp.v, w.privateData()))
	default:
		ctx, qp, params := w.context(w.ctx), w.freshQP(new(uverbs.RC)), w.params()
		w.inBackground(func(w *walker) {
			c, err := req.v.Accept(ctx, qp.v, params)
			req.closed.Store(true)
			w.connected("rdmacm.Request.Accept", qp, c, err)
		})
		return
	}
	req.closed.Store(true)
}

func (w *walker) join() {
	r := w.routes.pick(w, func(r *route) bool { return r.multicast }, func(w *walker) *route {
		return w.resolveAddr(rdmacm.Addr{IP: oneOf(w, multicastGroups...)}, uverbs.UD)
	})
	m, err := r.v.Join(w.context(w.ctx), w.datagramQP().v, oneOf(w, nil, &rdmacm.JoinConfig{SendOnly: w.mustFail == ""}))
	r.closed.Store(true)
	keep(w, "rdmacm.Route.Join", &w.groups, &group{v: m}, err)
}

func (w *walker) useConn() {
	c, ctx := w.conns.pick(w, nil, nil), w.context(context.Background())
	w.inBackground(func(w *walker) {
		if w.chance(2) {
			w.tried("rdmacm.Conn.Disconnect", c.v.Disconnect(ctx))
			return
		}
		_, err := c.v.NextEvent(ctx)
		w.tried("rdmacm.Conn.NextEvent", err)
	})
}
