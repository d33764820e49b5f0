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
type attributes struct {
	class fs.FS
	dir   string
	err   error
}

func (a *attributes) text(name string) string {
	b, err := fs.ReadFile(a.class, path.Join(a.dir, name))
	a.err = cmp.Or(a.err, err)
	return strings.TrimSpace(string(b))
}

// number reads a file such as "0x1f" or "4: ACTIVE".
func (a *attributes) number(name string, bits int) uint64 {
	text, _, _ := strings.Cut(a.text(name), ":")
	n, err := strconv.ParseUint(text, 0, bits)
	if err != nil {
		a.err = cmp.Or(a.err, fmt.Errorf("%s/%s: %w", a.dir, name, err))
	}
	return n
}

func (a *attributes) gid(index string) netip.Addr {
	gid, err := netip.ParseAddr(a.text("gids/" + index))
	if err != nil {
		a.err = cmp.Or(a.err, fmt.Errorf("%s/gids/%s: %w", a.dir, index, err))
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
		if a.gid(index) != want {
			continue
		}
		if a.text("gid_attrs/types/"+index) == "RoCE v2" {
			return i, nil
		}
		if found < 0 {
			found = i
		}
	}
	if found < 0 {
		return 0, fmt.Errorf("%v has no GID %v", f, gid)
	}
	return found, nil
}

// rank orders ports for management, the best first. An InfiniBand link that is
// up but not active can still carry directed routes.
func (f portFile) rank() int {
	a := f.attributes()
	ethernet, state := a.text("link_layer") == "Ethernet", uverbs.PortState(a.number("state", 8))
	return slices.Index([]bool{
		!ethernet && state >= uverbs.PortActive,
		!ethernet && state > uverbs.PortDown,
		!ethernet && a.err == nil,
		state >= uverbs.PortActive,
		true,
	}, true)
}

// findPorts returns the ports that match device and port, where "" and 0
// match any, and that share the best rank.
func findPorts(class fs.FS, device string, port int) ([]portFile, error) {
	dirs, _ := fs.Glob(class, "infiniband_mad/umad*") // The pattern is well formed.
	slices.SortFunc(dirs, func(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) })
	var best []portFile
	var bestRank int
	var all []string
	for _, dir := range dirs {
		a := attributes{class: class, dir: dir}
		f := portFile{class, path.Base(dir), a.text("ibdev"), int(a.number("port", 16))}
		if a.err != nil {
			continue // It is being removed.
		}
		all = append(all, f.String())
		if device != "" && device != f.device || port != 0 && port != f.port {
			continue
		}
		switch rank := f.rank(); {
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
		return nil, notFoundError(fmt.Sprintf("no management port on %s: that needs an InfiniBand or RoCE device and the ib_umad module (modprobe ib_umad)", wanted))
	}
	return nil, notFoundError(fmt.Sprintf("no management port on %s: this host has %s", wanted, strings.Join(all, ", ")))
}

type notFoundError string

func (e notFoundError) Error() string { return string(e) }
func (notFoundError) Unwrap() error   { return uverbs.ErrNoDevice }
