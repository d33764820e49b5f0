package ifaddr

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netlink"
)

// dump asks the kernel for every address or interface, and asks again if they change meanwhile.
func dump(request uint16, headerSize int) (replies []netlink.Message, err error) {
	const tries = 8
	for try := 1; ; try++ {
		conn, err := netlink.Dial(netlink.Route)
		if err != nil {
			return nil, err
		}
		replies, err = conn.Request(netlink.Message{Type: request, Flags: netlink.FlagRequest | netlink.FlagDump, Data: make([]byte, headerSize)})
		_ = conn.Close()
		if !errors.Is(err, netlink.ErrInterrupted) || try == tries {
			return replies, err
		}
	}
}

func list() ([]assignment, error) {
	replies, err := dump(unix.RTM_GETADDR, unix.SizeofIfAddrmsg)
	if err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	return parse(replies, unix.RTM_NEWADDR)
}

// parse returns the addresses in the messages of one type.
func parse(messages []netlink.Message, kind uint16) (found []assignment, err error) {
	for _, m := range messages {
		if m.Type != kind {
			continue
		}
		var header unix.IfAddrmsg
		attrs, err := netlink.ParseAttrs(m.Data, abi.Bytes(&header))
		if err != nil {
			return nil, err
		}
		// IFA_ADDRESS is the far end's on a point-to-point link, and then IFA_LOCAL is present.
		address, _ := netip.AddrFromSlice(attrs.Bytes(unix.IFA_ADDRESS))
		local, _ := netip.AddrFromSlice(attrs.Bytes(unix.IFA_LOCAL))
		if local = cmp.Or(local, address); local.IsValid() {
			found = append(found, assignment{plain(local), header.Index, netip.PrefixFrom(address, int(header.Prefixlen))})
		}
	}
	return found, nil
}

// Links lists the interfaces, with their addresses.
func Links() (links []Link, err error) {
	have, err := list()
	if err != nil {
		return nil, err
	}
	replies, err := dump(unix.RTM_GETLINK, unix.SizeofIfInfomsg)
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	addrs, bonds := map[uint32][]netip.Addr{}, map[uint32]bool{}
	for _, a := range have {
		addrs[a.index] = append(addrs[a.index], a.addr)
	}
	var parents []uint32
	for _, m := range replies {
		var info unix.IfInfomsg
		attrs, err := netlink.ParseAttrs(m.Data, abi.Bytes(&info))
		if err != nil {
			return nil, fmt.Errorf("list the network interfaces: %w", err)
		}
		index := uint32(info.Index)
		bonds[index], parents = info.Flags&unix.IFF_MASTER != 0, append(parents, uint32(attrs.Uint(unix.IFLA_LINK)))
		links = append(links, Link{
			Name: attrs.Text(unix.IFLA_IFNAME), Hardware: attrs.Bytes(unix.IFLA_ADDRESS), Addrs: addrs[index],
			Up: info.Flags&unix.IFF_UP != 0, Running: info.Flags&unix.IFF_RUNNING != 0, Bonded: bonds[index],
		})
	}
	for i, parent := range parents {
		links[i].Bonded = links[i].Bonded || bonds[parent]
	}
	return links, nil
}
