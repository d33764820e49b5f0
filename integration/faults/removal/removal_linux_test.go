package removal

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

var group = netip.MustParseAddr("239.1.2.3")

// Every kind of call is waiting when the fault comes, and every handshake is half done.
func TestWhileBlocked(t *testing.T) {
	rdmatest.Slow(t)
	waitedOut := false
	eachFault(t, share(0), 30*time.Second, func(r *round, _ *rand.Rand) {
		if r.fault.silences() && rdmatest.Soaking() && !waitedOut {
			r.waitsForSlow, waitedOut = true, true
		}
		r.waitOnDevice()
		r.waitOnConnections()
		afterwards := r.waitOnHandshakes()
		r.wantQuiet("while it waits")
		r.injectFault()
		afterwards()
		r.wantQuiet("after the fault")
	})
}

func (r *round) keep(l *qpState, err error) *qpState {
	r.t.Helper()
	Check(r.t, err)
	r.closing(l.close)
	return l
}

func (r *round) waitOnDevice() {
	l := r.keep(r.peer.connectByHand(r.fabric), nil)
	Check(r.t, l.transfer(r.ctx))
	r.start("CQ.Wait on a QP connected by hand", onDevice, func() error { return l.wait(r.ctx) })
	tableChanged := make(chan struct{}, 1)
	r.start("Device.NextEvent", onDevice, func() error {
		for {
			event, err := l.dev.NextEvent(r.ctx)
			if err != nil {
				return err
			}
			if event.Type == uverbs.EventGIDChange && r.struck.Load() && len(tableChanged) == 0 {
				tableChanged <- struct{}{}
			}
		}
	})
	if r.fault == addressRemoved { // This is all that the owner of an idle QP is told.
		r.closing(func() {
			select {
			case <-tableChanged:
			default:
				r.t.Error("no event told of the change to the GID table")
			}
		})
	}
	port, err := mad.Open(r.near.Device, 1)
	Check(r.t, err)
	r.closing(func() { port.Close() })
	Check(r.t, port.Listen(mad.ListenConfig{Class: mad.ClassVendor, ClassVersion: 1, OUI: 0x001405}))
	r.sendUnanswered(port)
	r.start("mad.Port.Receive", onPort, func() error { return ErrOf(port.Receive(r.ctx)) })
}

// sendUnanswered returns once a service has taken a request, which it will never answer.
func (r *round) sendUnanswered(service *mad.Port) {
	port, err := mad.Open(r.near.Device, 1)
	Check(r.t, err)
	client, err := mad.NewClient(port, &mad.ClientConfig{Timeout: time.Hour, Retries: uverbs.None})
	Check(r.t, err)
	r.closing(func() { client.Close() })
	local, err := port.Local()
	Check(r.t, err)
	to := mad.Addr{LID: local.LID}
	if local.Ethernet {
		to = mad.Addr{GID: r.near.Addr, GIDIndex: gidIndex(r.t, r.near)}
	}
	request := &mad.Message{
		Header: mad.Header{Class: mad.ClassVendor, ClassVersion: 1, Method: mad.MethodGet, Attr: 0x99}, Data: []byte{0, 0x00, 0x14, 0x05},
	}
	r.start("mad.Client.Do", onPort, func() error { return ErrOf(client.Do(r.ctx, to, request)) })
	ctx, cancel := context.WithTimeout(r.ctx, hangTimeout)
	defer cancel()
	Check(r.t, ErrOf(service.Receive(ctx)))
}

func (r *round) waitOnConnections() {
	l := r.keep(connect(r.ctx, r.near.Addr, r.far.Addr))
	Check(r.t, l.transfer(r.ctx))
	r.start("CQ.Wait on a connection", idleConn, func() error { return l.wait(r.ctx) })
	r.start("Conn.Done", idleConn, func() error { return l.ended(r.ctx) })
	r.start("Conn.NextEvent", idleConn, func() error {
		return repeat(func() error { return ErrOf(l.conn.NextEvent(r.ctx)) })
	})

	member, err := r.route(at(group, 0), uverbs.UD).Join(r.ctx, r.keep(newQPState(r.near.Device, datagrams)).qp, nil)
	Check(r.t, err)
	r.closing(func() { member.Close() })
	r.start("Membership.Done", onSubnet, func() error {
		select {
		case <-member.Done():
			return member.Err()
		case <-r.ctx.Done():
			return r.ctx.Err()
		}
	})

	reader, writer := r.dial(), r.dial()
	r.start("rsocket Read", stream, func() error { return ErrOf(reader.Read(make([]byte, 1))) })
	r.start("rsocket Write", stream, func() error { return ErrOf(writer.Write(make([]byte, 1<<20))) })
}

