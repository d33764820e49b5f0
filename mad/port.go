package mad

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/sysfs"
	"github.com/goverbs/goverbs/internal/umad"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A Port is the [Transport] over the kernel's /dev/infiniband/umadN. The
// kernel segments and reassembles RMPP messages. A port may be opened many
// times, so a program with a [Client] and a [Server] opens one for each.
// It is safe for concurrent use, and each packet goes to one Receive.
type Port struct {
	sysfs    portFile
	file     *umad.File
	ethernet bool
	limit    int // on received messages

	mu        sync.Mutex
	senders   map[senderKey]uint32
	listeners map[listenerKey]uint32
}

// The kernel keeps separate agents for each QP, with and without RMPP.
type senderKey struct {
	qpn  work.QPN
	rmpp bool
}

type listenerKey struct {
	class   Class
	version uint8
	oui     uint32
	method  Method
}

// Open opens a port of the named device. An empty name and port 0 each mean
// any, and choose the first suitable port: InfiniBand before Ethernet, and
// active before not. If there is none, the error matches uverbs.ErrNoDevice.
// It matches uverbs.ErrNoRDMA if the host has no management port at all, or if
// this process may not open any that is suitable.
func Open(device string, port int) (*Port, error) {
	if !umad.Supported {
		return nil, sys.NoRDMA(fmt.Errorf("management datagrams need Linux: %w", errors.ErrUnsupported))
	}
	candidates, err := findPorts(sysfs.Class, device, port)
	unavailable := len(candidates) > 0
	for _, f := range candidates {
		p, openErr := openPort(f)
		if openErr == nil {
			return p, nil
		}
		err = cmp.Or(err, fmt.Errorf("%v: %w", f, openErr))
		unavailable = unavailable && sys.IsUnavailable(openErr)
	}
	if unavailable {
		err = sys.NoRDMA(err)
	}
	return nil, err
}

func openPort(f portFile) (*Port, error) {
	class := sysfs.At(f.class)
	if v := sysfs.Number[uint32](class, "infiniband_mad/abi_version"); class.First == nil && v != abi.IB_USER_MAD_ABI_VERSION {
		return nil, fmt.Errorf("the kernel's umad ABI is version %d, want %d: %w", v, abi.IB_USER_MAD_ABI_VERSION, errors.ErrUnsupported)
	}
	local, err := f.local()
	if err != nil {
		return nil, err
	}
	file, err := umad.Open("/dev/infiniband/" + f.name)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w (run as root, or grant access to that file)", err)
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w (a container must be given that device)", err)
	case err != nil:
		return nil, err
	}
	return &Port{
		sysfs: f, file: file, ethernet: local.Ethernet, limit: MaxMessageSize,
		senders: make(map[senderKey]uint32), listeners: make(map[listenerKey]uint32),
	}, nil
}

var errNotOpened = fmt.Errorf("%w: the Port is nil, or was not made by Open", uverbs.ErrInvalid)

func (p *Port) ok() bool { return p != nil && p.file != nil }

// Close closes the port and wakes every Receive. It may be called twice.
func (p *Port) Close() error {
	if !p.ok() {
		return nil
	}
	return p.file.Close()
}

// Local reads the port's present state.
func (p *Port) Local() (Local, error) {
	if !p.ok() {
		return Local{}, errNotOpened
	}
	return p.sysfs.local()
}

// GIDIndex returns the index of one of the port's own GIDs, for [Addr]. On
// RoCE these are its IP addresses, and version 2 is preferred.
func (p *Port) GIDIndex(gid netip.Addr) (int, error) {
	if !p.ok() {
		return 0, errNotOpened
	}
	return p.sysfs.gidIndex(gid)
}

// A ListenConfig names a service: a set of requests to receive.
type ListenConfig struct {
	Class        Class
	ClassVersion uint8
	// OUI is needed for [ClassVendor], and zero otherwise.
	OUI uint32
	// Methods defaults to Get and Set. A service that answers a Set with an
	// RMPP message must include Get, because the acknowledgements arrive as Gets.
	Methods []Method
}

// Listen asks for a service's requests, until Close. On the whole host, each
// method of a service can have only one listener for each port.
func (p *Port) Listen(config ListenConfig) error {
	if !p.ok() {
		return errNotOpened
	}
	if err := p.listen(config); err != nil {
		return fmt.Errorf("listen for %v version %d on %v: %w", config.Class, config.ClassVersion, p.sysfs, err)
	}
	return nil
}

