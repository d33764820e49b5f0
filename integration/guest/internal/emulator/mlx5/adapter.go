package mlx5

import (
	"maps"
	"slices"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	pageSize = 4096
	uarPages = 2048
	firstUAR = 4 // the pages before it hold the initialization segment
	clockKHz = 156250

	interfaceDisabled = 1 << 8
)

// Offsets in the initialization segment.
const (
	regFirmware  = 0x00
	regInterface = 0x04
	regQueueHigh = 0x10
	regQueueLow  = 0x14
	regCommand   = 0x18
	regClockHigh = 0x1000
	regClockLow  = 0x1004
	regHealth    = 0x1010
)

type adapter struct {
	*pci.Function
	fabric *Fabric
	link   Link
	lid    uint16
	guid   uint64
	born   time.Time
	caps   map[uint32]record
	health uint32
	firmware
}

// firmware is the state that a fatal error wipes.
type firmware struct {
	commandQueue uint64
	disabled     bool     // the driver has shut the port
	pages        []uint64 // lent by the driver, and never used
	mtu          uint64
	roceTable    [roceGIDs]roceAddress

	last      map[string]uint32 // the newest number of each kind of object
	plain     map[object]bool
	eqs       map[uint32]*eq
	cqs       map[uint32]*cq
	qps       map[uint32]*qp
	srqs      map[uint32]*srq
	sqs       map[uint32]*sq
	rqs       map[uint32]*rq
	mkeys     map[uint32]*mkey
	groups    map[gid][]*qp
	blueFlame map[uint64]*blueFlame
}

// forget drops every object, so that nothing reaches the guest's memory any more.
func (a *adapter) forget() {
	for _, q := range a.qps {
		q.reset()
	}
	a.firmware = firmware{
		last: map[string]uint32{}, plain: map[object]bool{},
		eqs: map[uint32]*eq{}, cqs: map[uint32]*cq{}, qps: map[uint32]*qp{}, srqs: map[uint32]*srq{},
		sqs: map[uint32]*sq{}, rqs: map[uint32]*rq{}, mkeys: map[uint32]*mkey{},
		groups: map[gid][]*qp{}, blueFlame: map[uint64]*blueFlame{},
	}
}

func (a *adapter) Switched(s pci.Switch) {
	switch s {
	case pci.PortDown:
		a.announcePort()
	case pci.Renumbered:
		a.lid ^= 0x100
		a.announce(portNewLID)
	case pci.Moved:
		a.announce(portNewGUID)
	case pci.Holding:
		for _, n := range slices.Sorted(maps.Keys(a.qps)) {
			a.qps[n].run()
		}
	case pci.Broken:
		a.forget()
	}
}

func (a *adapter) Read(_ int, offset uint64, b []byte) {
	var words [12]byte
	for i := 0; i < int(offset%4)+len(b); i += 4 {
		be.PutUint32(words[i:], a.register(offset&^3+uint64(i)))
	}
	copy(b, words[offset%4:])
}

func (a *adapter) register(offset uint64) uint32 {
	switch offset {
	case regFirmware:
		return 35<<16 | 16
	case regInterface:
		return 5<<16 | 1000
	case regQueueLow:
		if a.Is(pci.Broken) {
			return interfaceDisabled // which mlx5_health_check_fatal_sensors finds
		}
		return logCommandSlots<<4 | logCommandSize
	case regClockHigh:
		return uint32(a.clock() >> 32)
	case regClockLow:
		return uint32(a.clock())
	case regHealth: // must keep changing
		a.health++
		return a.health & 0xffffff
	}
	return 0
}

func (a *adapter) Write(_ int, offset uint64, b []byte) {
	switch {
	case a.Is(pci.Broken):
	case offset >= firstUAR*pageSize:
		a.writeUAR(uint32(offset/pageSize), offset%pageSize, b)
	case offset == regQueueHigh:
		a.commandQueue = uint64(be.Uint32(b)) << 32
	case offset == regQueueLow:
		a.commandQueue |= uint64(be.Uint32(b) &^ (pageSize - 1))
	case offset == regCommand:
		a.runCommands(be.Uint32(b))
	}
}

func (a *adapter) clock() uint64 {
	return uint64(time.Since(a.born).Microseconds()) * clockKHz / 1000
}
