package uverbs

import (
	"encoding/hex"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/sys"
)

// sysfs reads the classes of device. A file that is missing, unreadable or above sys.MaxAttribute
// reads as empty, because which files exist depends on the driver. But if the process lacked the
// means to read one, what has been read is not to be trusted, and shortage says why.
type sysfs struct {
	root     string
	shortage error
}

func newSysfs() *sysfs { return &sysfs{root: "/sys/class"} }

func (r *sysfs) note(err error) {
	if r.shortage == nil && sys.IsShortage(err) {
		r.shortage = err
	}
}

// folder is a folder in sysfs.
type folder struct {
	sysfs *sysfs
	path  string
}

func (f folder) in(names ...string) folder {
	return folder{f.sysfs, filepath.Join(f.path, filepath.Join(names...))}
}

func (f folder) text(names ...string) string {
	text, err := sys.ReadAttribute(os.Open(f.in(names...).path))
	f.sysfs.note(err)
	return text
}

// numberIn reads the number that a file such as "4: ACTIVE" or "0x12" begins with, or zero if T cannot hold it.
func numberIn[T ~uint8 | ~uint16 | ~uint64](f folder, names ...string) T {
	digits, _, _ := strings.Cut(f.text(names...), ":")
	n, err := strconv.ParseUint(digits, 0, 64)
	if err != nil || uint64(T(n)) != n {
		return 0
	}
	return T(n)
}

func (f folder) guid(file string) GUID {
	n, err := strconv.ParseUint(strings.ReplaceAll(f.text(file), ":", ""), 16, 64)
	if err != nil {
		return 0
	}
	return GUID(n)
}

// link returns the last element of a symbolic link's target.
func (f folder) link(names ...string) string {
	target, err := os.Readlink(f.in(names...).path)
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

func (f folder) names() ([]string, error) {
	entries, err := os.ReadDir(f.path)
	f.sysfs.note(err)
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names, err
}

// indices returns the entries whose names are numbers, in order.
func (f folder) indices() (indices []int) {
	names, _ := f.names()
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			indices = append(indices, n)
		}
	}
	slices.Sort(indices)
	return indices
}

func (r *sysfs) device(name string) folder { return folder{r, r.root}.in("infiniband", name) }
func (r *sysfs) node(name string) folder   { return folder{r, r.root}.in("infiniband_verbs", name) }
func (r *sysfs) port(device string, port int) folder {
	return r.device(device).in("ports", strconv.Itoa(port))
}

// uverbsLoaded is false only if sysfs shows RDMA devices but not the class of their nodes.
func uverbsLoaded() bool {
	_, devicesErr := os.Stat(newSysfs().device("").path)
	_, nodesErr := os.Stat(newSysfs().node("").path)
	return devicesErr != nil || nodesErr == nil
}

// list is listByNetlink for a process that may not use netlink. It leaves the ports to describe.
func (r *sysfs) list() ([]DeviceInfo, error) {
	names, err := r.device("").names()
	if err != nil {
		return nil, err
	}
	nodeNames, _ := r.node("").names()
	nodes := map[string]string{}
	for _, node := range nodeNames {
		nodes[r.node(node).text("ibdev")] = node
	}
	infos := make([]DeviceInfo, len(names))
	for i, name := range names {
		f := r.device(name)
		info := DeviceInfo{
			Name: name, Type: numberIn[NodeType](f, "node_type"), Firmware: f.text("fw_ver"), NUMANode: None,
			NodeGUID: f.guid("node_guid"), SystemImageGUID: f.guid("sys_image_guid"), driver: r.guessDriver(name),
		}
		info.Driver = r.driverName(&info)
		var major, minor uint32
		if node, ok := nodes[name]; ok {
			if _, err := fmt.Sscanf(r.node(node).text("dev"), "%d:%d", &major, &minor); err == nil {
				info.DevicePath, info.number, info.abi = filepath.Join(nodeFolder, node), sys.DeviceNumber(major, minor), numberIn[uint64](r.node(node), "abi_version")
			}
		}
		infos[i] = info
	}
	return infos, r.shortage
}

// guessDriver finds what only netlink tells outright. A wrong guess is safe: the kernel refuses
// every command that names the wrong driver.
func (r *sysfs) guessDriver(device string) sys.DriverID {
	f := r.device(device)
	module := strings.TrimSuffix(f.link("device", "driver"), "_core")
	switch {
	case f.text("parent") != "":
		return abi.RDMA_DRIVER_RXE
	case f.text("node_desc") == "Software iWARP stack":
		return abi.RDMA_DRIVER_SIW
	}
	for id, name := range driverNames {
		if name == module {
			return id
		}
	}
	return abi.RDMA_DRIVER_UNKNOWN
}

