package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// clearCauses are the errors that cannot be the effect of a local loss, or that already name one.
var clearCauses = []error{
	context.Canceled, context.DeadlineExceeded, errors.ErrUnsupported, ErrDisconnected, syscall.ECONNREFUSED,
	uverbs.ErrInvalid, uverbs.ErrClosed, uverbs.ErrRemoved,
}

// diagnose replaces the text of err if this side has lost its device, its port or its address.
// The result still matches err.
func diagnose(id *ucma.ID, err error) error {
	if !slices.ContainsFunc(clearCauses, func(cause error) bool { return errors.Is(err, cause) }) {
		if loss := localLoss(id); loss != nil {
			return errs.Explain(err, "%w", loss)
		}
	}
	return err
}

// localLoss returns nil if the ID's device, port and address are all there, or if it cannot tell.
func localLoss(id *ucma.ID) error {
	known := id.Err()
	if !linkloss.Is(known) {
		known = nil
	}
	found, err := id.Addresses()
	switch {
	case errors.Is(known, uverbs.ErrRemoved):
		return known
	case errors.Is(err, uverbs.ErrRemoved):
		return uverbs.ErrRemoved
	case err != nil || found.PortNum == 0: // The ID has no device yet.
		return known
	}
	var local netip.Addr
	if device, _ := deviceAt(found.IBDevIndex); device.Protocol != "ib" { // An InfiniBand path does not need the address.
		local = addrOf(&found.SrcAddr).interfaceAddr()
	}
	loss := kernel.Do(func() error { return linkloss.Cause(portKey{found.IBDevIndex, int(found.PortNum)}.query, local) })
	if errors.Is(loss, uverbs.ErrRemoved) { // An IPoIB interface loses its address before its device goes.
		return loss
	}
	return cmp.Or(known, loss)
}

// portCheckInterval is how often a wait for the peer queries the port. In Linux 6.12, rxe_notify flushes
// the handshake's MAD when the link goes down. cm_process_send_error then sends no event, not even a timeout.
const portCheckInterval = 3 * time.Second

// portDown returns an error only if the ID's port is down or its device has gone.
func portDown(id *ucma.ID) error {
	if found, err := id.Addresses(); err == nil && found.PortNum != 0 {
		port := portKey{found.IBDevIndex, int(found.PortNum)}
		if recentlyActive(port, func() error { return kernel.Do(port.query) }) {
			return nil
		}
	}
	if loss := localLoss(id); linkloss.IsPort(loss) {
		return loss
	}
	return nil
}

type portKey struct {
	index  uint32
	number int
}

func (p portKey) query() error { return linkloss.QueryPort(p.index, p.number) }

// activePorts has the time at which each port was last found active. A query takes several firmware
// commands, so a burst of waiters that each made their own would starve the handshakes that they wait for.
var activePorts = struct {
	sync.Mutex
	at map[portKey]time.Time
}{at: map[portKey]time.Time{}}

// recentlyActive reports whether query gives nil for the port. It reuses a nil result for a second.
func recentlyActive(port portKey, query func() error) bool {
	activePorts.Lock()
	defer activePorts.Unlock()
	maps.DeleteFunc(activePorts.at, func(_ portKey, at time.Time) bool { return time.Since(at) >= time.Second })
	if _, active := activePorts.at[port]; active {
		return true
	}
	if query() != nil {
		return false
	}
	activePorts.at[port] = time.Now()
	return true
}
