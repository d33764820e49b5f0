package removal

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Both ends run what is in this file.

const (
	connPort, lookupPort, streamPort = 7001, 7002, 7003

	messageSize = 10000
	// ackTimeout makes a send give up after about four seconds. Like KeepAliveTimeout, it must
	// outlast the stalls of a loaded machine.
	ackTimeout = 500 * time.Millisecond
)

var (
	errCorrupt   = errors.New("the bytes came back changed")
	streamConfig = rsocket.Config{
		SendBuffer: 16 << 10, RecvBuffer: 16 << 10, SendDepth: 16, RecvDepth: 16, HandshakeTimeout: time.Hour,
		KeepAlive: 200 * time.Millisecond, KeepAliveTimeout: 4 * time.Second,
	}
)

func at(ip netip.Addr, port uint16) rdmacm.Addr { return rdmacm.Addr{IP: ip, Port: port} }

// A qpState is a QP on a Device of its own, with a receive posted that no send ever consumes.
type qpState struct {
	dev  *uverbs.Device
	cq   *uverbs.CQ
	qp   *uverbs.QP
	mr   *uverbs.MR
	conn *rdmacm.Conn
	// target is the peer's memory.
	target work.Remote
}

func newQPState(device string, config uverbs.QPConfig) (l *qpState, err error) {
	l = new(qpState)
	if l.dev, err = uverbs.Open(device); err != nil {
		return nil, err
	}
	if err := l.build(config); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *qpState) build(config uverbs.QPConfig) error {
	pd, err := l.dev.NewPD()
	if err != nil {
		return err
	}
	if l.cq, err = l.dev.NewCQ(uverbs.CQConfig{Depth: 8}); err != nil {
		return err
	}
	if l.mr, err = pd.Alloc(3*messageSize, uverbs.MRConfig{Access: uverbs.RemoteRead | uverbs.RemoteWrite}); err != nil {
		return err
	}
	config.SendCQ, config.SendDepth, config.RecvDepth = l.cq, 4, 2
	if config.Transport == uverbs.RC {
		config.InitiatorDepth = 1
	}
	if l.qp, err = pd.NewQP(config); err != nil {
		return err
	}
	_, err = l.qp.PostRecv([]work.Recv{{}})
	return err
}

func (l *qpState) close() {
	if l.conn != nil {
		l.conn.Close()
	}
	l.dev.Close()
}

// offer tells the peer which memory it may use.
func (l *qpState) offer() []byte {
	r := l.mr.Remote(2 * messageSize)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, r.Addr), uint32(r.Key))
}

func (l *qpState) take(offer []byte) {
	l.target = work.Remote{Addr: binary.BigEndian.Uint64(offer), Key: work.RKey(binary.BigEndian.Uint32(offer[8:]))}
}

func resolve(ctx context.Context, from netip.Addr, to rdmacm.Addr, transport uverbs.Transport) (*rdmacm.Route, error) {
	return rdmacm.ResolveAddr(ctx, to, &rdmacm.RouteConfig{Source: at(from, 0), Transport: transport, Timeout: time.Hour})
}

// connect returns a qpState that the connection manager has connected.
func connect(ctx context.Context, from, to netip.Addr) (*qpState, error) {
	route, err := resolve(ctx, from, at(to, connPort), uverbs.RC)
	if err != nil {
		return nil, err
	}
	defer route.Close()
	l, err := newQPState(route.Device, uverbs.QPConfig{})
	if err != nil {
		return nil, err
	}
	if l.conn, err = route.Connect(ctx, l.qp, &rdmacm.Params{ACKTimeout: ackTimeout}); err != nil {
		l.close()
		return nil, err
	}
	l.take(l.conn.PrivateData)
	return l, nil
}

// accept meets a request from connect.
func accept(ctx context.Context, request *rdmacm.Request) (*qpState, error) {
	l, err := newQPState(request.Device, uverbs.QPConfig{})
	if err != nil {
		_ = request.Reject(nil)
		return nil, err
	}
	if l.conn, err = request.Accept(ctx, l.qp, &rdmacm.Params{PrivateData: l.offer()}); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// ended waits for the end of the qpState's connection, and says why it came.
func (l *qpState) ended(ctx context.Context) error {
	select {
	case <-l.conn.Done():
		return l.conn.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// wait takes one completion. As a program should, it asks the connection why one has failed,
// unless the completion can tell.
func (l *qpState) wait(ctx context.Context) error {
	var done [1]work.Completion
	if _, err := l.cq.Wait(ctx, done[:]); err != nil {
		return err
	}
	switch status := done[0].Status; {
	case status == work.Success:
		return nil
	case l.conn != nil && status != work.RetriesExceeded:
		return fmt.Errorf("%s: %w", status.String(), l.ended(ctx))
	}
	return done[0].Err()
}

func pattern(buf []byte) {
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], rand.Uint64())
	_, _ = rand.NewChaCha8(seed).Read(buf)
}

// transfer writes fresh bytes to the peer, and reads them back.
func (l *qpState) transfer(ctx context.Context) error {
	out, in := l.mr.Bytes()[:messageSize], l.mr.Bytes()[messageSize:][:messageSize]
	pattern(out)
	for i, op := range []work.Op{work.Write, work.Read} {
		if _, err := l.qp.PostSend([]work.Send{{Op: op, SGL: []work.SGE{l.mr.Slice(i*messageSize, messageSize)}, Remote: l.target}}); err != nil {
			return err
		}
		if err := l.wait(ctx); err != nil {
			return err
		}
	}
	if !bytes.Equal(out, in) {
		return errCorrupt
	}
	return ctx.Err()
}

// visit connects, transfers and disconnects.
func visit(ctx context.Context, from, to netip.Addr) error {
	l, err := connect(ctx, from, to)
	if err != nil {
		return err
	}
	defer l.close()
	if err := l.transfer(ctx); err != nil {
		return err
	}
	return l.conn.Disconnect(ctx)
}

func dial(ctx context.Context, from, to netip.Addr, config rsocket.Config) (*rsocket.Conn, error) {
	return (&rsocket.Dialer{Config: config, Source: at(from, 0)}).Dial(ctx, at(to, streamPort).String())
}

func listenForStreams(on netip.Addr) (*rsocket.Listener, error) {
	return (&rsocket.ListenConfig{Config: streamConfig}).Listen(at(on, streamPort).String())
}

// echo returns all that a stream brings.
func echo(c *rsocket.Conn) error {
	defer c.Close()
	_, err := io.Copy(c, c)
	return err
}

// bounce sends fresh bytes to an echo. Even if that fails, what has come back must be right.
func bounce(c *rsocket.Conn) error {
	out, in := make([]byte, messageSize), make([]byte, messageSize)
	pattern(out)
	if _, err := c.Write(out); err != nil {
		return err
	}
	n, err := io.ReadFull(c, in)
	if !bytes.Equal(in[:n], out[:n]) {
		return errCorrupt
	}
	return err
}

// visitStream is visit through a stream.
func visitStream(ctx context.Context, from, to netip.Addr) error {
	c, err := dial(ctx, from, to, streamConfig)
	if err != nil {
		return err
	}
	defer c.Close()
	return bounce(c)
}
