package ifaddr

import "net/netip"

// A Link is a network interface of this network namespace.
type Link struct {
	Name     string
	Up       bool
	Hardware []byte
	Addrs    []netip.Addr
}
