package ibsim

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A control is a request on the control socket, or its answer, in host order.
type control struct {
	Magic, Slot, Op, Length uint32
	Data                    [64]byte
}

const (
	controlMagic = 0xdeadbeef

	opConnect    = 1
	opDisconnect = 2
	opNodeInfo   = 7
	opPortInfo   = 8
)

// A frame carries one datagram, in big-endian order.
type frame struct {
	DLID, _, SLID, _ uint16
	DQP, SQP         work.QPN
	Status, _        uint32
	Length           uint64
	MAD              [mad.Size]byte
}

// A Transport is a [mad.Transport] on a simulated port.
type Transport struct {
	node    string
	slot    uint32
	data    *net.UnixConn
	out     *net.UnixAddr
	packets chan mad.Packet
	closing chan struct{}
	close   func() error
	readErr error // set before packets is closed

	controlMu sync.Mutex
	control   *net.UnixConn

	sentMu sync.Mutex
	sent   map[mad.Class]int
}

var lastClient atomic.Uint32

// Transport attaches to a node's first port, until Close or clean-up.
func (s *Subnet) Transport(t testing.TB, node string) *Transport {
	t.Helper()
	tr, err := s.attach(node)
	if err != nil {
		t.Fatalf("attach to %s: %v", node, err)
	}
	t.Cleanup(func() { _ = tr.Close() })
	return tr
}

// addr returns a socket's name. The simulator's include the C string's NUL.
func (s *Subnet) addr(format string, args ...any) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixgram", Name: "@" + s.socket + ":" + fmt.Sprintf(format, args...) + "\x00"}
}

func (s *Subnet) attach(node string) (*Transport, error) {
	// Other clients use their process ID, which is below this.
	id := 1<<23 + lastClient.Add(1)
	tr := &Transport{node: node, packets: make(chan mad.Packet, 1024), closing: make(chan struct{}), sent: make(map[mad.Class]int)}
	var err error
	if tr.control, err = net.DialUnix("unixgram", s.addr("ctl%d", id), s.addr("ctl")); err != nil {
		return nil, err
	}
	if tr.data, err = net.ListenUnixgram("unixgram", s.addr("in%d", id)); err != nil {
		return nil, errors.Join(err, tr.control.Close())
	}
	hello := make([]byte, 44) // The ID, a QP, a flag for subnet managers and the node's name.
	binary.NativeEndian.PutUint32(hello, id)
	copy(hello[12:], node)
	answer, err := tr.call(opConnect, hello)
	if err != nil {
		return nil, errors.Join(err, tr.control.Close(), tr.data.Close())
	}
	tr.slot = binary.NativeEndian.Uint32(answer)
	tr.out = s.addr("out%d", tr.slot)
	tr.close = sync.OnceValue(func() error {
		close(tr.closing)
		_, err := tr.call(opDisconnect, nil)
		return errors.Join(err, tr.control.Close(), tr.data.Close())
	})
	go tr.read()
	return tr, nil
}

func (t *Transport) call(op uint32, data []byte) ([]byte, error) {
	t.controlMu.Lock()
	defer t.controlMu.Unlock()
	c := control{Magic: controlMagic, Slot: t.slot, Op: op, Length: uint32(len(data))}
	copy(c.Data[:], data)
	if err := t.control.SetDeadline(time.Now().Add(hangTimeout)); err != nil {
		return nil, err
	}
	if err := binary.Write(t.control, binary.NativeEndian, &c); err != nil {
		return nil, err
	}
	if err := binary.Read(t.control, binary.NativeEndian, &c); err != nil {
		return nil, err
	}
	if c.Op != op {
		return nil, fmt.Errorf("ibsim refused control request %d", op)
	}
	return c.Data[:], nil
}

// Close detaches from the simulator.
func (t *Transport) Close() error { return t.close() }

// Local describes the port. Its device is named after the node.
func (t *Transport) Local() (mad.Local, error) {
	var node smp.NodeInfo
	var port smp.PortInfo
	nodeData, nodeErr := t.call(opNodeInfo, make([]byte, 64))
	portData, portErr := t.call(opPortInfo, make([]byte, 64))
	if err := cmp.Or(nodeErr, portErr); err != nil {
		return mad.Local{}, err
	}
	if err := cmp.Or(node.UnmarshalBinary(nodeData[:40]), port.UnmarshalBinary(portData)); err != nil {
		return mad.Local{}, err
	}
	var gid [16]byte
	binary.BigEndian.PutUint64(gid[:], port.GIDPrefix)
	// The simulator numbers a node's ports' GUIDs on from the node's own.
	binary.BigEndian.PutUint64(gid[8:], uint64(node.NodeGUID)+uint64(port.LocalPortNum))
	return mad.Local{
		Device: t.node, Port: int(port.LocalPortNum), Active: port.PortState == uverbs.PortActive,
		LID: port.LID, LMC: int(port.LMC), SMLID: port.MasterSMLID, SMServiceLevel: port.MasterSMSL, GID: netip.AddrFrom16(gid),
	}, nil
}

// Sent returns how many datagrams of a class have been sent.
func (t *Transport) Sent(class mad.Class) int {
	t.sentMu.Lock()
	defer t.sentMu.Unlock()
	return t.sent[class]
}

// Send sends one datagram.
func (t *Transport) Send(p mad.Packet) error {
	var m mad.Message
	if err := m.UnmarshalBinary(p.Data); err != nil {
		return err
	}
	if len(p.Data) > mad.Size {
		return fmt.Errorf("ibsim has no RMPP: %w", mad.ErrTooLarge)
	}
	f := frame{DLID: uint16(p.Addr.LID), DQP: cmp.Or(p.Addr.QP, m.Class.QPN()), SQP: m.Class.QPN(), Length: uint64(len(p.Data))}
	if p.Addr.LID == mad.PermissiveLID {
		f.SLID = f.DLID // Otherwise the simulator fills it in.
	}
	copy(f.MAD[:], p.Data)
	b, err := binary.Append(nil, binary.BigEndian, &f)
	if err != nil {
		return err
	}
	// The lock spans the write, so that whoever has the answer sees the count.
	t.sentMu.Lock()
	defer t.sentMu.Unlock()
	switch _, err := t.data.WriteToUnix(b, t.out); {
	case errors.Is(err, net.ErrClosed):
		return uverbs.ErrClosed
	case err != nil:
		return err
	}
	t.sent[m.Class]++
	return nil
}

func (t *Transport) read() {
	defer close(t.packets)
	for {
		var f frame
		if t.readErr = binary.Read(t.data, binary.BigEndian, &f); t.readErr != nil {
			return
		}
		p := mad.Packet{Addr: mad.Addr{LID: uverbs.LID(f.SLID), QP: f.SQP}, Data: f.MAD[:]}
		// As in the kernel, only an RMPP message keeps its sender's length.
		if m := new(mad.Message); m.UnmarshalBinary(p.Data) == nil && m.RMPP.Active {
			p.Data = p.Data[:min(f.Length, mad.Size)]
		}
		if f.Status != 0 {
			p.Err = mad.ErrTimeout // What cannot be delivered comes straight back.
		}
		select {
		case t.packets <- p:
		case <-t.closing:
		}
	}
}

// Receive waits for one datagram.
func (t *Transport) Receive(ctx context.Context) (mad.Packet, error) {
	select {
	case p, ok := <-t.packets:
		if ok {
			return p, nil
		}
		if errors.Is(t.readErr, net.ErrClosed) {
			return p, uverbs.ErrClosed
		}
		return p, t.readErr
	case <-ctx.Done():
		return mad.Packet{}, ctx.Err()
	}
}