func (r *sysfs) driverName(info *DeviceInfo) string {
	if name, ok := driverNames[info.driver]; ok && info.driver != abi.RDMA_DRIVER_UNKNOWN {
		return name
	}
	if module := r.device(info.Name).link("device", "driver"); module != "" {
		return module
	}
	return driverNames[abi.RDMA_DRIVER_UNKNOWN]
}

// describe adds what only sysfs tells, and the ports of a device that netlink did not list.
func (r *sysfs) describe(info *DeviceInfo) {
	f := r.device(info.Name)
	if f.link("device", "subsystem") == "pci" {
		info.PCIAddress = f.link("device")
	}
	if node, err := strconv.Atoi(f.text("device", "numa_node")); err == nil && node >= 0 {
		info.NUMANode = node
	}
	if info.index == nil {
		for _, n := range f.in("ports").indices() {
			p := r.port(info.Name, n)
			info.Ports = append(info.Ports, PortInfo{
				Device: info.Name, Number: n, State: numberIn[PortState](p, "state"), PhysicalState: numberIn[PhysicalState](p, "phys_state"),
				LID: numberIn[LID](p, "lid"), SMLID: numberIn[LID](p, "sm_lid"),
			})
		}
	}
	for i := range info.Ports {
		describePort(r.port(info.Name, info.Ports[i].Number), &info.Ports[i])
	}
}

func describePort(f folder, p *PortInfo) {
	if layer, ok := map[string]LinkLayer{"InfiniBand": InfiniBand, "Ethernet": Ethernet}[f.text("link_layer")]; ok {
		p.LinkLayer = layer
	}
	gigabits, _, _ := strings.Cut(f.text("rate"), " ")
	if n, err := strconv.ParseFloat(gigabits, 64); err == nil && n >= 0 && n*1e9 < math.MaxInt64 {
		p.Rate = Rate(math.Round(n * 1e9))
	}
	table := f.in("gids")
	var files []string
	for _, index := range table.indices() {
		files = append(files, strconv.Itoa(index))
	}
	// Any entry may be in use, so all must be read, and there can be 1,024. A GID takes 40 bytes.
	sys.ReadTable(table.path, files, make([]byte, 64), func(file string, text []byte, err error) {
		f.sysfs.note(err)
		addr, err := netip.ParseAddr(strings.TrimSpace(string(text)))
		if err != nil || !addr.Is6() || addr.Zone() != "" || emptyGID(addr, p.LinkLayer) {
			return
		}
		index, _ := strconv.Atoi(file) // It was made from a number.
		gid := GID{Port: p.Number, Index: index, Addr: addr.Unmap(), Interface: f.text("gid_attrs", "ndevs", file)}
		switch kind := f.text("gid_attrs", "types", file); {
		case kind == "RoCE v2":
			gid.Type = GIDRoCEv2
		case p.LinkLayer == Ethernet && numberIn[NodeType](f, "..", "..", "node_type") != NodeIWARP:
			gid.Type = GIDRoCEv1
		}
		if p.Interface == "" {
			p.Interface = gid.Interface
		}
		p.GIDs = append(p.GIDs, gid)
	})
	if p.LinkLayer == InfiniBand && p.Interface == "" {
		p.Interface = ipoibParent(f.in("..", "..", "device", "net"), p.GIDs)
	}
}

// ipoibParent returns the oldest of an adapter's interfaces whose hardware address ends in one of
// the GIDs. The others are its P_Key children.
func ipoibParent(links folder, gids []GID) (parent string) {
	names, _ := links.names()
	oldest := uint64(math.MaxUint64)
	for _, name := range names {
		hw, _ := hex.DecodeString(strings.ReplaceAll(links.text(name, "address"), ":", "")) // What is malformed is too short.
		link := []ifaddr.Link{{Name: name, Hardware: hw}}
		if index := numberIn[uint64](links, name, "ifindex"); index < oldest && ipAliases(gids, link, false) != nil {
			parent, oldest = name, index
		}
	}
	return parent
}

func (f folder) pkeys() (keys []PKey) {
	for _, index := range f.in("pkeys").indices() {
		keys = append(keys, numberIn[PKey](f, "pkeys", strconv.Itoa(index)))
	}
	const partitionBits = 0x7fff
	for len(keys) > 0 && keys[len(keys)-1]&partitionBits == 0 {
		keys = keys[:len(keys)-1]
	}
	return keys
}

func (f folder) counters() map[string]uint64 {
	counters := map[string]uint64{}
	for _, group := range []folder{f.in("counters"), f.in("hw_counters")} {
		names, _ := group.names()
		for _, name := range names {
			// The lifespan file is a setting: how long the kernel caches the others.
			if n, err := strconv.ParseUint(group.text(name), 10, 64); err == nil && name != "lifespan" {
				counters[name] = n
			}
		}
	}
	return counters
}