// waitOnHandshakes freezes the peer. It returns what takes the next step of those that it has left between two.
func (r *round) waitOnHandshakes() (afterwards func()) {
	conns, streams := r.listen()
	var requests [2]*rdmacm.Request
	for i := range requests {
		var err error
		r.peer.order("dial")
		requests[i], err = conns.Next(r.ctx)
		Check(r.t, err)
	}
	// With no keep-alives, only Close finds out.
	config := streamConfig
	config.KeepAlive, config.Linger = uverbs.None, time.Second
	lingering, err := dial(r.ctx, r.near.Addr, r.far.Addr, config)
	Check(r.t, err)
	r.closing(func() { lingering.Close() })
	leaving := r.keep(connect(r.ctx, r.near.Addr, r.far.Addr))
	Check(r.t, leaving.transfer(r.ctx))
	r.peer.freeze()

	r.start("Conn.Disconnect", disconnecting, func() error { return leaving.conn.Disconnect(r.ctx) })
	await(r.t, "the start of Disconnect", leaving.conn.Done())
	nobody := at(r.nobody(), connPort)
	r.start("Resolve", onSubnet, func() error { return ErrOf(resolve(r.ctx, r.near.Addr, nobody, uverbs.RC)) })
	r.start("Listener.Next", listening, func() error { return ErrOf(conns.Next(r.ctx)) })
	r.start("Listener.Next, again", listening, func() error { return ErrOf(conns.Next(r.ctx)) })
	r.start("rsocket Accept", listening, func() error { return ErrOf(streams.Accept()) })
	r.start("rsocket Dial", handshake, func() error { return ErrOf(dial(r.ctx, r.near.Addr, r.far.Addr, streamConfig)) })
	steps := func(when string, request *rdmacm.Request) func() {
		client, server := r.keep(newQPState(r.near.Device, uverbs.QPConfig{})), r.keep(newQPState(r.near.Device, uverbs.QPConfig{}))
		route, lookup := r.route(at(r.far.Addr, connPort), uverbs.RC), r.route(at(r.far.Addr, lookupPort), uverbs.UD)
		return func() {
			r.start("Connect "+when, handshake, func() error { return ErrOf(route.Connect(r.ctx, client.qp, nil)) })
			r.start("Accept "+when, handshake, func() error { return ErrOf(request.Accept(r.ctx, server.qp, nil)) })
			r.start("Lookup "+when, handshake, func() error { return ErrOf(lookup.Lookup(r.ctx, nil)) })
		}
	}
	steps("before the fault", requests[0])()
	late := steps("after the fault", requests[1])
	eventually(r.t, "Resolve, Dial, Connect, Accept and Lookup are waiting", func() bool {
		return strings.Count(rdmatest.Stacks(), "rdmacm.await(") == 5+1 // A membership waits there too.
	})
	return func() {
		late()
		r.closeAfterFault(lingering)
	}
}

func (r *round) closeAfterFault(c *rsocket.Conn) {
	closed := make(chan error, 1)
	go func() {
		_, err := c.Write([]byte("farewell"))
		r.checkCause("rsocket Write after the fault", stream, err)
		closed <- c.Close()
	}()
	err := await(r.t, "rsocket Close", closed)
	if r.checkCause("rsocket Close", stream, err); err == nil && r.fault.silences() {
		r.t.Error("rsocket Close did not report what was lost")
	}
}

