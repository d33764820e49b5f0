package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sampleHello is laid out as librdmacm's is, with its flag for mapped buffers set.
var sampleHello, _ = hex.DecodeString("01020180" + "00000000" +
	"000055d0c0de1000" + "00001234" + "00000002" +
	"00007f0011223000" + "00005678" + "00010000")

func TestHello(t *testing.T) {
	want := hello{
		credits: 384,
		list:    extent{work.Remote{Addr: 0x55d0c0de1000, Key: 0x1234}, 2},
		buffer:  extent{work.Remote{Addr: 0x7f0011223000, Key: 0x5678}, 65536},
	}
	if got, err := parseHello(append(bytes.Clone(sampleHello), make([]byte, 16)...)); got != want || err != nil {
		t.Errorf("got %+v and %v, want %+v", got, err, want)
	}
	change := func(at int, b ...byte) []byte {
		changed := bytes.Clone(sampleHello)
		copy(changed[at:], b)
		return changed
	}
	if got := want.marshal(); !bytes.Equal(got, change(1, 0)) {
		t.Errorf("it marshals as %x", got)
	}
	if got, err := parseHello(change(1, 3)); got.order != bigEndian || err != nil {
		t.Errorf("a big-endian peer gave %+v and %v", got, err)
	}
	probeTarget, _ := hex.DecodeString("00007f00aabb0000" + "00009abc" + "00000001")
	want.probeTarget = extent{work.Remote{Addr: 0x7f00aabb0000, Key: 0x9abc}, 1}
	if b := append(change(1, 0x80), probeTarget...); !bytes.Equal(want.marshal(), b) {
		t.Errorf("with a probe target it marshals as %x", want.marshal())
	} else if got, err := parseHello(b); got != want || err != nil {
		t.Errorf("with a probe target, got %+v and %v", got, err)
	}
	top := bytes.Repeat([]byte{0xff}, 7)
	for words, b := range map[string][]byte{
		"has 39 bytes":             sampleHello[:39],
		"promises a probe target":  change(1, 0x80),
		"probe target is empty":    append(change(1, 0x80), make([]byte, 16)...),
		"version 2":                change(0, 2),
		"no credits":               change(2, 0, 0),
		"room for 1":               change(23, 1),
		"list of buffers, at 0xff": change(8, append(top, 0xf0)...),
		"first buffer is empty":    change(36, 0, 0, 0, 0),
		"first buffer, at 0xff":    change(24, top...),
	} {
		if _, err := parseHello(b); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want a violation with %q", err, words)
		}
	}
}

func TestEntryOrder(t *testing.T) {
	e := extent{work.Remote{Addr: 0x0102030405060708, Key: 0x090a0b0c}, 0x0d0e0f10}
	for order, want := range map[byteOrder]string{bigEndian: "0102030405060708090a0b0c0d0e0f10", littleEndian: "08070605040302010c0b0a09100f0e0d"} {
		if b := order.entry(e); hex.EncodeToString(b[:]) != want || order.extent(b) != e {
			t.Errorf("got %x, want %s", b, want)
		}
	}
}

func FuzzHello(f *testing.F) {
	f.Add(sampleHello)
	f.Add(make([]byte, 56))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := parseHello(b)
		if err != nil {
			if !errors.Is(err, ErrProtocol) {
				t.Fatal(err)
			}
			return
		}
		if again, err := parseHello(h.marshal()); again != h || err != nil {
			t.Fatalf("%+v came back as %+v and %v", h, again, err)
		}
		if out := newSendWindow(h); out.room() <= 0 {
			t.Fatalf("%+v was accepted, and lets nothing be sent", h)
		}
	})
}

