// Package nldev lists RDMA devices through netlink.
package nldev

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Device is what netlink tells of a device.
type Device struct {
	Index                     uint32
	Name, Firmware, Protocol  string
	NodeGUID, SystemImageGUID uint64
	NodeType                  uint8
	Ports                     int
}

// Port is what netlink tells of a port.
type Port struct {
	State, PhysState uint8
	LID, SMLID       uint32
	Interface        string
}

// Node describes a device's uverbs character device.
type Node struct {
	Name   string
	Number uint64
	ABI    uint64
	Driver sys.DriverID
}

// Conn asks the kernel one question at a time.
type Conn struct {
	socket *sys.Netlink
	seq    uint32
	buf    []byte
}

// Dial opens a connection.
func Dial() (*Conn, error) {
	socket, err := sys.OpenNetlink()
	if err != nil {
		return nil, err
	}
	return &Conn{socket: socket, buf: make([]byte, maxDatagram)}, nil
}

// Close closes the connection.
func (c *Conn) Close() error { return c.socket.Close() }

// Devices lists the devices.
func (c *Conn) Devices() ([]Device, error) { return whole(c.dumpDevices) }

// maxDumps is how many lists may be spoiled in a row.
const maxDumps = 32

var errUnsettled = errors.New("list devices over netlink: they kept being removed")

// whole returns a list that has skipped no device. The kernel sends one at a time and keeps its
// place by counting, so it skips one if another that it has sent is removed. The next list shows that.
func whole(dump func() ([]Device, error)) ([]Device, error) {
	devices, err := dump()
	if err != nil {
		return nil, err
	}
	for range maxDumps {
		next, err := dump()
		if err != nil {
			return nil, err
		}
		if slices.EqualFunc(devices, next, func(a, b Device) bool { return a.Index == b.Index }) {
			return next, nil
		}
		devices = next
	}
	return nil, errUnsettled
}

func (c *Conn) dumpDevices() ([]Device, error) {
	replies, err := c.ask(abi.RDMA_NLDEV_CMD_GET, flagDump, nil)
	if err != nil {
		return nil, fmt.Errorf("list devices over netlink: %w", err)
	}
	devices := make([]Device, len(replies))
	for i, a := range replies {
		devices[i] = Device{
			Index:           uint32(a.number(abi.RDMA_NLDEV_ATTR_DEV_INDEX)),
			Name:            a.text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
			Firmware:        a.text(abi.RDMA_NLDEV_ATTR_FW_VERSION),
			Protocol:        a.text(abi.RDMA_NLDEV_ATTR_DEV_PROTOCOL),
			NodeGUID:        a.number(abi.RDMA_NLDEV_ATTR_NODE_GUID),
			SystemImageGUID: a.number(abi.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID),
			NodeType:        uint8(a.number(abi.RDMA_NLDEV_ATTR_DEV_NODE_TYPE)),
			Ports:           int(min(a.number(abi.RDMA_NLDEV_ATTR_PORT_INDEX), maxPorts)),
		}
	}
	return devices, nil
}

// maxPorts is the highest port that verbs can name.
const maxPorts = 255

// Port describes one port of a device.
func (c *Conn) Port(device uint32, port int) (Port, error) {
	a, err := c.askOne(abi.RDMA_NLDEV_CMD_PORT_GET, appendUint32(byIndex(device), abi.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(port)))
	return Port{
		State:     uint8(a.number(abi.RDMA_NLDEV_ATTR_PORT_STATE)),
		PhysState: uint8(a.number(abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE)),
		LID:       uint32(a.number(abi.RDMA_NLDEV_ATTR_LID)),
		SMLID:     uint32(a.number(abi.RDMA_NLDEV_ATTR_SM_LID)),
		Interface: a.text(abi.RDMA_NLDEV_ATTR_NDEV_NAME),
	}, err
}

// ErrNoNode means that a device has no uverbs node: it has none by nature, or is going or gone.
var ErrNoNode = errors.New("the device has no uverbs node")

// Node describes a device's uverbs node.
func (c *Conn) Node(device uint32) (Node, error) {
	a, err := c.askOne(abi.RDMA_NLDEV_CMD_GET_CHARDEV, appendAttr(byIndex(device), abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, []byte("uverbs\x00")))
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) {
		err = ErrNoNode
	}
	return Node{
		Name:   a.text(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME),
		Number: a.number(abi.RDMA_NLDEV_ATTR_CHARDEV),
		ABI:    a.number(abi.RDMA_NLDEV_ATTR_CHARDEV_ABI),
		Driver: sys.DriverID(a.number(abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID)),
	}, err
}

func byIndex(device uint32) []byte { return appendUint32(nil, abi.RDMA_NLDEV_ATTR_DEV_INDEX, device) }

func (c *Conn) askOne(command uint16, body []byte) (attrs, error) {
	replies, err := c.ask(command, 0, body)
	if err != nil {
		return nil, err
	}
	if len(replies) != 1 {
		return nil, fmt.Errorf("%w: %d replies to one question", errMalformed, len(replies))
	}
	return replies[0], nil
}

func (c *Conn) ask(command, flags uint16, body []byte) ([]attrs, error) {
	c.seq++
	if err := c.socket.Send(request(command, flags, c.seq, body)); err != nil {
		return nil, err
	}
	return collect(func() ([]byte, error) { return c.socket.Receive(c.buf) }, c.seq, flags&flagDump != 0)
}

// collect gathers the replies to request seq, up to maxReplies.
func collect(receive func() ([]byte, error), seq uint32, dump bool) ([]attrs, error) {
	var all []attrs
	for {
		datagram, err := receive()
		if err != nil {
			return nil, err
		}
		replies, done, err := parse(datagram, seq)
		if err != nil {
			return nil, err
		}
		if all = append(all, replies...); len(all) > maxReplies {
			return nil, fmt.Errorf("%w: more than %d replies", errMalformed, maxReplies)
		}
		if done || !dump && len(all) > 0 {
			return all, nil
		}
	}
}
