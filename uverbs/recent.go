package uverbs

import (
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/ifaddr"
)

// recentAge is how long an answer from the kernel is reused unchecked, unless a port's event comes
// first. It spares a burst of connections the same system calls. GIDs are never kept longer: they cost
// the firmware nothing, and on InfiniBand a new one raises no event (ib_cache_event_task).
const recentAge = 10 * time.Millisecond

// A stamp says when a question was put to the kernel.
type stamp struct {
	time       time.Time
	portEvents uint64
}

func (d *Device) now() stamp { return stamp{time.Now(), d.portEvents.Load()} }

func (s stamp) recentAt(now stamp) bool {
	return s.portEvents == now.portEvents && now.time.Sub(s.time) <= recentAge
}

// recent remembers successful answers for as long as they are recent.
type recent[K comparable, V any] struct {
	mu      sync.Mutex
	since   stamp
	answers map[K]V
}

func (r *recent[K, V]) get(now stamp, key K, ask func() (V, error)) (v V, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.since.recentAt(now) {
		r.since, r.answers = now, map[K]V{}
	}
	v, ok := r.answers[key]
	if !ok {
		if v, err = ask(); err == nil {
			r.answers[key] = v
		}
	}
	return v, err
}

// portAnswer is the last that the kernel said of a port.
type portAnswer struct {
	PortAttr
	stamp
}

func (d *Device) lastPort(number int) (portAnswer, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	last, ok := d.ports[number]
	return last, ok
}

func (d *Device) notePort(number int, answer portAnswer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports[number] = answer
}

// knownPort is livePort for a caller that needs only the port's LID and MTU. It asks the kernel only
// if they may have changed, because mlx5_ib_query_port takes up to five commands to the firmware.
func (d *Device) knownPort(number int) (PortAttr, error) {
	last, _ := d.lastPort(number)
	switch now := d.now(); {
	case !last.State.live() || last.portEvents != now.portEvents:
	case last.LinkLayer == InfiniBand, last.recentAt(now): // An InfiniBand port's MTU is settled before it is active.
		return last.PortAttr, nil
	case d.driver == abi.RDMA_DRIVER_MLX5 && d.interfaceMTU(number) == last.ActiveMTU: // A new MTU raises no event.
		d.notePort(number, portAnswer{last.PortAttr, now})
		return last.PortAttr, nil
	}
	return d.livePort(number)
}

// interfaceMTU works out a RoCE port's MTU from its interface's, as iboe_get_mtu does. It is None
// if that interface has no carrier, or is in another network namespace.
func (d *Device) interfaceMTU(port int) MTU {
	const headers = 96
	first, err := command.QueryGID(d.node, uint8(port), 0)
	if err != nil {
		return None
	}
	// The first GID is made from the interface's address (make_default_gid), which tells that
	// interface from another namespace's with the same index.
	id := first.GID[8:]
	room := ifaddr.RunningMTU(first.NetdevIfindex, [6]byte{id[0] ^ 2, id[1], id[2], id[5], id[6], id[7]}) - headers
	for mtu := 4096; mtu >= 256; mtu /= 2 {
		if mtu <= room {
			return MTU(mtu)
		}
	}
	return None
}
