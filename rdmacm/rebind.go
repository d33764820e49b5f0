package rdmacm

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// The kernel ties a listener to the device that has its address at the time. If the address goes and
// comes back there, the listener works again. If it moves, as a bond's does, the listener gets no more
// requests, and often no event. So after any change to the network, the listener checks where its address is.

// A location is where the kernel puts an ID that is bound to an address. The zero location is on no device.
type location struct {
	// id is set only in a listener's own location. While the listener is between devices, its ID is not bound.
	id     *ucma.ID
	device string
	index  uint32
	port   int
	iwarp  bool
	// scope is the interface of a link-local address.
	scope uint32
}

func (p *location) same(q location) bool {
	return (p.device == "") == (q.device == "") && p.index == q.index && p.scope == q.scope
}

func (p *location) fatalError() error {
	return kernel.Do(func() error { return linkloss.Fatal(p.device, &p.index, p.port) })
}

func locationOf(bound *abi.UCMQueryAddrResp) (location, error) {
	if bound.PortNum == 0 {
		return location{}, nil
	}
	device, err := deviceAt(bound.IBDevIndex)
	p := location{device: device.Name, index: device.Index, port: int(bound.PortNum), iwarp: device.NodeType == abi.RDMA_NODE_RNIC}
	if addrOf(&bound.SrcAddr).IP.Zone() != "" {
		var sa abi.SockaddrIn6
		copy(abi.Bytes(&sa), bound.SrcAddr[:])
		p.scope = sa.ScopeID
	}
	return p, err
}

// locate returns the location that an address has now.
func locate(ip netip.Addr) (location, error) {
	id, err := newID(Addr{IP: ip}, uverbs.RC)
	if err != nil {
		return location{}, err
	}
	defer id.Close()
	if err := bind(id, Addr{IP: ip}); err != nil {
		return location{}, err
	}
	bound, err := id.Addresses()
	if err != nil {
		return location{}, err
	}
	return locationOf(&bound)
}

// The GID tables follow a change some time after its notification, and send none of their own.
const (
	minRebindDelay = 10 * time.Millisecond
	maxRebindDelay = time.Second
	settlingTime   = 10 * time.Second
)

func (l *Listener) networkChanged() {
	l.changed.Store(new(time.Now()))
	l.rebindTimer.Reset(minRebindDelay)
}

// checkBinding runs ever less often after a change, and goes on for as long as the address is not served.
func (l *Listener) checkBinding() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause() != nil {
		return
	}
	served := l.rebind()
	if since := time.Since(*l.changed.Load()); !served || since < settlingTime {
		l.rebindTimer.Reset(min(max(since, minRebindDelay), maxRebindDelay))
	}
}

// rebind moves the listener to where its address is, and reports whether it is there. The caller holds l.mu.
func (l *Listener) rebind() bool {
	at, err := locate(l.addr.IP)
	if err != nil || at.same(*l.bound.Load()) {
		return err == nil
	}
	if l.unbind() != nil { // The kernel gives the port to only one ID.
		return false
	}
	b, _, err := l.open(l.addr)
	if err == nil {
		l.replace(b)
		return true
	}
	if sys.IsShortage(err) || linkloss.Is(err) || errors.Is(err, syscall.ENODEV) {
		return false
	}
	if _, gone := locate(l.addr.IP); gone == nil { // The address is there, so the port number is the problem.
		l.ended = fmt.Errorf("the address has moved to %s, and cannot be listened on there: %w", at.device, err)
		_ = l.bound.Load().id.Close() // This wakes Next.
	}
	return false
}

// unbind gives the listener an ID that is on no device. The caller holds l.mu.
func (l *Listener) unbind() error {
	id, err := newID(l.addr, l.config.Transport)
	if err == nil {
		id.WatchNetwork(l.networkChanged)
		l.replace(&location{id: id})
	}
	return err
}

func (l *Listener) replace(b *location) {
	_ = l.bound.Swap(b).id.Close() // This rejects the requests that came through the old device.
}

// cause returns why the listener has ended, if it has. A bond outlives any one device. The caller holds l.mu.
func (l *Listener) cause() error {
	if l.ended == nil {
		l.ended = l.bound.Load().id.Err()
		if errors.Is(l.ended, uverbs.ErrRemoved) && bonded(l.addr.interfaceAddr()) && l.unbind() == nil {
			l.ended = nil
			l.networkChanged()
		}
	}
	return l.ended
}

func bonded(ip netip.Addr) bool {
	links, _ := ifaddr.Links()
	return slices.ContainsFunc(links, func(link ifaddr.Link) bool { return link.Bonded && slices.Contains(link.Addrs, ip.WithZone("")) })
}
