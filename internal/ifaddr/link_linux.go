package ifaddr

import (
	"encoding/binary"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Links lists the interfaces, with their addresses.
func Links() ([]Link, error) {
	links, err := dumpLinks()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	return links, nil
}

func dumpLinks() (links []Link, err error) {
	have, err := list()
	if err != nil {
		return nil, err
	}
	raw, err := syscall.NetlinkRIB(unix.RTM_GETLINK, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(raw)
	if err != nil {
		return nil, err
	}
	places, parents := map[uint32]int{}, map[int]uint32{}
	for _, m := range messages {
		var info unix.IfInfomsg
		if _, short := binary.Decode(m.Data, binary.NativeEndian, &info); m.Header.Type != unix.RTM_NEWLINK || short != nil {
			continue
		}
		attrs, err := syscall.ParseNetlinkRouteAttr(&m)
		if err != nil {
			return nil, err
		}
		link := Link{Up: info.Flags&unix.IFF_UP != 0, Running: info.Flags&unix.IFF_RUNNING != 0, Bonded: info.Flags&unix.IFF_MASTER != 0}
		for _, a := range attrs {
			switch a.Attr.Type {
			case unix.IFLA_IFNAME:
				link.Name = unix.ByteSliceToString(a.Value)
			case unix.IFLA_ADDRESS:
				link.Hardware = a.Value
			case unix.IFLA_LINK:
				if len(a.Value) == 4 {
					parents[len(links)] = binary.NativeEndian.Uint32(a.Value)
				}
			}
		}
		places[uint32(info.Index)], links = len(links), append(links, link)
	}
	for i, index := range parents {
		if parent, ok := places[index]; ok && links[parent].Bonded {
			links[i].Bonded = true
		}
	}
	for _, a := range have {
		if i, ok := places[a.index]; ok {
			links[i].Addrs = append(links[i].Addrs, a.addr)
		}
	}
	return links, nil
}

// RunningMTU returns the MTU of the interface with this index, if it has this Ethernet address and
// a carrier, and otherwise zero. It uses ioctls, because netlink would also fetch the interface's
// statistics, for which mlx5e_get_stats goes to the firmware.
func RunningMTU(index uint32, mac [6]byte) int {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	var request struct { // struct ifreq
		name  [unix.IFNAMSIZ]byte
		value [24]byte
	}
	ask := func(question uintptr) bool {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), question, uintptr(unsafe.Pointer(&request)))
		return errno == 0
	}
	value := request.value[:]
	binary.NativeEndian.PutUint32(value, index)
	if ask(unix.SIOCGIFNAME) &&
		ask(unix.SIOCGIFHWADDR) && [6]byte(value[2:]) == mac &&
		ask(unix.SIOCGIFFLAGS) && binary.NativeEndian.Uint16(value)&unix.IFF_RUNNING != 0 &&
		ask(unix.SIOCGIFMTU) {
		return int(binary.NativeEndian.Uint32(value))
	}
	return 0
}
