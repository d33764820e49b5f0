package netlinkls

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/rdmacm"
)

// hangTimeout is shorter than the timeout that these tests give the kernel, so
// whatever ends within it was ended by a reply.
const hangTimeout = time.Minute

func listenOnFakePort(t *testing.T) *Conn {
	rdmatest.LoadModule(t, "fakeib")
	return listenPatiently(t)
}

func listenPatiently(t *testing.T) *Conn {
	if err := SetKernelTimeout(MaxKernelTimeout); err != nil {
		t.Fatal(err)
	}
	c, err := Listen()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(c.Close(), SetKernelTimeout(DefaultKernelTimeout)); err != nil {
			t.Error(err)
		}
	})
	return c
}

func serveKernel(t *testing.T, s *Server, c *Conn) *syncBuffer {
	log := new(syncBuffer)
	s.Logger = slog.New(slog.NewTextHandler(log, nil))
	served := make(chan error)
	go func() { served <- s.Serve(c) }()
	t.Cleanup(func() {
		s.Close()
		if err := <-served; !errors.Is(err, ErrServerClosed) {
			t.Errorf("Serve returned %v", err)
		}
	})
	return log
}

// queriesToAdministrator counts the kernel's own, which the fake port fails.
func queriesToAdministrator(t *testing.T) string {
	b, err := os.ReadFile("/sys/module/fakeib/parameters/sends")
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(b))
}

func route(t *testing.T, service uint64) (mad.PathRecord, error) {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()
	r, err := rdmacm.ResolveAddr(ctx, rdmacm.Addr{GID: peerGID, ServiceID: service}, &rdmacm.RouteConfig{Source: rdmacm.Addr{GID: localGID}})
	if ctx.Err() != nil {
		t.Error("the kernel got no reply")
	}
	if err != nil {
		return mad.PathRecord{}, err
	}
	return r.Path, r.Close()
}

func TestKernelTakesTheManagementPath(t *testing.T) {
	c := listenOnFakePort(t)
	want := mad.PathRecord{
		ServiceID: 0x0102030405060708, DGID: peerGID, SGID: localGID, DLID: 0x1234, SLID: 2, FlowLabel: 0xabcde, HopLimit: 9,
		TClass: 0x60, Reversible: true, NumbPath: 1, PKey: 0xffff, QoSClass: 0x123, SL: 5, MTUSelector: mad.Exactly, MTU: mad.MTU1024,
		RateSelector: mad.Exactly, Rate: mad.Rate200Gbps, PacketLifeTimeSelector: mad.Exactly, PacketLifeTime: 17, Preference: 3,
	}
	requests := make(chan PathRequest, 1)
	serveKernel(t, &Server{Timeout: hangTimeout, Paths: PathResolverFunc(func(_ context.Context, r PathRequest) ([]Path, error) {
		requests <- r
		set := sixPaths()
		set.Primary.Management = &want
		return set.For(r.Use)
	})}, c)

	if got, err := route(t, 0x0106_1d2f); err != nil || got != want {
		t.Fatalf("got %+v, %v; want %+v", got, err, want)
	}
	wantRequest := PathRequest{
		Device: "fakeib0", Port: 1, Use: UseAll, SGID: localGID, DGID: peerGID, ServiceID: 0x0106_1d2f, PKey: 0xffff,
		Mask: sa.PathSGID | sa.PathDGID | sa.PathServiceID | sa.PathPKey | sa.PathTClass,
	}
	if got := <-requests; got != wantRequest {
		t.Errorf("the resolver got %#v, want %#v", got, wantRequest)
	}
	if n := queriesToAdministrator(t); n != "0" {
		t.Errorf("the kernel asked the administrator %s times", n)
	}
}

