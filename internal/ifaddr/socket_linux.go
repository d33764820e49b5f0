package ifaddr

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
)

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

// ifreq is the kernel's struct ifreq.
type ifreq struct {
	name  [unix.IFNAMSIZ]byte
	value [24]byte
}

// query runs ioctls on an interface, and returns the result of each. The first must be SIOCGIFNAME,
// which turns the index into the name that the others need.
func query(index uint32, ioctls ...uintptr) (results []ifreq, err error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	var request ifreq
	binary.NativeEndian.PutUint32(request.value[:], index)
	for _, ioctl := range ioctls {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), ioctl, uintptr(unsafe.Pointer(&request))); errno != 0 {
			return nil, errno
		}
		results = append(results, request)
	}
	return results, nil
}

// InterfaceName returns the name of a network interface, or "" if there is none with this index or
// the process may not ask. It fails only for a shortage of files or memory.
func InterfaceName(index uint32) (string, error) {
	results, err := query(index, unix.SIOCGIFNAME)
	if sys.IsShortage(err) {
		return "", fmt.Errorf("find the name of interface %d: %w", index, err)
	} else if err != nil {
		return "", nil
	}
	return unix.ByteSliceToString(results[0].name[:]), nil
}

// RunningMTU returns the MTU of the interface with this index, if it has this Ethernet address and
// a carrier, and otherwise zero. It uses ioctls, because netlink would also fetch the interface's
// statistics, for which mlx5e_get_stats goes to the firmware.
func RunningMTU(index uint32, mac [6]byte) int {
	r, err := query(index, unix.SIOCGIFNAME, unix.SIOCGIFHWADDR, unix.SIOCGIFFLAGS, unix.SIOCGIFMTU)
	if err != nil || [6]byte(r[1].value[2:]) != mac || binary.NativeEndian.Uint16(r[2].value[:])&unix.IFF_RUNNING == 0 {
		return 0
	}
	return int(binary.NativeEndian.Uint32(r[3].value[:]))
}