// FuzzMessages gives a connection any messages and list entries, while its application reads and
// writes. Whatever is accepted must stay within the buffers.
func FuzzMessages(f *testing.F) {
	const size, depth, stepSize = 4096, 8, 1 + messageSize + extentSize
	step := func(action byte, m message, e extent) []byte {
		b := littleEndian.entry(e)
		return append(binary.LittleEndian.AppendUint32([]byte{action}, uint32(m)), b[:]...)
	}
	f.Add(false, bytes.Join([][]byte{step(0, 100, extent{}), step(1, 50, extent{}), step(2, 9, extent{}), step(0, messageShutdown, extent{})}, nil))
	f.Add(true, bytes.Join([][]byte{step(0, kindCredit|384, extent{length: 7}), step(2, 70000, extent{}), step(0, 2048, extent{})}, nil))
	f.Add(true, step(66, kindCredit|384, extent{work.Remote{Addr: 0x7f0011233000, Key: 0x5678}, 65536}))
	f.Fuzz(func(t *testing.T, iwarp bool, script []byte) {
		peer, _ := parseHello(sampleHello)
		q := &queues{iwarp: iwarp, list: make([]byte, listLength*extentSize), messages: make([]byte, messageSize)}
		c := &stream{q: q, in: newRecvWindow(size, depth), out: newSendWindow(peer)}
		for ; len(script) >= stepSize; script = script[stepSize:] {
			m := message(binary.LittleEndian.Uint32(script[1:]))
			switch action := script[0]; action % 3 {
			case 0:
				copy(q.messages, script[1:])
				copy(q.list[int(action>>6)%listLength*extentSize:][:extentSize], script[1+messageSize:])
				done := work.Completion{ID: recvID, Kind: work.KindRecvWrite, Imm: uint32(m), Length: uint32(action & extentSize)}
				if iwarp {
					done.Kind, done.Length = work.KindRecv, messageSize
				} else if m.kind() == kindData {
					done.Length += uint32(m)
				}
				if err := c.receive(&done); errors.Is(err, ErrProtocol) {
					return
				} else if err != nil {
					t.Fatal(err)
				}
			case 1:
				_, n := c.in.unread()
				for c.in.read += uint64(min(n, m.value())); c.in.due(); c.in.grant() {
					if c.in.bufferDue() {
						c.in.offer()
					}
				}
			case 2:
				if n := min(c.out.room(), m.value()); n > 0 {
					buffer := c.out.buffers[0]
					if to := c.out.take(n); to != buffer.Remote || n > int(buffer.length) || to.Addr+uint64(n) < to.Addr {
						t.Fatalf("%d bytes went to %+v, in %+v", n, to, buffer)
					}
				}
			}
			in := &c.in
			if offset, n := in.unread(); n < 0 || offset+n > size || in.filled > in.offered || in.offered > in.read+size || in.used > depth {
				t.Fatalf("the inflow is %+v", in)
			}
			if c.out.limit-c.out.sent > peer.credits || c.out.held > maxBuffers {
				t.Fatalf("the outflow is %+v", c.out)
			}
		}
	})
}

// TestFlowsAgree joins the two halves of the accounting, with messages delayed at random, until the
// counts have wrapped. No byte may be overwritten unread, and the two may never both wait.
func TestFlowsAgree(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 8))
	for _, depth := range []int{minDepth, 5, 7, 240} {
		const size = 4096
		in := newRecvWindow(size, depth)
		out := newSendWindow(hello{credits: uint16(depth), buffer: extent{length: size / 2}})
		type credit struct {
			message
			buffer extent
		}
		var (
			ring    [size]byte
			data    []int
			credits []credit
			written uint64
		)
		for messages := 0; messages < 70_000; {
			offset, unread := in.unread()
			if out.room() == 0 && unread == 0 && len(data)+len(credits) == 0 && !in.due() {
				t.Fatalf("depth %d: stuck with %+v and %+v", depth, in, out)
			}
			var err error
			switch step := random.IntN(5); {
			case step == 0 && out.room() > 0:
				n := min(out.room(), 1+random.IntN(1<<random.IntN(10)))
				to := ring[out.take(n).Addr:][:n]
				for i := range to {
					to[i], written = byte(written%251), written+1
				}
				data, messages = append(data, n), messages+1
			case step == 1 && len(data) > 0:
				err, data = in.arrive(data[0]), data[1:]
			case step == 2:
				for _, b := range ring[offset:][:random.IntN(unread+1)] {
					if b != byte(in.read%251) {
						t.Fatalf("depth %d: byte %d is wrong", depth, in.read)
					}
					in.read++
				}
			case step == 3 && in.due():
				var buffer extent
				if in.bufferDue() {
					offset, _ := in.offer()
					buffer = extent{work.Remote{Addr: uint64(offset)}, size / 2}
				}
				credits = append(credits, credit{in.grant(), buffer})
			case step == 4 && len(credits) > 0:
				if err = out.credit(credits[0].message); err == nil && credits[0].buffer.length > 0 {
					err = out.add(credits[0].buffer)
				}
				credits = credits[1:]
			}
			if err != nil {
				t.Fatalf("depth %d: %v", depth, err)
			}
			if len(credits) > spareRecvs-2 {
				t.Fatalf("depth %d: %d credit messages are on their way", depth, len(credits))
			}
		}
	}
}