// The other tests need the fake port, which counts the kernel's queries. This one has an administrator to fall back on.
func TestKernelOnAnAdapter(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	const known, unknown = 7471, 7472
	serveKernel(t, &Server{Timeout: hangTimeout, Paths: PathResolverFunc(func(_ context.Context, r PathRequest) ([]Path, error) {
		if r.Device != a.Device || uint16(r.ServiceID) != known {
			return nil, errors.New("no such path")
		}
		set := sixPaths()
		set.Primary.Management = &mad.PathRecord{SGID: r.SGID, DGID: r.DGID, SLID: 2, DLID: 3, PKey: r.PKey, Reversible: true, SL: 5, MTU: mad.MTU1024}
		return set.For(r.Use)
	})}, listenPatiently(t))
	for port, want := range map[uint16]mad.PathRecord{known: {SL: 5, MTU: mad.MTU1024}, unknown: {MTU: mad.MTU4096}} {
		r, err := rdmacm.ResolveAddr(t.Context(), rdmacm.Addr{IP: b.Addr, Port: port}, &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: a.Addr}, Timeout: hangTimeout})
		if err != nil {
			t.Fatal(err)
		}
		if err := r.Close(); err != nil || r.Path.DLID != 3 || r.Path.SL != want.SL || r.Path.MTU != want.MTU {
			t.Errorf("the path to port %d is %+v, %v", port, r.Path, err)
		}
	}
}

func TestKernelAsksForAnAddress(t *testing.T) {
	c := listenOnFakePort(t)
	rdmatest.Run(t, "sh", "-ec", "ip link set fib0 up; ip address add 198.51.100.1/24 dev fib0; ip route add 203.0.113.0/24 via 198.51.100.2")
	link := rdmatest.Run(t, "cat", "/sys/class/net/fib0/ifindex")
	addrs, paths := make(chan AddrRequest, 10), make(chan PathRequest, 1)
	serveKernel(t, &Server{
		Timeout: hangTimeout,
		Addrs: AddrResolverFunc(func(_ context.Context, r AddrRequest) (netip.Addr, error) {
			addrs <- r
			return peerGID, nil
		}),
		Paths: PathResolverFunc(func(ctx context.Context, r PathRequest) ([]Path, error) {
			paths <- r
			return answerSix(ctx, r)
		}),
	}, c)

	r, err := rdmacm.Resolve(t.Context(), "203.0.113.3:7471", &rdmacm.RouteConfig{TrafficClass: 0x48})
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	if got := <-addrs; got.String() != "GID of 203.0.113.3 through interface "+strings.TrimSpace(link) {
		t.Errorf("the kernel asked for the %v, and fib0 is %s", got, link)
	}
	if got := <-paths; got.DGID != peerGID || got.ServiceID != 0x0106_0000+7471 || got.QoSClass != 0x48 || got.Mask&sa.PathQoSClass == 0 {
		t.Errorf("the kernel then asked for %#v", got)
	}
}

func TestKernelFallsBackAfterEachFault(t *testing.T) {
	c := listenOnFakePort(t)
	stall := make(chan struct{})
	defer close(stall)
	serveKernel(t, &Server{Timeout: 2 * time.Second, Paths: PathResolverFunc(func(ctx context.Context, r PathRequest) ([]Path, error) {
		switch r.ServiceID {
		case 1:
			return nil, errors.New("no such path")
		case 2:
			panic("on purpose")
		case 3:
			return []Path{{FlagPrimary | FlagOutbound, *record(3)}}, nil // would leave the route unset
		case 4:
			<-stall
		}
		return answerSix(ctx, r)
	})}, c)

	for i, want := range []string{"1", "2", "3", "4"} {
		if got, err := route(t, uint64(i+1)); err == nil || queriesToAdministrator(t) != want {
			t.Fatalf("fault %s: got %+v and %v, after %s queries to the administrator", want, got, err, queriesToAdministrator(t))
		}
	}
	if got, err := route(t, 5); err != nil || got != *record(11) {
		t.Errorf("after the faults: got %+v, %v", got, err)
	}
}

func TestKernelSocketIgnoresAProcess(t *testing.T) {
	c := listenOnFakePort(t)
	var calls atomic.Int32
	open := make(chan struct{})
	close(open)
	log := serveKernel(t, &Server{Timeout: hangTimeout, Paths: gated(open, &calls)}, c)

	id, err := c.socket.(*netlinkSocket).nl.GetPid()
	if err != nil {
		t.Fatal(err)
	}
	other, err := dial()
	if err != nil {
		t.Fatal(err)
	}
	defer other.close()
	// Its header names the kernel as the sender.
	whole := (&nl.NetlinkRequest{NlMsghdr: unix.NlMsghdr{Type: kindResolve, Flags: netlink.FlagRequest}, RawData: fullRequest()}).Serialize()
	for _, b := range [][]byte{whole, whole[:3], whole[:40]} {
		if err := unix.Sendto(other.nl.GetFd(), b, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Pid: id}); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := route(t, 1); err != nil || calls.Load() != 1 {
		t.Errorf("got %v after %d calls, want only the kernel's", err, calls.Load())
	}
	if text := log.String(); !strings.Contains(text, "not from the kernel") || !strings.Contains(text, "malformed datagram") {
		t.Errorf("the log is:\n%s", text)
	}
}

