// Package rxe is the provider for Soft-RoCE.
package rxe

import (
	"time"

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
	dev  *sys.Device
	caps provider.Capabilities
}

func open(dev *sys.Device) (provider.Context, error) {
	vectors, err := command.GetContext(dev, command.Driver{})
	if err != nil {
		return nil, err
	}
	attr, err := command.QueryDevice(dev, command.Driver{})
	if err != nil {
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
		if attr.DeviceCapFlagsEx&flag != 0 {
			rc |= provider.Ops(op)
		}
	}
	d := &device{dev: dev, caps: provider.Capabilities{
		Device:  attr,
		Vectors: int(vectors),
		Transports: []provider.Transport{
			{Type: abi.IB_UVERBS_QPT_RC, Ops: rc},
			{Type: abi.IB_UVERBS_QPT_UC, Ops: uc},
			{Type: abi.IB_UVERBS_QPT_UD, Ops: ud, Datagram: true},
		},
		Unsignaled:     true,
		LazyFlush:      true,
		EarlyFree:      true,
		NoQPEvents:     true,
		FragileWindows: true,
	}}
	if !sys.KernelAtLeast(6, 12) { // 6.1 never reports the last WQE, and 6.12 always does.
		d.caps.LastWQEGrace = 20 * time.Millisecond
	}
	return d, nil
}

func (d *device) Capabilities() *provider.Capabilities { return &d.caps }

func (d *device) QPLimits(uint8, abi.QPCap) abi.QPCap {
	attr := &d.caps.Device.Base
	return abi.QPCap{MaxSendWR: attr.MaxQPWR, MaxRecvWR: attr.MaxQPWR, MaxSendSGE: attr.MaxSGE, MaxRecvSGE: attr.MaxSGE}
}

func (d *device) NewPD() (provider.Object, error) {
	pd, err := command.NewPD(d.dev, command.Driver{})
	if err != nil {
		return nil, err
	}
	return pd, nil
}

func (d *device) NewMR(spec command.MRSpec) (*command.MR, error) {
	return command.NewMR(d.dev, spec, command.Driver{}) // Never brief: pinning may wait for a disk.
}

func (d *device) NewMW(pd provider.Object, windowType uint8) (*command.MR, error) {
	return command.NewMW(d.dev, pd.Handle(), windowType, command.Driver{})
}

func (*device) Release() {}

// addressHandle is looked up by number when a datagram is transmitted, not when it is posted.
type addressHandle struct {
	command.Object
	number uint32
}

func (d *device) NewAH(pd provider.Object, attr abi.AHAttr, _ uint8) (provider.AH, error) {
	var resp abi.RxeCreateAHResp
	object, err := command.NewAH(d.dev, pd.Handle(), attr, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	return &addressHandle{object, resp.AHNum}, nil
}