func (p *Port) listen(s ListenConfig) error {
	switch {
	case s.Class == 0:
		return fmt.Errorf("%w: class 0 is reserved", uverbs.ErrInvalid)
	case s.Class.hasOUI() && (s.OUI == 0 || s.OUI > 0xffffff):
		return fmt.Errorf("%w: ListenConfig.OUI is %#x: want 0x1 to 0xffffff", uverbs.ErrInvalid, s.OUI)
	case !s.Class.hasOUI() && s.OUI != 0:
		return fmt.Errorf("%w: ListenConfig.OUI is set, but the class has none", uverbs.ErrInvalid)
	case p.ethernet && s.Class.QPN() == 0:
		return p.errEthernet()
	}
	if len(s.Methods) == 0 {
		s.Methods = []Method{MethodGet, MethodSet}
	}
	req := abi.UserMADRegReq2{QPN: uint32(s.Class.QPN()), MgmtClass: uint8(s.Class), MgmtClassVersion: s.ClassVersion, OUI: s.OUI}
	if s.Class.hasRMPP() {
		req.RMPPVersion = rmppVersion
	}
	for _, m := range s.Methods {
		if m&responseBit != 0 {
			return fmt.Errorf("%w: %v is a response's method", uverbs.ErrInvalid, m)
		}
		req.MethodMask[m/64] |= 1 << (m % 64)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	id, err := p.register(req)
	if errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%w (the kernel or another program may already serve one of these methods)", err)
	}
	if err != nil {
		return err
	}
	for _, m := range s.Methods {
		p.listeners[listenerKey{s.Class, s.ClassVersion, s.OUI, m}] = id
	}
	return nil
}

func (p *Port) register(req abi.UserMADRegReq2) (uint32, error) {
	id, err := p.file.Register(req)
	if errors.Is(err, syscall.ENOMEM) {
		err = fmt.Errorf("%w (an open port has room for 32 agents, one for each Listen and up to 3 for sending; open the port again for more)", err)
	}
	return id, err
}

func (p *Port) errEthernet() error {
	_, err := Local{Device: p.sysfs.device, Port: p.sysfs.port, Ethernet: true}.SubnetManager()
	return err
}

// agent returns the agent that should send m. A response must be sent by the
// listening agent, because that one receives its RMPP acknowledgements.
func (p *Port) agent(m *Message) (uint32, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	listener := listenerKey{class: m.Class, version: m.ClassVersion, method: m.Method ^ responseBit}
	if m.Class.hasOUI() {
		listener.oui = binary.BigEndian.Uint32(m.Data) & 0xffffff
	}
	if id, ok := p.listeners[listener]; ok {
		return id, nil
	}
	key := senderKey{m.Class.QPN(), m.Class.hasRMPP()}
	if id, ok := p.senders[key]; ok {
		return id, nil
	}
	req := abi.UserMADRegReq2{QPN: uint32(key.qpn)}
	if key.rmpp {
		req.RMPPVersion = rmppVersion
	}
	id, err := p.register(req)
	if err != nil {
		return 0, fmt.Errorf("register an agent for QP %d of %v: %w", key.qpn, p.sysfs, err)
	}
	p.senders[key] = id
	return id, nil
}

const (
	defaultHopLimit = 64
	// rmppRetries is how often the kernel resends a segment of a message that
	// no Client will send again.
	rmppRetries = 3
)

// Send sends a packet, and keeps no reference to its data. The kernel delivers
// a response only within its Timeout.
func (p *Port) Send(packet Packet) error {
	if !p.ok() {
		return errNotOpened
	}
	m, err := parse(packet.Data)
	if err != nil {
		return fmt.Errorf("%w: Packet.Data: %w", uverbs.ErrInvalid, err)
	}
	to := packet.Addr
	switch {
	case p.ethernet && (m.Class.QPN() == 0 || m.Class == ClassSA && !to.GID.IsValid()):
		return p.errEthernet()
	case p.ethernet && !to.GID.IsValid():
		return fmt.Errorf("%w: %v is an Ethernet port, and RoCE has no LIDs: set Addr.GID", uverbs.ErrInvalid, p.sysfs)
	case !p.ethernet && to.LID == 0:
		return fmt.Errorf("%w: Addr.LID is 0, which no port has", uverbs.ErrInvalid)
	}
	hdr, err := kernelHeader(packet, m)
	if err != nil {
		return err
	}
	if hdr.ID, err = p.agent(m); err != nil {
		return err
	}
	if err := p.file.Write(hdr, packet.Data); err != nil {
		if errors.Is(err, syscall.EINVAL) || errors.Is(err, sys.ENODATA) {
			err = fmt.Errorf("%w (check that the Addr's indices name entries of the port's own, that its GID is of the local one's IP version, "+
				"and that no request with this TID is under way)", err)
		}
		if to.GID.IsValid() {
			return fmt.Errorf("send from GID index %d of %v: %w", to.GIDIndex, p.sysfs, err)
		}
		return fmt.Errorf("send from %v: %w", p.sysfs, err)
	}
	return nil
}

