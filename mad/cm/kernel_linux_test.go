package cm_test

import (
	"bytes"
	"encoding/binary"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
)

// sniff returns a function that waits for the next CM message to arrive on a
// link. The kernel keeps the class to itself, so umad cannot receive them.
func sniff(t *testing.T, link string) func() cm.Message {
	iface, err := net.InterfaceByName(link)
	Check(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	Check(t, err)
	file := os.NewFile(uintptr(fd), link)
	t.Cleanup(func() { _ = file.Close() })
	ipv4 := binary.NativeEndian.Uint16([]byte{0x08, 0x00})
	Check(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: ipv4, Ifindex: iface.Index}))
	Check(t, file.SetReadDeadline(time.Now().Add(time.Minute)))
	return func() cm.Message {
		const headers = 20 + 8 + 12 + 8 // IPv4, UDP, BTH and DETH
		for buf := make([]byte, 2048); ; {
			n, err := file.Read(buf)
			Check(t, err)
			if n == headers+mad.Size+4 && bytes.HasPrefix(buf[headers:], []byte{1, byte(mad.ClassCM)}) {
				var d mad.Message
				Check(t, d.UnmarshalBinary(buf[headers:][:mad.Size]))
				m, err := cm.Decode(&d)
				Check(t, err)
				return m
			}
		}
	}
}

// Only Soft-RoCE's packets pass through a link, where they can be seen.
func TestKernelAnswers(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := rdmatest.Wire(t)
	next := sniff(t, a.Link)
	port, err := mad.Open(a.Device, 1)
	Check(t, err)
	c, err := mad.NewClient(port, nil)
	Check(t, err)
	defer c.Close()
	to := mad.Addr{GID: b.Addr}
	to.GIDIndex, err = port.GIDIndex(a.Addr)
	Check(t, err)
	ask := func(m cm.Message) cm.Message {
		d, err := cm.Encode(1, m)
		Check(t, err)
		Check(t, c.Send(to, d))
		return next()
	}

	const nobody = 0x0123456789abcdef
	got := ask(&cm.SIDRREQ{RequestID: 41, PartitionKey: 0xffff, ServiceID: nobody})
	if rep, ok := got.(*cm.SIDRREP); !ok || *rep != (cm.SIDRREP{RequestID: 41, Status: cm.SIDRUnsupported, ServiceID: nobody}) {
		t.Errorf("a SIDR_REQ got %+v", got)
	}
	got = ask(&cm.REQ{LocalCommID: 42, ServiceID: nobody, LocalQPN: 99, PartitionKey: 0xffff, Primary: cm.Path{LocalPortGID: a.Addr, RemotePortGID: b.Addr}})
	if rej, ok := got.(*cm.REJ); !ok || rej.RemoteCommID != 42 || rej.MessageRejected != cm.SubjectREQ || rej.Reason != cm.ReasonInvalidServiceID {
		t.Errorf("a REQ got %+v", got)
	}
	got = ask(&cm.DREQ{LocalCommID: 43, RemoteCommID: 44})
	if rep, ok := got.(*cm.DREP); !ok || *rep != (cm.DREP{LocalCommID: 44, RemoteCommID: 43}) {
		t.Errorf("a DREQ got %+v", got)
	}
}
