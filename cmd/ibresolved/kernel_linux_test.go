package main

import (
	"bufio"
	"context"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/netlinkls"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	service    = 0x0106_0000 + 7471
	parameters = "/sys/module/fakeib/parameters/"

	// hangTimeout is shorter than half of longTimeout, so whatever ends within it
	// was not ended by the kernel's timeout or the daemon's.
	hangTimeout = time.Minute
	longTimeout = "--timeout=200s"
)

// A process is the real command, serving the real kernel.
type process struct {
	t     *testing.T
	cmd   *exec.Cmd
	lines chan string
}

func startProcess(t *testing.T, args ...string) *process {
	p := &process{t, exec.Command(rdmatest.Command(t, "ibresolved"), args...), make(chan string, 1000)}
	stderr, err := p.cmd.StderrPipe()
	if err == nil {
		err = p.cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(p.lines)
		for scanner := bufio.NewScanner(stderr); scanner.Scan(); {
			t.Log(scanner.Text())
			p.lines <- scanner.Text()
		}
	}()
	t.Cleanup(func() {
		p.signal(syscall.SIGCONT)
		p.signal(syscall.SIGTERM)
		for range p.lines {
		}
		if err := p.cmd.Wait(); err != nil {
			t.Errorf("after SIGTERM: %v", err)
		}
		if err := netlinkls.SetKernelTimeout(netlinkls.DefaultKernelTimeout); err != nil {
			t.Error(err)
		}
	})
	p.await("serving the kernel's queries")
	return p
}

func (p *process) signal(s syscall.Signal) {
	if err := p.cmd.Process.Signal(s); err != nil {
		p.t.Error(err)
	}
}

// await skips the log to a line with the text.
func (p *process) await(text string) {
	p.t.Helper()
	for deadline := time.After(hangTimeout); ; {
		select {
		case line, ok := <-p.lines:
			if !ok {
				p.t.Fatalf("ibresolved ended without logging %q", text)
			}
			if strings.Contains(line, text) {
				return
			}
		case <-deadline:
			p.t.Fatalf("ibresolved did not log %q", text)
		}
	}
}

// sends counts the datagrams that the port has been given.
func sends(t *testing.T) string {
	b, err := os.ReadFile(parameters + "sends")
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(b))
}

func kernelRoute(t *testing.T, to rdmacm.Addr) (mad.PathRecord, error) {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()
	var config rdmacm.RouteConfig
	if to.GID.IsValid() {
		config.Source.GID, to.ServiceID = samplePort.GID, service
	}
	route, err := rdmacm.ResolveAddr(ctx, to, &config)
	// After a port's event, the kernel asks nobody until it has found the manager again.
	for errors.Is(err, syscall.EAGAIN) && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
		route, err = rdmacm.ResolveAddr(ctx, to, &config)
	}
	if ctx.Err() != nil {
		t.Errorf("%v: the kernel got no reply", to)
	}
	if err != nil {
		return mad.PathRecord{}, err
	}
	return route.Path, route.Close()
}

func expectRoute(t *testing.T, to rdmacm.Addr, want mad.PathRecord) {
	t.Helper()
	if got, err := kernelRoute(t, to); err != nil || got != want {
		t.Errorf("%v: got %+v, %v; want %+v", to, got, err, want)
	}
}

