//go:build linux

package rsocket_test

import (
	"bytes"
	"errors"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestClosingAfterThePeer(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	dev, ln := openDevice(t, local), listen(t, local, rsocket.ListenConfig{Config: rsocket.Config{Linger: time.Hour}})
	closedByPeer := func() (*mock, *rsocket.Conn) {
		m := newMock(t, dev)
		conn := m.join(ln, m.hello())
		m.send(control, m.buffer, nil)
		wantEOF(t, conn)
		return m, conn
	}

	m, conn := closedByPeer()
	Check(t, conn.Close())
	m.await(work.KindRecvWrite) // The offer of the second buffer comes first.
	if c := m.await(work.KindRecvWrite); c.Status != work.Success || c.Imm != control {
		t.Errorf("the peer got %+v, want a disconnect message", c)
	}

	// This peer goes with no word to the connection manager, and so never answers.
	replace(t, rsocket.LateCloseLimit, 50*time.Millisecond)
	m, conn = closedByPeer()
	qpwatch.Start(m.qp, func() {}) // This takes the watch from its connection, which would tell.
	Check(t, m.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	closed := make(chan error, 1)
	go func() { closed <- conn.Close() }()
	select {
	case err := <-closed:
		Check(t, err)
	case <-time.After(hangTimeout):
		t.Fatal("Close is waiting out Linger")
	}
}

func TestEndsInAnOutage(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	noLeaks(t)
	d := rsocket.Dialer{Source: rdmacm.Addr{IP: a.Addr}}
	if !rdmatest.On(rdmatest.SoftRoCE) {
		d.ACKTimeout = 2 * time.Second // The adapter must not give up while a loaded machine ends the outage.
	}
	endsInAnOutage(t, d, listen(t, b, rsocket.ListenConfig{}), a)
}

// endsInAnOutage has programs end their streams and exit while a link loses every packet.
func endsInAnOutage(t *testing.T, d rsocket.Dialer, ln *rsocket.Listener, link rdmatest.End) {
	replace(t, rsocket.DefaultLinger, hangTimeout)
	shut, open := cmtest.Gate(t, link)
	const total = 10_000
	var clients, servers [4]*rsocket.Conn
	for i := range clients {
		clients[i], servers[i] = connect(t, d, ln)
		say(t, servers[i], clients[i], "hello")
	}
	ends := []func(*rsocket.Conn) error{(*rsocket.Conn).Close, (*rsocket.Conn).CloseWrite}
	busy, idle := clients[:2], clients[2:]
	for _, c := range idle {
		Check(t, produce(c, total, 1000))
		eventually(t, "an idle connection learns that its data has arrived", c.Confirmed)
	}

	var exits []func() error
	func() {
		shut()
		defer open()
		var quick []func() error
		for i, end := range ends {
			Check(t, produce(busy[i], total, 1000))
			exits = append(exits, background(func() error {
				defer busy[i].Abandon()
				return end(busy[i])
			}))
			quick = append(quick, background(func() error { return end(idle[i]) }))
		}
		began := time.Now()
		if Check(t, errors.Join(quick[0](), quick[1]())); time.Since(began) >= hangTimeout {
			t.Error("a call waited out Linger with no data outstanding")
		}
		// Those with data outstanding are still waiting.
		parkedIn(t, "close")
		parkedIn(t, "CloseWrite")
	}()
	Check(t, errors.Join(exits[0](), exits[1]()))
	for _, c := range servers {
		Check(t, consume(c, total, 4096, 0))
		wantEOF(t, c)
	}
}

// Close tells whether a peer that has gone without closing had received everything.
func TestCloseAfterAReset(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	dev, ln := openDevice(t, local), listen(t, local, rsocket.ListenConfig{})
	const messages = 3
	for _, deaf := range []bool{false, true} {
		m := newDeafMock(t, dev)
		// One receive is for the offer of the second buffer. A deaf peer has none for the last write.
		recvs := 1 + messages
		if deaf {
			recvs--
		}
		Check(t, ErrOf(m.qp.PostRecv(make([]work.Recv, recvs))))
		conn := m.join(ln, m.hello())
		Check(t, produce(conn, messages, 1))
		for range recvs {
			m.await(work.KindRecvWrite)
		}
		m.send(1, m.buffer, []byte("."))
		hear(t, conn, ".")
		Check(t, m.conn.Close())
		wantError(t, ErrOf(conn.Read(make([]byte, 1))), syscall.ECONNRESET)
		if err := conn.Close(); deaf {
			wantError(t, err, syscall.ECONNRESET, "may be lost")
		} else {
			Check(t, err)
		}
	}
}

func TestTimers(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	const unit = 4096 * time.Nanosecond
	usualACK := unit << 17
	if rdmatest.On(rdmatest.SoftRoCE) {
		usualACK = unit << 16
	}
	for config, want := range map[rsocket.Config][2]time.Duration{
		{}:                       {usualACK, 640 * time.Microsecond},
		{KeepAlive: uverbs.None}: {unit << 17, 640 * time.Microsecond},
		{ACKTimeout: time.Second, MinRNRTimer: 5 * time.Millisecond}: {unit << 18, 5120 * time.Microsecond},
	} {
		client, server := pair(t, local, config)
		for _, c := range []*rsocket.Conn{client, server} {
			attr, err := c.QP().Query()
			if Check(t, err); [2]time.Duration{attr.ACKTimeout, attr.MinRNRTimer} != want {
				t.Errorf("%+v gave %v and %v, want %v", config, attr.ACKTimeout, attr.MinRNRTimer, want)
			}
		}
	}
}

// A peer that writes over what it has sent cannot change the bytes that a writer is looking at.
func TestWriteToKeepsItsBytes(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	m := newMock(t, openDevice(t, local))
	conn := m.join(listen(t, local, rsocket.ListenConfig{Config: tiny}), m.hello())
	m.send(4, m.buffer, []byte("good"))
	m.await(work.KindWrite)
	_, err := conn.WriteTo(writerFunc(func(p []byte) (int, error) {
		m.post(work.Send{Op: work.Write, Remote: m.buffer, Inline: []byte("evil")})
		if m.await(work.KindWrite); !bytes.Equal(p, []byte("good")) {
			t.Errorf("the bytes became %q", p)
		}
		return len(p), io.ErrClosedPipe
	}))
	if !errors.Is(err, io.ErrClosedPipe) {
		t.Error(err)
	}
}
