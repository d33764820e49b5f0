package pci

import (
	"errors"
	"fmt"
	"io"
	"syscall"
)

// The messages of QEMU's x-pci-proxy-dev. Each has a header of 16 bytes, with
// the kind at 0 and the body's length at 8.
const (
	msgMemory = iota // not answered
	msgReply
	msgConfigWrite
	msgConfigRead
	msgBARWrite
	msgBARRead
	msgIRQFiles // not answered, and of no use without KVM
	msgReset
)

// closeOnExec is Linux's MSG_CMSG_CLOEXEC, which package syscall lacks on other systems.
const closeOnExec = 0x40000000

// serve answers QEMU until it ends.
func (f *Function) serve(proxy socket) {
	var header [16]byte
	var space [256]byte
	control := make([]byte, syscall.CmsgSpace(8*4))
	for {
		n, controlLen, _, _, err := syscall.Recvmsg(int(proxy), header[:], control, syscall.MSG_WAITALL|closeOnExec)
		if errors.Is(err, syscall.EINTR) {
			continue
		}
		if err != nil || n < len(header) {
			return
		}
		var files []int
		if messages, _ := syscall.ParseSocketControlMessage(control[:controlLen]); len(messages) > 0 {
			files, _ = syscall.ParseUnixRights(&messages[0])
		}
		kind, body := le.Uint32(header[:]), space[:min(le.Uint64(header[8:]), uint64(len(space)))]
		if _, err := io.ReadFull(proxy, body); err != nil {
			return
		}

		reply := [24]byte{0: msgReply, 8: 8}
		f.locked(func() {
			if err := f.handle(kind, body, files, reply[16:]); err != nil {
				f.Complain("%v", err)
			}
		})
		for _, fd := range files {
			_ = syscall.Close(fd) // It was mapped or is of no use.
		}
		if kind != msgMemory && kind != msgIRQFiles {
			_, _ = proxy.Write(reply[:]) // If QEMU has ended, the next read tells.
		}
	}
}

func (f *Function) handle(kind uint32, body []byte, files []int, result []byte) error {
	switch kind {
	case msgMemory:
		return f.remap(body, files)
	case msgConfigWrite: // offset, value, length: 32 bits each
		f.writeConfig(int(le.Uint32(body)), body[4:4+le.Uint32(body[8:])])
	case msgConfigRead:
		copy(result[:le.Uint32(body[8:])], f.config[le.Uint32(body):])
	case msgBARWrite: // address and value of 64 bits, length of 32
		f.access(le.Uint64(body), body[8:8+le.Uint32(body[16:])], true)
	case msgBARRead:
		f.access(le.Uint64(body), result[:le.Uint32(body[16:])], false)
	case msgIRQFiles, msgReset:
	default:
		return fmt.Errorf("unknown message %d from QEMU", kind)
	}
	return nil
}

// A socket bypasses Go's poller, since a virtual CPU stands
// still until each answer comes.
type socket int

func (s socket) Read(b []byte) (int, error) {
	n, err := syscall.Read(int(s), b)
	switch {
	case errors.Is(err, syscall.EINTR):
		return 0, nil
	case err == nil && n == 0:
		return 0, io.EOF
	}
	return max(n, 0), err
}

func (s socket) Write(b []byte) (int, error) {
	for {
		if n, err := syscall.Write(int(s), b); !errors.Is(err, syscall.EINTR) {
			return n, err
		}
	}
}