func TestKernelGetsTheFilesAnswers(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.LoadModule(t, "fakeib")
	rdmatest.Run(t, "sh", "-ec", `ip link set fib0 up
		ip address add 198.51.100.1/24 dev fib0; ip route add 203.0.113.0/24 via 198.51.100.2
		ip address add 2001:db8:2::1/64 dev fib0 nodad; ip route add 2001:db8:1::/64 via 2001:db8:2::2`)
	f := writeFiles(t, sample(t, "routes.data"), sample(t, "hosts.data"))
	if got := rdmatest.Run(t, rdmatest.Command(t, "ibresolved"), "--check", "--routes", f.routes, "--hosts", f.hosts); got != sampleTables {
		t.Errorf("--check printed:\n%s", got)
	}
	p := startProcess(t, longTimeout, "--routes", f.routes, "--hosts", f.hosts)
	want := pathToNode3(service)
	expectRoute(t, rdmacm.Addr{GID: node3}, want)

	// Each of these lasts for the whole of the timeout for an address.
	var wg sync.WaitGroup
	for _, ip := range []string{"203.0.113.3", "2001:db8:1::3"} {
		wg.Go(func() { expectRoute(t, rdmacm.Addr{IP: netip.MustParseAddr(ip), Port: 7471}, want) })
	}
	if got, err := kernelRoute(t, rdmacm.Addr{IP: netip.MustParseAddr("203.0.113.4"), Port: 7471}); !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("an address that is not in the file gave %+v, %v", got, err)
	}
	wg.Wait()

	write(t, f.routes, "nonsense\n")
	p.signal(syscall.SIGHUP)
	p.await(f.routes + ":1: ")
	expectRoute(t, rdmacm.Addr{GID: node3}, want)
	write(t, f.routes, strings.Replace(sample(t, "routes.data"), "0x0003 : 1  : 4   : 3", "0x0003 : 7 : 5 : 16", 1))
	p.signal(syscall.SIGHUP)
	p.await("loaded the tables")
	want.SL, want.MTU, want.Rate = 7, mad.MTU4096, mad.Rate100Gbps
	expectRoute(t, rdmacm.Addr{GID: node3}, want)
	if n := sends(t); n != "0" {
		t.Errorf("%s datagrams went to the administrator", n)
	}

	write(t, parameters+"lid", "9")
	p.await("the routes file is stale")
	if got, err := kernelRoute(t, rdmacm.Addr{GID: node3}); err == nil {
		t.Errorf("the stale file gave %+v", got)
	}
}

// serveAdministrator answers the path queries that loop back on the fake port,
// the daemon's and the kernel's alike. It answers with the given DLID, but
// refuses node4 to whoever first asks for it.
func serveAdministrator(t *testing.T, dlid *atomic.Uint32) {
	port, err := mad.Open("fakeib0", 1)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { port.Close() })
	if err := port.Listen(mad.ListenConfig{Class: mad.ClassSA, ClassVersion: sa.ClassVersion, Methods: []mad.Method{mad.MethodGet}}); err != nil {
		t.Fatal(err)
	}
	var refused atomic.Pointer[uint64]
	server := mad.Server{Handler: func(_ context.Context, _ mad.Addr, req *mad.Message) (*mad.Message, error) {
		var query mad.PathRecord
		if req.Attr != sa.AttrPathRecord || query.UnmarshalBinary(req.Data[sa.HeaderSize:][:mad.PathRecordSize]) != nil {
			return nil, mad.StatusUnsupportedAttribute
		}
		agent := req.TID >> 32
		if query.DGID == node4 && (refused.CompareAndSwap(nil, &agent) || *refused.Load() == agent) {
			return nil, sa.StatusNoRecords
		}
		record, err := administratorsPath(query.DGID, dlid.Load()).MarshalBinary()
		reply := req.Reply(slices.Concat(req.Data[:sa.HeaderSize], record))
		reply.RMPP.Active = false
		return reply, err
	}}
	done := make(chan error)
	go func() { done <- server.Serve(t.Context(), port) }()
	t.Cleanup(func() {
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Errorf("the administrator ended with %v", err)
		}
	})
}

func administratorsPath(to netip.Addr, dlid uint32) mad.PathRecord {
	path := pathToNode3(service)
	path.DGID, path.DLID = to, uverbs.LID(dlid)
	return path
}

func TestKernelGetsTheAdministratorsAnswers(t *testing.T) {
	rdmatest.LoadModule(t, "fakeib", "loopback=Y")
	var dlid atomic.Uint32
	dlid.Store(101)
	serveAdministrator(t, &dlid)
	p := startProcess(t, longTimeout)
	var wg sync.WaitGroup
	for range 50 {
		wg.Go(func() { expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, 101)) })
	}
	wg.Wait()
	dlid.Store(102)
	expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, 101)) // from the cache

	write(t, parameters+"sm_lid", "7")
	p.await("sm_lid=7")
	expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, 102))

	// The daemon's query is refused, so this path is from the kernel's own,
	// which the failure reply set off.
	expectRoute(t, rdmacm.Addr{GID: node4}, administratorsPath(node4, 102))
}

