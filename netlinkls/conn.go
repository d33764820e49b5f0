package netlinkls

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// A socket sends to the kernel, and receives from the kernel or from any process.
type socket interface {
	// send works even after close.
	send(netlink.Message) error
	// receive waits for a datagram. The socket is still good after errOverrun
	// and errMalformed. After close, the error is os.ErrClosed.
	receive() (messages []netlink.Message, sender uint32, err error)
	close()
}

// kernelID is the kernel's netlink address, which no process can take.
const kernelID = 0

var (
	errOverrun   = errors.New("the socket overran")
	errMalformed = errors.New("malformed datagram")
)

// A Conn is a subscription to the kernel's requests, for one call to
// [Server.Serve], which then owns it.
type Conn struct{ socket socket }

// Listen subscribes to the kernel's requests. From then on every path query on
// the host waits for an answer, so serve the Conn or close it. Listen fails if
// the kernel would refuse this process's replies, and with uverbs.ErrNoRDMA if
// the host has no RDMA device.
func Listen() (*Conn, error) {
	var s socket
	devices, err := nldev.List()
	if err == nil && len(devices) == 0 {
		err = sys.ErrNoDevices
	} else if err = command(failure(netlink.Message{Type: kindIPResolve})); err == nil {
		// Anyone may subscribe. That reply has tested the right to answer, with no effect.
		s, err = subscribe()
	}
	if err != nil {
		return nil, fmt.Errorf("listen for the kernel's path queries: %w", err)
	}
	return &Conn{s}, nil
}

// Close ends the subscription, and fails the requests that have not been read.
// It may be called twice. If Serve is running, it fails the requests under way
// and returns an error.
func (c *Conn) Close() error {
	if c.ok() {
		c.socket.close()
	}
	return nil
}

func (c *Conn) ok() bool { return c != nil && c.socket != nil }

// The kernel's default and limits for [SetKernelTimeout].
const (
	DefaultKernelTimeout = 2 * time.Second
	MinKernelTimeout     = 100 * time.Millisecond
	MaxKernelTimeout     = 200 * time.Second
)

// SetKernelTimeout sets how long the kernel waits for a path before it asks
// the administrator, rounded up to a millisecond. The setting is the whole
// host's, outlives this process, and cannot be read back. After it is lowered,
// the old value can hold for as long again.
func SetKernelTimeout(d time.Duration) error {
	if d < MinKernelTimeout || d > MaxKernelTimeout {
		return fmt.Errorf("set the kernel's timeout to %v: %w: want %v to %v", d, uverbs.ErrInvalid, MinKernelTimeout, MaxKernelTimeout)
	}
	ms := uint32((d + time.Millisecond - 1) / time.Millisecond)
	err := command(netlink.Message{Type: kindSetTimeout, Flags: netlink.FlagRequest, Data: netlink.AppendUint32(nil, abi.LS_NLA_TYPE_TIMEOUT, ms)})
	if err != nil {
		return fmt.Errorf("set the kernel's timeout to %v: %w", d, err)
	}
	return nil
}

// command sends a message on a socket of its own, and returns the error in the kernel's acknowledgement.
func command(m netlink.Message) error {
	conn, err := netlink.Dial(netlink.RDMA)
	switch {
	case errors.Is(err, syscall.EPROTONOSUPPORT):
		return sys.NoRDMA(fmt.Errorf("open RDMA netlink: %w (this needs the ib_core module)", err))
	case err != nil:
		return fmt.Errorf("open RDMA netlink: %w", err)
	}
	defer conn.Close()
	m.Flags |= netlink.FlagAck
	switch _, err := conn.Request(m); {
	case errors.Is(err, syscall.EPERM):
		return fmt.Errorf("%w (this needs CAP_NET_ADMIN)", err)
	case errors.Is(err, syscall.EINVAL):
		return fmt.Errorf("%w (this works only in the host's own network namespace)", err)
	default:
		return err
	}
}
