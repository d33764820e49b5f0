package ucma

import (
	"net/netip"

	"github.com/goverbs/goverbs/internal/ifaddr"
)

// WatchAddress makes the ID end with an [*ifaddr.Error] if the machine loses an address, or has lost
// it since the ID was made. It replaces any earlier address, and the zero Addr stands for none.
func (id *ID) WatchAddress(local netip.Addr) {
	if local.IsValid() {
		id.channel.addresses.CatchUp() // An old notification must not end the ID if the address is back.
	}
	table.Lock()
	id.local = local
	missedOne := id.losses != id.channel.losses
	table.Unlock()
	if missedOne && local.IsValid() && id.channel.addresses.Missing()(local) {
		id.addressLost(local)
	}
}

// WatchNetwork keeps the ID from ending with its address. Instead, changed is called whenever any
// address or interface has changed. It must not block, nor call this package.
func (id *ID) WatchNetwork(changed func()) {
	table.Lock()
	defer table.Unlock()
	id.channel.networkWatchers[id] = changed
}

func (c *channel) networkChanged() {
	table.Lock()
	defer table.Unlock()
	for _, changed := range c.networkWatchers {
		changed()
	}
}

func (id *ID) addressLost(local netip.Addr) {
	table.Lock()
	_, survives := id.channel.networkWatchers[id]
	table.Unlock()
	if !survives {
		id.end(&ifaddr.Error{Addr: local})
	}
}

// addressesLost ends the IDs whose addresses have been removed.
func (c *channel) addressesLost(lost ifaddr.Test) {
	users := map[netip.Addr][]*ID{}
	table.Lock()
	c.losses++
	for _, id := range c.ids {
		if id.local.IsValid() {
			users[id.local] = append(users[id.local], id)
		}
	}
	table.Unlock()
	for local, ids := range users {
		if lost(local) { // This may ask the kernel, so table is not held.
			c.onLoss(local)
			for _, id := range ids {
				id.addressLost(local)
			}
		}
	}
}
