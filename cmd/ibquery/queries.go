package main

import (
	"context"
	"fmt"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/perf"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

func (s *session) node(ctx context.Context) (report, error) {
	r, err := s.route(ctx, s.options.targets[0])
	if err != nil {
		return nil, err
	}
	info, err := s.smp.NodeInfo(ctx, r)
	if err != nil {
		return nil, err
	}
	description, err := s.smp.NodeDescription(ctx, r)
	if err != nil {
		return nil, err
	}
	out := append(record{{"NodeDescription", description.NodeString}}, fields(info)...)
	if info.NodeType == uverbs.NodeSwitch {
		sw, err := s.smp.SwitchInfo(ctx, r)
		if err != nil {
			return nil, err
		}
		out = append(out, field{"SwitchInfo", fields(sw)})
	}
	return out, nil
}

func (s *session) port(ctx context.Context) (report, error) {
	r, err := s.route(ctx, s.options.targets[0])
	if err != nil {
		return nil, err
	}
	node, err := s.smp.NodeInfo(ctx, r)
	if err != nil {
		return nil, err
	}
	var port uint8
	if s.options.targetPort != nil {
		port = *s.options.targetPort
	}
	if port > node.NumPorts {
		return nil, fmt.Errorf("the node at %v has no port %d: its last is %d", r, port, node.NumPorts)
	}
	if port == 0 && node.NodeType != uverbs.NodeSwitch {
		port = node.LocalPortNum
	}
	info, err := s.smp.PortInfo(ctx, r, port)
	if err != nil {
		return nil, err
	}
	// The management key is a secret, and output gets pasted into reports.
	return append(record{{"Port", port}}, fields(info, "MKey")...), nil
}

func (s *session) counters(ctx context.Context) (report, error) {
	lid, err := s.lid(ctx, s.options.targets[0])
	if err != nil {
		return nil, err
	}
	to := mad.Addr{LID: lid}
	class, err := s.perf.ClassPortInfo(ctx, to)
	if err != nil {
		return nil, err
	}
	ports, err := s.counterPorts(ctx, lid)
	if err != nil {
		return nil, err
	}
	var out records
	for _, port := range ports {
		r, err := s.portCounters(ctx, to, class, port)
		if err != nil {
			return nil, err
		}
		out = append(out, r)
	}
	return out, nil
}

func (s *session) counterPorts(ctx context.Context, lid uverbs.LID) ([]uint8, error) {
	if s.options.targetPort != nil {
		return []uint8{*s.options.targetPort}, nil
	}
	node, err := s.smp.NodeInfo(ctx, smp.Route{LID: lid})
	if err != nil || node.NodeType != uverbs.NodeSwitch {
		return []uint8{node.LocalPortNum}, err
	}
	var ports []uint8
	for i := range node.NumPorts {
		ports = append(ports, i+1)
	}
	return ports, nil
}

// portCounters reads the counters that the agent says it has.
func (s *session) portCounters(ctx context.Context, to mad.Addr, class mad.ClassPortInfo, port uint8) (record, error) {
	omit := []string{"PortSelect", "CounterSelect", "CounterSelect2"}
	if class.CapabilityMask&perf.CapXmitWait == 0 {
		omit = append(omit, "PortXmitWait")
	}
	if class.CapabilityMask&perf.CapQP1Dropped == 0 {
		omit = append(omit, "QP1Dropped")
	}
	plain, err := s.perf.PortCounters(ctx, to, port)
	if err != nil {
		return nil, err
	}
	out := append(record{{"LID", to.LID}, {"Port", port}}, fields(plain, omit...)...)
	if class.CapabilityMask&(perf.CapExtended|perf.CapExtendedNoIETF) == 0 {
		return out, nil
	}
	if class.CapabilityMask&perf.CapExtended == 0 {
		omit = append(omit, "PortUnicastXmitPkts", "PortUnicastRcvPkts", "PortMulticastXmitPkts", "PortMulticastRcvPkts")
	}
	if class.CapabilityMask2&perf.Cap2ExtendedErrors == 0 {
		omit = append(omit, "Errors")
	}
	extended, err := s.perf.PortCountersExtended(ctx, to, port)
	if err != nil {
		return nil, err
	}
	return append(out, field{"Extended", fields(extended, omit...)}), nil
}

func (s *session) path(ctx context.Context) (report, error) {
	query, mask := s.options.path, s.options.pathMask
	for i, end := range []struct {
		lid            *uverbs.LID
		byLID, withGID sa.PathMask
	}{{&query.SLID, sa.PathSLID, sa.PathSGID}, {&query.DLID, sa.PathDLID, sa.PathDGID}} {
		t := s.options.targets[i]
		if t.gid.IsValid() {
			mask |= end.withGID
			continue
		}
		var err error
		if *end.lid, err = s.lid(ctx, t); err != nil {
			return nil, err
		}
		mask |= end.byLID
	}
	query.SGID, query.DGID = s.options.targets[0].gid, s.options.targets[1].gid
	path, err := s.sa.Path(ctx, query, mask)
	if err != nil {
		return nil, err
	}
	return fields(path, "NumbPath", "MTUSelector", "RateSelector", "PacketLifeTimeSelector"), nil
}
