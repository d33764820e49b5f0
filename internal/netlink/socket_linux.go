package netlink

import "golang.org/x/sys/unix"

// Dial opens a socket. For RDMA, it fails with EPROTONOSUPPORT on a kernel that has none.
func Dial(protocol int) (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, err
	}
	return &Conn{FD: fd}, nil
}

// Close closes the socket.
func (c *Conn) Close() error { return unix.Close(c.FD) }

func (c *Conn) send(b []byte) error {
	return unix.Sendto(c.FD, b, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// Receive returns the kernel's next datagram, which is valid until the next call, or EAGAIN if
// there is none. It drops the datagrams of other senders.
func (c *Conn) Receive() ([]byte, error) {
	if c.buf == nil {
		c.buf = make([]byte, maxDatagram)
	}
	for {
		n, from, err := unix.Recvfrom(c.FD, c.buf, unix.MSG_DONTWAIT|unix.MSG_TRUNC)
		switch sender, _ := from.(*unix.SockaddrNetlink); {
		case err != nil:
			return nil, err
		case sender == nil || sender.Pid != 0:
		case n > len(c.buf):
			return nil, unix.EMSGSIZE
		default:
			return c.buf[:n], nil
		}
	}
}
