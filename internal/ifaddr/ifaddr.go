// Package ifaddr tells when the machine loses an IP address. The connection manager does not, though
// on RoCE nothing that used the address ever works again: it comes back as another GID.
package ifaddr

import (
	"fmt"
	"net/netip"
	"syscall"
)

// An assignment is an address on the interface with this index.
type assignment struct {
	addr  netip.Addr
	index uint32
}

// A Test reports whether an address has been lost.
type Test func(netip.Addr) bool

// Missing looks at the machine's addresses now. If it cannot, none is missing.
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
	for _, a := range have {
		if a.addr == plain(addr) && a.index != except {
			return true
		}
	}
	return false
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// Error is the error for an address that has been lost. It matches syscall.EADDRNOTAVAIL.
type Error struct{ Addr netip.Addr }

func (e *Error) Error() string {
	return fmt.Sprintf("the local address %s was removed", e.Addr.Unmap())
}

func (*Error) Unwrap() error { return syscall.EADDRNOTAVAIL }
