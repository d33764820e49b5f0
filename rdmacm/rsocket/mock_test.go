//go:build linux

package rsocket_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	mockCredits = 16
	// mockBuffer is where the mock's buffer lies in its region, after its list.
	mockBuffer = 1024

	credit  = 4 << 29
	control = 7 << 29
)

// A mock is a peer built on the raw verbs, which shares no code with the package and sends whatever it is told to.
type mock struct {
	t     *testing.T
	iwarp bool
	cq    *uverbs.CQ
	mr    *uverbs.MR
	qp    *uverbs.QP
	conn  *rdmacm.Conn
	// list and buffer are the other side's.
	list, buffer work.Remote
}

func openDevice(t *testing.T, on rdmatest.End) *uverbs.Device {
	dev, err := uverbs.Open(on.Device)
	Check(t, err)
	t.Cleanup(func() { dev.Close() })
	return dev
}

func newMock(t *testing.T, dev *uverbs.Device) *mock {
	m := newDeafMock(t, dev)
	m.postRecvs()
	return m
}

// newDeafMock makes a mock that can take no message until postRecvs.
func newDeafMock(t *testing.T, dev *uverbs.Device) *mock {
	m := &mock{t: t, iwarp: !dev.Supports(uverbs.RC, work.WriteImm)}
	pd, err := dev.NewPD()
	Check(t, err)
	m.cq, err = dev.NewCQ(uverbs.CQConfig{})
	Check(t, err)
	m.mr, err = pd.Alloc(8192, uverbs.MRConfig{Access: uverbs.RemoteWrite})
	Check(t, err)
	m.qp, err = pd.NewQP(uverbs.QPConfig{SendCQ: m.cq, MaxInline: 64, InitiatorDepth: 1})
	Check(t, err)
	return m
}

func (m *mock) postRecvs() {
	for range mockCredits {
		Check(m.t, ErrOf(m.qp.PostRecv([]work.Recv{{SGL: []work.SGE{m.mr.Slice(512, 4)}}})))
	}
}

func appendEntry(order binary.AppendByteOrder, b []byte, r work.Remote, length uint32) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(b, r.Addr), uint32(r.Key)), length)
}

func (m *mock) hello() []byte {
	b := appendEntry(binary.BigEndian, []byte{1, 0, 0, mockCredits, 0, 0, 0, 0}, m.mr.Remote(0), 2)
	return appendEntry(binary.BigEndian, b, m.mr.Remote(mockBuffer), 1024)
}

func (m *mock) dial(address string, hello []byte) error {
	route, err := rdmacm.Resolve(testContext(m.t), address, nil)
	Check(m.t, err)
	if m.conn, err = route.Connect(testContext(m.t), m.qp, &rdmacm.Params{PrivateData: hello}); err != nil {
		return err
	}
	m.t.Cleanup(func() { m.conn.Close() })
	remote := func(b []byte) work.Remote {
		return work.Remote{Addr: binary.BigEndian.Uint64(b), Key: work.RKey(binary.BigEndian.Uint32(b[8:]))}
	}
	m.list, m.buffer = remote(m.conn.PrivateData[8:]), remote(m.conn.PrivateData[24:])
	return nil
}

func (m *mock) join(ln *rsocket.Listener, hello []byte) *rsocket.Conn {
	Check(m.t, m.dial(ln.Addr().String(), hello))
	return keep(m.t)(ln.AcceptConn())
}

func (m *mock) post(requests ...work.Send) {
	m.t.Helper()
	Check(m.t, ErrOf(m.qp.PostSend(requests)))
}

// send writes data, and sends a message with it.
func (m *mock) send(message uint32, to work.Remote, data []byte) {
	m.t.Helper()
	if m.iwarp {
		m.post(work.Send{Op: work.Write, Remote: to, Inline: data}, work.Send{Inline: binary.LittleEndian.AppendUint32(nil, message)})
	} else {
		m.post(work.Send{Op: work.WriteImm, Imm: message, Remote: to, Inline: data})
	}
}

func (m *mock) offer(slot int, buffer work.Remote, length uint32) {
	m.send(credit|mockCredits, m.list.Add(16*slot), appendEntry(binary.LittleEndian, nil, buffer, length))
}

