package mad_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

var (
	guestDevice = rdmatest.Device().Device
	// The kernel matches responses on RoCE only for IPv6 GIDs.
	guestGID = rdmatest.Device().Addr6
)

var (
	vendorService = mad.ListenConfig{Class: mad.ClassVendor + 2, ClassVersion: 1, OUI: 0x00005e}
	vendorHeader  = []byte{0, 0, 0, 0x5e}
	patient       = &mad.ClientConfig{Timeout: time.Minute, Retries: uverbs.None}
)

func vendorRequest(method mad.Method, payload []byte) *mad.Message {
	return &mad.Message{
		Header: mad.Header{Class: vendorService.Class, ClassVersion: 1, Method: method, Attr: 0x99},
		Data:   slices.Concat(vendorHeader, payload),
	}
}

func open(t *testing.T, device string) *mad.Port {
	t.Helper()
	p, err := mad.Open(device, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := p.Close(); err != nil {
			t.Error(err)
		}
	})
	return p
}

// addrOf returns the address at which a port reaches itself.
func addrOf(t *testing.T, p *mad.Port) mad.Addr {
	t.Helper()
	local, err := p.Local()
	if err != nil {
		t.Fatal(err)
	} else if !local.Ethernet {
		return mad.Addr{LID: local.LID}
	}
	index, err := p.GIDIndex(guestGID)
	if err != nil {
		t.Fatal(err)
	}
	return mad.Addr{GID: guestGID, GIDIndex: index}
}

// dial returns a client on the first device, and the address of that.
func dial(t *testing.T, config *mad.ClientConfig) (*mad.Client, mad.Addr) {
	t.Helper()
	p := open(t, guestDevice)
	c, err := mad.NewClient(p, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c, addrOf(t, p)
}

// serveEcho answers the vendor service on the first device, with each byte inverted.
func serveEcho(t *testing.T) {
	p := open(t, guestDevice)
	if err := p.Listen(vendorService); err != nil {
		t.Fatal(err)
	}
	own := addrOf(t, p)
	s := mad.Server{
		Logger: logTo(func(line string) { t.Error(line) }),
		Handler: func(_ context.Context, from mad.Addr, req *mad.Message) (*mad.Message, error) {
			if from.GID != own.GID || own.LID != 0 && from.LID != own.LID || from.QP != 1 || req.Attr != 0x99 {
				return nil, mad.StatusUnsupportedAttribute
			}
			return req.Reply(slices.Concat(vendorHeader, invert(req.Data[4:]))), nil
		},
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := s.Serve(t.Context(), p); !errors.Is(err, context.Canceled) {
			t.Errorf("Serve: %v", err)
		}
	})
	t.Cleanup(wg.Wait)
}

func invert(b []byte) []byte {
	out := make([]byte, len(b))
	for i := range b {
		out[i] = ^b[i]
	}
	return out
}

func TestPortRequestAndReply(t *testing.T) {
	rdmatest.NeedRC(t)
	serveEcho(t)
	c, to := dial(t, patient)
	var wg sync.WaitGroup
	for i := range uint64(100) {
		wg.Go(func() {
			payload := wiretest.Bytes(i, 216)
			resp, err := c.Do(t.Context(), to, vendorRequest(mad.MethodGet, payload))
			if err != nil || resp.RMPP.Active || !bytes.Equal(resp.Data[4:], invert(payload)) {
				t.Errorf("request %d: got %+v, %v", i, resp, err)
			}
		})
	}
	wg.Wait()

	refused := vendorRequest(mad.MethodGet, nil)
	refused.Attr = 1
	if _, err := c.Do(t.Context(), to, refused); !errors.Is(err, mad.StatusUnsupportedAttribute) {
		t.Errorf("a refusal by the server: %v", err)
	}
	// The kernel answers a Get that nobody listens for. This class has no RMPP, and is not the firmware's.
	unheard := &mad.Message{Header: mad.Header{Class: 0x0b, ClassVersion: 1, Method: mad.MethodGet}}
	if _, err := c.Do(t.Context(), to, unheard); !errors.Is(err, mad.StatusUnsupportedAttribute) {
		t.Errorf("a refusal by the kernel: %v", err)
	}
	if err := open(t, guestDevice).Listen(vendorService); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), "already serve") {
		t.Errorf("a second listener: %v", err)
	}
}

