package netlinkls

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
)

// receiveBuffer holds several thousand requests.
const receiveBuffer = 4 << 20

type netlinkSocket struct {
	nl     *nl.NetlinkSocket
	closed atomic.Bool // nl reports a closed socket as a timeout
}

func dial() (*netlinkSocket, error) {
	s, err := nl.Subscribe(unix.NETLINK_RDMA)
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT):
		return nil, fmt.Errorf("open RDMA netlink: %w (this needs the ib_core module)", err)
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
	return s, nil
}

func (s *netlinkSocket) send(m message) error {
	err := s.nl.Send(&nl.NetlinkRequest{NlMsghdr: unix.NlMsghdr{Type: m.kind, Flags: m.flags, Seq: m.seq}, RawData: m.data})
	if err != nil && s.closed.Load() {
		return os.ErrClosed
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

func (s *netlinkSocket) close() {
	s.closed.Store(true)
	s.nl.Close()
}