// await returns the first completion that has failed or is of this kind.
func (m *mock) await(kind work.Kind) work.Completion {
	for {
		var c [1]work.Completion
		if Check(m.t, ErrOf(m.cq.Wait(testContext(m.t), c[:]))); c[0].Status != work.Success || c[0].Kind == kind {
			return c[0]
		}
	}
}

func testViolations(t *testing.T, on rdmatest.End) {
	config := tiny
	config.RecvDepth = 16
	dev, ln := openDevice(t, on), listen(t, on, rsocket.ListenConfig{Config: config})
	client, server := connect(t, rsocket.Dialer{Config: tiny}, ln)
	neighbour := newMock(t, dev)
	victim := neighbour.join(ln, neighbour.hello())
	none := work.Remote{}

	type fault struct {
		words  string
		commit func(*mock)
	}
	faults := []fault{
		{"0 bytes", func(m *mock) { m.send(0, none, nil) }},
		{"536870911", func(m *mock) { m.send(1<<29-1, none, nil) }},
		{"2047 bytes to a buffer with room for 2046", func(m *mock) {
			if m.iwarp {
				m.send(2047, none, nil)
			} else {
				m.post(work.Send{Op: work.WriteImm, Imm: 2047, Remote: m.buffer.Add(2), SGL: []work.SGE{m.mr.Slice(0, 2047)}})
			}
		}},
		{"data after closing", func(m *mock) {
			m.send(control|2, none, nil)
			m.send(1, m.buffer.Add(2), []byte{1})
		}},
		{"unknown message 0x20000001", func(m *mock) { m.send(1<<29|1, none, nil) }},
		{"unknown message 0xe0000009", func(m *mock) { m.send(control|9, none, nil) }},
		{"credits from 16 to 17", func(m *mock) { m.send(credit|17, none, nil) }},
		{"credits from 16 to 15", func(m *mock) { m.send(credit|15, none, nil) }},
		{"more than 2 buffers", func(m *mock) {
			m.offer(1, m.mr.Remote(mockBuffer+1024), 1024)
			m.offer(2, m.mr.Remote(mockBuffer), 1024)
		}},
		{"no message", func(m *mock) { m.post(work.Send{}) }},
	}
	wrapping := func(m *mock) { m.offer(1, work.Remote{Addr: math.MaxUint64 - 5}, 100) }
	if neighbour.iwarp {
		faults = append(faults, fault{"not the next half", wrapping})
	} else {
		faults = append(faults,
			fault{"past the end of memory", wrapping},
			fault{"wrote 1 bytes and claimed 9", func(m *mock) { m.send(9, m.buffer.Add(2), []byte{1}) }},
			fault{"buffer is empty", func(m *mock) { m.offer(1, m.mr.Remote(0), 0) }},
			fault{"wrote 8 bytes to the list", func(m *mock) { m.send(credit|mockCredits, m.list, make([]byte, 8)) }})
	}
	// suffer has a new mock send some good data and then commit a fault, and returns the error that follows the data.
	suffer := func(commit func(*mock)) error {
		m := newMock(t, dev)
		conn := m.join(ln, m.hello())
		m.send(2, m.buffer, []byte("ok"))
		commit(m)
		select { // The peer is cut off although no call is in progress.
		case <-m.conn.Done():
		case <-testContext(t).Done():
			t.Fatal("the connection did not end")
		}
		got, err := io.ReadAll(conn)
		if string(got) != "ok" {
			t.Errorf("read %q before %v", got, err)
		}
		if ErrOf(conn.Write([]byte{1})) == nil {
			t.Errorf("a write succeeded after %v", err)
		}
		Check(t, conn.Close())
		return err
	}
	for _, f := range faults {
		wantError(t, suffer(f.commit), rsocket.ErrProtocol, f.words)
	}

	// These the device stops.
	scribble := []byte("XXXX")
	trespasses := []func(*mock){
		func(m *mock) { m.post(work.Send{Op: work.Write, Remote: neighbour.buffer, Inline: scribble}) },
		func(m *mock) { m.post(work.Send{Op: work.Write, Remote: m.list.Add(48), Inline: scribble}) },
		func(m *mock) { m.post(work.Send{Inline: make([]byte, 64)}) },
	}
	if neighbour.iwarp {
		trespasses = append(trespasses, func(m *mock) {
			m.post(work.Send{Op: work.Read, Remote: m.buffer, SGL: []work.SGE{m.mr.Slice(4096, 2)}})
		})
	} else if neighbour.conn.Agreed.InitiatorDepth != 0 {
		t.Error("the peer was granted reads")
	}
	for _, commit := range trespasses {
		if err := suffer(commit); !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, rsocket.ErrProtocol) {
			t.Errorf("got %v, want a reset or a violation", err)
		}
	}
	// Claiming bytes that were not written there shows what the neighbour's buffer holds.
	if neighbour.iwarp {
		neighbour.send(2048, none, nil)
	} else {
		neighbour.send(2, neighbour.buffer.Add(2046), []byte{0, 0})
	}
	if got := make([]byte, 2); ErrOf(io.ReadFull(victim, got)) != nil || !bytes.Equal(got, []byte{0, 0}) {
		t.Errorf("a new connection's buffer holds %q", got)
	}
	say(t, client, server, "other connections go on")
}

