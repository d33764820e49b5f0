// Package ifaddr lists the network interfaces and their addresses, and reports when an address is
// removed. The connection manager does not report that, though on RoCE nothing that used the address
// ever works again: if the address comes back, it is another GID.
package ifaddr

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"
)

// An assignment is an address on the interface with this index.
type assignment struct {
	addr  netip.Addr
	index uint32
	// network is the prefix that it reaches directly.
	network netip.Prefix
}

// A Link is a network interface of this network namespace.
type Link struct {
	Name string
	Up   bool
	// Running is set if it has a carrier, and Bonded if it is a bond or a VLAN on one.
	Running, Bonded bool
	Hardware        []byte
	Addrs           []netip.Addr
}

// SameNetwork reports whether two addresses lie in one prefix of this namespace's interfaces.
func SameNetwork(a, b netip.Addr) (bool, error) {
	have, err := list()
	return slices.ContainsFunc(have, func(h assignment) bool { return h.network.Contains(plain(a)) && h.network.Contains(plain(b)) }), err
}

// A Test reports whether an address has been lost.
type Test func(netip.Addr) bool

// Missing returns a Test against the machine's present addresses. If they cannot be listed, none is missing.
func Missing() Test {
	have, err := list()
	if err != nil {
		return noneLost
	}
	return notAmong(have)
}

func noneLost(netip.Addr) bool { return false }

func notAmong(have []assignment) Test {
	return func(addr netip.Addr) bool { return !holds(have, addr, 0) }
}

// lost is the Test for one removal. The address counts as lost even if it is back already, but not
// if another interface has it too, since that may be the one in use.
func lost(gone assignment) Test {
	var (
		have   []assignment
		listed bool
	)
	return func(addr netip.Addr) bool {
		if plain(addr) != gone.addr {
			return false
		}
		if !listed {
			have, _ = list() // With no list, the removal is all that is known.
			listed = true
		}
		return !holds(have, addr, gone.index)
	}
}

func holds(have []assignment, addr netip.Addr, except uint32) bool {
	return slices.ContainsFunc(have, func(a assignment) bool { return a.addr == plain(addr) && a.index != except })
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// Error is the error for an address that has been lost. It matches syscall.EADDRNOTAVAIL.
type Error struct{ Addr netip.Addr }

func (e *Error) Error() string {
	return fmt.Sprintf("the local address %s was removed", e.Addr.Unmap())
}

func (*Error) Unwrap() error { return syscall.EADDRNOTAVAIL }