func TestPortRMPP(t *testing.T) {
	rdmatest.NeedRC(t)
	serveEcho(t)
	c, to := dial(t, patient)
	for _, method := range []mad.Method{mad.MethodGet, mad.MethodSet} {
		for _, n := range []int{217, 432, 433, 2008, 2009, 100_003} {
			payload := wiretest.Bytes(uint64(n), n)
			resp, err := c.Do(t.Context(), to, vendorRequest(method, payload))
			if err != nil {
				t.Fatalf("%v of %d bytes: %v", method, n, err)
			}
			if !bytes.Equal(resp.Data[4:], invert(payload)) {
				t.Errorf("%v of %d bytes: got %d back, or the wrong ones", method, n, len(resp.Data)-4)
			}
		}
	}
}

// TestPortTable sends a table through the kernel's RMPP, which ibsim lacks.
func TestPortTable(t *testing.T) {
	rdmatest.NeedRC(t)
	p := open(t, guestDevice)
	if err := p.Listen(mad.ListenConfig{Class: mad.ClassSA, ClassVersion: sa.ClassVersion, Methods: []mad.Method{mad.MethodGetTable}}); err != nil {
		t.Fatal(err)
	}
	s := mad.Server{Handler: func(_ context.Context, _ mad.Addr, req *mad.Message) (*mad.Message, error) {
		var query mad.PathRecord
		if err := query.UnmarshalBinary(req.Data[sa.HeaderSize:][:mad.PathRecordSize]); err != nil {
			return nil, err
		}
		data, err := sa.Header{AttributeOffset: 8}.MarshalBinary()
		for lid := range query.DLID {
			b, recordErr := mad.PathRecord{DLID: lid}.MarshalBinary()
			data, err = append(data, b...), errors.Join(err, recordErr)
		}
		return req.Reply(data), err
	}}
	go func() { _ = s.Serve(t.Context(), p) }()

	port := open(t, guestDevice)
	c, err := mad.NewClient(managed{port, addrOf(t, port)}, patient)
	if err != nil {
		t.Fatal(err)
	}
	for _, n := range []int{0, 1, 3, 4, 500} {
		paths, err := sa.NewClient(c).Paths(t.Context(), mad.PathRecord{DLID: uverbs.LID(n)}, sa.PathDLID)
		if err != nil || len(paths) != n {
			t.Fatalf("got %d paths, %v; want %d", len(paths), err, n)
		}
		for i, path := range paths {
			if path != (mad.PathRecord{DLID: uverbs.LID(i)}) {
				t.Fatalf("path %d of %d is %+v", i, n, path)
			}
		}
	}
}

// managed is a port that claims to have a subnet manager at an address.
type managed struct {
	*mad.Port
	manager mad.Addr
}

func (managed) Local() (mad.Local, error) { return mad.Local{Active: true, SMLID: 1}, nil }

func (m managed) Send(p mad.Packet) error {
	p.Addr = m.manager
	return m.Port.Send(p)
}

func TestPortTimeout(t *testing.T) {
	rdmatest.NeedRC(t)
	mute := open(t, guestDevice)
	if err := mute.Listen(vendorService); err != nil {
		t.Fatal(err)
	}
	c, to := dial(t, &mad.ClientConfig{Timeout: 50 * time.Millisecond})
	if _, err := c.Do(t.Context(), to, vendorRequest(mad.MethodGet, nil)); !errors.Is(err, mad.ErrTimeout) {
		t.Fatalf("got %v, want ErrTimeout", err)
	}
	for range 3 {
		if p, err := mute.Receive(t.Context()); err != nil || len(p.Data) != mad.Size {
			t.Fatalf("the attempts did not all arrive: %+v, %v", p, err)
		}
	}

	// The kernel's own notice.
	req := vendorRequest(mad.MethodGet, nil)
	req.TID = 77
	b, err := req.MarshalBinary()
	if err != nil {
		t.Fatal(err)
	}
	p := open(t, guestDevice)
	if err := p.Send(mad.Packet{Addr: to, Data: b, Timeout: time.Nanosecond}); err != nil {
		t.Fatal(err)
	}
	got, err := p.Receive(t.Context())
	if err != nil || !errors.Is(got.Err, mad.ErrTimeout) || binary.BigEndian.Uint32(got.Data[12:]) != 77 {
		t.Errorf("got %+v, %v; want a timeout for TID 77", got, err)
	}
}

