// Package mlx5 is the provider for NVIDIA's ConnectX adapters, from ConnectX-4 on, on InfiniBand and RoCE.
//
// Every queue is a ring in this process's memory, which the kernel pins. A small record beside it
// tells the adapter how far the process has got, and a store to a page of the adapter's own memory,
// a UAR, makes it look. All that the adapter reads and writes is big-endian.
package mlx5

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes this provider.
var Driver = provider.Driver{MinABI: abi.MLX5_IB_UVERBS_ABI_VERSION, MaxABI: abi.MLX5_IB_UVERBS_ABI_VERSION, Open: open}

// max24 is the largest number of a QP or CQ, and the mask for the fields that hold one.
const max24 = 1<<24 - 1

type device struct {
	provider.Base
	limits limits
	// hasECE means that the firmware has enhanced connection establishment.
	hasECE bool
	// scatters is false if the user has turned off scatter to CQE, by the variable that libmlx5 reads.
	scatters bool

	doorbells doorbells
	records   records
	spareRing atomic.Pointer[sys.Mapping]
	qps       qpTable
	// regions holds a *region for each local key that allows a receive.
	regions sync.Map
}

func open(dev *sys.Device) (provider.Context, error) {
	// The kernel checks the numbers of registers, though it sets none aside when UARs are dynamic.
	req := abi.Mlx5AllocUcontextReq{
		TotalNumBfregs: 16, NumLowLatencyBfregs: 4, MaxCQEVersion: 1, LibCaps: abi.MLX5_LIB_CAP_4K_UAR | abi.MLX5_LIB_CAP_DYN_UAR,
	}
	var resp abi.Mlx5AllocUcontextResp
	d := &device{Base: provider.Base{Dev: dev}, scatters: os.Getenv("MLX5_SCATTER_TO_CQE") != "0"}
	err := d.Open(command.Driver{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	switch {
	case err != nil:
		return nil, err
	case resp.TotBfregs != 0:
		return nil, fmt.Errorf("%w: the mlx5 driver has no dynamic UARs; use a newer kernel", errors.ErrUnsupported)
	case resp.CQEVersion != 1:
		return nil, fmt.Errorf("%w: the adapter's completions have format %d, and the provider reads format 1, which ConnectX-4 and later have",
			errors.ErrUnsupported, resp.CQEVersion)
	}
	d.Caps, d.hasECE = capabilities(&d.Caps.Device, d.Caps.Vectors), resp.CompMask&abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE != 0
	if d.limits, err = newLimits(&resp, &d.Caps.Device.Base); err != nil {
		return nil, err
	}
	if err := d.doorbells.open(dev, &resp); err != nil {
		return nil, err
	}
	d.qps.entries.Store(new([]atomic.Pointer[QP]))
	return d, nil
}

func capabilities(attr *abi.ExQueryDeviceResp, vectors int) provider.Capabilities {
	ud := provider.Ops(work.SendMessage, work.SendImm)
	uc := ud | provider.Ops(work.Write, work.WriteImm)
	var rc provider.OpSet
	if attr.Base.DeviceCapFlags&abi.IB_UVERBS_DEVICE_MEM_WINDOW != 0 {
		uc |= provider.Ops(work.Bind, work.LocalInvalidate)
	}
	if attr.Base.AtomicCap != abi.IB_ATOMIC_NONE {
		rc = provider.Ops(work.CompareSwap, work.FetchAdd)
	}
	return provider.Capabilities{
		Device:  *attr,
		Vectors: vectors,
		Transports: []provider.Transport{
			{Type: abi.IB_UVERBS_QPT_RC, Ops: rc | uc | provider.Ops(work.SendInvalidate, work.Read)},
			{Type: abi.IB_UVERBS_QPT_UC, Ops: uc},
			{Type: abi.IB_UVERBS_QPT_UD, Ops: ud, Datagram: true},
		},
		Unsignaled:       true,
		UnguardedWindows: true,
		InterfaceMTU:     true,
		NoSQD:            true,
		MaxWindow:        maxWindow,
		Timestamps:       attr.HCACoreClock != 0 && attr.TimestampMask != 0,
	}
}

func (d *device) NewPD() (provider.Object, error) {
	var resp abi.Mlx5AllocPDResp // Nothing needs the number, but the kernel writes it regardless.
	return command.NewPD(d.Dev, command.Driver{Out: abi.Bytes(&resp)})
}

func (d *device) NewMW(pd provider.Object, windowType uint8, _ string) (provider.MR, error) {
	return command.NewMW(d.Dev, pd.Handle(), windowType, command.Driver{})
}

func (d *device) Release() {
	d.doorbells.release()
	for _, page := range d.records.pages {
		page.Unmap()
	}
	sys.UnmapBoth(d.spareRing.Swap(nil), nil)
}
