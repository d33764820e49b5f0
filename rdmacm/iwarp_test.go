//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// iwarp is a test on Soft-iWARP.
type iwarp struct {
	*testing.T
	rdmatest.End
	ctx context.Context
}

func TestIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	run := func(name string, test func(iwarp)) {
		t.Run(name, func(t *testing.T) { test(iwarp{t, siw, start(t)}) })
	}
	run("Addresses", iwarp.addresses)
	run("PortsThatTCPHas", iwarp.portsThatTCPHas)
	run("DepthsReadBack", iwarp.depthsReadBack)
	run("OnTheWire", iwarp.onTheWire)
	run("UnsignaledMemoryIsFreed", iwarp.unsignaledMemory)
	run("PrivateData", iwarp.privateData)
	run("Refusals", iwarp.refusals)
	run("Endings", iwarp.endings)
	run("FailedQP", iwarp.failedQP)
	run("SilentPeer", iwarp.silentPeer)
	run("Cancelling", iwarp.cancelling)
	run("Peers", iwarp.peers)
	run("PeerKilled", iwarp.peerKilled)
	run("Removal", iwarp.removal) // last, because it takes the device
}

func (t iwarp) end(config uverbs.QPConfig) *end {
	return &end{side: newSide(t, t.Device), config: config}
}

func (t iwarp) qp() *uverbs.QP { return newSide(t, t.Device).qp(t, uverbs.QPConfig{}) }

func (t iwarp) listen() *rdmacm.Listener { return listen(t, at(t.Addr, 0), nil) }

func (t iwarp) route(address string) *rdmacm.Route { return resolve(t.ctx, t, address, nil) }

func (t iwarp) join(client, server *end) *rdmacm.Request {
	ln := t.listen()
	return join(t.ctx, t, t.route(ln.Addr().String()), ln, client, server)
}

func (t iwarp) pair() (client, server *end) {
	client, server = t.end(uverbs.QPConfig{}), t.end(uverbs.QPConfig{})
	t.join(client, server)
	return client, server
}

func (t iwarp) addresses() {
	v6 := netip.MustParseAddr(rdmatest.SIWAddr6)
	for _, c := range []struct {
		listen string
		dial   netip.Addr
	}{{at(t.Addr, 0), t.Addr}, {at(v6, 0), v6}, {"0.0.0.0:0", t.Addr}, {":0", v6}, {":0", t.Addr}} {
		t.Logf("from %s to %s", c.dial, c.listen)
		ln := listen(t, c.listen, nil)
		client, server := t.end(uverbs.QPConfig{}), t.end(uverbs.QPConfig{})
		req := join(t.ctx, t, t.route(at(c.dial, ln.Addr().Port)), ln, client, server)
		if req.Device != t.Device || req.Local != client.conn.Remote || req.Remote != client.conn.Local || req.Local.IP != c.dial {
			t.Errorf("the request is %+v, and the client %+v", req.Link, client.conn.Link)
		}
		wantState(t, client.qp, uverbs.StateRTS)
		say(t.ctx, t, client, server, "hello")
		say(t.ctx, t, server, client, "hello to you")
	}
}

