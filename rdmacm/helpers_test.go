//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The guest's first device, and its addresses.
var (
	local      = rdmatest.Device()
	ipv4, ipv6 = local.Addr, local.Addr6
	infiniBand = rdmatest.On(rdmatest.MLX5)
	softRoCE   = rdmatest.On(rdmatest.SoftRoCE)
)

// maxDepth is how many reads the device can have in flight.
func maxDepth() negotiation.Depth {
	if softRoCE {
		return 128
	}
	return 16
}

const hangTimeout = 5 * time.Minute

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	rdmatest.Eventually(t, hangTimeout, what, done)
}

// soon waits until there is nothing to complain of, but not for so long that the kernel would give up on a peer.
func soon(t testing.TB, complaint func() string) {
	t.Helper()
	for deadline := time.Now().Add(40 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		if text := complaint(); text == "" {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(text)
		}
	}
}

// start begins a guest test. At its end nothing of the connection manager may be left: its file
// is closed only once every ID has been.
func start(t *testing.T) context.Context {
	rdmatest.NeedRC(t)
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		soon(t, func() string {
			if n := len(managerFiles(t)); n != 0 {
				return fmt.Sprintf("%d files of the connection manager are still open", n)
			}
			return ""
		})
		eventually(t, "the connection manager's goroutines end", func() bool {
			buf := make([]byte, 1<<20)
			stacks := string(buf[:runtime.Stack(buf, true)])
			return !strings.Contains(stacks, "goverbs/internal/ucma.") && !strings.Contains(stacks, "goverbs/rdmacm.")
		})
	})
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	return ctx
}

func managerFiles(t testing.TB) (found []string) {
	entries, err := os.ReadDir("/proc/self/fd")
	Check(t, err)
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasSuffix(target, "/rdma_cm") {
			found = append(found, e.Name())
		}
	}
	return found
}

// kernelIDs lists the IDs that the kernel has on any device, one a line.
func kernelIDs(t testing.TB) string { return rdmatest.Run(t, "rdma", "resource", "show", "cm_id") }

// side is a device with what one end of a connection needs.
type side struct {
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	mr  *uverbs.MR
}

func newSide(t testing.TB, device string) *side {
	t.Helper()
	dev, err := uverbs.Open(device)
	Check(t, err)
	t.Cleanup(func() { dev.Close() })
	s := &side{dev: dev}
	s.pd, err = dev.NewPD()
	Check(t, err)
	s.cq, err = dev.NewCQ(uverbs.CQConfig{Depth: 2048})
	Check(t, err)
	s.mr, err = s.pd.Alloc(1<<16, uverbs.MRConfig{Access: uverbs.RemoteRead | uverbs.RemoteWrite})
	Check(t, err)
	return s
}

func (s *side) qp(t testing.TB, config uverbs.QPConfig) *uverbs.QP {
	t.Helper()
	config.SendCQ, config.MaxInline = s.cq, 64
	qp, err := s.pd.NewQP(config)
	Check(t, err)
	return qp
}

// post posts receives that all land at the start of the region.
func (s *side) post(t testing.TB, qp *uverbs.QP, n int) {
	t.Helper()
	for range n {
		_, err := qp.PostRecv([]work.Recv{{SGL: []work.SGE{s.mr.Slice(0, 4096)}}})
		Check(t, err)
	}
}

func send(t testing.TB, qp *uverbs.QP, requests ...work.Send) {
	t.Helper()
	_, err := qp.PostSend(requests)
	Check(t, err)
}

func (s *side) next(ctx context.Context, t testing.TB) work.Completion {
	t.Helper()
	var c [1]work.Completion
	_, err := s.cq.Wait(ctx, c[:])
	Check(t, err)
	return c[0]
}

// complete waits for n successful completions, and returns the last receive among them.
func (s *side) complete(ctx context.Context, t testing.TB, n int) (received work.Completion) {
	t.Helper()
	for range n {
		c := s.next(ctx, t)
		Check(t, c.Err())
		if c.Kind == work.KindRecv {
			received = c
		}
	}
	return received
}

func listen(t testing.TB, address string, config *rdmacm.ListenConfig) *rdmacm.Listener {
	t.Helper()
	ln, err := rdmacm.Listen(address, config)
	Check(t, err)
	t.Cleanup(func() { Check(t, ln.Close()) })
	return ln
}

func at(ip netip.Addr, port uint16) string { return netip.AddrPortFrom(ip, port).String() }

