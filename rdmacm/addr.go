package rdmacm

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// Addr is an IP address and a port, or else a native InfiniBand address (AF_IB), which needs no
// IPoIB. It is a [net.Addr].
type Addr struct {
	// IP needs a zone if it is link-local.
	IP netip.Addr
	// Port, if zero in a local address, is chosen by the kernel.
	Port uint16

	// GID makes the address a native one. IP and Port must then be zero.
	GID netip.Addr
	// PKey is the default partition's, 0xffff, if zero.
	PKey uverbs.PKey
	// ServiceID, if zero in a local address, is chosen by the kernel. Otherwise a local one must be
	// 0x013f0000, 0x01060000 or 0x01110000 plus a port.
	ServiceID uint64
}

const defaultPKey = 0xffff

// Network returns "rdma".
func (Addr) Network() string { return "rdma" }

// String returns an IP address in the form that Resolve and Listen take.
func (a Addr) String() string {
	if a.native() {
		return fmt.Sprintf("GID %s, P_Key %#04x, service %#x", a.GID, uint16(cmp.Or(a.PKey, defaultPKey)), a.ServiceID)
	}
	return netip.AddrPortFrom(a.IP, a.Port).String()
}

func (a Addr) native() bool { return a.GID.IsValid() }

func (a Addr) host() netip.Addr { return cmp.Or(a.GID, a.IP).Unmap() }

// port returns the port of an IP address, or the one in a native address's service ID.
func (a Addr) port() uint16 { return a.Port | uint16(a.ServiceID) }

// interfaceAddr returns the IP address that some interface must have for a to be usable, if there is one.
func (a Addr) interfaceAddr() netip.Addr {
	if a.native() || a.isLocalHost() {
		return netip.Addr{}
	}
	return a.IP.Unmap()
}

func (a Addr) sameFamily(b Addr) bool {
	return a.native() == b.native() && (a.native() || a.host().Is4() == b.host().Is4())
}

// sockaddr returns the kernel's form of the address.
func (a Addr) sockaddr() ([]byte, error) {
	switch ip := a.IP.Unmap(); {
	case a.native() && (ip.IsValid() || a.Port != 0), !a.native() && (a.PKey != 0 || a.ServiceID != 0):
		return nil, errs.Invalid("an Addr has either IP and Port, or GID, PKey and ServiceID")
	case a.native():
		sa := abi.SockaddrIB{Family: abi.AF_IB, Addr: a.GID.As16()}
		binary.BigEndian.PutUint16(sa.PKey[:], uint16(cmp.Or(a.PKey, defaultPKey)))
		binary.BigEndian.PutUint64(sa.SID[:], a.ServiceID)
		if a.ServiceID != 0 {
			sa.SIDMask = math.MaxUint64
		}
		return abi.Bytes(&sa), nil
	case ip.Is4():
		sa := abi.SockaddrIn{Family: abi.AF_INET, Addr: ip.As4()}
		binary.BigEndian.PutUint16(sa.Port[:], a.Port)
		return abi.Bytes(&sa), nil
	case ip.Is6():
		scope, err := scopeOf(ip)
		sa := abi.SockaddrIn6{Family: abi.AF_INET6, Addr: ip.As16(), ScopeID: scope}
		binary.BigEndian.PutUint16(sa.Port[:], a.Port)
		return abi.Bytes(&sa), err
	}
	return nil, errs.Invalid("the Addr has neither IP nor GID")
}

func scopeOf(ip netip.Addr) (uint32, error) {
	zone := ip.Zone()
	if zone == "" {
		if ip.IsLinkLocalUnicast() {
			return 0, errs.Invalid("%s is link-local, and needs an interface, as in %[1]s%%eth0", ip)
		}
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(zone)
	if sys.IsShortage(err) {
		return 0, fmt.Errorf("zone %s: %w", zone, err)
	} else if err != nil {
		return 0, errs.Invalid("zone %s: %w", zone, err)
	}
	return uint32(link.Index), nil
}

// addrOf is the reverse of sockaddr. It returns the zero Addr for an unknown family.
func addrOf(raw *abi.SockaddrStorage) Addr {
	switch binary.NativeEndian.Uint16(raw[:]) {
	case abi.AF_INET:
		var sa abi.SockaddrIn
		copy(abi.Bytes(&sa), raw[:])
		return Addr{IP: netip.AddrFrom4(sa.Addr), Port: binary.BigEndian.Uint16(sa.Port[:])}
	case abi.AF_INET6:
		var sa abi.SockaddrIn6
		copy(abi.Bytes(&sa), raw[:])
		ip := netip.AddrFrom16(sa.Addr).Unmap()
		if sa.ScopeID != 0 && ip.IsLinkLocalUnicast() {
			name, _ := ifaddr.InterfaceName(sa.ScopeID) // The number is as good a zone.
			ip = ip.WithZone(cmp.Or(name, strconv.FormatUint(uint64(sa.ScopeID), 10)))
		}
		return Addr{IP: ip, Port: binary.BigEndian.Uint16(sa.Port[:])}
	case abi.AF_IB:
		var sa abi.SockaddrIB
		copy(abi.Bytes(&sa), raw[:])
		return Addr{GID: netip.AddrFrom16(sa.Addr), PKey: uverbs.PKey(binary.BigEndian.Uint16(sa.PKey[:])), ServiceID: binary.BigEndian.Uint64(sa.SID[:])}
	}
	return Addr{}
}

// maxAddressLength has room for any name that DNS allows, and a port.
const maxAddressLength = 512

// lookup returns the addresses that "host:port" stands for. An empty host is the wildcard.
func lookup(ctx context.Context, address string) ([]Addr, error) {
	if !sys.Supported {
		return nil, sys.ErrPlatform
	}
	if len(address) > maxAddressLength {
		return nil, errs.Invalid("the address has %d bytes, and may have %d", len(address), maxAddressLength)
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, errs.Invalid("%w", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, errs.Invalid("%w", err)
	}
	if ip, err := netip.ParseAddr(cmp.Or(host, "::")); err == nil {
		return []Addr{{IP: ip.Unmap(), Port: uint16(port)}}, nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	addrs := make([]Addr, len(ips))
	for i, ip := range ips {
		addrs[i] = Addr{IP: ip.Unmap(), Port: uint16(port)}
	}
	return addrs, err
}

// tryEach returns the result for the first of a name's addresses that works, or else every error.
func tryEach[T any](ctx context.Context, address string, try func(Addr) (*T, error)) (*T, error) {
	addrs, err := lookup(ctx, address)
	for _, a := range addrs {
		result, failure := try(a)
		switch {
		case failure == nil:
			return result, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case a.String() != address:
			failure = fmt.Errorf("%s: %w", a, failure)
		}
		if err != nil {
			failure = fmt.Errorf("%w; %w", err, failure)
		}
		err = failure
	}
	return nil, err
}
