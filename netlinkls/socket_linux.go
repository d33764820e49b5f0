package netlinkls

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netlink"
)

// receiveBuffer holds several thousand requests.
const receiveBuffer = 4 << 20

type netlinkSocket struct {
	nl      *nl.NetlinkSocket
	closed  atomic.Bool // nl reports a closed socket as a timeout
	closing sync.Once
}

func dial() (*netlinkSocket, error) {
	s, err := nl.Subscribe(unix.NETLINK_RDMA)
	if err != nil {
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

func (s *netlinkSocket) send(m netlink.Message) error {
	err := s.nl.Send(&nl.NetlinkRequest{NlMsghdr: unix.NlMsghdr{Type: m.Type, Flags: m.Flags, Seq: m.Seq}, RawData: m.Data})
	if err != nil && s.closed.Load() { // The kernel is still waiting, and takes a reply from any socket.
		return command(m)
	}
	return err
}

func (s *netlinkSocket) receive() ([]netlink.Message, uint32, error) {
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
	messages := make([]netlink.Message, len(received))
	for i, m := range received {
		messages[i] = netlink.Message{Type: m.Header.Type, Flags: m.Header.Flags, Seq: m.Header.Seq, Data: m.Data}
	}
	return messages, from.Pid, nil
}

// close fails the unread requests and closes the socket. Concurrent calls wait for the first.
func (s *netlinkSocket) close() {
	s.closing.Do(func() {
		s.unsubscribe()
		s.closed.Store(true)
		s.nl.Close()
	})
}

// unsubscribe fails the requests that have not been read, for which the kernel would wait out its
// timeout. An error here is ignored, since it costs only that wait.
func (s *netlinkSocket) unsubscribe() {
	fd := s.nl.GetFd()
	if unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_DROP_MEMBERSHIP, abi.RDMA_NL_GROUP_LS) != nil {
		return
	}
	for conn := (netlink.Conn{FD: fd}); ; {
		datagram, err := conn.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		messages, _ := netlink.Parse(datagram)
		for _, m := range messages {
			if m.Flags&netlink.FlagRequest != 0 {
				_ = s.send(failure(m))
			}
		}
	}
}
