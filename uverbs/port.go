package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"strconv"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
)

// LID is a port's address within an InfiniBand subnet. Ethernet ports have none.
type LID uint16

// PKey is a partition key.
type PKey uint16

// MTU is the largest payload of one packet, in bytes: 256, 512, 1024, 2048 or 4096.
type MTU int

func mtuOf(code uint8) MTU {
	if code < abi.IB_MTU_256 || code > abi.IB_MTU_4096 {
		return 0
	}
	return 128 << code
}

func (m MTU) code(field string) (uint8, error) {
	if code := uint8(bits.Len(uint(m)) - 8); m != 0 && mtuOf(code) == m {
		return code, nil
	}
	return 0, errs.Invalid("%s is %d, and must be 256, 512, 1024, 2048 or 4096", field, m)
}

// check accepts a valid MTU, and zero.
func (m MTU) check(field string) (err error) {
	if m != 0 {
		_, err = m.code(field)
	}
	return err
}

// Rate is a link's speed, in bits a second.
type Rate int64

func (r Rate) String() string { return strconv.FormatFloat(float64(r)/1e9, 'f', -1, 64) + " Gb/s" }

// PortState is a port's logical state.
type PortState uint8

// The states of a port. Only an active one carries data.
const (
	PortDown        PortState = abi.IB_PORT_DOWN
	PortInit        PortState = abi.IB_PORT_INIT
	PortArmed       PortState = abi.IB_PORT_ARMED
	PortActive      PortState = abi.IB_PORT_ACTIVE
	PortActiveDefer PortState = abi.IB_PORT_ACTIVE_DEFER
)

func (s PortState) live() bool { return s == PortActive || s == PortActiveDefer }

func (s PortState) String() string {
	return enumName(map[PortState]string{
		PortDown: "down", PortInit: "initializing", PortArmed: "armed", PortActive: "active", PortActiveDefer: "active, deferred",
	}, "state", s)
}

// PhysicalState is the state of a port's link.
type PhysicalState uint8

// The states of a link.
const (
	LinkSleep    PhysicalState = abi.IB_PORT_PHYS_STATE_SLEEP
	LinkPolling  PhysicalState = abi.IB_PORT_PHYS_STATE_POLLING
	LinkDisabled PhysicalState = abi.IB_PORT_PHYS_STATE_DISABLED
	LinkTraining PhysicalState = abi.IB_PORT_PHYS_STATE_PORT_CONFIGURATION_TRAINING
	LinkUp       PhysicalState = abi.IB_PORT_PHYS_STATE_LINK_UP
	LinkRecovery PhysicalState = abi.IB_PORT_PHYS_STATE_LINK_ERROR_RECOVERY
	LinkTest     PhysicalState = abi.IB_PORT_PHYS_STATE_PHY_TEST
)

func (s PhysicalState) String() string {
	return enumName(map[PhysicalState]string{
		LinkSleep: "sleep", LinkPolling: "polling", LinkDisabled: "disabled", LinkTraining: "training",
		LinkUp: "link up", LinkRecovery: "error recovery", LinkTest: "test",
	}, "physical state", s)
}

// LinkLayer is the kind of network that a port is on.
type LinkLayer uint8

// The link layers.
const (
	LinkLayerUnspecified LinkLayer = abi.IB_LINK_LAYER_UNSPECIFIED
	InfiniBand           LinkLayer = abi.IB_LINK_LAYER_INFINIBAND
	Ethernet             LinkLayer = abi.IB_LINK_LAYER_ETHERNET
)

func (l LinkLayer) String() string {
	return enumName(map[LinkLayer]string{LinkLayerUnspecified: "unspecified", InfiniBand: "InfiniBand", Ethernet: "Ethernet"}, "link layer", l)
}

// PortAttr is the present state of an open device's port.
type PortAttr struct {
	State         PortState
	PhysicalState PhysicalState
	LinkLayer     LinkLayer
	// Rate is the speed of all the link's Lanes together.
	Rate              Rate
	Lanes             int
	ActiveMTU, MaxMTU MTU
	MaxMessageSize    int
	LID, SMLID        LID
	// LMC is how many low bits of the LID select a path.
	LMC            int
	SMServiceLevel uint8
	// SubnetTimeout is the subnet's longest transit time: 4.096 µs times a power of two.
	SubnetTimeout time.Duration
	// DataLanes is how many virtual lanes the port has for data.
	DataLanes                      int
	GIDTableSize, PKeyTableSize    int
	PKeyViolations, QKeyViolations uint32
	// Capabilities and Capabilities2 are the masks of InfiniBand's PortInfo.
	Capabilities  uint32
	Capabilities2 uint16
	// NeedsGRH means that every Address through this port must have a GID.
	NeedsGRH bool
}

