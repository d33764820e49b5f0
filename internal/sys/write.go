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

// TryWrite sends a command by write, or reports false if it must go by ioctl. brief is as in CallLists.
// If the command has a response, its first 8 bytes are replaced by the address of out.
func (d *Device) TryWrite(command uint32, brief bool, in, out []byte) (done bool, err error) {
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
		errno = write(d.fd, unsafe.Pointer(&cmd), size, brief)
	} else {
		cmd := struct {
			hdr      abi.CmdHdr
			response *byte // a Go pointer, which the runtime updates if the stack moves
			rest     [longestWrite]byte
		}{hdr: hdr, response: &out[0]}
		copy(cmd.rest[:], in[unsafe.Sizeof(cmd.response):])
		errno = write(d.fd, unsafe.Pointer(&cmd), size, brief)
	}
	switch errno {
	case 0:
		return true, nil
	case syscall.EACCES:
		d.ioctlOnly.Store(true)
		return false, nil
	}
	return errno != syscall.EINTR, d.explainLoss(errno)
}

// Invoke runs one of the write ABI's commands, by write if it can and otherwise by ioctl.
func (d *Device) Invoke(command uint32, in, out, driverIn, driverOut []byte) error {
	return d.invoke(command, false, in, out, driverIn, driverOut)
}

func (d *Device) invoke(command uint32, brief bool, in, out, driverIn, driverOut []byte) error {
	if len(driverIn)+len(driverOut) == 0 {
		if done, err := d.TryWrite(command, brief, in, out); done {
			return err
		}
	}
	return d.CallLists(Method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE}, brief, []Attr{
		Value(abi.UVERBS_ATTR_WRITE_CMD, uint64(command)),
		In(abi.UVERBS_ATTR_CORE_IN, in), Out(abi.UVERBS_ATTR_CORE_OUT, out),
		In(abi.UVERBS_ATTR_UHW_IN, driverIn), Out(abi.UVERBS_ATTR_UHW_OUT, driverOut),
	})
}

// Doorbell tells a software device to look at a QP's send ring. brief is as in CallLists:
// in Linux 6.1 rxe_post_send transmits within the call, so brief suits only small requests.
func (d *Device) Doorbell(qp Handle, brief bool) error {
	cmd := abi.PostSend{QPHandle: uint32(qp), WQESize: uint32(unsafe.Sizeof(abi.SendWR{}))}
	return d.invoke(abi.IB_USER_VERBS_CMD_POST_SEND, brief, abi.Bytes(&cmd), abi.Bytes(&abi.PostSendResp{}), nil, nil)
}

// Arm asks for an event at a CQ's next completion, or its next solicited one.
func (d *Device) Arm(cq Handle, solicitedOnly bool) error {
	cmd := abi.ReqNotifyCQ{CQHandle: uint32(cq)}
	if solicitedOnly {
		cmd.SolicitedOnly = 1
	}
	return d.invoke(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, true, abi.Bytes(&cmd), nil, nil, nil)
}

func errnoErr(errno syscall.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
