package mad

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// A portFile is a port that has a umad device.
type portFile struct {
	class  fs.FS // /sys/class
	name   string
	device string
	port   int
}

// attributes reads the files of one sysfs directory, and keeps the first error.
// It refuses a file above sys.MaxAttribute.
type attributes struct {
	class fs.FS
	dir   string
	err   error
}

func (a *attributes) text(name string) string {
	text, err := sys.ReadAttribute(a.class.Open(path.Join(a.dir, name)))
	a.err = cmp.Or(a.err, err)
	return text
}

// number reads a file such as "0x1f" or "4: ACTIVE".
func (a *attributes) number(name string, bits int) uint64 {
	text, _, _ := strings.Cut(a.text(name), ":")
	n, err := strconv.ParseUint(text, 0, bits)
	if err != nil {
		a.err = cmp.Or(a.err, fmt.Errorf("%s/%s holds %.40q, not a number of %d bits", a.dir, name, text, bits))
		return 0
	}
	return n
}

func (a *attributes) gid(index string) netip.Addr {
	text := a.text("gids/" + index)
	gid, err := netip.ParseAddr(text)
	if err != nil || !gid.Is6() || gid.Zone() != "" {
		a.err = cmp.Or(a.err, fmt.Errorf("%s/gids/%s holds %.60q, not a GID", a.dir, index, text))
		return netip.Addr{}
	}
	if gid.IsUnspecified() {
		return netip.Addr{}
	}
	return gid
}

func (f portFile) String() string { return Local{Device: f.device, Port: f.port}.String() }

func (f portFile) attributes() *attributes {
	return &attributes{class: f.class, dir: fmt.Sprintf("infiniband/%s/ports/%d", f.device, f.port)}
}

func (f portFile) local() (Local, error) {
	a := f.attributes()
	l := Local{
		Device:         f.device,
		Port:           f.port,
		Ethernet:       a.text("link_layer") == "Ethernet",
		Active:         uverbs.PortState(a.number("state", 8)) >= uverbs.PortActive,
		LID:            uverbs.LID(a.number("lid", 16)),
		LMC:            int(a.number("lid_mask_count", 8)),
		SMLID:          uverbs.LID(a.number("sm_lid", 16)),
		SMServiceLevel: uint8(a.number("sm_sl", 8)),
		GID:            a.gid("0"),
	}
	if a.err != nil {
		return Local{}, fmt.Errorf("read the state of %v: %w", f, a.err)
	}
	return l, nil
}

func (f portFile) gidIndex(gid netip.Addr) (int, error) {
	want, found := netip.AddrFrom16(gid.As16()), -1
	for i := range 256 {
		a, index := f.attributes(), strconv.Itoa(i)
		matches := a.gid(index) == want
		if matches && a.text("gid_attrs/types/"+index) == "RoCE v2" {
			return i, nil
		}
		if sys.IsShortage(a.err) {
			return 0, fmt.Errorf("read the GIDs of %v: %w", f, a.err)
		}
		if matches && found < 0 {
			found = i
		}
	}
	if found < 0 {
		return 0, fmt.Errorf("%w: %v has no GID %v", uverbs.ErrNoGID, f, gid)
	}
	return found, nil
}

// rank orders ports for management, the best first. An InfiniBand link that is
// up but not active can still carry directed routes.
func (f portFile) rank() (int, error) {
	a := f.attributes()
	ethernet, state := a.text("link_layer") == "Ethernet", uverbs.PortState(a.number("state", 8))
	if sys.IsShortage(a.err) {
		return 0, a.err
	}
	return slices.Index([]bool{
		!ethernet && state >= uverbs.PortActive,
		!ethernet && state > uverbs.PortDown,
		!ethernet && a.err == nil,
		state >= uverbs.PortActive,
		true,
	}, true), nil
}

// findPorts returns the ports that match device and port, where "" and 0
// match any, and that share the best rank.
func findPorts(class fs.FS, device string, port int) ([]portFile, error) {
	failed := func(err error) error { return fmt.Errorf("list the management ports: %w", err) }
	entries, err := fs.ReadDir(class, "infiniband_mad")
	if sys.IsShortage(err) {
		return nil, failed(err)
	}
	var dirs []string
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "umad") {
			dirs = append(dirs, "infiniband_mad/"+entry.Name())
		}
	}
	slices.SortFunc(dirs, func(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) })
	var best []portFile
	var bestRank int
	var all []string
	for _, dir := range dirs {
		a := attributes{class: class, dir: dir}
		f := portFile{class, path.Base(dir), a.text("ibdev"), int(a.number("port", 16))}
		if sys.IsShortage(a.err) {
			return nil, failed(a.err)
		} else if a.err != nil {
			continue // It is being removed.
		}
		all = append(all, f.String())
		if device != "" && device != f.device || port != 0 && port != f.port {
			continue
		}
		switch rank, err := f.rank(); {
		case err != nil:
			return nil, failed(err)
		case best == nil || rank < bestRank:
			best, bestRank = []portFile{f}, rank
		case rank == bestRank:
			best = append(best, f)
		}
	}
	if best != nil {
		return best, nil
	}
	wanted := cmp.Or(device, "any device")
	if port != 0 {
		wanted += fmt.Sprintf(" port %d", port)
	}
	if all == nil {
		return nil, sys.NoRDMA(notFoundError(fmt.Sprintf(
			"no management port on %s: that needs an InfiniBand or RoCE device, the ib_umad module (modprobe ib_umad) and /sys", wanted)))
	}
	return nil, notFoundError(fmt.Sprintf("no management port on %s: this host has %s", wanted, strings.Join(all, ", ")))
}

type notFoundError string

func (e notFoundError) Error() string { return string(e) }
func (notFoundError) Unwrap() error   { return uverbs.ErrNoDevice }
