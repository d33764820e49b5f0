package ifaddr

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// longestDump has room for over half a million addresses.
const longestDump = 64 << 20

var (
	errInterrupted = errors.New("the addresses changed while they were being listed")
	errTooLong     = errors.New("the list of addresses is too long")
)

func list() (have []assignment, err error) {
	const tries = 8
	for range tries {
		if have, err = dump(longestDump); !errors.Is(err, errInterrupted) {
			break
		}
	}
	return have, err
}

// dump asks the kernel for every address, and gives up once the answer passes limit bytes.
func dump(limit int) (have []assignment, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	request := make([]byte, unix.SizeofNlMsghdr+unix.SizeofIfAddrmsg)
	header := unix.NlMsghdr{Len: uint32(len(request)), Type: unix.RTM_GETADDR, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP}
	if _, err := binary.Encode(request, binary.NativeEndian, header); err != nil {
		return nil, err
	}
	if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, err
	}
	// The kernel fills no more than this, and makes each part ready before the last is returned.
	buf := make([]byte, 32<<10)
	for done := false; !done; {
		n, from, err := unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT)
		if err != nil {
			return nil, err
		}
		if limit -= n; limit < 0 {
			return nil, errTooLong
		}
		if sender, _ := from.(*unix.SockaddrNetlink); sender == nil || sender.Pid != 0 {
			continue
		}
		var found []assignment
		if found, done, err = parse(buf[:n], unix.RTM_NEWADDR); err != nil {
			return nil, err
		}
		have = append(have, found...)
	}
	return have, nil
}

// parse returns the addresses in the messages of one type, and whether they end a dump.
func parse(data []byte, kind uint16) (found []assignment, done bool, err error) {
	messages, err := syscall.ParseNetlinkMessage(data)
	if err != nil {
		return nil, false, err
	}
	for _, m := range messages {
		if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
			return nil, false, errInterrupted
		}
		if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
			if len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) != 0 {
				return nil, false, fmt.Errorf("list the addresses: %w", syscall.Errno(-binary.NativeEndian.Uint32(m.Data)))
			}
			return found, true, nil
		}
		// The standard parser would run off the end of a last attribute that lacked its padding.
		if m.Header.Type != kind || len(m.Data) < unix.SizeofIfAddrmsg || len(m.Data)%unix.RTA_ALIGNTO != 0 {
			continue
		}
		attrs, err := syscall.ParseNetlinkRouteAttr(&m)
		if err != nil {
			return nil, false, err
		}
		// IFA_ADDRESS is the far end's on a point-to-point link, and then IFA_LOCAL is present.
		for _, wanted := range [...]uint16{unix.IFA_LOCAL, unix.IFA_ADDRESS} {
			if i := slices.IndexFunc(attrs, func(a syscall.NetlinkRouteAttr) bool { return a.Attr.Type == wanted }); i >= 0 {
				if addr, ok := netip.AddrFromSlice(attrs[i].Value); ok {
					found = append(found, assignment{plain(addr), binary.NativeEndian.Uint32(m.Data[4:])})
				}
				break
			}
		}
	}
	return found, false, nil
}
