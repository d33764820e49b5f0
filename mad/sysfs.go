package mad

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/sysfs"
	"github.com/goverbs/goverbs/uverbs"
)

// A portFile is a port that has a umad device.
type portFile struct {
	class  string // sysfs.Class, except in tests
	name   string
	device string
	port   int
}

func (f portFile) String() string { return Local{Device: f.device, Port: f.port}.String() }

func (f portFile) dir() sysfs.Dir { return sysfs.At(f.class).Port(f.device, f.port) }

func (f portFile) local() (Local, error) {
	dir := f.dir()
	l := Local{
		Device:         f.device,
		Port:           f.port,
		Ethernet:       dir.Text("link_layer") == "Ethernet",
		Active:         sysfs.Number[uverbs.PortState](dir, "state") >= uverbs.PortActive,
		LID:            sysfs.Number[uverbs.LID](dir, "lid"),
		LMC:            int(sysfs.Number[uint8](dir, "lid_mask_count")),
		SMLID:          sysfs.Number[uverbs.LID](dir, "sm_lid"),
		SMServiceLevel: sysfs.Number[uint8](dir, "sm_sl"),
		GID:            dir.GID(0),
	}
	if dir.First != nil {
		return Local{}, fmt.Errorf("read the state of %v: %w", f, dir.First)
	}
	return l, nil
}

func (f portFile) gidIndex(gid netip.Addr) (int, error) {
	dir, want, found := f.dir(), netip.AddrFrom16(gid.As16()), -1
	for i := range 256 {
		switch matches := dir.GID(i) == want; {
		case matches && dir.IsRoCEv2(i):
			return i, nil
		case dir.Shortage != nil:
			return 0, fmt.Errorf("read the GIDs of %v: %w", f, dir.Shortage)
		case matches && found < 0:
			found = i
		}
	}
	if found < 0 {
		return 0, fmt.Errorf("%w: %v has no GID %v", uverbs.ErrNoGID, f, gid)
	}
	return found, nil
}

// rank orders ports for management, the best lowest. An InfiniBand link that is
// up but not active can still carry directed routes.
func (f portFile) rank() (int, error) {
	dir := f.dir()
	ethernet, state := dir.Text("link_layer") == "Ethernet", sysfs.Number[uverbs.PortState](dir, "state")
	return slices.Index([]bool{
		!ethernet && state >= uverbs.PortActive,
		!ethernet && state > uverbs.PortDown,
		!ethernet && dir.First == nil,
		state >= uverbs.PortActive,
		true,
	}, true), dir.Shortage
}

// findPorts returns the ports that match device and port, where "" and 0
// match any, and that share the best rank.
func findPorts(class, device string, port int) (best []portFile, err error) {
	var bestRank int
	var all []string
	umads := sysfs.At(class).Sub("infiniband_mad")
	for _, index := range umads.Indices("", "umad") {
		name := "umad" + strconv.Itoa(index)
		umads.First = nil
		f := portFile{class, name, umads.Text(name + "/ibdev"), int(sysfs.Number[uint16](umads, name+"/port"))}
		if umads.First != nil {
			continue // It is being removed.
		}
		all = append(all, f.String())
		if device != "" && device != f.device || port != 0 && port != f.port {
			continue
		}
		rank, shortage := f.rank()
		if err = cmp.Or(err, shortage); best == nil || rank < bestRank {
			best, bestRank = []portFile{f}, rank
		} else if rank == bestRank {
			best = append(best, f)
		}
	}
	if err = cmp.Or(err, umads.Shortage); err != nil {
		return nil, fmt.Errorf("list the management ports: %w", err)
	}
	if best != nil {
		return best, nil
	}
	wanted := cmp.Or(device, "any device")
	if port != 0 {
		wanted += fmt.Sprintf(" port %d", port)
	}
	if all == nil {
		return nil, sys.NoRDMA(errs.Explain(errs.ErrNoDevice,
			"no management port on %s: that needs an InfiniBand or RoCE device, the ib_umad module (modprobe ib_umad) and /sys", wanted))
	}
	return nil, errs.Explain(errs.ErrNoDevice, "no management port on %s: this host has %s", wanted, strings.Join(all, ", "))
}
