package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

// A target names a port in one of four ways. The zero target is the local port.
type target struct {
	gid   netip.Addr
	guid  uverbs.GUID
	route smp.Route
}

// maxTarget is longer than the longest directed route.
const maxTarget = 512

// parseTarget refuses more than maxTarget bytes.
func parseTarget(s string) (target, error) {
	switch {
	case len(s) > maxTarget:
		return target{}, fmt.Errorf("it has %d bytes, and the limit is %d", len(s), maxTarget)
	case strings.Contains(s, ":"):
		gid, err := netip.ParseAddr(s)
		if err != nil || gid.Zone() != "" || gid.IsUnspecified() {
			return target{}, errors.New("want a GID, written like an IPv6 address")
		}
		return target{gid: gid}, nil
	case s == "0" || strings.Contains(s, ","):
		return parseRoute(strings.Split(s, ","))
	}
	n, err := cli.ParseInt[uint64](s, 1, math.MaxUint64)
	switch hex := strings.HasPrefix(strings.ToLower(s), "0x"); {
	case err == nil && hex && (n > math.MaxUint16 || len(s) == len("0x")+16):
		return target{guid: uverbs.GUID(n)}, nil
	case err == nil && n <= math.MaxUint16 && mad.IsUnicast(uverbs.LID(n)):
		return target{route: smp.Route{LID: uverbs.LID(n)}}, nil
	}
	return target{}, errors.New("want a LID from 1 to 49151, a GID, a port GUID after 0x, or a directed route such as 0,1,3")
}

func parseRoute(hops []string) (t target, err error) {
	if hops[0] != "0" || len(hops) > 1+smp.MaxHops {
		return t, fmt.Errorf("want a directed route: 0, then up to %d ports", smp.MaxHops)
	}
	for _, hop := range hops[1:] {
		port, err := cli.ParseInt[uint8](hop, 1, 254)
		if err != nil {
			return t, fmt.Errorf("port %.20q: %w", hop, err)
		}
		t.route.Ports = append(t.route.Ports, port)
	}
	return t, nil
}

// route finds how subnet management packets reach a target.
func (s *session) route(ctx context.Context, t target) (smp.Route, error) {
	switch {
	case t.gid.IsValid():
		p, err := s.sa.Path(ctx, mad.PathRecord{SLID: s.local.LID, DGID: t.gid}, sa.PathSLID|sa.PathDGID)
		if err != nil {
			return smp.Route{}, fmt.Errorf("find GID %v: %w", t.gid, err)
		}
		return lidRoute(p.DLID)
	case t.guid != 0:
		n, err := s.sa.Node(ctx, sa.NodeRecord{NodeInfo: smp.NodeInfo{PortGUID: t.guid}}, sa.NodePortGUID)
		if err != nil {
			return smp.Route{}, fmt.Errorf("find port GUID %v: %w", guidText(t.guid), err)
		}
		return lidRoute(n.LID)
	case t.route.LID != 0 && !s.local.Active:
		_, err := s.local.SubnetManager()
		return smp.Route{}, fmt.Errorf("%w; until then only directed routes work", err)
	}
	return t.route, nil
}

// lidRoute keeps a LID of 0 from being taken for the route to the local node.
func lidRoute(lid uverbs.LID) (smp.Route, error) {
	if !mad.IsUnicast(lid) {
		return smp.Route{}, fmt.Errorf("the port has the LID %d, which is not a unicast LID", lid)
	}
	return smp.Route{LID: lid}, nil
}

// lid finds a target's LID.
func (s *session) lid(ctx context.Context, t target) (uverbs.LID, error) {
	if _, err := s.local.SubnetManager(); err != nil {
		return 0, err
	}
	r, err := s.route(ctx, t)
	switch {
	case err != nil || r.LID != 0:
		return r.LID, err
	case len(r.Ports) == 0:
		return s.local.LID, nil
	}
	info, err := s.smp.PortInfo(ctx, r, 0)
	if err != nil {
		return 0, err
	}
	r, err = lidRoute(info.LID)
	return r.LID, err
}
