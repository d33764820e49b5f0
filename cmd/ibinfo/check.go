package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// A topic is a kind of finding.
type topic string

const (
	topicModules    topic = "modules"
	topicDevice     topic = "device"
	topicProvider   topic = "provider"
	topicNode       topic = "node"
	topicPermission topic = "permission"
	topicMemlock    topic = "memlock"
	topicPort       topic = "port"
	topicGID        topic = "gid"
)

// A finding is something that would keep RDMA from working.
type finding struct {
	Topic   topic  `json:"check"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
}

func (f finding) String() string { return f.Problem + "; " + f.Fix }

var (
	noRDMA = finding{topicModules, "the kernel has no RDMA support loaded",
		"run modprobe -a ib_uverbs rdma_ucm, or use a kernel built with CONFIG_INFINIBAND"}
	noUverbs = finding{topicModules, "ib_uverbs is not loaded, so no program can open a device", "run modprobe ib_uverbs"}
	noCM     = finding{topicModules, "rdma_ucm is not loaded, so no program can connect by IP address", "run modprobe rdma_ucm"}
	noDevice = finding{topicDevice, "there is no RDMA device",
		"load the adapter's driver, or add a software one: rdma link add rxe0 type rxe netdev eth0"}
)

func diagnose(devices []device) []finding {
	var found []finding
	uverbsMissing := exists("/sys/class/infiniband") && !exists("/sys/class/infiniband_verbs")
	if uverbsMissing {
		found = append(found, noUverbs)
	}
	// EFA has no use for the connection manager.
	if len(devices) == 0 || slices.ContainsFunc(devices, func(d device) bool { return d.Driver != "efa" }) {
		found = append(found, checkCM()...)
	}
	if len(devices) == 0 {
		found = append(found, noDevice)
	}
	memlock := checkMemlock(devices)
	for i := range devices {
		d := &devices[i]
		// An adapter's queues count against that limit too.
		explained := uverbsMissing || memlock != nil && errors.Is(d.err, syscall.ENOMEM)
		if d.err != nil && !explained {
			found = append(found, explainFailure(d))
		}
		for _, p := range d.Ports {
			found = append(found, checkPort(&p.info)...)
		}
	}
	return append(found, memlock...)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func checkCM() []finding {
	const node = "/dev/infiniband/rdma_cm"
	file, err := os.OpenFile(node, os.O_RDWR, 0)
	switch {
	case err == nil:
		_ = file.Close() // It was not used.
		return nil
	case exists("/sys/class/misc") && !exists("/sys/class/misc/rdma_cm"):
		return []finding{noCM}
	}
	return []finding{explainNode(node, err)}
}

func explainFailure(d *device) finding {
	switch {
	case !d.HasProvider:
		return finding{topicProvider, fmt.Sprintf("%s: goverbs has no provider for its driver (%s)", d.Name, d.Driver),
			"use another device, or add a software one: rdma link add rxe0 type rxe netdev eth0"}
	case d.limits == nil:
		return explainNode(d.Node, d.err)
	}
	return finding{topicDevice, d.Error, "see the kernel's log"}
}

func explainNode(node string, err error) finding {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return finding{topicNode, node + " is missing", "in a container, pass it in (--device " + node + "); otherwise run udevadm trigger"}
	case errors.Is(err, fs.ErrPermission):
		return finding{topicPermission, "this process may not open " + node,
			"run chmod a+rw " + node + ", as rdma-core's udev rules do, and in a container allow the device"}
	}
	return finding{topicNode, err.Error(), "check that " + node + " is the kernel's own node, and see the kernel's log"}
}

func checkPort(p *uverbs.PortInfo) []finding {
	subject, link := fmt.Sprintf("%s port %d", p.Device, p.Number), cmp.Or(p.Interface, "INTERFACE")
	if p.State != uverbs.PortActive && p.State != uverbs.PortActiveDefer {
		fix := "check the cable and the switch"
		if p.LinkLayer == uverbs.Ethernet {
			fix = "run ip link set " + link + " up, and check the cable"
		} else if p.State != uverbs.PortDown {
			fix = "start a subnet manager, such as opensm"
		}
		return []finding{{topicPort, fmt.Sprintf("%s is %s (%s)", subject, p.State, p.PhysicalState), fix}}
	}
	routable := func(g uverbs.GID) bool {
		return g.Type == uverbs.GIDInfiniBand || !g.Addr.Is6() || !g.Addr.IsLinkLocalUnicast()
	}
	if p.LinkLayer == uverbs.Ethernet && !slices.ContainsFunc(p.GIDs, routable) {
		return []finding{{topicGID, subject + " has no routable GID", "give its interface an address: ip addr add ADDRESS/PREFIX dev " + link}}
	}
	if p.LinkLayer == uverbs.Ethernet && !slices.ContainsFunc(p.GIDs, func(g uverbs.GID) bool { return routable(g) && !foreign(g) }) {
		return []finding{{topicGID, subject + " has no address in this network namespace",
			"use the host's network (--network host, hostNetwork: true), or bring in an interface of the device"}}
	}
	return nil
}

// foreign reports whether a RoCE GID belongs to another network namespace, as the host's GIDs do in most containers.
func foreign(g uverbs.GID) bool {
	addrs, err := net.InterfaceAddrs()
	return err == nil && g.Type != uverbs.GIDInfiniBand && !slices.ContainsFunc(addrs, func(addr net.Addr) bool {
		prefix, ok := addr.(*net.IPNet)
		return ok && prefix.IP.Equal(g.Addr.AsSlice())
	})
}

// writeFindings returns an error if there are any, for the exit status.
func writeFindings(w io.Writer, found []finding, asJSON bool) (err error) {
	var text strings.Builder
	for _, f := range found {
		fmt.Fprintf(&text, "%s: %s\n  fix: %s\n", f.Topic, f.Problem, f.Fix)
	}
	if asJSON {
		err = writeJSON(w, found)
	} else {
		_, err = io.WriteString(w, cmp.Or(text.String(), "Nothing here keeps RDMA from working.\n"))
	}
	switch {
	case err != nil || len(found) == 0:
		return err
	case len(found) == 1:
		return errors.New("found 1 problem")
	}
	return fmt.Errorf("found %d problems", len(found))
}
