package command

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// QPSpec describes a queue pair.
type QPSpec struct {
	// UserHandle comes back in the QP's events.
	UserHandle         uint64
	Type               uint8
	PD, SendCQ, RecvCQ sys.Handle
	SRQ                *sys.Handle // nil for none
	Cap                abi.QPCap
}

// QP is the kernel's side of a queue pair.
type QP struct {
	Object
	number uint32
	// Granted is what the kernel reported. A provider that sizes its own queues overwrites it.
	Granted abi.QPCap
}

// NewQP creates a queue pair, in the RESET state.
func NewQP(dev *sys.Device, spec QPSpec, drv Driver) (QP, error) {
	qp := QP{Object: Object{Device: dev, how: destroyQP}}
	var srq sys.Attr
	if spec.SRQ != nil {
		srq = sys.Ref(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, *spec.SRQ)
	}
	err := call(dev, sys.Method{Object: abi.UVERBS_OBJECT_QP, ID: abi.UVERBS_METHOD_QP_CREATE}, drv,
		sys.New(abi.UVERBS_ATTR_CREATE_QP_HANDLE, &qp.handle),
		sys.Ref(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, spec.PD),
		sys.Ref(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, spec.SendCQ),
		sys.Ref(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, spec.RecvCQ),
		sys.Value(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, spec.UserHandle),
		sys.In(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.Bytes(&spec.Cap)),
		sys.Value(abi.UVERBS_ATTR_CREATE_QP_TYPE, uint64(spec.Type)),
		sys.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, abi.Bytes(&qp.Granted)),
		sys.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, abi.Bytes(&qp.number)),
		srq)
	if err == nil && qp.number >= 1<<24 {
		err = errors.Join(fmt.Errorf("the kernel gave the QP the number %#x, which has more than 24 bits", qp.number), qp.Destroy())
	}
	return qp, err
}

// Number returns the QP's number on the wire.
func (qp *QP) Number() uint32 { return qp.number }

// Cap returns the QP's capacities.
func (qp *QP) Cap() abi.QPCap { return qp.Granted }

// Modify applies the attributes that cmd's mask names.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	cmd.QPHandle = uint32(qp.handle)
	return qp.Device.Invoke(abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.Bytes(&cmd), nil, nil, nil)
}

// Query returns at least the attributes that mask names.
func (qp *QP) Query(mask uint32) (resp abi.QueryQPResp, err error) {
	cmd := abi.QueryQP{QPHandle: uint32(qp.handle), AttrMask: mask}
	err = qp.Device.Invoke(abi.IB_USER_VERBS_CMD_QUERY_QP, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil)
	return resp, err
}

// SetMulticast attaches the QP to a group, or detaches it.
func (qp *QP) SetMulticast(gid [16]byte, lid uint16, attached bool) error {
	verb := uint32(abi.IB_USER_VERBS_CMD_DETACH_MCAST)
	if attached {
		verb = abi.IB_USER_VERBS_CMD_ATTACH_MCAST
	}
	cmd := abi.AttachMcast{GID: gid, QPHandle: uint32(qp.handle), MLID: lid} // Both verbs have this layout.
	return qp.Device.Invoke(verb, abi.Bytes(&cmd), nil, nil, nil)
}

// NewAH creates an address handle.
func NewAH(dev *sys.Device, pd sys.Handle, attr abi.AHAttr, drv Driver) (Object, error) {
	cmd := abi.CreateAH{PDHandle: uint32(pd), Attr: attr}
	var resp abi.CreateAHResp
	err := dev.Invoke(abi.IB_USER_VERBS_CMD_CREATE_AH, abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out)
	return Object{dev, sys.Handle(resp.AHHandle), destroyAH}, err
}
