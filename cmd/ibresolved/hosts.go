package main

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
)

const maxHostsSize = 64 << 20

// hosts maps IP addresses to GIDs.
type hosts map[netip.Addr]netip.Addr

// hostName wants a letter in the last label, so that a mistyped IPv4 address
// does not pass for a name.
var hostName = regexp.MustCompile(`^([\w-]+\.)*[\w-]*[A-Za-z][\w-]*\.?$`)

// parseHosts reads ibacm's hosts format: an address or a name, and then a GID.
// Lines with names are checked and dropped, because the kernel asks for none.
// The file may have up to maxHostsSize bytes.
func parseHosts(ctx context.Context, s source) (hosts, error) {
	table, lines := hosts{}, map[netip.Addr]int{}
	err := s.eachLine(ctx, func(line []byte, number int) error {
		fields := strings.Fields(string(uncomment(line)))
		if len(fields) != 2 {
			return fmt.Errorf("want an address or a name, a space and a GID, not %.60q", line)
		}
		gid, err := netip.ParseAddr(fields[1])
		if err != nil || !gid.Is6() || gid.Is4In6() || gid.Zone() != "" || gid.IsMulticast() || guidOf(gid) == 0 {
			return fmt.Errorf("%.60q is not a port's GID, such as fe80::2:c903:0:3", fields[1])
		}
		ip, err := netip.ParseAddr(fields[0])
		switch ip = ip.Unmap(); {
		case err != nil && hostName.MatchString(fields[0]):
		case err != nil:
			return fmt.Errorf("%.60q is neither an IP address nor a host name", fields[0])
		case ip.Zone() != "":
			return fmt.Errorf("%.60q has a zone: leave that out", fields[0])
		case lines[ip] == 0:
			table[ip], lines[ip] = gid, number
		case table[ip] != gid:
			return fmt.Errorf("%v already has the GID %v, from line %d", ip, table[ip], lines[ip])
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return table, nil
}
