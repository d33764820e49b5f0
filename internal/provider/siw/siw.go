// Package siw is the provider for Soft-iWARP.
package siw

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes this provider.
var Driver = provider.Driver{MinABI: abi.SIW_ABI_VERSION, MaxABI: abi.SIW_ABI_VERSION, Open: open}

type device struct{ provider.Base }

func open(dev *sys.Device) (provider.Context, error) {
	d := &device{provider.Base{Dev: dev, Caps: provider.Capabilities{
		// SendInvalidate is left out: siw has no windows, and reports an invalidation only to the kernel's own users.
		Transports:       []provider.Transport{{Type: abi.IB_UVERBS_QPT_RC, Ops: provider.Ops(work.SendMessage, work.Write, work.Read)}},
		Unsignaled:       true,
		IWARP:            true,
		ExtraCompletions: extraCompletions,
		FixedCQDepth:     1 << 14, // This takes 512 KiB of the kernel's memory.
	}}}
	var resp abi.SIWAllocContextResp
	return d, d.Open(command.Driver{Out: abi.Bytes(&resp)})
}

// extraCompletions allows for the requests in progress, and for the reads that await an answer. In Linux
// 6.1 and 6.12, siw_activate_tx and siw_rqe_get free a request's slot as they begin it.
func extraCompletions(readDepth int) (sends, recvs int) {
	recvs = provider.GateSlack + 2
	return recvs + int(provider.CeilPow2(uint32(readDepth))), recvs
}

func (d *device) QPLimits(uint8, abi.QPCap) abi.QPCap {
	attr := &d.Caps.Device.Base
	sges := min(attr.MaxSGE, abi.SIW_MAX_SGE)
	return abi.QPCap{MaxSendWR: min(attr.MaxQPWR, maxSendDepth) - spareEntries, MaxRecvWR: attr.MaxQPWR - spareEntries, MaxSendSGE: sges, MaxRecvSGE: sges}
}

func (d *device) NewMR(spec command.MRSpec) (provider.MR, error) {
	switch {
	case spec.DMABuf != nil:
		return nil, errs.Unsupported("Soft-iWARP has no dma-buf regions")
	case spec.IOVA != spec.Start: // In Linux 6.1 and 6.12, siw_reg_user_mr would accept it and ignore it.
		return nil, errs.Unsupported("Soft-iWARP has no choice of IOVA; leave it zero")
	}
	var cmd abi.SIWRegMR
	var resp abi.SIWRegMRResp
	return command.NewMR(d.Dev, spec, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)})
}

func (*device) NewMW(provider.Object, uint8, string) (provider.MR, error) {
	return nil, errs.Unsupported("Soft-iWARP has no windows")
}

func (*device) NewAH(provider.Object, abi.AHAttr, uint8) (provider.AH, error) {
	return nil, errs.Unsupported("Soft-iWARP has no address handles")
}
