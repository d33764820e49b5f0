package uverbs

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"math"
	"path"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/sysfs"
)

// Which files exist depends on the driver, so this file ignores every error but a sysfs.Errors.Shortage.

func sysClass() sysfs.Dir { return sysfs.At(sysfs.Class) }

// uverbsLoaded is false only if sysfs shows RDMA devices but no class of uverbs nodes.
func uverbsLoaded() bool {
	return !sysClass().Device("").Exists() || sysClass().Sub("infiniband_verbs").Exists()
}

// listBySysfs is listByNetlink for a process that may not use netlink. It leaves the ports to describe.
func listBySysfs(class sysfs.Dir) (infos []DeviceInfo, err error) {
	names := class.Names("infiniband")
	if class.First != nil {
		return nil, class.First
	}
	nodes := map[string]string{}
	for _, node := range class.Names("infiniband_verbs") {
		nodes[class.Sub("infiniband_verbs/"+node).Text("ibdev")] = node
	}
	for _, name := range names {
		dir := class.Device(name)
		info := DeviceInfo{
			Name: name, Type: sysfs.Number[NodeType](dir, "node_type"), Firmware: dir.Text("fw_ver"), NUMANode: None,
			NodeGUID: readGUID(dir, "node_guid"), SystemImageGUID: readGUID(dir, "sys_image_guid"),
		}
		info.findDriver(dir)
		var major, minor uint32
		node := class.Sub("infiniband_verbs/" + nodes[name])
		if _, err := fmt.Sscanf(node.Text("dev"), "%d:%d", &major, &minor); err == nil {
			info.DevicePath, info.number = path.Join(nodeDir, nodes[name]), sys.DeviceNumber(major, minor)
			info.abi = sysfs.Number[uint64](node, "abi_version")
		}
		infos = append(infos, info)
	}
	return infos, class.Shortage
}

func readGUID(dir sysfs.Dir, file string) GUID {
	n, err := strconv.ParseUint(strings.ReplaceAll(dir.Text(file), ":", ""), 16, 64)
	if err != nil {
		return 0
	}
	return GUID(n)
}

// findDriver names the device's driver, and guesses its ID if netlink has not given that. A wrong
// guess is safe: the kernel refuses every command that names the wrong driver.
func (info *DeviceInfo) findDriver(dir sysfs.Dir) {
	if info.driver == abi.RDMA_DRIVER_UNKNOWN {
		info.driver = guessDriver(dir)
	}
	if info.Driver = driverNames[info.driver]; info.Driver == "" || info.driver == abi.RDMA_DRIVER_UNKNOWN {
		info.Driver = cmp.Or(dir.Link("device/driver"), driverNames[abi.RDMA_DRIVER_UNKNOWN])
	}
}

func guessDriver(dir sysfs.Dir) sys.DriverID {
	switch {
	case dir.Text("parent") != "":
		return abi.RDMA_DRIVER_RXE
	case dir.Text("node_desc") == "Software iWARP stack":
		return abi.RDMA_DRIVER_SIW
	}
	module := strings.TrimSuffix(dir.Link("device/driver"), "_core")
	for id, name := range driverNames {
		if name == module {
			return id
		}
	}
	return abi.RDMA_DRIVER_UNKNOWN
}

// describe adds what only sysfs has, and the ports of a device that netlink did not list.
func (info *DeviceInfo) describe(class sysfs.Dir) {
	dir := class.Device(info.Name)
	if dir.Link("device/subsystem") == "pci" {
		info.PCIAddress = dir.Link("device")
	}
	if node, err := strconv.Atoi(dir.Text("device/numa_node")); err == nil && node >= 0 {
		info.NUMANode = node
	}
	if info.index == nil {
		for _, n := range dir.Indices("ports", "") {
			p := class.Port(info.Name, n)
			info.Ports = append(info.Ports, PortInfo{
				Device: info.Name, Number: n, State: sysfs.Number[PortState](p, "state"), PhysicalState: sysfs.Number[PhysicalState](p, "phys_state"),
				LID: sysfs.Number[LID](p, "lid"), SMLID: sysfs.Number[LID](p, "sm_lid"),
			})
		}
	}
	for i := range info.Ports {
		info.Ports[i].describe(class, info.Type)
	}
}

func (p *PortInfo) describe(class sysfs.Dir, node NodeType) {
	dir := class.Port(p.Device, p.Number)
	p.LinkLayer = cmp.Or(map[string]LinkLayer{"InfiniBand": InfiniBand, "Ethernet": Ethernet}[dir.Text("link_layer")], p.LinkLayer)
	gigabits, _, _ := strings.Cut(dir.Text("rate"), " ")
	if n, err := strconv.ParseFloat(gigabits, 64); err == nil && n >= 0 && n*1e9 < math.MaxInt64 {
		p.Rate = Rate(math.Round(n * 1e9))
	}
	for _, index := range dir.Indices("gids", "") { // Any entry may be in use, so all must be read.
		addr := dir.GID(index)
		if !addr.IsValid() || emptyGID(addr, p.LinkLayer) {
			continue
		}
		gid := GID{Port: p.Number, Index: index, Addr: addr.Unmap(), Interface: dir.Text("gid_attrs/ndevs/" + strconv.Itoa(index))}
		if dir.IsRoCEv2(index) {
			gid.Type = GIDRoCEv2
		} else if p.LinkLayer == Ethernet && node != NodeIWARP {
			gid.Type = GIDRoCEv1
		}
		p.Interface, p.GIDs = cmp.Or(p.Interface, gid.Interface), append(p.GIDs, gid)
	}
	if p.LinkLayer == InfiniBand && p.Interface == "" {
		p.Interface = ipoibParent(class.Device(p.Device).Sub("device/net"), p.GIDs)
	}
}

// ipoibParent returns the oldest of an adapter's interfaces whose hardware address ends in one of
// the GIDs. The others are its P_Key children.
func ipoibParent(links sysfs.Dir, gids []GID) (parent string) {
	oldest := uint64(math.MaxUint64)
	for _, name := range links.Names("") {
		hw, _ := hex.DecodeString(strings.ReplaceAll(links.Text(name+"/address"), ":", "")) // A malformed one is too short to match.
		link := []ifaddr.Link{{Name: name, Hardware: hw}}
		if index := sysfs.Number[uint64](links, name+"/ifindex"); index < oldest && ipAliases(gids, link, false) != nil {
			parent, oldest = name, index
		}
	}
	return parent
}

func readPKeys(port sysfs.Dir) (keys []PKey) {
	for _, index := range port.Indices("pkeys", "") {
		keys = append(keys, sysfs.Number[PKey](port, "pkeys/"+strconv.Itoa(index)))
	}
	const partitionBits = 0x7fff
	for len(keys) > 0 && keys[len(keys)-1]&partitionBits == 0 {
		keys = keys[:len(keys)-1]
	}
	return keys
}

func readCounters(port sysfs.Dir) map[string]uint64 {
	counters := map[string]uint64{}
	for _, group := range []string{"counters/", "hw_counters/"} {
		for _, name := range port.Names(group) {
			// The lifespan file is a setting: how long the kernel caches the others.
			if n, err := strconv.ParseUint(port.Text(group+name), 10, 64); err == nil && name != "lifespan" {
				counters[name] = n
			}
		}
	}
	return counters
}
