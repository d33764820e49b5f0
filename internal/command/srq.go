package command

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// SRQSpec describes a shared receive queue.
type SRQSpec struct {
	// UserHandle comes back in the SRQ's events.
	UserHandle    uint64
	PD            sys.Handle
	Depth, MaxSGE uint32
}

// SRQ is the kernel's side of a shared receive queue.
type SRQ struct {
	Object
	depth, maxSGE uint32
}

// NewSRQ creates a shared receive queue.
func NewSRQ(dev *sys.Device, spec SRQSpec, drv Driver) (SRQ, error) {
	srq := SRQ{Object: Object{Device: dev, how: destroySRQ}}
	var noLimit uint32
	err := call(dev, sys.Method{Object: abi.UVERBS_OBJECT_SRQ, ID: abi.UVERBS_METHOD_SRQ_CREATE}, drv,
		sys.New(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, &srq.handle),
		sys.Ref(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, spec.PD),
		sys.Value(abi.UVERBS_ATTR_CREATE_SRQ_TYPE, abi.IB_UVERBS_SRQT_BASIC),
		sys.Value(abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, spec.UserHandle),
		sys.In(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, abi.Bytes(&spec.Depth)),
		sys.In(abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE, abi.Bytes(&spec.MaxSGE)),
		sys.In(abi.UVERBS_ATTR_CREATE_SRQ_LIMIT, abi.Bytes(&noLimit)),
		sys.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, abi.Bytes(&srq.depth)),
		sys.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, abi.Bytes(&srq.maxSGE)))
	return srq, err
}

// Cap returns what the kernel granted.
func (srq *SRQ) Cap() (depth, maxSGE int) { return int(srq.depth), int(srq.maxSGE) }

// SetLimitWith arms the SRQ's limit event.
func (srq *SRQ) SetLimitWith(limit uint32, drv Driver) error {
	cmd := abi.ModifySRQ{SRQHandle: uint32(srq.handle), AttrMask: abi.IB_SRQ_LIMIT, SRQLimit: limit}
	return srq.Device.Invoke(abi.IB_USER_VERBS_CMD_MODIFY_SRQ, abi.Bytes(&cmd), nil, drv.In, drv.Out)
}

// Limit returns the armed limit, or zero.
func (srq *SRQ) Limit() (uint32, error) {
	cmd := abi.QuerySRQ{SRQHandle: uint32(srq.handle)}
	var resp abi.QuerySRQResp
	err := srq.Device.Invoke(abi.IB_USER_VERBS_CMD_QUERY_SRQ, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil)
	return resp.SRQLimit, err
}