func (t iwarp) depthsReadBack() {
	type depths = negotiation.Agreement
	asks := func(issue, serve int) uverbs.QPConfig {
		return uverbs.QPConfig{InitiatorDepth: issue, ResponderResources: serve}
	}
	for name, c := range map[string]struct {
		client, server uverbs.QPConfig
		want           depths // the client's; the server's are the reverse
	}{
		"none":               {asks(0, 0), asks(0, 0), depths{}},
		"one way":            {asks(0, 0), asks(8, 0), depths{ResponderResources: 8}},
		"rounded down":       {asks(3, 0), asks(5, 0), depths{InitiatorDepth: 2, ResponderResources: 4}},
		"beyond the device":  {asks(200, 0), asks(1, 0), depths{InitiatorDepth: 128, ResponderResources: 1}},
		"client's cap":       {asks(2, 3), asks(16, 0), depths{InitiatorDepth: 2, ResponderResources: 2}},
		"client serves none": {asks(4, uverbs.None), asks(16, 0), depths{InitiatorDepth: 4}},
		// The driver overrules a server's cap.
		"server's cap": {asks(16, 0), asks(0, 4), depths{InitiatorDepth: 16}},
	} {
		client, server := t.end(c.client), t.end(c.server)
		t.join(client, server)
		for e, want := range map[*end]depths{client: c.want, server: {InitiatorDepth: c.want.ResponderResources, ResponderResources: c.want.InitiatorDepth}} {
			attr := query(t, e.qp)
			if e.conn.Agreed != want || e.qp.ReadDepths() != want || attr.InitiatorDepth != int(want.InitiatorDepth) || attr.ResponderResources != int(want.ResponderResources) {
				t.Errorf("%s: agreed %+v, in effect %+v, the driver has %d and %d, want %+v",
					name, e.conn.Agreed, e.qp.ReadDepths(), attr.InitiatorDepth, attr.ResponderResources, want)
			}
		}
	}
}

// mpaFrame is a request or a reply of MPA revision 2, with the read depths.
type mpaFrame struct {
	Key             [16]byte
	Flags, Revision uint8
	Length          uint16
	IRD, ORD        uint16
}

func newFrame(kind string, ird, ord uint16, dataLength int) mpaFrame {
	const enhanced = 0x10
	return mpaFrame{[16]byte([]byte("MPA ID " + kind + " Frame")), enhanced, 2, uint16(4 + dataLength), ird, ord}
}

func (t iwarp) wantFrame(c net.Conn, want mpaFrame, wantData string) {
	t.Helper()
	var got mpaFrame
	data := make([]byte, len(wantData))
	Check(t, binary.Read(c, binary.BigEndian, &got))
	_, err := io.ReadFull(c, data)
	if Check(t, err); got != want || string(data) != wantData {
		t.Errorf("the wire has %+v and %q, want %+v and %q", got, data, want, wantData)
	}
}