func kernelHeader(packet Packet, m *Message) (abi.UserMADHdr, error) {
	to := packet.Addr
	for _, f := range []struct {
		name         string
		value, limit int64
	}{
		{"Addr.QP", int64(to.QP), 1<<24 - 1},
		{"Addr.ServiceLevel", int64(to.ServiceLevel), 15},
		{"Addr.PathBits", int64(to.PathBits), 127},
		{"Addr.PKeyIndex", int64(to.PKeyIndex), math.MaxUint16},
		{"Addr.GIDIndex", int64(to.GIDIndex), math.MaxUint8},
		{"Addr.FlowLabel", int64(to.FlowLabel), 1<<20 - 1},
		{"Packet.Timeout, in milliseconds,", packet.Timeout.Milliseconds(), math.MaxInt32 - 1},
	} {
		if f.value < 0 || f.value > f.limit {
			return abi.UserMADHdr{}, fmt.Errorf("%w: %s is %d: want 0 to %d", uverbs.ErrInvalid, f.name, f.value, f.limit)
		}
	}
	hdr := abi.UserMADHdr{
		TimeoutMS: uint32((packet.Timeout + time.Millisecond - 1) / time.Millisecond),
		SL:        to.ServiceLevel,
		PathBits:  to.PathBits,
		PKeyIndex: uint16(to.PKeyIndex),
	}
	if m.RMPP.Active && packet.Timeout == 0 {
		hdr.Retries = rmppRetries
	}
	binary.BigEndian.PutUint32(hdr.QPN[:], uint32(cmp.Or(to.QP, m.Class.QPN())))
	binary.BigEndian.PutUint16(hdr.LID[:], uint16(to.LID))
	if to.GID.IsValid() {
		hdr.GRHPresent, hdr.GID, hdr.GIDIndex = 1, to.GID.As16(), uint8(to.GIDIndex)
		hdr.HopLimit, hdr.TrafficClass = cmp.Or(to.HopLimit, defaultHopLimit), to.TrafficClass
		binary.BigEndian.PutUint32(hdr.FlowLabel[:], to.FlowLabel)
	}
	return hdr, nil
}

// Receive waits for a packet, whose data belongs to the caller. It parks only
// the goroutine. Once the device has been removed or has had a fatal error, its
// error matches uverbs.ErrRemoved.
func (p *Port) Receive(ctx context.Context) (Packet, error) {
	if !p.ok() {
		return Packet{}, errNotOpened
	}
	hdr, data, err := p.file.Read(ctx, p.sysfs.checkHealth)
	if err != nil {
		return Packet{}, fmt.Errorf("receive on %v: %w", p.sysfs, err)
	}
	packet := Packet{Data: data, Addr: Addr{
		LID:          uverbs.LID(binary.BigEndian.Uint16(hdr.LID[:])),
		QP:           work.QPN(binary.BigEndian.Uint32(hdr.QPN[:])),
		ServiceLevel: hdr.SL,
		PathBits:     hdr.PathBits,
		PKeyIndex:    int(hdr.PKeyIndex),
	}}
	if hdr.GRHPresent != 0 {
		a := &packet.Addr
		a.GID, a.GIDIndex = netip.AddrFrom16(hdr.GID), int(hdr.GIDIndex)
		a.HopLimit, a.TrafficClass = hdr.HopLimit, hdr.TrafficClass
		a.FlowLabel = binary.BigEndian.Uint32(hdr.FlowLabel[:])
	}
	switch errno := syscall.Errno(hdr.Status); {
	case errno == syscall.ETIMEDOUT:
		packet.Err = ErrTimeout
	case errno != 0:
		packet.Err = errno
	case len(data) > p.limit:
		packet.Err = errTooLarge(len(data), p.limit)
		packet.Data = append([]byte(nil), data[:Size]...)
	}
	return packet, nil
}

// checkHealth detects a fatal error, of which the device file gives no sign.
func (f portFile) checkHealth() error { return linkloss.Fatal(f.device, nil, f.port) }
