package removal

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// peerVariable makes the test binary the far end. It holds that end's device and address, and the near end's address.
const peerVariable = "GOVERBS_REMOVAL_PEER"

func TestMain(m *testing.M) {
	if words := strings.Fields(os.Getenv(peerVariable)); len(words) == 3 {
		far := farEnd{device: words[0], addr: netip.MustParseAddr(words[1]), near: netip.MustParseAddr(words[2])}
		far.serve()
		return
	}
	m.Run()
}

// A peer is the far end's process, which answers each order with a line.
type peer struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  io.Writer
	answers chan string
}

func startPeer(t *testing.T, f fabric) *peer {
	t.Helper()
	self, err := os.Executable()
	Check(t, err)
	p := &peer{t: t, cmd: exec.Command(self), answers: make(chan string, 1)}
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), fmt.Sprint(peerVariable, "=", f.far.Device, " ", f.far.Addr, " ", f.near.Addr)), os.Stderr
	p.orders, err = p.cmd.StdinPipe()
	Check(t, err)
	out, err := p.cmd.StdoutPipe()
	Check(t, err)
	Check(t, p.cmd.Start())
	go func() {
		defer close(p.answers)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			p.answers <- lines.Text()
		}
	}()
	p.order("listen")
	return p
}

func (p *peer) order(words ...any) string {
	p.t.Helper()
	_, err := fmt.Fprintln(p.orders, words...)
	Check(p.t, err)
	answer, ok := strings.CutPrefix(await(p.t, fmt.Sprint("the peer's ", words[0]), p.answers), "ok")
	if !ok {
		p.t.Fatalf("the peer's %s failed: %s", words[0], cmp.Or(answer, "it has exited"))
	}
	return answer
}

// freeze stops the process. Its kernel still takes requests, and its device still acknowledges.
func (p *peer) freeze() {
	Check(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	for !status.Stopped() {
		if _, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil); !errors.Is(err, syscall.EINTR) {
			Check(p.t, err)
		}
	}
}

func (p *peer) thaw() { Check(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }

func (p *peer) kill() {
	if p.cmd.ProcessState != nil {
		return
	}
	_ = p.cmd.Process.Kill()
	if _ = p.cmd.Wait(); p.cmd.ProcessState.Exited() {
		p.t.Errorf("the peer had exited by itself: %v", p.cmd.ProcessState)
	}
}

// connectByHand returns a qpState that is connected with no connection manager.
func (p *peer) connectByHand(f fabric) *qpState {
	p.t.Helper()
	l, own, err := newManualQP(f.near.Device, f.near.Addr)
	Check(p.t, err)
	var (
		text  string
		offer []byte
		other uverbs.Endpoint
	)
	_, err = fmt.Sscanf(p.order("connect", own), " %s %x", &text, &offer)
	Check(p.t, cmp.Or(err, other.UnmarshalText([]byte(text))))
	Check(p.t, l.qp.Connect(other, &uverbs.ConnectConfig{ACKTimeout: ackTimeout}))
	l.take(offer)
	return l
}

func newManualQP(device string, ip netip.Addr) (l *qpState, own uverbs.Endpoint, err error) {
	gid, err := activeGID(rdmatest.End{Device: device, Addr: ip})
	if err == nil {
		l, err = newQPState(device, uverbs.QPConfig{Source: gid})
	}
	if err == nil {
		own, err = l.qp.Endpoint()
	}
	return l, own, err
}

// farEnd is the peer from within.
type farEnd struct {
	device     string
	addr, near netip.Addr
	listeners  []io.Closer
}

// listen replaces the listeners, which a fault may have ended.
func (e *farEnd) listen() error {
	for _, ln := range e.listeners {
		ln.Close()
	}
	conns, err1 := rdmacm.ListenAddr(at(e.addr, connPort), nil)
	lookups, err2 := rdmacm.ListenAddr(at(e.addr, lookupPort), &rdmacm.ListenConfig{Transport: uverbs.UD})
	streams, err3 := listenForStreams(e.addr)
	if err := cmp.Or(err1, err2, err3); err != nil {
		return err
	}
	e.listeners = []io.Closer{conns, lookups, streams}
	ctx := context.Background()
	go serveEach(func() (*rdmacm.Request, error) { return lookups.Next(ctx) }, answer)
	go serveEach(streams.AcceptConn, echo)
	go serveEach(func() (*rdmacm.Request, error) { return conns.Next(ctx) }, func(request *rdmacm.Request) error {
		l, err := accept(ctx, request)
		if err != nil {
			return err
		}
		defer l.close()
		return l.ended(ctx)
	})
	return nil
}

// serveEach ignores errors, which are the near end's to judge.
func serveEach[T any](next func() (T, error), serve func(T) error) {
	for v, err := next(); err == nil; v, err = next() {
		go func() { _ = serve(v) }()
	}
}

func (e *farEnd) serve() {
	ctx := context.Background()
	calling, stopCalling := context.WithCancel(ctx)
	defer stopCalling()
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		var (
			reply string
			err   error
		)
		switch order, argument, _ := strings.Cut(orders.Text(), " "); order {
		case "listen":
			err = e.listen()
		case "connect":
			reply, err = e.connectByHand(argument)
		case "dial":
			go func() { _ = visit(calling, e.addr, e.near) }()
		case "storm":
			go e.storm(calling, visit)
			go e.storm(calling, visitStream)
		case "calm":
			stopCalling()
		case "visit":
			err = cmp.Or(visit(ctx, e.addr, e.near), visitStream(ctx, e.addr, e.near))
		}
		if err != nil {
			fmt.Println(err)
		} else {
			fmt.Println("ok", reply)
		}
	}
}

func answer(request *rdmacm.Request) error {
	l, err := newQPState(request.Device, datagrams)
	if err != nil {
		return cmp.Or(err, request.Reject(nil))
	}
	defer l.close()
	return request.Answer(l.qp, request.PrivateData[:8])
}

var datagrams = uverbs.QPConfig{Transport: uverbs.UD, QKey: rdmacm.DatagramQKey}

func (e *farEnd) connectByHand(text string) (string, error) {
	var other uverbs.Endpoint
	l, own, err := newManualQP(e.device, e.addr)
	if err = cmp.Or(err, other.UnmarshalText([]byte(text))); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s %x", own, l.offer()), l.qp.Connect(other, nil)
}

// storm calls the near end over and over.
func (e *farEnd) storm(ctx context.Context, call func(ctx context.Context, from, to netip.Addr) error) {
	for ctx.Err() == nil {
		if err := call(ctx, e.addr, e.near); errors.Is(err, errCorrupt) {
			log.Fatal(err)
		} else if err != nil {
			time.Sleep(100 * time.Millisecond)
		}
	}
}