// Whichever of an entry's bytes have landed, it is taken only if none is missing.
func TestEveryTornEntry(t *testing.T) {
	peer, _ := parseHello(sampleHello)
	due := extent{work.Remote{Addr: 0x7f0011233000, Key: 0x5678}, 65536}
	isComplete := littleEndian.entry(due)
	for landed := range 1 << extentSize {
		c := stream{q: &queues{list: make([]byte, listLength*extentSize)}, out: newSendWindow(peer)}
		slot := (*entry)(c.q.list[extentSize:])
		for i := range slot {
			slot[i] = isComplete[i] * byte(landed>>i&1)
		}
		var want extent
		if *slot == isComplete {
			want = due
		}
		if err := c.takeBuffer(unknownLength); err != nil || c.out.buffers[1] != want {
			t.Fatalf("%x gave %+v and %v", *slot, c.out.buffers[1], err)
		}
	}
}

func TestShare(t *testing.T) {
	for n, want := range map[int]time.Duration{1: 30 * time.Second, 3: 10 * time.Second, 100: 2 * time.Second} {
		if got := timeShare(30*time.Second, n); got != want {
			t.Errorf("the first of %d addresses has %v, want %v", n, got, want)
		}
	}
}

func TestCreditsAreEnforced(t *testing.T) {
	in := newRecvWindow(4096, 4)
	for range 4 {
		if err := in.arrive(1); err != nil {
			t.Fatal(err)
		}
	}
	if err := in.arrive(1); !errors.Is(err, ErrProtocol) {
		t.Errorf("a fifth message on four credits gave %v", err)
	}
}

func TestConfig(t *testing.T) {
	want := Config{HandshakeTimeout: 2 * time.Minute, KeepAlive: 15 * time.Second, KeepAliveTimeout: 30 * time.Second}
	if got, err := (Config{}).resolve(); got != want || err != nil {
		t.Errorf("the defaults are %+v, with %v", got, err)
	}
	want.SendBuffer, want.RecvBuffer, want.SendDepth, want.RecvDepth = 128<<10, 4096, 120, 240
	if got, err := (Config{RecvBuffer: 4096}).resolve(); got != want || err != nil {
		t.Errorf("with one size set, the defaults are %+v, with %v", got, err)
	}
	if got, err := (Config{KeepAlive: uverbs.None}).resolve(); got.KeepAlive != uverbs.None || err != nil {
		t.Errorf("no keep-alives gave %+v and %v", got, err)
	}
	for field, bad := range map[string]Config{
		"SendBuffer is 5000": {SendBuffer: 5000}, "RecvBuffer is -4096": {RecvBuffer: -4096}, "RecvBuffer": {RecvBuffer: 1 << 30},
		"SendDepth is 3": {SendDepth: 3}, "RecvDepth": {RecvDepth: 65536}, "KeepAlive is -1s": {KeepAlive: -time.Second},
		"Linger": {Linger: -1}, "HandshakeTimeout": {HandshakeTimeout: -1}, "KeepAliveTimeout": {KeepAliveTimeout: -1}, "Spin": {Spin: -1},
		"ACKTimeout is -1ns": {ACKTimeout: -1}, "MinRNRTimer is 1s": {MinRNRTimer: time.Second},
	} {
		_, dialErr := (&Dialer{Config: bad}).Dial(t.Context(), "127.0.0.1:1")
		_, listenErr := (&ListenConfig{Config: bad}).Listen("127.0.0.1:0")
		for _, err := range []error{dialErr, listenErr} {
			if !errors.Is(err, uverbs.ErrInvalid) && !errors.As(err, new(*uverbs.LimitError)) || !strings.Contains(err.Error(), field) {
				t.Errorf("got %v, want an error with %q", err, field)
			}
		}
	}
}
