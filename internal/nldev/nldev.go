// Package nldev lists RDMA devices through netlink.
package nldev

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/internal/sys"
)

// Device describes a device.
type Device struct {
	Index                     uint32
	Name, Firmware, Protocol  string
	NodeGUID, SystemImageGUID uint64
	NodeType                  uint8
	Ports                     int
}

// Port describes a port.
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

// Conn is a connection to the kernel, for one goroutine at a time.
type Conn struct {
	*netlink.Conn
	seq uint32
}

// Dial opens a connection.
func Dial() (*Conn, error) {
	conn, err := netlink.Dial(netlink.RDMA)
	if err != nil {
		return nil, fmt.Errorf("open RDMA netlink: %w", err)
	}
	return &Conn{Conn: conn}, nil
}

// Devices lists the devices.
func (c *Conn) Devices() ([]Device, error) {
	devices, err := stableList(c.dumpDevices)
	if err != nil {
		return nil, fmt.Errorf("list devices over netlink: %w", err)
	}
	return devices, nil
}

// maxDumps is how often a dump is repeated while devices are being removed.
const maxDumps = 32

var errUnstable = errors.New("they kept being removed")

// stableList repeats a dump until two in a row agree. In Linux 6.1 and 6.12, nldev_get_dumpit keeps
// its place by counting devices, so it skips one if a device that it has already sent is removed.
func stableList(dump func() ([]Device, error)) ([]Device, error) {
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
	return nil, errUnstable
}

func (c *Conn) dumpDevices() ([]Device, error) {
	replies, err := c.request(abi.RDMA_NLDEV_CMD_GET, netlink.FlagDump, nil)
	if err != nil {
		return nil, err
	}
	devices := make([]Device, len(replies))
	for i, m := range replies {
		a, err := netlink.ParseAttrs(m.Data, nil)
		if err != nil {
			return nil, err
		}
		devices[i] = Device{
			Index:           uint32(a.Uint(abi.RDMA_NLDEV_ATTR_DEV_INDEX)),
			Name:            a.Text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
			Firmware:        a.Text(abi.RDMA_NLDEV_ATTR_FW_VERSION),
			Protocol:        a.Text(abi.RDMA_NLDEV_ATTR_DEV_PROTOCOL),
			NodeGUID:        a.Uint(abi.RDMA_NLDEV_ATTR_NODE_GUID),
			SystemImageGUID: a.Uint(abi.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID),
			NodeType:        uint8(a.Uint(abi.RDMA_NLDEV_ATTR_DEV_NODE_TYPE)),
			Ports:           int(min(a.Uint(abi.RDMA_NLDEV_ATTR_PORT_INDEX), maxPorts)),
		}
	}
	return devices, nil
}

// maxPorts is the highest port that verbs can name.
const maxPorts = 255

// Port describes one port of a device.
func (c *Conn) Port(device uint32, port int) (Port, error) {
	a, err := c.get(abi.RDMA_NLDEV_CMD_PORT_GET, netlink.AppendUint32(byIndex(device), abi.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(port)))
	return Port{
		State:     uint8(a.Uint(abi.RDMA_NLDEV_ATTR_PORT_STATE)),
		PhysState: uint8(a.Uint(abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE)),
		LID:       uint32(a.Uint(abi.RDMA_NLDEV_ATTR_LID)),
		SMLID:     uint32(a.Uint(abi.RDMA_NLDEV_ATTR_SM_LID)),
		Interface: a.Text(abi.RDMA_NLDEV_ATTR_NDEV_NAME),
	}, err
}

// ErrNoNode means that a device has no uverbs node: its driver offers none, or it is being removed.
var ErrNoNode = errors.New("the device has no uverbs node")

// Node describes a device's uverbs node.
func (c *Conn) Node(device uint32) (Node, error) {
	a, err := c.get(abi.RDMA_NLDEV_CMD_GET_CHARDEV, netlink.AppendAttr(byIndex(device), abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, []byte("uverbs\x00")))
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) {
		err = ErrNoNode
	}
	return Node{
		Name:   a.Text(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME),
		Number: a.Uint(abi.RDMA_NLDEV_ATTR_CHARDEV),
		ABI:    a.Uint(abi.RDMA_NLDEV_ATTR_CHARDEV_ABI),
		Driver: sys.DriverID(a.Uint(abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID)),
	}, err
}

func byIndex(device uint32) []byte {
	return netlink.AppendUint32(nil, abi.RDMA_NLDEV_ATTR_DEV_INDEX, device)
}

func (c *Conn) request(command, flags uint16, attrs []byte) ([]netlink.Message, error) {
	c.seq++
	return c.Request(netlink.Message{Type: abi.RDMA_NL_NLDEV<<10 | command, Flags: netlink.FlagRequest | flags, Seq: c.seq, Data: attrs})
}

// get sends a request that has one reply.
func (c *Conn) get(command uint16, attrs []byte) (netlink.Attrs, error) {
	replies, err := c.request(command, 0, attrs)
	if err != nil {
		return nil, err
	}
	if len(replies) != 1 {
		return nil, fmt.Errorf("%w: %d replies to one request", netlink.ErrMalformed, len(replies))
	}
	return netlink.ParseAttrs(replies[0].Data, nil)
}

// List lists the devices, on a connection of its own.
func List() ([]Device, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Devices()
}

// QueryPort describes one port of a device, on a connection of its own.
func QueryPort(device uint32, port int) (Port, error) {
	conn, err := Dial()
	if err != nil {
		return Port{}, err
	}
	defer conn.Close()
	return conn.Port(device, port)
}