// receive starts a Receive, and returns once it is parked on the poller.
func receive(ctx context.Context, p *mad.Port) <-chan error {
	parked := func() int { return rdmatest.Parked("created by github.com/goverbs/goverbs/mad_test.receive") }
	before, done := parked(), make(chan error, 1)
	go func() {
		_, err := p.Receive(ctx)
		done <- err
	}()
	for parked() == before && len(done) == 0 {
		time.Sleep(time.Millisecond)
	}
	return done
}

func TestPortWaitsOnThePoller(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	ctx, cancel := context.WithCancel(t.Context())
	threads := pprof.Lookup("threadcreate").Count()
	waits := make(map[*mad.Port]<-chan error)
	for range 20 {
		p := open(t, guestDevice)
		waits[p] = receive(ctx, p)
	}
	if grown := pprof.Lookup("threadcreate").Count() - threads; grown >= 10 {
		t.Errorf("20 waits took %d threads", grown)
	}
	cancel()
	for _, done := range waits {
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Errorf("after cancel: %v", err)
		}
	}
	for p := range waits {
		done := receive(t.Context(), p)
		if err := p.Close(); err != nil {
			t.Error(err)
		}
		if err := <-done; !errors.Is(err, uverbs.ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
		if err := p.Listen(vendorService); !errors.Is(err, uverbs.ErrClosed) {
			t.Errorf("Listen after Close: %v", err)
		}
	}
}

func TestPortRemoval(t *testing.T) {
	rdmatest.NeedRC(t)
	_, end := rdmatest.NeedPair(t)
	remove, _ := cmtest.Plug(t, end)
	p := open(t, end.Device)
	done := receive(t.Context(), p)
	remove()
	woken := <-done
	_, again := p.Receive(t.Context())
	for what, err := range map[string]error{"a waiting Receive": woken, "a later Receive": again, "Listen": p.Listen(vendorService)} {
		if !errors.Is(err, uverbs.ErrRemoved) || !errors.Is(err, syscall.ENODEV) {
			t.Errorf("%s: got %v, want ENODEV", what, err)
		}
	}
}

func TestPortOnEthernet(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	c, to := dial(t, nil)
	if l, err := c.Local(); err != nil || !l.Ethernet || !l.Active || l.String() != guestDevice+" port 1" {
		t.Errorf("got %#v, %v", l, err)
	}
	_, openErr := sa.Open(guestDevice, 1, nil)
	_, saErr := sa.NewClient(c).ClassPortInfo(t.Context())
	_, smpErr := smp.NewClient(c, nil).NodeInfo(t.Context(), smp.Route{})
	for _, err := range []error{openErr, saErr, smpErr} {
		if !errors.Is(err, mad.ErrNoSubnetManager) || !strings.Contains(err.Error(), "RoCE has no subnet manager") {
			t.Errorf("got %v", err)
		}
	}
	badSL, badIndex, hugeIndex := to, to, to
	hugeIndex.GIDIndex = 256
	badSL.ServiceLevel, badIndex.GIDIndex = 16, 200
	for want, to := range map[string]mad.Addr{"set Addr.GID": {LID: 1}, "Addr.ServiceLevel is 16": badSL, "GID index 200": badIndex, "Addr.GIDIndex is 256": hugeIndex} {
		if _, err := c.Do(t.Context(), to, vendorRequest(mad.MethodGet, nil)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