func resolve(ctx context.Context, t testing.TB, address string, config *rdmacm.RouteConfig) *rdmacm.Route {
	t.Helper()
	route, err := rdmacm.Resolve(ctx, address, config)
	Check(t, err)
	t.Cleanup(func() { Check(t, route.Close()) })
	return route
}

func next(ctx context.Context, t testing.TB, ln *rdmacm.Listener) *rdmacm.Request {
	t.Helper()
	req, err := ln.Next(ctx)
	Check(t, err)
	return req
}

func connecting(ctx context.Context, route *rdmacm.Route, qp *uverbs.QP, p *rdmacm.Params) func() (*rdmacm.Conn, error) {
	return rdmatest.Background(func() (*rdmacm.Conn, error) { return route.Connect(ctx, qp, p) })
}

// end is one end of a connection.
type end struct {
	*side
	config uverbs.QPConfig
	params *rdmacm.Params
	qp     *uverbs.QP
	conn   *rdmacm.Conn
}

// join connects two ends, on the first device unless they have a side already.
func join(ctx context.Context, t testing.TB, route *rdmacm.Route, ln *rdmacm.Listener, client, server *end) *rdmacm.Request {
	t.Helper()
	for _, e := range []*end{client, server} {
		if e.side == nil {
			e.side = newSide(t, local.Device)
		}
		e.qp = e.side.qp(t, e.config)
	}
	connected := connecting(ctx, route, client.qp, client.params)
	req := next(ctx, t, ln)
	var acceptErr, connectErr error
	server.conn, acceptErr = req.Accept(ctx, server.qp, server.params)
	client.conn, connectErr = connected()
	Check(t, errors.Join(acceptErr, connectErr))
	t.Cleanup(func() { Check(t, errors.Join(client.conn.Close(), server.conn.Close())) })
	return req
}

// pair is join through a listener of its own.
func pair(ctx context.Context, t testing.TB, client, server *end) *rdmacm.Request {
	t.Helper()
	ln := listen(t, at(ipv4, 0), nil)
	return join(ctx, t, resolve(ctx, t, ln.Addr().String(), nil), ln, client, server)
}

// say sends a message from one end to the other.
func say(ctx context.Context, t testing.TB, from, to *end, text string) {
	t.Helper()
	to.post(t, to.qp, 1)
	send(t, from.qp, work.Send{Inline: []byte(text)})
	from.complete(ctx, t, 1)
	if got := string(to.mr.Bytes()[:to.complete(ctx, t, 1).Length]); got != text {
		t.Errorf("received %q, want %q", got, text)
	}
}

func query(t testing.TB, qp *uverbs.QP) uverbs.QPAttr {
	t.Helper()
	attr, err := qp.Query()
	Check(t, err)
	return attr
}

func wantState(t testing.TB, qp *uverbs.QP, want uverbs.QPState) {
	t.Helper()
	if got := query(t, qp).State; got != want {
		t.Errorf("%s is in %s, want %s", qp, got, want)
	}
}

func ended(ctx context.Context, t testing.TB, conn *rdmacm.Conn) error {
	t.Helper()
	select {
	case <-conn.Done():
	case <-ctx.Done():
		t.Fatal("the connection did not end")
	}
	return conn.Err()
}

func padded(text string, size int) []byte {
	return append([]byte(text), make([]byte, size-len(text))...)
}

// process is a program that a test has started.
type process struct {
	*exec.Cmd
	mu  sync.Mutex
	out bytes.Buffer
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Write(b)
}

func (p *process) output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.String()
}

func spawn(ctx context.Context, t testing.TB, program string, args ...string) *process {
	t.Helper()
	p := &process{Cmd: exec.CommandContext(ctx, program, args...)}
	p.Stdout, p.Stderr = p, p
	Check(t, p.Start())
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			t.Logf("%s said:\n%s", program, p.output())
		}
	})
	return p
}

func (p *process) kill() {
	_ = p.Process.Kill()
	_ = p.Wait()
}

// says waits until the program has written some text.
func (p *process) says(t testing.TB, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s says %q", p.Path, text), func() bool { return strings.Contains(p.output(), text) })
}

// succeeds waits for the program to exit, having written each text.
func (p *process) succeeds(t testing.TB, texts ...string) {
	t.Helper()
	Check(t, p.Wait())
	for _, text := range texts {
		if !strings.Contains(p.output(), text) {
			t.Errorf("%s did not say %q", p.Path, text)
		}
	}
}
