package netlinkls

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// receiveBuffer holds several thousand requests.
const receiveBuffer = 4 << 20

type netlinkSocket struct {
	nl     *nl.NetlinkSocket
	closed atomic.Bool // nl reports a closed socket as a timeout
	// subscribed is set if the kernel's requests come here.
	subscribed bool
	closing    sync.Once
}

func dial() (*netlinkSocket, error) {
	s, err := nl.Subscribe(unix.NETLINK_RDMA)
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT):
		return nil, sys.NoRDMA(fmt.Errorf("open RDMA netlink: %w (this needs the ib_core module)", err))
	case err != nil:
		return nil, fmt.Errorf("open RDMA netlink: %w", err)
	}
	return &netlinkSocket{nl: s}, nil
}

func subscribe() (socket, error) {
	s, err := dial()
	if err != nil {
		return nil, err
	}
	// If nl joined the group, it would send every reply to the group too.
	err = errors.Join(
		s.nl.SetReceiveBufferSize(receiveBuffer, true),
		unix.SetsockoptInt(s.nl.GetFd(), unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, abi.RDMA_NL_GROUP_LS),
	)
	if err != nil {
		s.close()
		return nil, fmt.Errorf("join the local service's group: %w", err)
	}
	s.subscribed = true
	return s, nil
}

func (s *netlinkSocket) send(m message) error {
	err := s.nl.Send(&nl.NetlinkRequest{NlMsghdr: unix.NlMsghdr{Type: m.kind, Flags: m.flags, Seq: m.seq}, RawData: m.data})
	if err != nil && s.closed.Load() { // The kernel is still waiting, and takes a reply from any socket.
		return command(m)
	}
	return err
}

func (s *netlinkSocket) receive() ([]message, uint32, error) {
	received, from, err := s.nl.Receive()
	switch errno, isErrno := errors.AsType[unix.Errno](err); {
	case err == nil:
	case s.closed.Load():
		return nil, 0, os.ErrClosed
	case errno == unix.ENOBUFS:
		return nil, 0, errOverrun
	case errno == unix.EINVAL, !isErrno: // the two ways in which nl's parser fails
		return nil, 0, fmt.Errorf("%w: %w", errMalformed, err)
	default:
		return nil, 0, err
	}
	messages := make([]message, len(received))
	for i, m := range received {
		messages[i] = message{kind: m.Header.Type, flags: m.Header.Flags, seq: m.Header.Seq, data: m.Data}
	}
	return messages, from.Pid, nil
}

// close returns to every caller only once no request is left unread, and no more can come.
func (s *netlinkSocket) close() {
	s.closing.Do(func() {
		if s.subscribed {
			s.unsubscribe()
		}
		s.closed.Store(true)
		s.nl.Close()
	})
}

// unsubscribe fails the requests that have not been read, for which the kernel would wait out its
// timeout. That is also all that an error here can cost.
func (s *netlinkSocket) unsubscribe() {
	fd := s.nl.GetFd()
	if unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_DROP_MEMBERSHIP, abi.RDMA_NL_GROUP_LS) != nil {
		return
	}
	for raw := make([]byte, unix.SizeofNlMsghdr); ; { // The kernel sends each request alone.
		n, from, err := unix.Recvfrom(fd, raw, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.ENOBUFS) {
			continue
		} else if err != nil {
			return
		}
		var h unix.NlMsghdr
		_, err = binary.Decode(raw[:n], native, &h)
		if sender, _ := from.(*unix.SockaddrNetlink); err == nil && sender != nil && sender.Pid == kernelID && h.Flags&flagRequest != 0 {
			_ = s.send(message{kind: h.Type, seq: h.Seq}.failure())
		}
	}
}
