package command

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// destructor is how one kind of object is destroyed.
type destructor struct {
	method sys.Method
	handle uint16
	// Kinds that raise events must be given room for a count of them.
	resp     uint16
	respSize int
}

var (
	destroyPD  = &destructor{method: sys.Method{Object: abi.UVERBS_OBJECT_PD, ID: abi.UVERBS_METHOD_PD_DESTROY}, handle: abi.UVERBS_ATTR_DESTROY_PD_HANDLE}
	destroyMR  = &destructor{method: sys.Method{Object: abi.UVERBS_OBJECT_MR, ID: abi.UVERBS_METHOD_MR_DESTROY}, handle: abi.UVERBS_ATTR_DESTROY_MR_HANDLE}
	destroyMW  = &destructor{method: sys.Method{Object: abi.UVERBS_OBJECT_MW, ID: abi.UVERBS_METHOD_MW_DESTROY}, handle: abi.UVERBS_ATTR_DESTROY_MW_HANDLE}
	destroyAH  = &destructor{method: sys.Method{Object: abi.UVERBS_OBJECT_AH, ID: abi.UVERBS_METHOD_AH_DESTROY}, handle: abi.UVERBS_ATTR_DESTROY_AH_HANDLE}
	destroyCQ  = &destructor{sys.Method{Object: abi.UVERBS_OBJECT_CQ, ID: abi.UVERBS_METHOD_CQ_DESTROY}, abi.UVERBS_ATTR_DESTROY_CQ_HANDLE, abi.UVERBS_ATTR_DESTROY_CQ_RESP, 8}
	destroyQP  = &destructor{sys.Method{Object: abi.UVERBS_OBJECT_QP, ID: abi.UVERBS_METHOD_QP_DESTROY}, abi.UVERBS_ATTR_DESTROY_QP_HANDLE, abi.UVERBS_ATTR_DESTROY_QP_RESP, 4}
	destroySRQ = &destructor{sys.Method{Object: abi.UVERBS_OBJECT_SRQ, ID: abi.UVERBS_METHOD_SRQ_DESTROY}, abi.UVERBS_ATTR_DESTROY_SRQ_HANDLE, abi.UVERBS_ATTR_DESTROY_SRQ_RESP, 4}
)

// Object is something that the kernel created.
type Object struct {
	Device *sys.Device
	handle sys.Handle
	how    *destructor
}

// Handle returns the kernel's name for the object.
func (o *Object) Handle() sys.Handle { return o.handle }

// Destroy destroys the kernel's object. Programs close QPs and regions often, so those go by write if they can.
func (o *Object) Destroy() (err error) {
	var resp [8]byte
	done := false
	switch o.how {
	case destroyQP:
		done, err = o.Device.TryWrite(abi.IB_USER_VERBS_CMD_DESTROY_QP, false, abi.Bytes(&abi.DestroyQP{QPHandle: uint32(o.handle)}), resp[:o.how.respSize])
	case destroyMR:
		done, err = o.Device.TryWrite(abi.IB_USER_VERBS_CMD_DEREG_MR, false, abi.Bytes(&abi.DeregMR{MRHandle: uint32(o.handle)}), nil)
	}
	if done {
		return err
	}
	return o.Device.Call(o.how.method, sys.Ref(o.how.handle, o.handle), sys.Out(o.how.resp, resp[:o.how.respSize]))
}

// Release does nothing: a plain object has no memory in user space.
func (*Object) Release() {}
