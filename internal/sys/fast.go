package sys

import (
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
)

// Commands that carry no driver data go by write, which is much cheaper than ioctl. The kernel refuses
// write once the process's credentials have changed (ib_safe_file_access), and from then on they go by ioctl.

// longestWrite is the size of the largest command that goes by write, which is MODIFY_QP.
const longestWrite = int(unsafe.Sizeof(abi.ModifyQP{}))

// TryWrite sends a command by write, or reports false if it must go by ioctl. If the command has a
// response, its first 8 bytes are replaced by the address of out.
func (d *Device) TryWrite(command uint32, in, out []byte) (done bool, err error) {
	if d.ioctlOnly.Load() || command&abi.IB_USER_VERBS_CMD_FLAG_EXTENDED != 0 || len(in) > longestWrite {
		return false, nil
	}
	size := unsafe.Sizeof(abi.CmdHdr{}) + uintptr(len(in))
	hdr := abi.CmdHdr{Command: command, InWords: uint16(size / 4), OutWords: uint16(len(out) / 4)}
	var errno syscall.Errno
	if len(out) == 0 {
		cmd := struct {
			hdr  abi.CmdHdr
			body [longestWrite]byte
		}{hdr: hdr}
		copy(cmd.body[:], in)
		errno = write(d.fd, unsafe.Pointer(&cmd), size, false)
	} else {
		cmd := struct {
			hdr      abi.CmdHdr
			response *byte // a Go pointer, which the runtime updates if the stack moves
			rest     [longestWrite]byte
		}{hdr: hdr, response: &out[0]}
		copy(cmd.rest[:], in[unsafe.Sizeof(cmd.response):])
		errno = write(d.fd, unsafe.Pointer(&cmd), size, false)
	}
	if errno == syscall.EACCES {
		d.ioctlOnly.Store(true)
	}
	return errno != syscall.EACCES && errno != syscall.EINTR, d.explainLoss(errnoErr(errno))
}

// Doorbell tells a software device to look at a QP's send ring. brief is as in CallLists:
// Linux 6.1 transmits within the call, so it suits only small requests.
func (d *Device) Doorbell(qp Handle, brief bool) error {
	const wqeSize = uint32(unsafe.Sizeof(abi.SendWR{}))
	var resp abi.PostSendResp
	if !d.ioctlOnly.Load() {
		// This is abi.PostSend with a Go pointer, which the runtime updates if the stack moves.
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
	return d.invokeByIoctl(abi.IB_USER_VERBS_CMD_POST_SEND, brief, abi.Bytes(&cmd), abi.Bytes(&resp), nil, nil)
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
	return d.invokeByIoctl(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, true, abi.Bytes(&cmd.body), nil, nil, nil)
}

func errnoErr(errno syscall.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