// tcpPeer listens on plain TCP. It returns its address, and a function that accepts.
func (t iwarp) tcpPeer() (string, func() net.Conn) {
	ln, err := new(net.ListenConfig).Listen(t.ctx, "tcp", at(t.Addr, 0))
	Check(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln.Addr().String(), func() net.Conn { return t.keep(ln.Accept()) }
}

func (t iwarp) keep(c net.Conn, err error) net.Conn {
	Check(t, err)
	t.Cleanup(func() { c.Close() })
	Check(t, c.SetDeadline(time.Now().Add(hangTimeout)))
	return c
}

// The other end is a TCP socket, which sees the handshake and the reads as they are sent.
func (t iwarp) onTheWire() {
	s := newSide(t, t.Device)
	qp := s.qp(t, uverbs.QPConfig{InitiatorDepth: 12, ResponderResources: 6})
	address, accept := t.tcpPeer()
	connected := connecting(t.ctx, t.route(address), qp, &rdmacm.Params{PrivateData: []byte("hello")})
	server := accept()
	t.wantFrame(server, newFrame("Req", 6, 8, 5), "hello")
	Check(t, binary.Write(server, binary.BigEndian, newFrame("Rep", 4, 2, 0)))
	conn, err := connected()
	if Check(t, err); conn.Agreed != (negotiation.Agreement{InitiatorDepth: 4, ResponderResources: 2}) {
		t.Errorf("agreed %+v", conn.Agreed)
	}
	for range 10 {
		send(t, qp, work.Send{Op: work.Read, SGL: []work.SGE{s.mr.Slice(0, 8)}, Remote: work.Remote{Key: 1}})
	}
	drained, err := qp.Drain(t.ctx)
	Check(t, err)
	Check(t, conn.Close())
	const readRequestSize = 52
	sent, err := io.ReadAll(server)
	if Check(t, err); len(sent) != 4*readRequestSize || len(drained) != 10 {
		t.Errorf("of 10 unanswered reads, %v were sent and %d came back", float64(len(sent))/readRequestSize, len(drained))
	}

	ln := t.listen()
	client := t.keep(new(net.Dialer).DialContext(t.ctx, "tcp", ln.Addr().String()))
	Check(t, binary.Write(client, binary.BigEndian, newFrame("Req", 7, 16, 0)))
	req := next(t.ctx, t, ln)
	if req.Depths != (negotiation.Offer{InitiatorDepth: 16, ResponderResources: 7}) {
		t.Errorf("the request has %+v", req.Depths)
	}
	conn, err = req.Accept(t.ctx, s.qp(t, uverbs.QPConfig{InitiatorDepth: 100}), &rdmacm.Params{PrivateData: []byte("hi")})
	Check(t, err)
	t.wantFrame(client, newFrame("Rep", 16, 4, 2), "hi")
	Check(t, conn.Close())
}

// The peer reads only after the memory has been used again.
func (t iwarp) unsignaledMemory() {
	s := newSide(t, t.Device)
	qp := s.qp(t, uverbs.QPConfig{})
	address, accept := t.tcpPeer()
	connected := connecting(t.ctx, t.route(address), qp, nil)
	server := accept()
	t.wantFrame(server, newFrame("Req", 128, 0, 0), "")
	Check(t, binary.Write(server, binary.BigEndian, newFrame("Rep", 0, 0, 0)))
	conn, err := connected()
	Check(t, err)
	defer conn.Close()
	const size = 8192
	copy(s.mr.Bytes(), bytes.Repeat([]byte{0xa5}, size))
	long := work.Send{ID: 1, Flags: work.Unsignaled, SGL: []work.SGE{s.mr.Slice(0, size)}}
	send(t, qp, long, work.Send{ID: 2})
	if c := s.next(t.ctx, t); c.ID != 2 || c.Err() != nil {
		t.Errorf("the first completion is %+v", c)
	}
	clear(s.mr.Bytes())
	long.ID, long.SGL[0].Key = 3, 0
	send(t, qp, long)
	if c := s.next(t.ctx, t); c.ID != 3 || c.Status != work.LocalOperation {
		t.Errorf("a send with a wrong key completed as %+v", c)
	}
	sent, err := io.ReadAll(server)
	if n := bytes.Count(sent, []byte{0xa5}); err != nil || n < size {
		t.Errorf("%d of %d bytes were sent as they were posted: %v", n, size, err)
	}
}

func (t iwarp) privateData() {
	const limit = 251
	data := func(b byte, n int) *rdmacm.Params { return &rdmacm.Params{PrivateData: bytes.Repeat([]byte{b}, n)} }
	for _, n := range []int{0, 1, limit} {
		client, server := t.end(uverbs.QPConfig{}), t.end(uverbs.QPConfig{})
		client.params, server.params = data('c', n), data('s', n)
		req := t.join(client, server)
		if !bytes.Equal(req.PrivateData, client.params.PrivateData) || !bytes.Equal(client.conn.PrivateData, server.params.PrivateData) {
			t.Errorf("%d bytes arrived as %q and %q", n, req.PrivateData, client.conn.PrivateData)
		}
	}
	ln, qp := t.listen(), t.qp()
	_, err := t.route(ln.Addr().String()).Connect(t.ctx, qp, data('c', limit+1))
	wantLimit(t.T, err, limit+1, limit)
	connected := connecting(t.ctx, t.route(ln.Addr().String()), qp, nil)
	_, err = next(t.ctx, t, ln).Accept(t.ctx, t.qp(), data('s', limit+1))
	wantLimit(t.T, err, limit+1, limit)
	_, err = connected()
	_ = wantRejection(t.T, err, cm.ReasonConsumer)
}

func (t iwarp) refusals() {
	ln := t.listen()
	for _, data := range [][]byte{nil, bytes.Repeat([]byte("r"), 251)} {
		qp := t.qp()
		connected := connecting(t.ctx, t.route(ln.Addr().String()), qp, nil)
		Check(t, next(t.ctx, t, ln).Reject(data))
		_, err := connected()
		if got := wantRejection(t.T, err, cm.ReasonConsumer).PrivateData; !bytes.Equal(got, data) {
			t.Errorf("the rejection has %q, want %q", got, data)
		}
		wantState(t, qp, uverbs.StateError)
		_, err = t.route(ln.Addr().String()).Connect(t.ctx, qp, nil)
		WantError(t, err, uverbs.ErrState)
	}

	// A client that has gone by the time of the answer.
	for _, accept := range []bool{false, true} {
		client := t.keep(new(net.Dialer).DialContext(t.ctx, "tcp", ln.Addr().String()))
		Check(t, binary.Write(client, binary.BigEndian, newFrame("Req", 0, 0, 0)))
		req := next(t.ctx, t, ln)
		Check(t, client.(*net.TCPConn).CloseWrite())
		_, err := io.ReadAll(client) // The kernel closes its end too.
		if Check(t, err); accept {
			_, err = req.Accept(t.ctx, t.qp(), nil)
			WantError(t, err, syscall.ECONNABORTED, "gave up")
		} else {
			Check(t, req.Reject(nil))
		}
	}

	Check(t, ln.Close())
	_, err := t.route(ln.Addr().String()).Connect(t.ctx, t.qp(), nil)
	_ = wantRejection(t.T, err, cm.ReasonInvalidServiceID)

	address, accept := t.tcpPeer()
	_, err = rdmacm.Listen(address, nil)
	WantError(t, err, syscall.EADDRINUSE, "TCP")
	connected := connecting(t.ctx, t.route(address), t.qp(), nil)
	// Only the frame's key is wrong, because Soft-iWARP crashes the kernel if its length is.
	server := accept()
	t.wantFrame(server, newFrame("Req", 128, 0, 0), "")
	Check(t, binary.Write(server, binary.BigEndian, newFrame("Req", 0, 0, 0)))
	_, err = connected()
	WantError(t, err, syscall.EINVAL, "does not speak iWARP")

	_, err = rdmacm.Resolve(t.ctx, address, datagrams)
	WantError(t, err, errors.ErrUnsupported, "iWARP")
}

func (t iwarp) endings() {
	for name, finish := range map[string]func(*end) error{
		"disconnect": func(e *end) error { return e.conn.Disconnect(t.ctx) },
		"close":      func(e *end) error { return e.conn.Close() },
		"close QP":   func(e *end) error { return e.qp.Close() },
		"drain":      func(e *end) error { _, err := e.qp.Drain(t.ctx); return err },
	} {
		for _, byServer := range []bool{false, true} {
			t.Logf("%s, by the server: %v", name, byServer)
			leaver, other := t.pair()
			say(t.ctx, t, leaver, other, "first")
			if byServer {
				leaver, other = other, leaver
			}
			other.post(t, other.qp, 3)
			send(t, leaver.qp, work.Send{Inline: []byte("last words")})
			leaver.complete(t.ctx, t, 1)
			Check(t, finish(leaver))
			WantError(t, ended(t.ctx, t, other.conn), rdmacm.ErrDisconnected)
			_ = ended(t.ctx, t, leaver.conn)
			wantState(t, other.qp, uverbs.StateError)
			got, err := other.qp.Drain(t.ctx)
			if Check(t, err); len(got) != 3 || got[0].Length != 10 || got[0].Err() != nil || got[1].Status != work.Flushed || got[2].Status != work.Flushed {
				t.Errorf("drained %+v", got)
			}
			Check(t, other.conn.Disconnect(t.ctx))
		}
	}
}

func (t iwarp) cancelling() {
	// More handshakes are abandoned than there are threads for commands, and none holds up the next.
	address, accept := t.tcpPeer()
	s := newSide(t, t.Device)
	var silent []net.Conn
	for range 6 {
		ctx, cancel := context.WithCancel(t.ctx)
		qp := s.qp(t, uverbs.QPConfig{})
		s.post(t, qp, 1)
		connected := connecting(ctx, t.route(address), qp, nil)
		server := accept()
		t.wantFrame(server, newFrame("Req", 128, 0, 0), "")
		cancel()
		_, err := connected()
		WantError(t, err, context.Canceled)
		if c := s.next(t.ctx, t); c.Status != work.Flushed {
			t.Errorf("the receive came back as %+v", c)
		}
		silent = append(silent, server)
	}
	for _, server := range silent {
		_ = binary.Write(server, binary.BigEndian, newFrame("Rep", 0, 0, 0)) // The kernel may have given up.
		_, _ = io.Copy(io.Discard, server)                                   // It ends by a close or a reset.
	}

	// A listener whose queue is full ignores the client, so the kernel stays in TCP's connect.
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	Check(t, err)
	full := os.NewFile(uintptr(fd), "listener")
	defer full.Close()
	Check(t, errors.Join(syscall.Bind(fd, &syscall.SockaddrInet4{Addr: t.Addr.As4(), Port: 7471}), syscall.Listen(fd, 0)))
	t.keep(new(net.Dialer).DialContext(t.ctx, "tcp", at(t.Addr, 7471)))
	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	cancelled := connecting(ctx, t.route(at(t.Addr, 7471)), s.qp(t, uverbs.QPConfig{}), nil)
	eventually(t, "TCP is connecting", func() bool {
		const synSentTo7471 = ":1D2F 02 "
		sockets, _ := os.ReadFile("/proc/net/tcp")
		return bytes.Contains(sockets, []byte(synSentTo7471))
	})
	cancel()
	_, err = cancelled()
	WantError(t, err, context.Canceled)
	Check(t, full.Close())
	eventually(t, "the abandoned IDs are closed", func() bool { return len(managerFiles(t)) == 0 })
}

// meet connects to a C server, or accepts a C client.
func (t iwarp) meet(command string, serves bool) (*end, *process) {
	return meetOn(t.ctx, t.T, t.End, command, serves, 1)
}

func (t iwarp) peers() {
	e, p := t.meet("rdma_server -s "+t.Addr.String(), true)
	send(t, e.qp, work.Send{Inline: make([]byte, 16)})
	e.receive(t.ctx, t.T, 1, 16)
	WantError(t, ended(t.ctx, t, e.conn), rdmacm.ErrDisconnected)
	p.succeeds(t, "rdma_server: end 0")

	e, p = t.meet("rdma_client -s "+rdmatest.SIWAddr6, false)
	if want := (negotiation.Agreement{ResponderResources: 128}); e.conn.Agreed != want {
		t.Errorf("agreed %+v", e.conn.Agreed)
	}
	e.receive(t.ctx, t.T, 1, 16)
	send(t, e.qp, work.Send{Inline: make([]byte, 16)})
	WantError(t, ended(t.ctx, t, e.conn), rdmacm.ErrDisconnected)
	p.succeeds(t, "rdma_client: end 0")
}

func (t iwarp) peerKilled() {
	e, p := t.meet("rdma_server -s "+t.Addr.String(), true)
	p.kill()
	WantError(t, ended(t.ctx, t, e.conn), rdmacm.ErrDisconnected)
	if c := e.next(t.ctx, t); c.Status != work.Flushed {
		t.Errorf("the receive came back as %+v", c)
	}
}

func (t iwarp) removal() {
	client, server := t.pair()
	ln := t.listen()
	waiting := rdmatest.Background(func() (*rdmacm.Request, error) { return ln.Next(t.ctx) })
	// This returns only once every user has let go of the device.
	Check(t, exec.CommandContext(t.ctx, "rdma", "link", "delete", t.Device).Run())
	_, err := waiting()
	WantError(t, err, uverbs.ErrRemoved)
	for _, e := range []*end{client, server} {
		// Whichever end is told first disconnects the other.
		if err := ended(t.ctx, t, e.conn); !errors.Is(err, uverbs.ErrRemoved) {
			WantError(t, err, rdmacm.ErrDisconnected)
		}
		<-e.dev.Done()
		WantError(t, e.dev.Err(), uverbs.ErrRemoved)
	}
}
