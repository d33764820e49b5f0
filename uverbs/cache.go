package uverbs

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/ifaddr"
)

// cacheTTL is how long a port's attributes and GIDs are reused, unless a port event comes first. It
// spares a burst of connections the same system calls. GIDs are never kept longer: reading them costs
// the firmware nothing, and on InfiniBand a new one raises no event (ib_cache_event_task).
const cacheTTL = 10 * time.Millisecond

// A stamp says when the kernel was queried.
type stamp struct {
	time       time.Duration // since epoch, which takes one reading of the clock where time.Now takes two
	portEvents uint64
}

var epoch = time.Now()

func (d *Device) now() stamp { return stamp{time.Since(epoch), d.portEvents.Load()} }

func (s stamp) freshAt(now stamp) bool {
	return s.portEvents == now.portEvents && now.time-s.time <= cacheTTL
}

// ttlCache keeps the results of successful queries while they are fresh. It holds too few to need a map.
type ttlCache[K comparable, V any] struct {
	mu     sync.Mutex
	since  stamp
	keys   []K
	values []V
}

func (c *ttlCache[K, V]) get(now stamp, key K, query func() (V, error)) (v V, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.since.freshAt(now) {
		c.since, c.keys, c.values = now, c.keys[:0], c.values[:0]
	}
	if i := slices.Index(c.keys, key); i >= 0 {
		return c.values[i], nil
	}
	if v, err = query(); err == nil {
		c.keys, c.values = append(c.keys, key), append(c.values, v)
	}
	return v, err
}

// portCache is what a device remembers of a port. What it points to is replaced, never changed.
type portCache struct {
	last       atomic.Pointer[portSnapshot]
	defaultGID atomic.Pointer[GID]
}

// portSnapshot is the result of a port query.
type portSnapshot struct {
	PortAttr
	stamp
}

// lastPort returns a port's attributes, however old. It suits those that never change: the link
// layer, the longest message, the sizes of the tables and NeedsGRH. The caller must not change them.
func (d *Device) lastPort(number int) (*PortAttr, error) {
	if err := d.checkPort(number); err != nil {
		return nil, err
	}
	if last := d.ports[number-1].last.Load(); last != nil {
		return &last.PortAttr, nil
	}
	p, err := d.port(number)
	return &p, err
}

// cachedLivePort is livePort for a caller that needs only the port's LID and MTU, and does not change them.
// It queries the port only if they may have changed, because that takes up to five commands to mlx5's firmware.
func (d *Device) cachedLivePort(number int) (*PortAttr, error) {
	if err := d.checkPort(number); err != nil {
		return nil, err
	}
	cache := &d.ports[number-1].last
	switch last, now := cache.Load(), d.now(); {
	case last == nil || !last.State.live() || last.portEvents != now.portEvents:
	case last.LinkLayer == InfiniBand, last.freshAt(now): // An InfiniBand port's MTU is fixed while it is active.
		return &last.PortAttr, nil
	case d.caps.InterfaceMTU && d.interfaceMTU(number) == last.ActiveMTU: // A new MTU raises no event.
		cache.CompareAndSwap(last, &portSnapshot{last.PortAttr, now})
		return &last.PortAttr, nil
	}
	p, err := d.livePort(number)
	return &p, err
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
	if room < 256 {
		return None
	}
	return MTU(min(1<<(bits.Len(uint(room))-1), 4096))
}
