package ifaddr

import (
	"net/netip"
	"syscall"
)

// SameNetwork reports whether two of this namespace's addresses lie in one of its interfaces' prefixes.
func SameNetwork(a, b netip.Addr) (bool, error) {
	dump, err := syscall.NetlinkRIB(syscall.RTM_GETADDR, syscall.AF_UNSPEC)
	if err != nil {
		return false, err
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	for _, m := range messages {
		if m.Header.Type != syscall.RTM_NEWADDR || len(m.Data) < syscall.SizeofIfAddrmsg {
			continue
		}
		attrs, _ := syscall.ParseNetlinkRouteAttr(&m) // One that cannot be read has no address.
		for _, attr := range attrs {
			if addr, ok := netip.AddrFromSlice(attr.Value); ok && attr.Attr.Type == syscall.IFA_ADDRESS {
				if network := netip.PrefixFrom(addr, int(m.Data[1])); network.Contains(plain(a)) && network.Contains(plain(b)) {
					return true, nil
				}
			}
		}
	}
	return false, err
}
