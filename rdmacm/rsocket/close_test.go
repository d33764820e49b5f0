//go:build linux

package rsocket_test

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestClosingAfterThePeer(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	dev, ln := openDevice(t, local), listen(t, local, rsocket.ListenConfig{Config: rsocket.Config{Linger: time.Hour}})
	farewell := func() (*mock, *rsocket.Conn) {
		m := newMock(t, dev)
		conn := m.join(ln, m.hello())
		m.send(control, m.buffer, nil)
		wantEOF(t, conn)
		return m, conn
	}

	m, conn := farewell()
	check(t, conn.Close())
	m.await(work.KindRecvWrite) // The offer of the second buffer comes first.
	if c := m.await(work.KindRecvWrite); c.Status != work.Success || c.Imm != control {
		t.Errorf("the peer got %+v, want a farewell", c)
	}

	// This peer goes with no word to the connection manager, and so never answers.
	replace(t, rsocket.LastWordLimit, 50*time.Millisecond)
	m, conn = farewell()
	check(t, m.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	closed := make(chan error, 1)
	go func() { closed <- conn.Close() }()
	select {
	case err := <-closed:
		check(t, err)
	case <-time.After(patience):
		t.Fatal("Close is waiting out Linger")
	}
}
