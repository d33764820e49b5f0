// Package efa is the provider for AWS's Elastic Fabric Adapter.
//
// The adapter has only datagrams, and completes them in any order. Its send queues are in its own
// memory. The kernel allocates its receive and completion queues.
package efa

import (
	"errors"
	"fmt"
	"os"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Driver describes this provider.
var Driver = provider.Driver{MinABI: abi.EFA_UVERBS_ABI_VERSION, MaxABI: abi.EFA_UVERBS_ABI_VERSION, Open: open}

type device struct {
	provider.Base
	context abi.EFAAllocContextResp
	attr    abi.EFAQueryDeviceResp
	qps     qpTable
}

func open(dev *sys.Device) (provider.Context, error) {
	d := &device{Base: provider.Base{Dev: dev}}
	d.qps.changed.L = &d.qps.mu
	// The kernel refuses a program that does not promise to respect these two limits.
	cmd := abi.EFAAllocContext{CompMask: abi.EFA_ALLOC_UCONTEXT_CMD_COMP_TX_BATCH | abi.EFA_ALLOC_UCONTEXT_CMD_COMP_MIN_SQ_WR}
	vectors, err := command.GetContext(dev, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&d.context)})
	if err != nil {
		return nil, err
	}
	const needed = abi.EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | abi.EFA_USER_CMDS_SUPP_UDATA_CREATE_AH
	if d.context.CmdsSuppUdataMask&needed != needed {
		return nil, fmt.Errorf("the efa driver does not report its limits and its address handles' numbers: %w", errors.ErrUnsupported)
	}
	if d.Caps.Device, err = command.QueryDevice(dev, command.Driver{Out: abi.Bytes(&d.attr)}); err != nil {
		return nil, err
	}
	if err := d.checkLimits(); err != nil {
		return nil, err
	}
	d.Caps.Vectors = int(vectors)
	d.describe()
	return d, nil
}

func (d *device) checkLimits() error {
	most := d.QPLimits(0, abi.QPCap{})
	if d.context.SubCQsPerCQ == 0 || most.MaxSendWR < max(uint32(d.context.MinSQWR), 1) || most.MaxRecvWR == 0 ||
		most.MaxSendSGE == 0 || most.MaxRecvSGE == 0 || d.Caps.Device.Base.MaxCQE == 0 {
		return fmt.Errorf("the kernel reported limits that no queue can meet: %+v, %+v, CQs of %d", d.context, d.attr, d.Caps.Device.Base.MaxCQE)
	}
	return nil
}

// describe fills in the capabilities, and lowers the kernel's limits to what can really be had.
func (d *device) describe() {
	c, base := &d.Caps, &d.Caps.Device.Base
	most := d.QPLimits(0, abi.QPCap{})
	base.MaxQPWR = min(most.MaxSendWR, most.MaxRecvWR)
	base.MaxSGE = min(most.MaxSendSGE, most.MaxRecvSGE)
	base.MaxSGERd = min(base.MaxSGERd, rdmaBuffers)
	base.MaxCQE = provider.FloorPow2(base.MaxCQE)

	ud := provider.Transport{Type: abi.IB_UVERBS_QPT_UD, Ops: provider.Ops(work.SendMessage, work.SendImm), Datagram: true, MaxQPN: maxQPN}
	srd := ud
	srd.Type, srd.RNRRetry = abi.IB_UVERBS_QPT_DRIVER, d.has(abi.EFA_QUERY_DEVICE_CAPS_RNR_RETRY)
	c.NoAccess = abi.IB_UVERBS_ACCESS_REMOTE_READ | abi.IB_UVERBS_ACCESS_REMOTE_WRITE | abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC | abi.IB_UVERBS_ACCESS_MW_BIND
	srd.RDMA = provider.RDMALimits{MaxLength: min(uint64(d.attr.MaxRDMASize), provider.MaxLength), MaxSGE: int(base.MaxSGERd)}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_READ) {
		srd.Ops |= provider.Ops(work.Read)
		c.NoAccess &^= abi.IB_UVERBS_ACCESS_REMOTE_READ
	}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE) {
		srd.Ops |= provider.Ops(work.Write, work.WriteImm)
		c.NoAccess &^= abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	}
	c.Transports = []provider.Transport{ud, srd}
	c.NoFlush, c.NoFlags = true, work.Fence|work.Solicited
	c.FixedCQDepth = 1 << 12 // The kernel needs contiguous memory for it: 128 KiB for each ring.
	c.NoEvents = !d.has(abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS)
}

func (d *device) has(capability uint32) bool { return d.attr.DeviceCaps&capability != 0 }

// QPLimits allows for rings being powers of two, and for the kernel counting a receive queue in SGEs.
func (d *device) QPLimits(_ uint8, want abi.QPCap) abi.QPCap {
	descriptors := provider.FloorPow2(min(d.attr.MaxRQWR, maxRing))
	return abi.QPCap{
		MaxSendWR:  provider.FloorPow2(min(d.attr.MaxSQWR, d.context.MaxLLQSize/wqeSize, maxRing)),
		MaxRecvWR:  descriptors / max(want.MaxRecvSGE, 1),
		MaxSendSGE: min(uint32(d.attr.MaxSQSGE), sendBuffers),
		MaxRecvSGE: min(uint32(d.attr.MaxRQSGE), descriptors),
	}
}

func (d *device) NewMR(spec command.MRSpec) (provider.MR, error) {
	return command.NewMR(d.Dev, spec, command.Driver{})
}

func (*device) NewMW(provider.Object, uint8, string) (provider.MR, error) {
	return nil, fmt.Errorf("EFA has no memory windows: %w", errors.ErrUnsupported)
}

func (*device) NewSRQ(command.SRQSpec, func()) (provider.SRQ, error) { return nil, errNoSRQ }

var errNoSRQ = fmt.Errorf("EFA has no shared receive queues: %w", errors.ErrUnsupported)

// addressHandle is looked up by number when a request is carried out, not when it is posted.
type addressHandle struct {
	command.Object
	number uint16
}

func (d *device) NewAH(pd provider.Object, attr abi.AHAttr, _ uint8) (provider.AH, error) {
	var resp abi.EFACreateAHResp
	object, err := command.NewAH(d.Dev, pd.Handle(), attr, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	return &addressHandle{object, resp.EFAAddressHandle}, nil
}

// wholePages rounds a size up as the kernel does. It maps device memory only at exactly that length.
func wholePages(size uint64) uint64 {
	page := uint64(os.Getpagesize())
	return (size + page - 1) / page * page
}

// checkRing refuses a mapping that is not the pages which a ring of this size takes.
func checkRing(name string, mapped, size uint64) error {
	if mapped != wholePages(size) {
		return fmt.Errorf("the kernel offered %d bytes for a %s of %d", mapped, name, size)
	}
	return nil
}

// doorbell is a 32-bit register in a page of the device's memory.
type doorbell struct {
	page *sys.Registers
	at   int
}

func mapDoorbell(dev *sys.Device, key uint64, offset uint32) (doorbell, error) {
	size := os.Getpagesize()
	if offset%4 != 0 || offset >= uint32(size) {
		return doorbell{}, fmt.Errorf("the kernel put a doorbell at offset %d, which is no word of its page", offset)
	}
	page, err := dev.MapRegisters(key, size)
	return doorbell{page, int(offset)}, err
}
