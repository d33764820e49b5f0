package command

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// NewPD creates a protection domain.
func NewPD(dev *sys.Device, drv Driver) (*Object, error) {
	var cmd abi.AllocPD
	var resp abi.AllocPDResp
	if err := dev.Invoke(abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out); err != nil {
		return nil, err
	}
	return &Object{dev, sys.Handle(resp.PDHandle), destroyPD}, nil
}

// MRSpec describes a memory region. The caller keeps the memory pinned.
type MRSpec struct {
	PD                  sys.Handle
	Start, Length, IOVA uint64
	Access              uint32
	// DMABuf is nil, or the fd of a dma-buf, in which Start is then an offset.
	DMABuf *sys.Handle
}

// MR is a memory region, or a window, which has no LKey.
type MR struct {
	Object
	LKey, RKey uint32
}

// Keys returns LKey and RKey.
func (mr *MR) Keys() (lkey, rkey uint32) { return mr.LKey, mr.RKey }

// NewMR registers memory.
func NewMR(dev *sys.Device, spec MRSpec, drv Driver) (*MR, error) {
	if spec.DMABuf != nil {
		return newDMABufMR(dev, spec, drv)
	}
	cmd := abi.RegMR{Start: spec.Start, Length: spec.Length, HCAVA: spec.IOVA, PDHandle: uint32(spec.PD), AccessFlags: spec.Access}
	var resp abi.RegMRResp
	if err := dev.Invoke(abi.IB_USER_VERBS_CMD_REG_MR, abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out); err != nil {
		return nil, err
	}
	return &MR{Object{dev, sys.Handle(resp.MRHandle), destroyMR}, resp.LKey, resp.RKey}, nil
}

func newDMABufMR(dev *sys.Device, spec MRSpec, drv Driver) (*MR, error) {
	mr := &MR{Object: Object{Device: dev, how: destroyMR}}
	err := call(dev, sys.Method{Object: abi.UVERBS_OBJECT_MR, ID: abi.UVERBS_METHOD_REG_DMABUF_MR}, drv,
		sys.New(abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE, &mr.handle),
		sys.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, abi.Bytes(&mr.LKey)),
		sys.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, abi.Bytes(&mr.RKey)),
		sys.Ref(abi.UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, spec.PD),
		sys.Value(abi.UVERBS_ATTR_REG_DMABUF_MR_OFFSET, spec.Start),
		sys.Value(abi.UVERBS_ATTR_REG_DMABUF_MR_LENGTH, spec.Length),
		sys.Value(abi.UVERBS_ATTR_REG_DMABUF_MR_IOVA, spec.IOVA),
		sys.In(abi.UVERBS_ATTR_REG_DMABUF_MR_FD, abi.Bytes(spec.DMABuf)),
		sys.In(abi.UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, abi.Bytes(&spec.Access)))
	if err != nil {
		return nil, err
	}
	return mr, nil
}

// Reregister changes the parts of the region that flags name, and updates its keys.
func (mr *MR) Reregister(flags uint32, spec MRSpec) error {
	cmd := abi.ReregMR{
		MRHandle: uint32(mr.handle), Flags: flags,
		Start: spec.Start, Length: spec.Length, HCAVA: spec.IOVA, PDHandle: uint32(spec.PD), AccessFlags: spec.Access,
	}
	var resp abi.ReregMRResp
	if err := mr.Device.Invoke(abi.IB_USER_VERBS_CMD_REREG_MR, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil); err != nil {
		return err
	}
	mr.LKey, mr.RKey = resp.LKey, resp.RKey
	return nil
}

// NewMW creates a memory window.
func NewMW(dev *sys.Device, pd sys.Handle, windowType uint8, drv Driver) (*MR, error) {
	cmd := abi.AllocMW{PDHandle: uint32(pd), MWType: windowType}
	var resp abi.AllocMWResp
	if err := dev.Invoke(abi.IB_USER_VERBS_CMD_ALLOC_MW, abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out); err != nil {
		return nil, err
	}
	return &MR{Object: Object{dev, sys.Handle(resp.MWHandle), destroyMW}, RKey: resp.RKey}, nil
}
