//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// RoCE's opcodes.
const (
	opReadRequest = 0x0c
	opAcknowledge = 0x11
	opDatagram    = 0x64
)

// tap captures the RoCE packets that arrive on a link. Only Soft-RoCE's pass through one.
type tap struct{ *os.File }

func newTap(t *testing.T, link string) tap {
	iface, err := net.InterfaceByName(link)
	Check(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	Check(t, err)
	file := os.NewFile(uintptr(fd), link)
	t.Cleanup(func() { file.Close() })
	Check(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16([]byte{0x08, 0x00}), Ifindex: iface.Index}))
	Check(t, file.SetReadDeadline(time.Now().Add(hangTimeout)))
	return tap{file}
}

// next returns the number of the next packet with an opcode, and what follows its base header.
func (p tap) next(t *testing.T, opcode byte) (psn uint32, rest []byte) {
	const udp, bth, end = 20, 28, 40
	for buf := make([]byte, 2048); ; {
		n, err := p.Read(buf)
		Check(t, err)
		if n > end && buf[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(buf[udp+2:]) == 4791 && buf[bth] == opcode {
			return binary.BigEndian.Uint32(buf[bth+8:]) & 0xffffff, buf[end:n]
		}
	}
}

// captured returns the next message of one type from a connection manager.
func captured[M cm.Message](t *testing.T, p tap) M {
	for {
		const deth = 8
		_, rest := p.next(t, opDatagram)
		var d mad.Message
		Check(t, d.UnmarshalBinary(rest[deth:][:mad.Size]))
		m, err := cm.Decode(&d)
		Check(t, err)
		if m, ok := m.(M); ok {
			return m
		}
	}
}

// across connects a client at one end of a wire to a server at the other.
func across(ctx context.Context, t *testing.T, a, b rdmatest.End, client, server *end) *rdmacm.Request {
	t.Helper()
	client.side, server.side = newSide(t, a.Device), newSide(t, b.Device)
	ln := listen(t, at(b.Addr, 0), nil)
	route := resolve(ctx, t, ln.Addr().String(), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: a.Addr}})
	return join(ctx, t, route, ln, client, server)
}

func TestHandshakeOnTheWire(t *testing.T) {
	a, b := rdmatest.Wire(t)
	ctx := start(t)
	atClient, atServer := newTap(t, a.Link), newTap(t, b.Link)
	client := &end{
		config: uverbs.QPConfig{InitiatorDepth: 12, ResponderResources: 6},
		params: &rdmacm.Params{ACKTimeout: 2 * time.Second, Retries: 5, PeerRNRRetries: 4, PrivateData: []byte("hello")},
	}
	server := &end{config: uverbs.QPConfig{InitiatorDepth: 200, ResponderResources: 9}, params: &rdmacm.Params{PeerRNRRetries: 3}}
	request := across(ctx, t, a, b, client, server)

	offer := func(initiatorDepth, responderResources uint8) negotiation.Offer {
		return negotiation.Offer{InitiatorDepth: negotiation.Depth(initiatorDepth), ResponderResources: negotiation.Depth(responderResources)}
	}
	req, rep := captured[*cm.REQ](t, atServer), captured[*cm.REP](t, atClient)
	sent := offer(req.InitiatorDepth, req.ResponderResources)
	if sent != offer(12, 6) || sent != client.qp.Negotiation().Request() || sent != request.Depths ||
		req.LocalQPN != client.qp.Number() || req.RetryCount != 5 || req.RNRRetryCount != 4 ||
		req.Primary.LocalACKTimeout != 19 || !bytes.Equal(req.PrivateData[36:], padded("hello", 56)) {
		t.Errorf("the REQ is %+v", req)
	}
	answer, _ := server.qp.Negotiation().Reply(sent)
	if got := offer(rep.InitiatorDepth, rep.ResponderResources); got != offer(6, 9) || got != answer ||
		rep.LocalQPN != server.qp.Number() || rep.RNRRetryCount != 3 {
		t.Errorf("the REP is %+v", rep)
	}
}