// A disturbance changes the fake port, but not its state or its addresses.
type disturbance struct{ parameter, value, cause string }

func expectFlushes(t *testing.T, verbs string, disturbances []disturbance) {
	rdmatest.LoadModule(t, "fakeib", "loopback=Y", "pkey=0x8001", "verbs="+verbs)
	var dlid atomic.Uint32
	dlid.Store(101)
	serveAdministrator(t, &dlid)
	p := startProcess(t, longTimeout)
	expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, 101))
	for _, d := range disturbances {
		now := dlid.Add(1)
		expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, now-1)) // from the cache
		write(t, parameters+d.parameter, d.value)
		p.await(d.cause)
		expectRoute(t, rdmacm.Addr{GID: node3}, administratorsPath(node3, now))
	}
}

func TestKernelsEventsEmptyTheCache(t *testing.T) {
	var disturbances []disturbance
	for _, e := range []uverbs.EventType{uverbs.EventReregister, uverbs.EventSMChange, uverbs.EventPortActive, uverbs.EventPKeyChange} {
		disturbances = append(disturbances, disturbance{"event", strconv.Itoa(int(e)), e.String()})
	}
	expectFlushes(t, "Y", disturbances)
}

func TestPollingEmptiesTheCacheWithoutAProvider(t *testing.T) {
	rdmatest.Slow(t)
	expectFlushes(t, "N", []disturbance{{"link_downed", "1", "cause=counters/link_downed"}, {"pkey", "0x8002", "cause=pkeys/1"}})
}

// expireKernelTimer abandons a request, which runs the kernel's one timer. An
// earlier test may have left that set for longTimeout, and the kernel does not
// bring it forward for a new request.
func expireKernelTimer(t *testing.T) {
	conn, err := netlinkls.Listen()
	if err != nil {
		t.Fatal(err)
	}
	ctx, abandon := context.WithCancel(t.Context())
	defer abandon()
	server := netlinkls.Server{Timeout: hangTimeout, Paths: netlinkls.PathResolverFunc(func(ctx context.Context, _ netlinkls.PathRequest) ([]netlinkls.Path, error) {
		abandon()
		<-ctx.Done()
		return nil, ctx.Err()
	})}
	served := make(chan error)
	go func() { served <- server.Serve(conn) }()
	_, err = rdmacm.ResolveAddr(ctx, rdmacm.Addr{GID: node3}, &rdmacm.RouteConfig{Source: rdmacm.Addr{GID: samplePort.GID}})
	server.Close()
	if serveErr := <-served; !errors.Is(err, context.Canceled) || !errors.Is(serveErr, netlinkls.ErrServerClosed) {
		t.Fatalf("the abandoned request gave %v, and Serve %v", err, serveErr)
	}
}

func TestKernelWaitsForTheTimeoutGiven(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.LoadModule(t, "fakeib")
	expireKernelTimer(t)
	const timeout = 2 * netlinkls.DefaultKernelTimeout
	p := startProcess(t, "--timeout", timeout.String())
	p.signal(syscall.SIGSTOP)
	if _, err := syscall.Wait4(p.cmd.Process.Pid, nil, syscall.WUNTRACED, nil); err != nil {
		t.Fatal(err)
	}
	start := time.Now()
	_, err := kernelRoute(t, rdmacm.Addr{GID: node3})
	took := time.Since(start)
	t.Logf("the kernel waited for %v", took)
	// The kernel counts in ticks.
	if err == nil || sends(t) != "1" || took < timeout-100*time.Millisecond {
		t.Errorf("got %v and %s queries to the administrator after %v, want one after %v", err, sends(t), took, timeout)
	}
}
