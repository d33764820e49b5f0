package command

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// NewChannel creates a completion channel, and returns it with the fd by which a CQSpec names it.
func NewChannel(dev *sys.Device) (*sys.EventFile, sys.Handle, error) {
	var cmd abi.CreateCompChannel
	var resp abi.CreateCompChannelResp
	if err := dev.Invoke(abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil); err != nil {
		return nil, 0, err
	}
	file, err := sys.NewEventFile(int(resp.FD), "completion channel")
	return file, sys.Handle(resp.FD), err
}

// CQSpec describes a completion queue.
type CQSpec struct {
	// UserHandle comes back in the CQ's events.
	UserHandle    uint64
	Depth, Vector uint32
	Channel       *sys.Handle // nil for none
	Timestamps    bool
}

// CQ is the kernel's side of a completion queue.
type CQ struct {
	Object
	depth uint32
}

// NewCQ creates a completion queue.
func NewCQ(dev *sys.Device, spec CQSpec, drv Driver) (CQ, error) {
	cq := CQ{Object: Object{Device: dev, how: destroyCQ}}
	var channel, flags sys.Attr
	if spec.Timestamps {
		value := uint32(abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION)
		flags = sys.In(abi.UVERBS_ATTR_CREATE_CQ_FLAGS, abi.Bytes(&value))
	}
	if spec.Channel != nil {
		channel = sys.Ref(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, *spec.Channel)
	}
	err := call(dev, sys.Method{Object: abi.UVERBS_OBJECT_CQ, ID: abi.UVERBS_METHOD_CQ_CREATE}, drv,
		sys.New(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &cq.handle),
		sys.In(abi.UVERBS_ATTR_CREATE_CQ_CQE, abi.Bytes(&spec.Depth)),
		sys.Value(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, spec.UserHandle),
		sys.In(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, abi.Bytes(&spec.Vector)),
		sys.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, abi.Bytes(&cq.depth)),
		channel, flags)
	return cq, err
}

// Depth returns the depth that the kernel granted.
func (cq *CQ) Depth() int { return int(cq.depth) }

// Capacity returns the depth. A provider whose CQ is several rings has its own.
func (cq *CQ) Capacity() int { return cq.Depth() }

// Event does nothing. A provider whose device counts events has its own.
func (*CQ) Event() {}

// ResizeWith changes the CQ's depth.
func (cq *CQ) ResizeWith(depth uint32, drv Driver) error {
	cmd := abi.ResizeCQ{CQHandle: uint32(cq.handle), CQE: depth}
	var resp abi.ResizeCQResp
	if err := cq.Device.Invoke(abi.IB_USER_VERBS_CMD_RESIZE_CQ, abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out); err != nil {
		return err
	}
	cq.depth = resp.CQE
	return nil
}
