// Package siw is the provider for Soft-iWARP.
package siw

import (
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes this provider.
var Driver = provider.Driver{MinABI: abi.SIW_ABI_VERSION, MaxABI: abi.SIW_ABI_VERSION, Open: open}

type device struct {
	dev  *sys.Device
	caps provider.Capabilities
}

func open(dev *sys.Device) (provider.Context, error) {
	var resp abi.SIWAllocContextResp
	vectors, err := command.GetContext(dev, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	attr, err := command.QueryDevice(dev, command.Driver{})
	if err != nil {
		return nil, err
	}
	return &device{dev: dev, caps: provider.Capabilities{
		Device:  attr,
		Vectors: int(vectors),
		// Invalidation is for the kernel's own users: a program's completion never shows it, and
		// there is no window to revoke.
		Transports: []provider.Transport{{Type: abi.IB_UVERBS_QPT_RC, Ops: provider.Ops(work.SendMessage, work.Write, work.Read)}},
		Unsignaled: true,
		IWARP:      true,
		EarlyFree:  true,
		// This takes 512 KiB of the kernel's memory.
		FixedCQDepth: 1 << 14,
		// The last WQE is never reported, but a QP has let go of its SRQ once Modify has failed it.
		LastWQEGrace: time.Nanosecond,
	}}, nil
}

func (d *device) Capabilities() *provider.Capabilities { return &d.caps }

func (d *device) QPLimits(uint8, abi.QPCap) abi.QPCap {
	attr := &d.caps.Device.Base
	sges := min(attr.MaxSGE, abi.SIW_MAX_SGE)
	return abi.QPCap{MaxSendWR: min(attr.MaxQPWR, maxSendDepth) - spareEntries, MaxRecvWR: attr.MaxQPWR - spareEntries, MaxSendSGE: sges, MaxRecvSGE: sges}
}

func (d *device) NewPD() (provider.Object, error) {
	pd, err := command.NewPD(d.dev, command.Driver{})
	if err != nil {
		return nil, err
	}
	return pd, nil
}

func (d *device) NewMR(spec command.MRSpec) (*command.MR, error) {
	switch {
	case spec.DMABuf != nil:
		return nil, lacks("dma-buf regions")
	case spec.IOVA != spec.Start: // The kernel would accept it, and ignore it.
		return nil, lacks("choice of IOVA; leave it zero")
	}
	var cmd abi.SIWRegMR
	var resp abi.SIWRegMRResp
	return command.NewMR(d.dev, spec, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)})
}

func (*device) NewMW(provider.Object, uint8) (*command.MR, error) { return nil, lacks("windows") }

func (*device) NewAH(provider.Object, abi.AHAttr, uint8) (provider.AH, error) {
	return nil, lacks("address handles")
}

func (*device) Release() {}

func lacks(what string) error {
	return fmt.Errorf("%w: Soft-iWARP has no %s", errors.ErrUnsupported, what)
}
