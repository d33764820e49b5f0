package main

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// describe returns what uverbs.Devices found, and the limits too if the device opens.
func describe(info *uverbs.DeviceInfo) device {
	d := device{
		Name: info.Name, Driver: info.Driver, Type: info.Type.String(), Firmware: info.Firmware,
		NodeGUID: info.NodeGUID.String(), SystemGUID: info.SystemImageGUID.String(),
		PCIAddress: info.PCIAddress, Node: info.DevicePath, HasProvider: info.HasProvider, Ports: []port{},
	}
	if info.NUMANode != uverbs.None {
		d.NUMANode = &info.NUMANode
	}
	dev, err := uverbs.Open(info.Name)
	if d.err = err; err == nil {
		defer dev.Close()
		d.limits, d.err = queryLimits(dev)
	}
	for _, p := range info.Ports {
		var more *portLimits
		if d.limits != nil {
			more, err = queryPort(dev, &p)
			d.err = cmp.Or(d.err, err)
		}
		d.Ports = append(d.Ports, describePort(p, more))
	}
	if d.err != nil {
		d.Error = d.err.Error()
	}
	return d
}

// queryLimits returns the limits found so far even if it fails.
func queryLimits(dev *uverbs.Device) (*limits, error) {
	a := dev.Attr()
	l := &limits{
		Transports: []string{}, VendorID: a.VendorID, VendorPartID: a.VendorPartID, HardwareVersion: a.HardwareVersion,
		PortCount: a.Ports, CompletionVectors: a.CompletionVectors, Capabilities: hex(a.Capabilities),
		Atomicity: a.Atomicity.String(), PageSizes: hex(a.PageSizes), MaxMRSize: hex(a.MaxMRSize),
		MaxPDs: a.MaxPDs, MaxMRs: a.MaxMRs, MaxMWs: a.MaxMWs, MaxAHs: a.MaxAHs, MaxCQs: a.MaxCQs, MaxCQDepth: a.MaxCQDepth,
		MaxQPs: a.MaxQPs, MaxQPDepth: a.MaxQPDepth, MaxSGE: a.MaxSGE, MaxReadSGE: a.MaxReadSGE,
		MaxSRQs: a.MaxSRQs, MaxSRQDepth: a.MaxSRQDepth, MaxSRQSGE: a.MaxSRQSGE,
		MaxIssued: a.MaxInitiatorDepth, MaxServed: a.MaxResponderResources, MaxServedInAll: a.MaxTotalResponderResources,
		MaxGroups: a.MaxMulticastGroups, MaxGroupQPs: a.MaxMulticastQPs, MaxGroupQPsInAll: a.MaxTotalMulticastQPs,
		MaxPKeys: a.MaxPKeys, ACKDelay: exponent(a.ACKDelay),
	}
	transports := dev.Transports()
	for _, t := range transports {
		l.Transports = append(l.Transports, t.String())
	}
	if len(transports) == 0 {
		return l, nil
	}
	// That is RC, wherever there is RC.
	qp, err := dev.QPLimits(uverbs.QPConfig{Transport: slices.Min(transports)})
	if err == nil {
		l.MaxInline = &qp.MaxInline
	}
	return l, err
}

// queryPort also gives p the rate and GIDs that discovery lacks where /sys is not mounted.
func queryPort(dev *uverbs.Device, p *uverbs.PortInfo) (*portLimits, error) {
	a, err := dev.Port(p.Number)
	if err != nil {
		return nil, err
	}
	p.Rate = cmp.Or(p.Rate, a.Rate)
	if len(p.GIDs) == 0 {
		p.GIDs, err = dev.GIDs(p.Number)
	}
	return &portLimits{
		ActiveMTU: a.ActiveMTU, MaxMTU: a.MaxMTU, Lanes: a.Lanes, MaxMessageSize: a.MaxMessageSize, LMC: a.LMC,
		SMServiceLevel: a.SMServiceLevel, SubnetTimeout: exponent(a.SubnetTimeout), DataLanes: a.DataLanes,
		GIDTableSize: a.GIDTableSize, PKeyTableSize: a.PKeyTableSize, PKeyViolations: a.PKeyViolations,
		QKeyViolations: a.QKeyViolations, Capabilities: hex(a.Capabilities), Capabilities2: hex(a.Capabilities2),
	}, err
}

func describePort(info uverbs.PortInfo, more *portLimits) port {
	p := port{
		Number: info.Number, State: info.State.String(), PhysicalState: info.PhysicalState.String(),
		LinkLayer: info.LinkLayer.String(), Rate: info.Rate, LID: info.LID, SMLID: info.SMLID, Interface: info.Interface,
		portLimits: more, GIDs: []gid{}, info: info,
	}
	keys, _ := info.PKeys() // There are none where /sys is not mounted.
	p.PKeys = append([]uverbs.PKey{}, keys...)
	for _, g := range info.GIDs {
		p.GIDs = append(p.GIDs, gid{g.Index, g.Addr, g.Type.String(), g.Interface})
	}
	p.Counters, _ = info.Counters() // There are none where /sys is not mounted.
	return p
}

// exponent returns a time as ibv_devinfo prints it: the power of two by which it exceeds 4.096 µs.
func exponent(d time.Duration) int { return bits.Len64(uint64(d/(4096*time.Nanosecond))) - 1 }
