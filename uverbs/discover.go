package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/sysfs"
)

// DeviceInfo describes a device that need not be open. If /sys is not mounted, it lacks the PCI
// address, NUMA node, rates and GIDs.
type DeviceInfo struct {
	Name string
	// Driver is the kernel driver, such as "mlx5" or "rxe".
	Driver                    string
	Type                      NodeType
	Firmware                  string
	NodeGUID, SystemImageGUID GUID
	// PCIAddress is empty for a device that is not on a PCI bus.
	PCIAddress string
	// NUMANode is None if the device belongs to no node.
	NUMANode int
	// DevicePath is the device's uverbs node, such as /dev/infiniband/uverbs0, or empty if it has none.
	DevicePath string
	// HasProvider reports whether this library can drive the device.
	HasProvider bool
	Ports       []PortInfo

	driver      sys.DriverID
	abi, number uint64
	// index is the device's netlink index, if it was found that way.
	index *uint32
}

// PortInfo describes a port of a device that need not be open.
type PortInfo struct {
	Device        string
	Number        int
	State         PortState
	PhysicalState PhysicalState
	LinkLayer     LinkLayer
	Rate          Rate
	LID, SMLID    LID
	// Interface is the port's network interface, if it has one. On InfiniBand that is IPoIB's.
	Interface string
	// GIDs holds the entries in use of the GID table.
	GIDs []GID
}

// GUID identifies a node or a port.
type GUID uint64

func (g GUID) String() string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(g>>48), uint16(g>>32), uint16(g>>16), uint16(g))
}

// NodeType is a kind of device.
type NodeType uint8

// The kinds of device.
const (
	NodeAdapter     NodeType = abi.RDMA_NODE_IB_CA // InfiniBand or RoCE
	NodeSwitch      NodeType = abi.RDMA_NODE_IB_SWITCH
	NodeRouter      NodeType = abi.RDMA_NODE_IB_ROUTER
	NodeIWARP       NodeType = abi.RDMA_NODE_RNIC
	NodeUnspecified NodeType = abi.RDMA_NODE_UNSPECIFIED // EFA, for one
)

func (t NodeType) String() string {
	return enumName(map[NodeType]string{
		NodeAdapter: "channel adapter", NodeSwitch: "switch", NodeRouter: "router", NodeIWARP: "iWARP adapter",
		abi.RDMA_NODE_USNIC: "usNIC", abi.RDMA_NODE_USNIC_UDP: "usNIC over UDP", NodeUnspecified: "unspecified",
	}, "node type", t)
}

var driverNames = map[sys.DriverID]string{
	abi.RDMA_DRIVER_UNKNOWN: "unknown", abi.RDMA_DRIVER_MLX5: "mlx5", abi.RDMA_DRIVER_MLX4: "mlx4",
	abi.RDMA_DRIVER_CXGB3: "cxgb3", abi.RDMA_DRIVER_CXGB4: "cxgb4", abi.RDMA_DRIVER_MTHCA: "mthca",
	abi.RDMA_DRIVER_BNXT_RE: "bnxt_re", abi.RDMA_DRIVER_OCRDMA: "ocrdma", abi.RDMA_DRIVER_NES: "nes",
	abi.RDMA_DRIVER_IRDMA: "irdma", abi.RDMA_DRIVER_VMW_PVRDMA: "vmw_pvrdma", abi.RDMA_DRIVER_QEDR: "qedr",
	abi.RDMA_DRIVER_HNS: "hns", abi.RDMA_DRIVER_USNIC: "usnic", abi.RDMA_DRIVER_RXE: "rxe",
	abi.RDMA_DRIVER_HFI1: "hfi1", abi.RDMA_DRIVER_QIB: "qib", abi.RDMA_DRIVER_EFA: "efa",
	abi.RDMA_DRIVER_SIW: "siw", abi.RDMA_DRIVER_ERDMA: "erdma", abi.RDMA_DRIVER_MANA: "mana",
}

const nodeDir = "/dev/infiniband"

// Devices describes every RDMA device, in order of name. It opens none, and needs no provider and
// no privilege. On a kernel with no RDMA its error matches ErrNoRDMA, ErrNoDevice and errors.ErrUnsupported.
func Devices() ([]DeviceInfo, error) {
	infos, err := listDevices(true)
	class := sysClass()
	for i := range infos {
		infos[i].describe(class)
	}
	if err = cmp.Or(err, class.Shortage); err != nil {
		return nil, fail("list", "devices", err)
	}
	return infos, nil
}