func TestKernelOverrunsTheSocket(t *testing.T) {
	c := listenOnFakePort(t)
	if err := c.socket.(*netlinkSocket).nl.SetReceiveBufferSize(1, true); err != nil {
		t.Fatal(err)
	}
	const requests = 20 // The smallest buffer holds a few.
	results := make(chan error, requests)
	for range requests {
		go func() {
			_, err := route(t, 1)
			results <- err
		}()
	}
	if err := <-results; err == nil {
		t.Fatal("a request was answered with nobody serving")
	}
	log := serveKernel(t, &Server{Timeout: hangTimeout, Paths: answerSix}, c)
	answered := 0
	for range requests - 1 {
		if <-results == nil {
			answered++
		}
	}
	if _, err := route(t, 1); err != nil || answered == 0 || !strings.Contains(log.String(), "requests were lost") {
		t.Errorf("%d queued requests were answered, and a new one gave %v; the log is:\n%s", answered, err, log)
	}
}

func TestKernelHearsOfClose(t *testing.T) {
	c := listenOnFakePort(t)
	s := &Server{Timeout: MaxKernelTimeout}
	s.Paths = PathResolverFunc(func(ctx context.Context, _ PathRequest) ([]Path, error) {
		return nil, errors.Join(s.Close(), ctx.Err())
	})
	serveKernel(t, s, c)
	// The first is failed by Close, and the second finds nobody to wait for.
	for _, want := range []string{"1", "2"} {
		if got, err := route(t, 1); err == nil || queriesToAdministrator(t) != want {
			t.Errorf("got %+v and %v, after %s queries to the administrator", got, err, queriesToAdministrator(t))
		}
		s.Close()
	}
}

func TestRequestUnderWayOutlivesItsConn(t *testing.T) {
	c := listenOnFakePort(t)
	s := &Server{Timeout: MaxKernelTimeout, Paths: PathResolverFunc(func(context.Context, PathRequest) ([]Path, error) {
		return nil, errors.Join(c.Close(), errors.ErrUnsupported)
	})}
	served := make(chan error, 1)
	go func() { served <- s.Serve(c) }()
	if got, err := route(t, 1); err == nil || queriesToAdministrator(t) != "1" {
		t.Fatalf("got %+v and %v, after %s queries to the administrator", got, err, queriesToAdministrator(t))
	}
	if err := <-served; !errors.Is(err, os.ErrClosed) {
		t.Errorf("Serve gave %v", err)
	}
}

func TestCloseFailsUnreadRequests(t *testing.T) {
	c := listenOnFakePort(t)
	socket, ok := c.socket.(*netlinkSocket)
	if !ok {
		t.Fatalf("the socket is a %T", c.socket)
	}
	result := make(chan error)
	go func() {
		_, err := route(t, 1)
		result <- err
	}()
	queue := []unix.PollFd{{Fd: int32(socket.nl.GetFd()), Events: unix.POLLIN}}
	for start := time.Now(); queue[0].Revents == 0 && time.Since(start) < hangTimeout; {
		_, _ = unix.Poll(queue, 100) // A signal may interrupt it.
	}
	if err := c.Close(); err != nil || queue[0].Revents == 0 {
		t.Errorf("Close gave %v, with events %#x", err, queue[0].Revents)
	}
	if err := <-result; err == nil || queriesToAdministrator(t) != "1" {
		t.Errorf("got %v, after %s queries to the administrator", err, queriesToAdministrator(t))
	}
}

func TestKernelRefusalsAreExplained(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	for want, confine := range map[string]func() error{
		"CAP_NET_ADMIN": func() error {
			return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
		},
		"network namespace": func() error { return unix.Unshare(unix.CLONE_NEWNET) },
	} {
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.LockOSThread() // The thread ends with the goroutine.
			if err := confine(); err != nil {
				t.Error(err)
				return
			}
			c, listenErr := Listen()
			if listenErr == nil {
				c.Close()
			}
			for _, err := range []error{listenErr, SetKernelTimeout(DefaultKernelTimeout)} {
				if err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("got %v, want an error with %q", err, want)
				}
			}
		}()
		<-done
	}
}
