package main

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/netlinkls"
)

var (
	// samplePort is the port that the sample files describe.
	samplePort = mad.Local{Device: "fakeib0", Port: 1, Active: true, LID: 2, SMLID: 1, GID: netip.MustParseAddr("fe80::1")}
	node3      = netip.MustParseAddr("fe80::2:c903:0:3")
	node4      = netip.MustParseAddr("fe80::2:c903:0:4") // unreachable, in the file

	errNoAdministrator = errors.New("asked the administrator")
)

// request is what the connection manager asks.
func request(from mad.Local, to netip.Addr) netlinkls.PathRequest {
	return netlinkls.PathRequest{
		Device: from.Device, Port: from.Port, SGID: from.GID, DGID: to, PKey: 0xffff, ServiceID: 0x0106_1d2f,
		Mask: sa.PathSGID | sa.PathDGID | sa.PathPKey | sa.PathServiceID | sa.PathTClass,
	}
}

// pathToNode3 is the sample file's answer.
func pathToNode3(serviceID uint64) mad.PathRecord {
	return mad.PathRecord{
		ServiceID: serviceID, SGID: samplePort.GID, DGID: node3, SLID: 2, DLID: 3, PKey: 0xffff, SL: 1, Reversible: true,
		MTUSelector: mad.Exactly, MTU: mad.MTU2048, RateSelector: mad.Exactly, Rate: mad.Rate10Gbps,
		PacketLifeTimeSelector: mad.Exactly, PacketLifeTime: 18,
	}
}

// A rig is a running daemon whose ports the test sets, and which has no
// administrator.
type rig struct {
	*daemon
	t       *testing.T
	hangups chan os.Signal
	stop    func()

	mu       sync.Mutex
	ports    []mad.Local
	portsErr error
	logged   strings.Builder
	sysfs    fstest.MapFS
	device   *fakeDevice // nil if there is no provider
	opens    int
}

func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logged.Write(p)
}

func startRig(t *testing.T, ports ...mad.Local) *rig {
	r := &rig{t: t, hangups: make(chan os.Signal), ports: ports, sysfs: fstest.MapFS{}}
	log := slog.New(slog.NewTextHandler(r, nil))
	r.daemon = &daemon{
		files:    writeFiles(t, sample(t, "routes.data"), sample(t, "hosts.data")),
		resolver: newResolver(defaultPolicy, func(mad.Local) (*sa.Client, error) { return nil, errNoAdministrator }, log),
		monitor:  newMonitor(r.openDevice, r, log),
		log:      log,
		listPorts: func() ([]mad.Local, error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.ports, r.portsErr
		},
	}
	if err := r.start(t.Context()); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		defer r.monitor.close()
		r.watch(ctx, r.hangups)
	})
	r.stop = func() {
		cancel()
		wg.Wait()
	}
	t.Cleanup(r.stop)
	return r
}

func (r *rig) setPorts(err error, ports ...mad.Local) {
	r.mu.Lock()
	r.ports, r.portsErr = ports, err
	r.mu.Unlock()
	time.Sleep(pollInterval)
	synctest.Wait()
}

func (r *rig) hangUp() {
	r.hangups <- syscall.SIGHUP
	synctest.Wait()
}

func (r *rig) expectLog(text string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !strings.Contains(r.logged.String(), text) {
		r.t.Errorf("the log lacks %q:\n%s", text, &r.logged)
	}
}

// resolve returns the one path of an answer.
func resolve(ctx context.Context, r *resolver, req netlinkls.PathRequest) (netlinkls.Path, error) {
	paths, err := r.ResolvePath(ctx, req)
	if err != nil {
		return netlinkls.Path{}, err
	}
	if len(paths) != 1 {
		return netlinkls.Path{}, errors.New("the answer is not one path")
	}
	return paths[0], nil
}

func (r *rig) expectSL(want uint8) {
	r.t.Helper()
	if p, err := resolve(r.t.Context(), r.resolver, request(samplePort, node3)); err != nil || p.Record.SL != want {
		r.t.Errorf("got SL %d and %v, want SL %d", p.Record.SL, err, want)
	}
}

