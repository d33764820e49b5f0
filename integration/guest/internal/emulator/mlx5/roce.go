package mlx5

import "net/netip"

const roceGIDs = 256

// roceAddress is an entry of the GID table, which on Ethernet the driver writes.
type roceAddress struct {
	gid     gid
	mac     [6]byte
	version uint32 // 0 for RoCE v1, 2 for v2
}

func init() {
	handle(func(a *adapter, in, _ record) status {
		r := in.part("set_roce_address_in.roce_address")
		a.roceTable[in.get("set_roce_address_in.roce_address_index")%roceGIDs] = roceAddress{
			gid(r.part("roce_addr_layout.source_l3_address")), [6]byte(r.from("roce_addr_layout.source_mac_47_32")),
			r.get("roce_addr_layout.roce_version"),
		}
		return ok
	}, "SET_ROCE_ADDRESS")
}

func (a *adapter) acceptsRoCE(e *envelope) bool {
	source := e.from.roceTable[e.sourceIndex%roceGIDs]
	if source.gid == (gid{}) {
		return false
	}
	for _, entry := range a.roceTable {
		if entry == (roceAddress{e.destination, e.mac, source.version}) {
			return true
		}
	}
	return false
}

// rewriteForRoCE turns a GRH into the IP header that RoCE v2 carries. The
// completion has the kind of header where InfiniBand has the service level.
func rewriteForRoCE(h []byte, m *message, e *cqe) {
	const grh, ipv6, ipv4 = 0, 1, 2
	kind, length := byte(grh), be.Uint16(h[4:])+8
	switch {
	case m.from.roceTable[m.sourceIndex%roceGIDs].version == 0:
	case netip.AddrFrom16(m.destination).Is4In6():
		kind = ipv4
		clear(h)
		ip := h[20:]
		ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, m.class, 0x40, m.hops, protocolUDP
		be.PutUint16(ip[2:], 20+length)
		copy(ip[12:], m.source[12:])
		copy(ip[16:], m.destination[12:])
		be.PutUint16(ip[10:], ^sum(ip))
	default:
		kind, h[6] = ipv6, protocolUDP
		be.PutUint16(h[4:], length)
	}
	e[cqeSourceQP] = e[cqeSourceQP]&0xf0 | kind
	be.PutUint16(e[cqeSourceLID:], 0)
}