// listDevices finds what is needed to open each device, through netlink or else sysfs. It includes
// the ports only if asked, because each port query is a command to an adapter's firmware.
func listDevices(withPorts bool) ([]DeviceInfo, error) {
	if !sys.Supported {
		return nil, sys.ErrPlatform
	}
	infos, netlinkErr := listByNetlink(withPorts)
	if sys.IsShortage(netlinkErr) {
		return nil, netlinkErr
	} else if netlinkErr != nil {
		var err error
		if infos, err = listBySysfs(sysClass()); errors.Is(err, fs.ErrNotExist) {
			return nil, errs.Match(fmt.Errorf("this kernel has no RDMA support loaded (%w); run modprobe ib_uverbs, or use a kernel built with CONFIG_INFINIBAND", netlinkErr), ErrNoRDMA, ErrNoDevice, errors.ErrUnsupported)
		} else if err != nil {
			return nil, err
		}
	}
	for i := range infos {
		_, err := infos[i].provider()
		infos[i].HasProvider = err == nil
	}
	slices.SortFunc(infos, func(a, b DeviceInfo) int { return compareNames(a.Name, b.Name) })
	return infos, nil
}

// compareNames puts mlx5_2 before mlx5_10.
func compareNames(a, b string) int {
	stem := func(s string) string { return strings.TrimRight(s, "0123456789") }
	return cmp.Or(cmp.Compare(stem(a), stem(b)), cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
}

func listByNetlink(withPorts bool) ([]DeviceInfo, error) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	devices, err := conn.Devices()
	if err != nil {
		return nil, err
	}
	infos, class := make([]DeviceInfo, 0, len(devices)), sysClass()
	for _, d := range devices {
		info := DeviceInfo{
			Name: d.Name, Type: NodeType(d.NodeType), Firmware: d.Firmware, NUMANode: None,
			NodeGUID: GUID(d.NodeGUID), SystemImageGUID: GUID(d.SystemImageGUID), index: &d.Index,
		}
		if node, err := conn.Node(d.Index); err == nil {
			info.DevicePath, info.number, info.abi, info.driver = path.Join(nodeDir, node.Name), node.Number, node.ABI, node.Driver
		} else if !errors.Is(err, nldev.ErrNoNode) {
			return nil, err
		}
		info.findDriver(class.Device(d.Name))
		if withPorts {
			info.Ports = portsByNetlink(conn, &d)
		}
		infos = append(infos, info)
	}
	return infos, class.Shortage
}

// portsByNetlink leaves out a port that cannot be queried, so that one failing device hides no other.
func portsByNetlink(conn *nldev.Conn, d *nldev.Device) (ports []PortInfo) {
	layer := map[string]LinkLayer{"ib": InfiniBand, "opa": InfiniBand, "roce": Ethernet, "iw": Ethernet}[d.Protocol]
	first, last := 1, d.Ports
	if NodeType(d.NodeType) == NodeSwitch {
		first, last = 0, 0
	}
	for n := first; n <= last; n++ {
		if p, err := conn.Port(d.Index, n); err == nil {
			ports = append(ports, PortInfo{
				Device: d.Name, Number: n, State: PortState(p.State), PhysicalState: PhysicalState(p.PhysState),
				LinkLayer: layer, LID: LID(p.LID), SMLID: LID(p.SMLID), Interface: p.Interface,
			})
		}
	}
	return ports
}

// Counters returns the port's current counters under the kernel's names: the standard ones, such as
// "port_rcv_errors", and the driver's own. A counter that the device cannot read is left out.
func (p *PortInfo) Counters() (map[string]uint64, error) {
	return readPort(p, "read the counters of", readCounters)
}

// PKeys returns the port's current P_Key table, up to its last entry in use. On InfiniBand each
// entry, used or not, takes a command to the adapter's firmware.
func (p *PortInfo) PKeys() ([]PKey, error) { return readPort(p, "read the P_Keys of", readPKeys) }

// readPort reads something from a port's directory in sysfs.
func readPort[T any](p *PortInfo, op string, read func(sysfs.Dir) T) (none T, err error) {
	if p == nil || p.Device == "" {
		return none, fail(op, "a port", errs.Invalid("the PortInfo is nil, or did not come from Devices"))
	}
	dir := sysClass().Port(p.Device, p.Number)
	result := read(dir)
	if _, gone := os.Stat(dir.Path); gone != nil {
		err = errs.Explain(ErrNoDevice, "%w; the device is gone, or /sys is not mounted", gone)
	}
	if err = cmp.Or(err, dir.Shortage); err != nil {
		return none, fail(op, fmt.Sprintf("%s port %d", p.Device, p.Number), err)
	}
	return result, nil
}
