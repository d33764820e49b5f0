package ifaddr

import "net/netip"

// A Link is a network interface of this network namespace.
type Link struct {
	Name string
	Up   bool
	// Running is set if it has a carrier, and Bonded if it is a bond or lies on one, as a VLAN can.
	Running, Bonded bool
	Hardware        []byte
	Addrs           []netip.Addr
}
