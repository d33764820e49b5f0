package rdmacm

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// listingLife is how long one listing of the devices serves, and so how late a new name may be
// noticed. Nothing else in it can go stale, because the kernel does not reuse an index.
const listingLife = 100 * time.Millisecond

// listing is shared by a burst of connections, each of which would spend more on it than on all
// its commands.
var listing struct {
	sync.Mutex
	devices []nldev.Device
	taken   time.Time
}

func deviceAt(index uint32) (nldev.Device, error) {
	listing.Lock()
	defer listing.Unlock()
	wanted := func(d nldev.Device) bool { return d.Index == index }
	if time.Since(listing.taken) >= listingLife || !slices.ContainsFunc(listing.devices, wanted) {
		began := time.Now()
		devices, err := listDevices()
		if err != nil {
			return nldev.Device{}, err
		}
		listing.devices, listing.taken = devices, began
	}
	if i := slices.IndexFunc(listing.devices, wanted); i >= 0 {
		return listing.devices[i], nil
	}
	return nldev.Device{}, uverbs.ErrRemoved
}

func listDevices() ([]nldev.Device, error) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Devices()
}

func askPort(index uint32, number int) (port nldev.Port, err error) {
	err = kernel.Do(func() error {
		conn, err := nldev.Dial()
		if err != nil {
			return err
		}
		defer conn.Close()
		port, err = conn.Port(index, number)
		return err
	})
	return port, err
}

// checkSomeManaged fails if the connection manager has no device to serve, so that it would find no
// route, or would listen in vain. It passes over some kinds (cma_supported).
func checkSomeManaged() error {
	devices, err := listDevices()
	if err != nil {
		return nil // Whatever stops this is the connection manager's to report.
	}
	var names []string
	for _, d := range devices {
		if d.NodeType <= abi.RDMA_NODE_RNIC {
			return nil
		}
		names = append(names, d.Name)
	}
	if len(names) == 0 {
		return sys.ErrNoDevices
	}
	slices.Sort(names)
	return sys.NoRDMA(errs.Unsupported("rdma_cm and rsockets need an InfiniBand, RoCE or iWARP device, and this machine has only %s; "+
		"on EFA, use UD or SRD and exchange uverbs.Endpoint values", strings.Join(names, ", ")))
}
