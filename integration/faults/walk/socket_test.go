//go:build linux

package walk

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

var socketSteps = []step{
	{2, func(w *walker) { w.newSocketListener() }, "rsocket.Listen ListenConfig.Listen"},
	{4, func(w *walker) { w.dial() }, "Dial DialConn DialContext"},
	{2, func(w *walker) { w.accept(w.socketListeners.pick(w, nil, (*walker).newSocketListener)) }, "Listener.Accept AcceptConn"},
	{12, (*walker).write, "Write ReadFrom"},
	{12, (*walker).read, "Read WriteTo"},
	{5, (*walker).setDeadline, "Deadline"},
	{2, func(w *walker) { w.did("rsocket.Conn.CloseWrite", w.socket().v.CloseWrite()) }, "CloseWrite"},
	{1, func(w *walker) {
		w.callGetters(w.sockets.pick(w, nil, nil).v)
		w.callGetters(w.socketListeners.pick(w, nil, nil).v)
	}, "LocalAddr RemoteAddr rsocket.Listener.Addr"},
	{3, func(w *walker) { closeOne(w, "rsocket.Conn.Close", &w.sockets, (*rsocket.Conn).Close) }, "rsocket.Conn.Close"},
	{2, func(w *walker) { closeOne(w, "rsocket.Listener.Close", &w.socketListeners, (*rsocket.Listener).Close) }, "rsocket.Listener.Close"},
}

// A stream is one end of a connection. Each direction carries noise, from an offset that depends on the two ports.
type stream struct {
	own, peer uint16
	// Reads take turns, and so do writes, so that it is known which bytes are whose.
	reading, writing sync.Mutex
	read, written    int
	ended            bool
}

const (
	longestWrite = 20000
	streamPeriod = 1 << 17
)

func streamAt(from, to uint16, offset, size int) []byte {
	b := make([]byte, 0, size)
	for len(b) < size {
		start := (31*int(from) + int(to) + offset + len(b)) % streamPeriod
		b = append(b, noise[start:min(start+size-len(b), streamPeriod)]...)
	}
	return b
}

func (w *walker) socketConfig() rsocket.Config {
	return rsocket.Config{
		SendBuffer: w.number("SendBuffer", orBad(w, "SendBuffer", 4096<<w.IntN(3), 100)), RecvBuffer: 4096 << w.IntN(3),
		SendDepth: orBad(w, "SendDepth", 4+w.IntN(12), 3, uverbs.Max), RecvDepth: 4 + w.IntN(12),
		KeepAlive: w.duration("KeepAlive", oneOf(w, 0, uverbs.None, 100*time.Millisecond, math.MaxInt64)), Linger: oneOf(w, 0, time.Minute, math.MaxInt64),
		HandshakeTimeout: mayBe[time.Duration](w, 0, 1, w.callTime(), math.MaxInt64),
	}
}

func (w *walker) newSocketListener() *socketListener {
	address := orBad(w, "address", oneOf(w, ":0", rdmacm.Addr{IP: ownIPv4}.String(), rdmacm.Addr{IP: ownIPv6}.String()), badAddresses...)
	if w.chance(3) {
		l, err := rsocket.Listen(address)
		return keep(w, "rsocket.Listen", &w.socketListeners, &socketListener{v: l}, err)
	}
	var config *rsocket.ListenConfig
	if !w.misuses() {
		config = &rsocket.ListenConfig{Config: w.socketConfig(), Backlog: w.number("Backlog", 0)}
	}
	l, err := config.Listen(address)
	return keep(w, "rsocket.ListenConfig.Listen", &w.socketListeners, &socketListener{v: l}, err)
}

func cmAddr(a net.Addr) rdmacm.Addr {
	end := a.(*net.TCPAddr).AddrPort()
	return rdmacm.Addr{IP: end.Addr(), Port: end.Port()}
}

func (w *walker) keepSocket(call string, c net.Conn, err error) *socket {
	it := new(socket)
	if it.v, _ = c.(*rsocket.Conn); it.v != nil {
		it.stream = &stream{own: cmAddr(c.LocalAddr()).Port, peer: cmAddr(c.RemoteAddr()).Port}
	}
	return keep(w, call, &w.sockets, it, err)
}

func (w *walker) dial() (it *socket) {
	d := w.socketListeners.pick(w, nil, (*walker).newSocketListener)
	w.mustFail = ""
	ctx, address := w.context(w.ctx), orBad(w, "address", reachable(cmAddr(d.v.Addr())).String(), badAddresses...)
	var dialer *rsocket.Dialer
	form := w.IntN(4)
	if form > 0 && !w.misuses() {
		dialer = &rsocket.Dialer{Config: w.socketConfig(), Source: orBad(w, "Source", rdmacm.Addr{}, rdmacm.Addr{IP: vacant})}
	}
	switch form {
	case 0:
		c, err := rsocket.Dial(ctx, address)
		it = w.keepSocket("rsocket.Dial", c, err)
	case 1:
		c, err := dialer.Dial(ctx, address)
		it = w.keepSocket("rsocket.Dialer.Dial", c, err)
	case 2:
		c, err := dialer.DialConn(ctx, address)
		it = w.keepSocket("rsocket.Dialer.DialConn", c, err)
	case 3:
		c, err := dialer.DialContext(ctx, orBad(w, "network", mayBe(w, "tcp", "tcp4", "tcp6"), "", "udp"), address)
		it = w.keepSocket("rsocket.Dialer.DialContext", c, err)
	}
	if it != nil && !w.misuses() {
		w.accept(d)
	}
	return it
}