func testBadHandshakes(t *testing.T, on rdmatest.End) {
	dev, ln := openDevice(t, on), listen(t, on, rsocket.ListenConfig{Config: tiny, Backlog: 1})
	for _, spoil := range []func([]byte) []byte{
		func([]byte) []byte { return nil },
		func(b []byte) []byte { b[0] = 2; return b },
		func(b []byte) []byte { b[3] = 0; return b },
	} {
		m := newMock(t, dev)
		if err := m.dial(ln.Addr().String(), spoil(m.hello())); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a bad request gave %v", err)
		}
	}
	client, server := connect(t, rsocket.Dialer{Config: tiny}, ln)
	say(t, client, server, "the listener goes on")

	other, err := rdmacm.Listen(netip.AddrPortFrom(on.Addr, 0).String(), nil)
	Check(t, err)
	defer other.Close()
	dialed := background(func() error { return ErrOf(rsocket.Dial(testContext(t), other.Addr().String())) })
	request, err := other.Next(testContext(t))
	Check(t, err)
	if conn, err := request.Accept(testContext(t), newMock(t, dev).qp, nil); err == nil {
		defer conn.Close()
	}
	wantError(t, dialed(), rsocket.ErrProtocol, "is it an rsocket?")

	// Now the server never answers.
	impatient := rsocket.Dialer{Config: rsocket.Config{HandshakeTimeout: 200 * time.Millisecond}}
	wantTimeout(t, ErrOf(impatient.Dial(testContext(t), other.Addr().String())), context.DeadlineExceeded)
	if rsocket.KernelSlotsTaken() != 0 {
		t.Error("the abandoned handshake holds up other connections")
	}
	if request, err := other.Next(shortly(t)); err == nil { // Soft-iWARP would wait 10 s for this.
		_ = request.Reject(nil)
	}
}

func shortly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestPeersMemory(t *testing.T) {
	rdmatest.NeedRC(t)
	noLeaks(t)
	dev, ln := openDevice(t, local), listen(t, local, rsocket.ListenConfig{Config: tiny})

	// A big-endian peer has its list filled in its own order, and a longer list is used to its end.
	m := newMock(t, dev)
	hello := m.hello()
	hello[1], hello[23] = 1, 3
	conn := m.join(ln, hello)
	m.await(work.KindRecvWrite)
	m.post(work.Send{Op: work.WriteImm, Imm: 2048, Remote: m.buffer, SGL: []work.SGE{m.mr.Slice(4096, 2048)}})
	Check(t, ErrOf(io.ReadFull(conn, make([]byte, 2048))))
	m.await(work.KindRecvWrite)
	want := appendEntry(binary.BigEndian, appendEntry(binary.BigEndian, make([]byte, 16), m.buffer.Add(2048), 2048), m.buffer, 2048)
	if got := m.mr.Bytes()[:48]; !bytes.Equal(got, want) {
		t.Errorf("the list is %x, want %x", got, want)
	}

	// An entry that changes after it was offered is not read again.
	m.offer(1, m.mr.Remote(2048), 100)
	m.send(1, m.buffer.Add(2048), []byte("!"))
	hear(t, conn, "!")
	m.post(work.Send{Op: work.Write, Remote: m.list.Add(16), Inline: appendEntry(binary.LittleEndian, nil, m.mr.Remote(3000), 100)})
	m.send(1, m.buffer.Add(2049), []byte("?"))
	hear(t, conn, "?")
	Check(t, errors.Join(produce(conn, 1124, 1124), conn.Close()))
	if got := m.mr.Bytes()[mockBuffer:][:3072]; !bytes.Equal(got, append(bytes.Clone(patternAt(0, 1124)), make([]byte, 3072-1124)...)) {
		t.Error("the data is not where the buffers were first offered")
	}

	m = newMock(t, dev)
	hello = m.hello()
	hello[35]++ // the first buffer's key
	conn = m.join(ln, hello)
	Check(t, ErrOf(conn.Write([]byte{1})))
	wantError(t, ErrOf(conn.Read(make([]byte, 1))), rsocket.ErrProtocol, "refused a write")
}

