//go:build linux

package rsocket_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	behaves(t, rdmatest.NeedSIW(t))
}

func TestAgainstCOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	againstC(t, rdmatest.NeedSIW(t))
}

func TestLongStreamsOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	longStreams(t, rdmatest.NeedSIW(t), false)
}

// A probe must be harmless when it arrives while the peer is transmitting, which takes a few tries to meet.
func TestProbesMeetTrafficOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	for range 20 {
		t.Run("", func(t *testing.T) { testKeepAlivesPass(t, siw) })
	}
}

func TestVanishedPeerOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	ln := listen(t, siw, rsocket.ListenConfig{Config: rsocket.Config{KeepAlive: uverbs.None, Linger: time.Millisecond}})
	vanishes(t, rdmacm.Addr{}, ln, rdmatest.End{Link: "lo"})
}

// A message with only credits can be handled while the device is placing the next one's entry.
func TestEntryInFlightOnIWARP(t *testing.T) {
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	m := newMock(t, openDevice(t, siw))
	conn := m.join(listen(t, siw, rsocket.ListenConfig{Config: usual}), m.hello())
	slots, sent := int(binary.BigEndian.Uint32(m.conn.PrivateData[20:])), 0
	// place writes to the list and sends credits, and checks the room once they have been handled.
	place := func(what string, to work.Remote, part []byte, want int) {
		t.Helper()
		m.send(credit|mockCredits, to, part)
		m.send(1, m.buffer.Add(sent), []byte("."))
		sent++
		if hear(t, conn, "."); conn.Room() != want {
			t.Fatalf("after %s there is room for %d bytes, want %d", what, conn.Room(), want)
		}
	}
	half := func(n int) int { return mockBuffer + n%2*1024 }
	fill := func(n int) {
		Check(t, ErrOf(conn.Write(patternAt(n, 1024))))
		if m.await(work.KindRecv); !bytes.Equal(m.mr.Bytes()[half(n):][:1024], patternAt(n, 1024)) {
			t.Fatalf("buffer %d holds the wrong bytes", n)
		}
	}
	place("the handshake", m.list, nil, 1024)
	m.await(work.KindRecv) // the other side's second buffer
	fill(0)
	for n := 1; n <= slots+2; n++ {
		slot, entry := m.list.Add(n%slots*16), appendEntry(binary.LittleEndian, nil, m.mr.Remote(half(n)), 1024)
		place("no entry", slot, nil, 0)
		place("half an entry", slot.Add(8), entry[8:], 0)
		place("the other half", slot, entry[:8], 1024)
		place("a late store", slot, entry, 1024)
		fill(n)
	}
}

func TestEndsInAnOutageOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	endsInAnOutage(t, rsocket.Dialer{}, listen(t, siw, rsocket.ListenConfig{}), rdmatest.End{Link: "lo"})
}

// A peer that disconnects as soon as it has read io.EOF must not make Close think that data was lost.
func TestPeerHangsUpAtOnceOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	ln := listen(t, siw, rsocket.ListenConfig{Config: tiny})
	for range 20 {
		client, server := connect(t, rsocket.Dialer{Config: tiny}, ln)
		served := background(func() error { return errors.Join(ErrOf(io.Copy(io.Discard, server)), server.Close()) })
		Check(t, errors.Join(produce(client, 100, 100), client.Close(), served()))
	}
}
