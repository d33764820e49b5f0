// Package selftest runs every operation that a device claims, in loopback with checked data, and
// reports as it goes.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Config says what to test, and how to report.
type Config struct {
	// Device is the one to test, or empty for all.
	Device string
	// Timeout is how long any one step may take.
	Timeout time.Duration
	JSON    bool

	// tamper sees each request before it is posted, and only selects checks. Tests set them.
	tamper func(*rig, *work.Send)
	only   func(uverbs.Transport, string) bool
}

// A session is one run of the self-test.
type session struct {
	Config
	out *printer
	// stalls counts the checks that have run out of time since the last that passed.
	stalls int
	// reachedPort is set once any port has been fit to test.
	reachedPort bool
}

// Run writes the report to w. It returns an error if a check failed, or if none could be run.
func Run(ctx context.Context, config Config, w io.Writer) error {
	s := &session{Config: config, out: &printer{w: w, json: config.JSON}}
	start := time.Now()
	s.out.system()
	infos, err := s.devices()
	if err != nil {
		return err
	}
	for i := range infos {
		s.testDevice(ctx, &infos[i])
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	switch total := s.out.summary(time.Since(start)); {
	case total.Failed > 0:
		return fmt.Errorf("%d of %d checks failed", total.Failed, total.Failed+total.Passed)
	case !s.reachedPort:
		return errors.New("nothing could be tested; run ibinfo --check")
	}
	return nil
}

func (s *session) devices() ([]uverbs.DeviceInfo, error) {
	infos, err := uverbs.Devices()
	if s.Device == "" {
		return infos, err
	}
	// If the device is not listed, opening it will say why.
	if i := slices.IndexFunc(infos, func(info uverbs.DeviceInfo) bool { return info.Name == s.Device }); i >= 0 {
		return infos[i : i+1], nil
	}
	return []uverbs.DeviceInfo{{Name: s.Device, HasProvider: true}}, nil
}

// A target is a port to test, with what the checks need to know of it.
type target struct {
	info       *uverbs.DeviceInfo
	attr       uverbs.DeviceAttr
	transports []uverbs.Transport
	// claims holds each operation that the device supports on each transport.
	claims map[claim]bool
	port   uverbs.PortAttr
	gid    uverbs.GID
}

type claim struct {
	transport uverbs.Transport
	op        work.Op
}

func (t *target) iWARP() bool { return t.attr.IWARP }

// byLID reports whether packets need no routing header.
func (t *target) byLID() bool { return t.port.LinkLayer == uverbs.InfiniBand && !t.port.NeedsGRH }

func (s *session) testDevice(ctx context.Context, info *uverbs.DeviceInfo) {
	s.stalls = 0
	s.out.device(info)
	found := target{info: info, claims: map[claim]bool{}}
	opened := s.run(ctx, label{Device: info.Name, Check: "open"}, target{info: info}, func(r *rig) {
		found.attr, found.transports = r.dev.Attr(), r.dev.Transports()
		for _, t := range found.transports {
			for _, c := range operations {
				found.claims[claim{t, c.op}] = r.dev.Supports(t, c.op)
			}
		}
		a := &found.attr
		r.notef("vendor %#x, part %#x, revision %#x, capabilities %#x", a.VendorID, a.VendorPartID, a.HardwareVersion, a.Capabilities)
	})
	for port := 1; opened && port <= found.attr.Ports; port++ {
		t := found
		if s.run(ctx, label{Device: info.Name, Port: port, Check: fmt.Sprint("port ", port)}, found, func(r *rig) { r.queryPort(&t, port) }) {
			s.testPort(ctx, t)
		}
	}
}

// queryPort fills in a target's port and GID.
func (r *rig) queryPort(t *target, number int) {
	t.port = must(r.dev.Port(number))
	p := &t.port
	if p.State != uverbs.PortActive && p.State != uverbs.PortActiveDefer {
		end(notTested, "it is %s (%s)", p.State, p.PhysicalState)
	}
	var err error
	if t.gid, err = r.dev.SelectGID(uverbs.GIDQuery{Port: number}); errors.Is(err, uverbs.ErrNoGID) {
		end(notTested, "%v", err)
	}
	ok(err)
	text := fmt.Sprintf("%s, %s, MTU %d", p.LinkLayer, p.Rate, p.ActiveMTU)
	if p.LinkLayer == uverbs.InfiniBand {
		text += fmt.Sprint(", LID ", p.LID)
	}
	if t.iWARP() {
		ip, err := peer.LocalIP(r.dev, t.gid, netip.Addr{})
		if err != nil {
			end(notTested, "%v", err)
		}
		r.notef("%s, address %s", text, ip)
		return
	}
	r.notef("%s, GID %s", text, t.gid)
}

func (s *session) testPort(ctx context.Context, t target) {
	s.reachedPort = true
	for _, transport := range everywhere {
		l := label{Device: t.info.Name, Port: t.gid.Port, Transport: transport.String(), Check: "QPs"}
		if !slices.Contains(t.transports, transport) {
			s.skip(ctx, l)
			continue
		}
		for _, c := range t.checks(transport) {
			if s.only != nil && !s.only(transport, c.name) {
				continue
			}
			if l.Check = c.name; c.run == nil {
				s.skip(ctx, l)
				continue
			}
			s.run(ctx, l, t, func(r *rig) {
				r.transport = transport
				c.run(r)
				r.wantNoMore()
			})
		}
	}
}

func (s *session) skip(ctx context.Context, l label) {
	if ctx.Err() == nil {
		s.out.begin(l)
		s.out.end(l, verdict{outcome: notOffered}, 0)
	}
}

// run runs one check on a context of its own, and reports whether it passed.
func (s *session) run(ctx context.Context, l label, t target, check func(*rig)) bool {
	if ctx.Err() != nil {
		return false
	}
	// A device that answers nothing would otherwise take minutes to say so.
	timeout := s.Timeout
	if s.stalls >= 2 {
		timeout /= 10
	}
	s.out.begin(l)
	start := time.Now()
	v := supervise(ctx, &rig{target: t, timeout: timeout, tamper: s.tamper}, check)
	if v.stalled {
		s.stalls++
	} else if v.outcome == passed {
		s.stalls = 0
	}
	s.out.end(l, v, time.Since(start))
	return v.outcome == passed
}