// The fault comes at a seeded moment, while there is traffic of every kind, and everything is being set up over and over.
func TestWhileBusy(t *testing.T) {
	rdmatest.Slow(t)
	eachFault(t, share(1), 3*time.Minute, func(r *round, random *rand.Rand) {
		var warm sync.WaitGroup
		loop := func(name string, k kind, step func() error) {
			warm.Add(1)
			r.start(name, k, func() error {
				err := step()
				if warm.Done(); err != nil {
					return err
				}
				return repeat(func() error { return r.paced(step) })
			})
		}
		hand := r.keep(r.peer.connectByHand(r.fabric), nil)
		conns, streams := r.listen()
		r.start("Listener.Next", listening, func() error {
			return r.serveConns(r.ctx, conns, func(err error) { r.checkCause("Accept", handshake, err) })
		})
		r.start("rsocket Accept", listening, func() error {
			return r.serveStreams(r.ctx, streams, func(err error) { r.checkCause("an accepted stream", stream, err) })
		})
		loop("traffic on a QP connected by hand", byHand, func() error { return hand.transfer(r.ctx) })
		// On 6.1, a few of the connection manager's messages on a dead link deadlock Soft-RoCE, whoever sends them.
		if r.fault != interfaceDeleted || !rdmatest.OnKernel("6.1") {
			managed, c := r.keep(connect(r.ctx, r.near.Addr, r.far.Addr)), r.dial()
			r.peer.order("storm")
			loop("traffic on a connection", busyConn, func() error { return managed.transfer(r.ctx) })
			loop("traffic on a stream", stream, func() error { return bounce(c) })
			loop("Resolve, Connect and Disconnect", handshake, func() error { return visit(r.ctx, r.near.Addr, r.far.Addr) })
			loop("rsocket Dial and Close", handshake, func() error { return visitStream(r.ctx, r.near.Addr, r.far.Addr) })
			loop("Lookup", handshake, r.lookUp)
		}
		loop("Listen", onAddress, r.listenBriefly)
		loop("Join", onSubnet, r.joinBriefly)
		loop("Open and Drain", onDevice, r.openAndDrain)
		warm.Wait()
		time.Sleep(time.Duration(random.Int64N(int64(200 * time.Millisecond))))
		r.injectFault()
	})
}

// paced is step, but leaves the processors to others once the fault has come and gone.
func (r *round) paced(step func() error) error {
	if r.struck.Load() {
		time.Sleep(20 * time.Millisecond)
	}
	if err := step(); err != nil {
		return err
	}
	return r.ctx.Err()
}

func (r *round) lookUp() error {
	route, err := resolve(r.ctx, r.near.Addr, at(r.far.Addr, lookupPort), uverbs.UD)
	if err != nil {
		return err
	}
	question := make([]byte, 8)
	pattern(question)
	service, err := route.Lookup(r.ctx, question)
	if err == nil && !bytes.HasPrefix(service.PrivateData, question) {
		return errCorrupt
	}
	return err
}

func (r *round) listenBriefly() error {
	ln, err := rdmacm.ListenAddr(at(r.near.Addr, 0), nil)
	if err != nil {
		return err
	}
	return ln.Close()
}

func (r *round) joinBriefly() error {
	route, err := resolve(r.ctx, r.near.Addr, at(group, 0), uverbs.UD)
	if err != nil {
		return err
	}
	defer route.Close()
	l, err := newQPState(route.Device, datagrams)
	if err != nil {
		return err
	}
	defer l.close()
	member, err := route.Join(r.ctx, l.qp, nil)
	if err != nil {
		return err
	}
	return member.Close()
}

func (r *round) openAndDrain() error {
	l, err := newQPState(r.near.Device, uverbs.QPConfig{})
	if err != nil {
		return err
	}
	defer l.close()
	// A receive that was posted in INIT is flushed like any other.
	ctx, cancel := context.WithTimeout(r.ctx, hangTimeout)
	defer cancel()
	done, err := l.qp.Drain(ctx)
	if err == nil && len(done) != 1 {
		r.t.Errorf("Drain returned %v, want the one receive", done)
	}
	return err
}

func (r *round) route(to rdmacm.Addr, transport uverbs.Transport) *rdmacm.Route {
	r.t.Helper()
	route, err := resolve(r.ctx, r.near.Addr, to, transport)
	Check(r.t, err)
	r.closing(func() { route.Close() })
	return route
}

func (r *round) dial() *rsocket.Conn {
	r.t.Helper()
	c, err := dial(r.ctx, r.near.Addr, r.far.Addr, streamConfig)
	Check(r.t, err)
	r.closing(func() { c.Close() })
	Check(r.t, bounce(c))
	return c
}

func repeat(step func() error) (err error) {
	for err == nil {
		err = step()
	}
	return err
}