func (w *walker) accept(d *socketListener) {
	w.inBackground(func(w *walker) {
		if w.chance(2) {
			c, err := d.v.Accept()
			w.keepSocket("rsocket.Listener.Accept", c, err)
			return
		}
		c, err := d.v.AcceptConn()
		w.keepSocket("rsocket.Listener.AcceptConn", c, err)
	})
}

func (w *walker) socket() *socket {
	it := w.sockets.pick(w, nil, (*walker).dial)
	if it.stream == nil {
		it.stream = new(stream)
	}
	return it
}

func (w *walker) write() {
	it, size := w.socket(), oneOf(w, 1+w.IntN(64), 1+w.IntN(longestWrite))
	s, from := it.stream, w.chance(3)
	broken := from && w.misuses()
	w.inBackground(func(w *walker) {
		if !s.writing.TryLock() {
			_, err := it.v.Write(nil) // It waits its turn behind the other.
			w.did("rsocket.Conn.Write", err)
			return
		}
		defer s.writing.Unlock()
		data := streamAt(s.own, s.peer, s.written, size)
		var n int
		var err error
		switch call := "rsocket.Conn.ReadFrom"; {
		case broken:
			_, err = it.v.ReadFrom(nil)
			w.mustFail = "a nil reader"
			w.did(call, err)
		case from:
			var total int64
			total, err = it.v.ReadFrom(bytes.NewReader(data))
			n = int(total)
			w.did(call, err)
		default:
			n, err = it.v.Write(data)
			w.did("rsocket.Conn.Write", err)
		}
		if s.written += n; n > size || n < size && err == nil {
			w.fail("a write of %d bytes returned %d and %v", size, n, err)
		}
	})
}

// sink checks what it is given, and fails after the first write.
type sink struct {
	w *walker
	s *stream
}

var errEnough = errors.New("enough")

func (k sink) Write(data []byte) (int, error) {
	if !bytes.Equal(data, streamAt(k.s.peer, k.s.own, k.s.read, len(data))) {
		k.w.fail("the %d bytes at %d of a stream are wrong", len(data), k.s.read)
	}
	k.s.read += len(data)
	k.w.counts.add("bytes of streams checked", len(data))
	return len(data), errEnough
}

func (w *walker) read() {
	it, buf := w.socket(), make([]byte, oneOf(w, 7, longestWrite))
	s := it.stream
	w.inBackground(func(w *walker) {
		if !s.reading.TryLock() {
			_, err := it.v.Read(nil)
			w.did("rsocket.Conn.Read", err)
			return
		}
		defer s.reading.Unlock()
		if w.chance(3) {
			_, err := it.v.WriteTo(sink{w, s})
			if s.ended = s.ended || err == nil; errors.Is(err, errEnough) {
				err = nil
			}
			w.did("rsocket.Conn.WriteTo", err)
			return
		}
		n, err := it.v.Read(buf)
		_, _ = sink{w, s}.Write(buf[:n])
		s.ended = s.ended || errors.Is(err, io.EOF)
		w.did("rsocket.Conn.Read", err)
	})
}

func (w *walker) setDeadline() {
	c := w.socket().v
	at := oneOf(w, time.Time{}, time.Time{}, time.Now().Add(w.callTime()), time.Unix(1, 0), time.Unix(1<<60, 0))
	mustFail := w.mustFail
	for name, set := range map[string]func(time.Time) error{"SetDeadline": c.SetDeadline, "SetReadDeadline": c.SetReadDeadline, "SetWriteDeadline": c.SetWriteDeadline} {
		w.mustFail = mustFail
		w.did("rsocket.Conn."+name, set(at))
	}
}

// auditStreams checks that no stream gave more than was written, nor ended with less.
func (w *world) auditStreams() {
	ends := map[[2]uint16][]*stream{}
	for _, it := range w.sockets.all() {
		ports := [2]uint16{it.stream.own, it.stream.peer}
		ends[ports] = append(ends[ports], it.stream)
	}
	for ports, own := range ends {
		peers := ends[[2]uint16{ports[1], ports[0]}]
		if len(own) != 1 || len(peers) != 1 { // The ports were used again, or nobody accepted.
			continue
		}
		if s, written := own[0], peers[0].written; s.read > written || s.ended && s.read < written {
			w.fail("a stream gave %d bytes of %d (it ended: %t)", s.read, written, s.ended)
		}
	}
}