func TestDepthsReadBack(t *testing.T) {
	ctx := start(t)
	type outcome struct {
		Agreed, InEffect negotiation.Agreement
		// What the driver says, which rounds up.
		Issue, Serve int
	}
	expect := func(issue, serve, inEffect negotiation.Depth, reserved int) outcome {
		least := 1 // mlx5 keeps a logarithm.
		if softRoCE {
			least = 0
		}
		return outcome{
			negotiation.Agreement{InitiatorDepth: issue, ResponderResources: serve}, negotiation.Agreement{InitiatorDepth: inEffect, ResponderResources: serve},
			max(int(inEffect), least), max(reserved, least),
		}
	}
	most := maxDepth()
	depths := func(issue, serve int) uverbs.QPConfig {
		return uverbs.QPConfig{InitiatorDepth: issue, ResponderResources: serve}
	}
	for name, c := range map[string]struct {
		client, server         uverbs.QPConfig
		wantClient, wantServer outcome
	}{
		"unequal":           {depths(16, 0), depths(2, 0), expect(16, 2, 16, 2), expect(2, 16, 2, 16)},
		"odd":               {depths(3, 0), depths(5, 0), expect(3, 5, 2, 8), expect(5, 3, 4, 4)},
		"one way":           {depths(0, 0), depths(8, 0), expect(0, 8, 0, 8), expect(8, 0, 8, 0)},
		"beyond the device": {depths(300, 0), depths(1, 0), expect(most, 1, most, 1), expect(1, most, 1, int(most))},
		"capped":            {depths(16, 2), depths(16, 4), expect(4, 2, 4, 2), expect(2, 4, 2, 4)},
		"refused":           {depths(4, uverbs.None), depths(4, uverbs.None), expect(0, 0, 0, 0), expect(0, 0, 0, 0)},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := &end{config: c.client}, &end{config: c.server}
			pair(ctx, t, client, server)
			for e, want := range map[*end]outcome{client: c.wantClient, server: c.wantServer} {
				attr := query(t, e.qp)
				if diff := cmp.Diff(want, outcome{e.conn.Agreed, e.qp.ReadDepths(), attr.InitiatorDepth, attr.ResponderResources}); diff != "" {
					t.Errorf("(-want +got):\n%s", diff)
				}
				access := uverbs.RemoteWrite
				if want.Agreed.ResponderResources > 0 {
					access |= uverbs.RemoteRead | uverbs.RemoteAtomic
					if softRoCE && rdmatest.OnKernel("6.12") {
						access |= uverbs.RemoteFlush | uverbs.RemoteFlushPersistent
					}
				}
				if attr.Access != access {
					t.Errorf("a QP that serves %d allows %s", want.Agreed.ResponderResources, attr.Access)
				}
			}
		})
	}
}

// With the answers lost, the requests seen before the first is repeated are all that may be in
// flight. They can complete afterwards only if the responder has kept every one.
func TestReadsInFlight(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.Wire(t)
	ctx := start(t)
	gates := map[string]rdmatest.Gate{a.Link: rdmatest.NewGate(t, a.Link), b.Link: rdmatest.NewGate(t, b.Link)}
	client := &end{config: uverbs.QPConfig{InitiatorDepth: 16}, params: &rdmacm.Params{ACKTimeout: time.Second}}
	server := &end{config: uverbs.QPConfig{InitiatorDepth: 5}}
	across(ctx, t, a, b, client, server)
	for _, c := range []struct {
		reader, owner *end
		link          string
		want          int
	}{{client, server, b.Link, 16}, {server, client, a.Link, 4}} {
		const reads, size = 32, 8
		for i := range reads * size {
			c.owner.mr.Bytes()[i] = byte(i + c.want)
		}
		arrivals := newTap(t, c.link)
		gates[c.link].Shut()
		batch := make([]work.Send, reads)
		for i := range batch {
			batch[i] = work.Send{Op: work.Read, SGL: []work.SGE{c.reader.mr.Slice(i*size, size)}, Remote: c.owner.mr.Remote(i * size)}
		}
		send(t, c.reader.qp, batch...)
		seen := map[uint32]bool{}
		for psn, _ := arrivals.next(t, opReadRequest); !seen[psn]; psn, _ = arrivals.next(t, opReadRequest) {
			seen[psn] = true
		}
		gates[c.link].Open()
		if len(seen) != c.want || int(c.reader.qp.ReadDepths().InitiatorDepth) != c.want {
			t.Errorf("%d reads were in flight, and the QP reports %+v; want %d", len(seen), c.reader.qp.ReadDepths(), c.want)
		}
		c.reader.complete(ctx, t, reads)
		if !bytes.Equal(c.reader.mr.Bytes()[:reads*size], c.owner.mr.Bytes()[:reads*size]) {
			t.Error("the reads brought the wrong data")
		}
	}
}

