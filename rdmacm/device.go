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

// deviceCacheTTL is how long a list of the devices is reused, and so how late a new name may be
// noticed. Nothing else in it can go stale, because the kernel does not reuse an index.
const deviceCacheTTL = 100 * time.Millisecond

// deviceCache spares a burst of connections from each listing the devices, which would cost more than
// all their other commands.
var deviceCache struct {
	sync.Mutex
	devices []nldev.Device
	taken   time.Time
}

func deviceAt(index uint32) (nldev.Device, error) {
	deviceCache.Lock()
	defer deviceCache.Unlock()
	wanted := func(d nldev.Device) bool { return d.Index == index }
	if time.Since(deviceCache.taken) >= deviceCacheTTL || !slices.ContainsFunc(deviceCache.devices, wanted) {
		began := time.Now()
		devices, err := nldev.List()
		if err != nil {
			return nldev.Device{}, err
		}
		deviceCache.devices, deviceCache.taken = devices, began
	}
	if i := slices.IndexFunc(deviceCache.devices, wanted); i >= 0 {
		return deviceCache.devices[i], nil
	}
	return nldev.Device{}, uverbs.ErrRemoved
}

// checkCMDevices fails if the connection manager supports none of the devices (cma_supported). It would
// then find no route, and a listener would get no request.
func checkCMDevices() error {
	devices, err := nldev.List()
	if err != nil {
		return nil // The connection manager will report the cause.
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
