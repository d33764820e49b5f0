package sys

import (
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
)

// The two commands of the data path go by write, which is much cheaper than ioctl. The kernel
// refuses write once the process's credentials have changed, and then they go by ioctl for good.

// Doorbell tells a software device to look at a QP's send ring. A brief call keeps its
// processor, which is cheaper but holds up the collector; some kernels transmit in the caller.
func (d *Device) Doorbell(qp Handle, brief bool) error {
	const wqeSize = uint32(unsafe.Sizeof(abi.SendWR{}))
	var resp abi.PostSendResp
	if !d.ioctlOnly.Load() {
		// This is abi.PostSend with a true pointer, which the runtime updates if the stack moves.
		cmd := struct {
			hdr                             abi.CmdHdr
			response                        *abi.PostSendResp
			qp, wrCount, sgeCount, wqeBytes uint32
		}{response: &resp, qp: uint32(qp), wqeBytes: wqeSize}
		cmd.hdr = abi.CmdHdr{Command: abi.IB_USER_VERBS_CMD_POST_SEND, InWords: uint16(unsafe.Sizeof(cmd) / 4), OutWords: 1}
		if errno := write(d.fd, unsafe.Pointer(&cmd), unsafe.Sizeof(cmd), brief); errno != syscall.EACCES {
			return errnoErr(errno)
		}
		d.ioctlOnly.Store(true)
	}
	cmd := abi.PostSend{QPHandle: uint32(qp), WQESize: wqeSize}
	return d.invokeBriefly(abi.IB_USER_VERBS_CMD_POST_SEND, brief, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil)
}

// Arm asks for an event at a CQ's next completion, or its next solicited one.
func (d *Device) Arm(cq Handle, solicitedOnly bool) error {
	cmd := struct {
		hdr  abi.CmdHdr
		body abi.ReqNotifyCQ
	}{body: abi.ReqNotifyCQ{CQHandle: uint32(cq)}}
	if solicitedOnly {
		cmd.body.SolicitedOnly = 1
	}
	if !d.ioctlOnly.Load() {
		cmd.hdr = abi.CmdHdr{Command: abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, InWords: uint16(unsafe.Sizeof(cmd) / 4)}
		if errno := write(d.fd, unsafe.Pointer(&cmd), unsafe.Sizeof(cmd), true); errno != syscall.EACCES {
			return errnoErr(errno)
		}
		d.ioctlOnly.Store(true)
	}
	return d.invokeBriefly(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, true, abi.Bytes(&cmd.body), nil, nil, nil)
}

func errnoErr(errno syscall.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
