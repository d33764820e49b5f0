package rdmatest

import (
	"encoding/binary"
	"iter"
	"strings"
	"syscall"
)

// From <rdma/rdma_netlink.h>.
const (
	netlinkRDMA   = 20
	listResources = 5<<10 | 9

	attrDeviceName = 2
	attrSummary    = 15
	attrEntryName  = 17
	attrEntryCount = 18
)

var native = binary.NativeEndian

// countKernelObjects adds what `rdma resource show` prints.
func countKernelObjects(h Holdings) error {
	fd, err := syscall.Socket(syscall.AF_NETLINK, syscall.SOCK_RAW|syscall.SOCK_CLOEXEC, netlinkRDMA)
	if err != nil {
		return err
	}
	defer syscall.Close(fd)
	request, err := binary.Append(nil, native, syscall.NlMsghdr{
		Len: syscall.NLMSG_HDRLEN, Type: listResources, Flags: syscall.NLM_F_REQUEST | syscall.NLM_F_DUMP,
	})
	if err == nil {
		err = syscall.Sendto(fd, request, 0, &syscall.SockaddrNetlink{Family: syscall.AF_NETLINK})
	}
	for buf := make([]byte, 32<<10); err == nil; {
		var n int
		if n, _, err = syscall.Recvfrom(fd, buf, syscall.MSG_DONTWAIT); err != nil {
			break
		}
		var messages []syscall.NetlinkMessage
		messages, err = syscall.ParseNetlinkMessage(buf[:n])
		for _, m := range messages {
			if m.Header.Type != syscall.NLMSG_DONE && m.Header.Type != syscall.NLMSG_ERROR {
				countOnDevice(h, m.Data)
			} else if code := int32(native.Uint32(m.Data)); code < 0 {
				return syscall.Errno(-code)
			} else {
				return nil
			}
		}
	}
	return err
}

func countOnDevice(h Holdings, message []byte) {
	text := func(b []byte) string { return strings.TrimRight(string(b), "\x00") }
	device := text(attribute(message, attrDeviceName))
	for _, entry := range attributes(attribute(message, attrSummary)) {
		h[text(attribute(entry, attrEntryName))+" on "+device] = int(native.Uint64(attribute(entry, attrEntryCount)))
	}
}

func attribute(b []byte, wanted uint16) []byte {
	for id, value := range attributes(b) {
		if id == wanted {
			return value
		}
	}
	return nil
}

func attributes(b []byte) iter.Seq2[uint16, []byte] {
	const header, idMask = 4, 0x3fff
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= header {
			length := int(native.Uint16(b))
			if !yield(native.Uint16(b[2:])&idMask, b[header:length]) {
				return
			}
			b = b[min((length+3)&^3, len(b)):]
		}
	}
}