func (r *rig) expectError(req netlinkls.PathRequest, want string) {
	r.t.Helper()
	if p, err := resolve(r.t.Context(), r.resolver, req); err == nil || !strings.Contains(err.Error(), want) {
		r.t.Errorf("%v: got %+v and %v, want %q", req, p, err, want)
	}
}

func TestAnswersFromTheFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startRig(t, samplePort)
		full, bare := request(samplePort, node3), netlinkls.PathRequest{Device: "fakeib0", Port: 1, Use: netlinkls.UseUnidirectional, DGID: node3, Mask: sa.PathDGID}
		full.PKey, full.TClass = 0x8001, 0x60
		partitioned, toSelf := pathToNode3(full.ServiceID), pathToNode3(full.ServiceID)
		partitioned.PKey, partitioned.TClass = 0x8001, 0x60
		toSelf.DGID, toSelf.DLID, toSelf.SL, toSelf.PacketLifeTime = samplePort.GID, 2, 0, 0
		for req, want := range map[netlinkls.PathRequest]netlinkls.Path{
			full:                                {Flags: 0x2b, Record: partitioned},
			bare:                                {Flags: 0x0a, Record: pathToNode3(0)},
			request(samplePort, samplePort.GID): {Flags: 0x2b, Record: toSelf},
		} {
			if got, err := resolve(t.Context(), r.resolver, req); err != nil || got != want {
				t.Errorf("%v: got %+v, %v; want %+v", req, got, err, want)
			}
		}

		fromAlias := request(samplePort, node3)
		fromAlias.SGID = netip.MustParseAddr("fe80::99")
		r.expectError(fromAlias, errNoAdministrator.Error())
		r.expectError(request(samplePort, node4), errNoAdministrator.Error())
		r.expectError(request(samplePort, netip.MustParseAddr("fec0::2:c903:0:3")), errNoAdministrator.Error())
		r.expectError(request(mad.Local{Device: "fakeib0", Port: 2}, node3), "not known to be active")
		r.expectLog("cannot reach the subnet administrator")

		for ip, want := range map[string]netip.Addr{"203.0.113.3": node3, "2001:db8:1::3": node3, "203.0.113.4": {}} {
			gid, err := r.resolver.ResolveAddr(t.Context(), netlinkls.AddrRequest{IP: netip.MustParseAddr(ip)})
			if gid != want || (err == nil) != want.IsValid() {
				t.Errorf("%s: got %v, %v", ip, gid, err)
			}
		}
	})
}

func TestReloadIsAllOrNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startRig(t, samplePort)
		write(t, r.files.routes, strings.Replace(sample(t, "routes.data"), "0x0003 : 1", "0x0003 : 7", 1))
		write(t, r.files.hosts, "\nnonsense\n")
		r.hangUp()
		r.expectSL(1)
		r.expectLog(r.files.hosts + ":2: ")

		write(t, r.files.hosts, "")
		r.hangUp()
		r.expectSL(7)

		write(t, r.files.routes, "") // as while opensm rewrites it
		r.hangUp()
		r.expectSL(7)
	})
}

func TestFollowsThePorts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, req := startRig(t), request(samplePort, node3)
		r.expectError(req, "not known to be active")
		r.setPorts(nil, samplePort) // The file is read again, for a port that it was not read for.
		r.expectSL(1)

		moved, down := samplePort, samplePort
		moved.LID, down.Active = 9, false
		r.setPorts(nil, moved)
		r.expectError(req, errNoAdministrator.Error())
		r.expectLog("the routes file is stale")
		r.setPorts(nil, down)
		r.expectError(req, "not known to be active")
		r.setPorts(errors.New("netlink is broken"), samplePort)
		r.expectError(req, "not known to be active")
		r.expectLog("netlink is broken")
		r.setPorts(nil, samplePort)
		r.expectSL(1)
	})
}
