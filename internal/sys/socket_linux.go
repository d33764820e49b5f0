//go:build amd64 || arm64

package sys

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Netlink is a socket for asking the kernel about RDMA devices.
type Netlink struct{ fd int }

// OpenNetlink fails with EPROTONOSUPPORT on a kernel that has no RDMA.
func OpenNetlink() (*Netlink, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_RDMA)
	if err != nil {
		return nil, fmt.Errorf("open RDMA netlink: %w", err)
	}
	return &Netlink{fd}, nil
}

// Send sends a request to the kernel, which queues its answer before this returns.
func (n *Netlink) Send(message []byte) error {
	return unix.Sendto(n.fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// Receive returns the next datagram from the kernel, without waiting. Other senders' are dropped.
func (n *Netlink) Receive(buf []byte) ([]byte, error) {
	for {
		size, from, err := unix.Recvfrom(n.fd, buf, unix.MSG_DONTWAIT|unix.MSG_TRUNC)
		if err != nil {
			return nil, err
		}
		if sender, ok := from.(*unix.SockaddrNetlink); !ok || sender.Pid != 0 {
			continue
		}
		if size > len(buf) {
			return nil, unix.EMSGSIZE
		}
		return buf[:size], nil
	}
}

// Close closes the socket.
func (n *Netlink) Close() error { return unix.Close(n.fd) }

// SourceAddress returns the address from which the kernel would send to peer, through the named
// interface unless that is empty. It sends nothing.
func SourceAddress(peer netip.Addr, via string) (netip.Addr, error) {
	const rocePort = 4791
	family, to := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: rocePort, Addr: peer.As16()})
	if peer.Is4() {
		family, to = unix.AF_INET, &unix.SockaddrInet4{Port: rocePort, Addr: peer.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return netip.Addr{}, err
	}
	defer func() { _ = unix.Close(fd) }()
	if via != "" {
		if err := unix.BindToDevice(fd, via); err != nil {
			return netip.Addr{}, err
		}
	}
	if err := unix.Connect(fd, to); err != nil {
		return netip.Addr{}, err
	}
	from, err := unix.Getsockname(fd)
	switch from := from.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrFrom4(from.Addr), nil
	case *unix.SockaddrInet6:
		return netip.AddrFrom16(from.Addr), nil
	}
	return netip.Addr{}, errors.Join(err, unix.EAFNOSUPPORT)
}

// InterfaceName returns the name of a network interface, or "" if there is none with this index or
// the process may not ask. It fails only for a shortage.
func InterfaceName(index uint32) (string, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if IsShortage(err) {
		return "", fmt.Errorf("find the name of interface %d: %w", index, err)
	} else if err != nil {
		return "", nil
	}
	defer func() { _ = unix.Close(fd) }()
	req, err := unix.NewIfreq("")
	if err != nil {
		return "", nil
	}
	req.SetUint32(index)
	if unix.IoctlIfreq(fd, unix.SIOCGIFNAME, req) != nil {
		return "", nil
	}
	return req.Name(), nil
}