// traceModifies probes the driver. The returned function lists, for each QP, the states that it
// has been asked to enter since the last call.
func traceModifies(t *testing.T) func() []string {
	dir := t.TempDir()
	Check(t, unix.Mount("tracefs", dir, "tracefs", 0, ""))
	t.Cleanup(func() { Check(t, unix.Unmount(dir, 0)) })
	set := func(file, text string) { Check(t, os.WriteFile(dir+"/"+file, []byte(text), 0)) }
	driver := "mlx5_ib"
	if softRoCE {
		driver = "rxe"
	}
	set("kprobe_events", "p:modify "+driver+"_modify_qp qp=$arg1 state=+0($arg2):u32")
	t.Cleanup(func() { set("kprobe_events", "") })
	set("events/kprobes/modify/enable", "1")
	t.Cleanup(func() { set("events/kprobes/modify/enable", "0") })
	return func() (calls []string) {
		trace, err := os.ReadFile(dir + "/trace")
		Check(t, err)
		set("trace", "")
		states := map[string]string{}
		for _, m := range regexp.MustCompile(`qp=(\w+) state=(\d)`).FindAllSubmatch(trace, -1) {
			states[string(m[1])] += fmt.Sprint(uverbs.QPState(m[2][0]-'0'), " ")
		}
		for _, s := range states {
			calls = append(calls, s)
		}
		return calls
	}
}

func TestTimersTakeThreeModifies(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	modifies := traceModifies(t)
	type timers struct {
		MinRNRTimer, ACKTimeout time.Duration
		Retries, RNRRetries     int
	}
	const (
		us   = time.Microsecond
		tick = 4096 * time.Nanosecond
	)
	usual := 2 * resolve(ctx, t, at(ipv4, 1), nil).Path.PacketLifeTime.Duration()
	if !softRoCE { // The kernel adds the adapter's own delay, and rounds up (cm_ack_timeout).
		usual *= 2
	}
	told := tick << 20
	if infiniBand { // The request carries the path's time, and the subnet manager chooses that.
		told = usual
	}
	for name, c := range map[string]struct {
		client, server         *rdmacm.Params
		wantClient, wantServer timers
	}{
		"defaults":                     {nil, nil, timers{640 * us, usual, 6, 7}, timers{640 * us, usual, 6, 7}},
		"the client's endless retries": {&rdmacm.Params{Retries: 7}, nil, timers{640 * us, usual, 7, 7}, timers{640 * us, usual, 6, 7}},
		"the client's": {
			&rdmacm.Params{MinRNRTimer: time.Millisecond, ACKTimeout: 3 * time.Second, Retries: 3, PeerRNRRetries: 2}, nil,
			timers{1280 * us, tick << 20, 3, 7}, timers{640 * us, told, 3, 2},
		},
		"the server's": {
			nil, &rdmacm.Params{MinRNRTimer: 1, ACKTimeout: 10 * time.Millisecond, Retries: 1, PeerRNRRetries: 6},
			timers{640 * us, usual, 6, 6}, timers{10 * us, tick << 12, 1, 7},
		},
		"none": {
			&rdmacm.Params{MinRNRTimer: 500 * time.Millisecond, ACKTimeout: uverbs.None, Retries: uverbs.None}, &rdmacm.Params{PeerRNRRetries: uverbs.None},
			timers{655360 * us, 0, 0, 0}, timers{640 * us, usual, 0, 7},
		},
	} {
		t.Run(name, func(t *testing.T) {
			modifies()
			client, server := &end{params: c.client}, &end{params: c.server}
			pair(ctx, t, client, server)
			if diff := cmp.Diff([]string{"INIT RTR RTS ", "INIT RTR RTS "}, modifies()); diff != "" {
				t.Errorf("the driver's modify calls (-want +got):\n%s", diff)
			}
			for e, want := range map[*end]timers{client: c.wantClient, server: c.wantServer} {
				attr := query(t, e.qp)
				if diff := cmp.Diff(want, timers{attr.MinRNRTimer, attr.ACKTimeout, attr.Retries, attr.RNRRetries}); diff != "" {
					t.Errorf("client %t (-want +got):\n%s", e == client, diff)
				}
			}
		})
	}
}

func TestLateReceive(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.Wire(t)
	ctx := start(t)
	client, server := &end{}, &end{}
	across(ctx, t, a, b, client, server)
	// The stall would be in every attempt, and a busy machine's delay is not.
	const stall = 655 * time.Millisecond
	best := stall
	for attempt := 0; attempt < 20 && best >= stall/2; attempt++ {
		answers, began := newTap(t, a.Link), time.Now()
		send(t, client.qp, work.Send{Inline: []byte("early")})
		const notReady, code640us = 0x20, 12
		if _, header := answers.next(t, opAcknowledge); header[0] != notReady|code640us {
			t.Fatalf("the server answered with syndrome %#x", header[0])
		}
		time.Sleep(5 * time.Millisecond)
		server.post(t, server.qp, 1)
		client.complete(ctx, t, 1)
		best = min(best, time.Since(began))
		server.complete(ctx, t, 1)
	}
	if t.Logf("the send took %v", best); best >= stall/2 {
		t.Error("that is a stall")
	}
}