// stallEnv makes the test binary a client that sends a request to this address and never confirms the reply.
const stallEnv = "RSOCKET_TEST_STALL"

func TestStalledHandshake(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	if address := os.Getenv(stallEnv); address != "" {
		m := newMock(t, openDevice(t, local))
		t.Fatal(m.dial(address, m.hello()))
	}
	noLeaks(t)
	// The staller's handshake has the listener's own timeout. The honest ones may take their time.
	var untilStaller atomic.Int64
	stalls := make(chan context.Context, 1)
	replace(t, rsocket.HandshakeContext, func(parent context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
		if untilStaller.Add(-1) != -1 {
			return context.WithTimeout(parent, hangTimeout)
		}
		ctx, cancel := context.WithTimeout(parent, timeout)
		stalls <- ctx
		return ctx, cancel
	})
	longWait := rsocket.Dialer{Config: rsocket.Config{HandshakeTimeout: hangTimeout}}
	accepting := func() bool { return bytes.Contains([]byte(stacks()), []byte("(*Request).Accept(")) }
	for _, c := range []struct {
		backlog int
		timeout time.Duration
	}{{2, hangTimeout}, {1, 3 * time.Second}} {
		config := tiny
		config.HandshakeTimeout = c.timeout
		untilStaller.Store(int64(c.backlog))
		ln := listen(t, local, rsocket.ListenConfig{Config: config, Backlog: c.backlog})
		// With the backlog full, the staller's request waits unanswered until it has been stopped.
		var fillers []*rsocket.Conn
		for range c.backlog {
			fillers = append(fillers, keep(t)(longWait.Dial(testContext(t), ln.Addr().String())))
		}
		staller := exec.Command(os.Args[0], "-test.run=^TestStalledHandshake$")
		staller.Env = append(os.Environ(), stallEnv+"="+ln.Addr().String())
		Check(t, staller.Start())
		end := func() { _, _ = staller.Process.Kill(), staller.Wait() }
		t.Cleanup(end)
		eventually(t, "the request arrives", func() bool {
			return bytes.Count([]byte(rdmatest.Run(t, "rdma", "resource", "show", "cm_id")), []byte(" CONNECT ")) == 2*c.backlog+2
		})
		Check(t, staller.Process.Signal(syscall.SIGSTOP))
		Check(t, ErrOf(syscall.Wait4(staller.Process.Pid, nil, syscall.WUNTRACED, nil)))
		for _, filler := range fillers {
			Check(t, errors.Join(keep(t)(ln.AcceptConn()).Close(), filler.Close()))
		}

		// The next client goes past it, or takes its place once it has timed out.
		stall := <-stalls
		eventually(t, "the handshake stalls", func() bool { return accepting() || stall.Err() != nil })
		client, server := connect(t, longWait, ln)
		say(t, client, server, "not held up")
		if stalled := accepting(); stalled != (c.backlog > 1) {
			t.Errorf("with a backlog of %d, the stalled handshake is still going on: %v", c.backlog, stalled)
		}
		if c.backlog == 1 && !errors.Is(stall.Err(), context.DeadlineExceeded) {
			t.Errorf("the stalled handshake did not end by its timeout: %v", stall.Err())
		}
		Check(t, errors.Join(client.Close(), server.Close(), ln.Close()))
		end()
	}
}