var (
	laneCounts = map[uint8]int{abi.IB_WIDTH_1X: 1, abi.IB_WIDTH_2X: 2, abi.IB_WIDTH_4X: 4, abi.IB_WIDTH_8X: 8, abi.IB_WIDTH_12X: 12}
	laneRates  = map[uint32]Rate{
		abi.IB_SPEED_SDR: 2.5e9, abi.IB_SPEED_DDR: 5e9, abi.IB_SPEED_QDR: 10e9, abi.IB_SPEED_FDR10: 10e9, abi.IB_SPEED_FDR: 14e9,
		abi.IB_SPEED_EDR: 25e9, abi.IB_SPEED_HDR: 50e9, abi.IB_SPEED_NDR: 100e9, abi.IB_SPEED_XDR: 200e9,
	}
	dataLanes = map[uint8]int{1: 1, 2: 2, 3: 4, 4: 8, 5: 15}
)

// Port returns the present state of a port. Ports are numbered from 1.
func (d *Device) Port(number int) (PortAttr, error) {
	return query(d, "query a port of", func() (PortAttr, error) { return d.port(number) })
}

func (d *Device) checkPort(number int) error {
	if number < 1 || number > d.attr.Ports {
		return errs.Invalid("there is no port %d; choose one from 1 to %d", number, d.attr.Ports)
	}
	return nil
}

func (d *Device) port(number int) (PortAttr, error) {
	if err := d.checkPort(number); err != nil {
		return PortAttr{}, err
	}
	asked := d.now()
	resp, err := command.QueryPort(d.node, uint8(number))
	if errors.Is(err, syscall.ENODEV) { // In Linux 6.12, rxe_query_port and siw_query_port give this just before removal.
		return PortAttr{}, fmt.Errorf("%w, with its network interface (%w)", ErrRemoved, err)
	} else if err != nil {
		return PortAttr{}, fmt.Errorf("query port %d: %w", number, err)
	}
	p := &resp.LegacyResp
	lanes := laneCounts[p.ActiveWidth]
	attr := PortAttr{
		State: PortState(p.State), PhysicalState: PhysicalState(p.PhysState), LinkLayer: LinkLayer(p.LinkLayer),
		Rate: Rate(lanes) * laneRates[max(resp.ActiveSpeedEx, uint32(p.ActiveSpeed))], Lanes: lanes,
		ActiveMTU: mtuOf(p.ActiveMTU), MaxMTU: mtuOf(p.MaxMTU), MaxMessageSize: int(p.MaxMsgSz),
		LID: LID(p.LID), SMLID: LID(p.SMLID), LMC: int(p.LMC), SMServiceLevel: p.SMSL,
		SubnetTimeout: ibtime.Span(p.SubnetTimeout), DataLanes: dataLanes[p.MaxVLNum],
		GIDTableSize: count(p.GIDTblLen), PKeyTableSize: int(p.PKeyTblLen),
		PKeyViolations: p.BadPKeyCntr, QKeyViolations: p.QKeyViolCntr,
		Capabilities: p.PortCapFlags, Capabilities2: resp.PortCapFlags2,
		NeedsGRH: p.Flags&abi.IB_UVERBS_QPF_GRH_REQUIRED != 0 || LinkLayer(p.LinkLayer) != InfiniBand,
	}
	d.ports[number-1].last.Store(&portSnapshot{attr, asked})
	return attr, nil
}

// livePort queries a port, and fails with advice unless it is active.
func (d *Device) livePort(number int) (PortAttr, error) {
	p, err := d.port(number)
	if err != nil || p.State.live() {
		return p, err
	}
	advice := "check the cable and the switch"
	switch {
	case p.LinkLayer == Ethernet:
		advice = "bring its network interface up (ip link set NAME up) and check the cable"
	case p.State != PortDown:
		advice = "start a subnet manager, such as opensm"
	}
	return p, errs.Explain(ErrPortDown, "port %d is %s; %s", number, p.State, advice)
}

// activePort returns the first port that is active, or else says why the first is not.
func (d *Device) activePort() (int, error) {
	var first error
	for number := 1; number <= max(d.attr.Ports, 1); number++ {
		_, err := d.cachedLivePort(number)
		if err == nil {
			return number, nil
		}
		first = cmp.Or(first, err)
	}
	return 0, first
}

// choosePort resolves a config's port, which defaults to the source GID's port, or else the first active port.
func (d *Device) choosePort(port int, source GID) (int, error) {
	switch port = cmp.Or(port, source.Port); {
	case source.Port != 0 && port != source.Port:
		return 0, errs.Invalid("Port is %d, but the Source GID is on port %d", port, source.Port)
	case port != 0:
		return port, d.checkPort(port)
	case d.attr.Ports == 1:
		return 1, nil
	}
	return d.activePort()
}
