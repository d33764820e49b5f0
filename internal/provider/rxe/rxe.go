// Package rxe is the provider for Soft-RoCE. The workarounds for its driver's bugs are in audit.go,
// flush.go and memory.go.
package rxe

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes this provider. Version 1 of the ABI is for 32-bit programs only.
var Driver = provider.Driver{MinABI: 2, MaxABI: 2, Open: open}

// briefMemory is the most that a brief command may clear. That holds up Go's collector no
// longer than touching as much memory would.
const briefMemory = 1 << 20

type device struct {
	provider.Base
	// toCheck lists the QPs that the next Tick is to check, linked by nextToCheck.
	toCheck atomic.Pointer[QP]

	// windows holds each *window, by its key without the variant.
	windows sync.Map

	mu  sync.RWMutex
	qps map[work.QPN]*QP
	// overrun holds the user handle of each CQ that has overrun.
	overrun map[uint64]bool
}

func open(dev *sys.Device) (provider.Context, error) {
	d := &device{qps: map[work.QPN]*QP{}, overrun: map[uint64]bool{}}
	// No function of the driver raises an event for a QP that fails, in Linux 6.1 or 6.12.
	d.Dev, d.Caps = dev, provider.Capabilities{Unsignaled: true, NoQPEvents: true, ExtraCompletions: extraCompletions}
	if err := d.Open(command.Driver{}); err != nil {
		return nil, err
	}
	ud := provider.Ops(work.SendMessage, work.SendImm)
	uc := ud | provider.Ops(work.Write, work.WriteImm, work.Bind)
	rc := uc | provider.Ops(work.LocalInvalidate, work.SendInvalidate, work.Read, work.CompareSwap, work.FetchAdd)
	for flag, op := range map[uint64]work.Op{
		abi.IB_UVERBS_DEVICE_ATOMIC_WRITE:     work.AtomicWrite,
		abi.IB_UVERBS_DEVICE_FLUSH_GLOBAL:     work.Flush,
		abi.IB_UVERBS_DEVICE_FLUSH_PERSISTENT: work.FlushPersistent,
	} {
		if d.Caps.Device.DeviceCapFlagsEx&flag != 0 {
			rc |= provider.Ops(op)
		}
	}
	d.Caps.Transports = []provider.Transport{
		{Type: abi.IB_UVERBS_QPT_RC, Ops: rc},
		{Type: abi.IB_UVERBS_QPT_UC, Ops: uc},
		{Type: abi.IB_UVERBS_QPT_UD, Ops: ud, Datagram: true},
	}
	return d, nil
}

// extraCompletions allows for the two do_complete functions of Linux 6.1 and 6.12, which free a
// request's slot just before they write its completion.
func extraCompletions(int) (sends, recvs int) { return provider.GateSlack + 2, provider.GateSlack + 2 }

func (d *device) QPLimits(uint8, abi.QPCap) abi.QPCap {
	attr := &d.Caps.Device.Base
	return abi.QPCap{MaxSendWR: attr.MaxQPWR, MaxRecvWR: attr.MaxQPWR, MaxSendSGE: attr.MaxSGE, MaxRecvSGE: attr.MaxSGE}
}

// addressHandle is looked up by number when a datagram is transmitted, not when it is posted.
type addressHandle struct {
	command.Object
	number uint32
}

func (d *device) NewAH(pd provider.Object, attr abi.AHAttr, _ uint8) (provider.AH, error) {
	var resp abi.RxeCreateAHResp
	object, err := command.NewAH(d.Dev, pd.Handle(), attr, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	return &addressHandle{object, resp.AHNum}, nil
}
