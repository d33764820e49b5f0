//go:build unix

// Package rxetest is a Soft-RoCE kernel that moves no data. It lets the provider run where there is
// no RDMA, and meet failures that a real kernel will not give on demand.
package rxetest

import (
	"math/bits"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Kernel is a sys.Kernel for one goroutine at a time.
type Kernel struct {
	// Fail, if set, is asked before each command and mapping that creates something, and its error is the result.
	Fail func() error
	// Spoil, if set, may change each ring's head before the provider sees it.
	Spoil func(*abi.RxeQueueBuf)
	// Rings holds every ring in the order of mapping: a QP's send ring comes before its receive ring.
	Rings []*abi.RxeQueueBuf
	// Objects counts those that exist.
	Objects int

	heads []abi.RxeQueueBuf
	pipes []int
}

type command []abi.IoctlAttr

func (c command) attr(id uint16) *abi.IoctlAttr {
	for i := range c {
		if c[i].AttrID == id {
			return &c[i]
		}
	}
	return new(abi.IoctlAttr)
}

// at returns what an attribute points to.
func at[T any](c command, id uint16) *T { return *(**T)(unsafe.Pointer(&c.attr(id).Data)) }

func (k *Kernel) fail() error {
	if k.Fail == nil {
		return nil
	}
	return k.Fail()
}

// Ioctl implements sys.Kernel.
func (k *Kernel) Ioctl(raw []byte) error {
	hdr := (*abi.IoctlHdr)(unsafe.Pointer(&raw[0]))
	c := command(unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&raw[unsafe.Sizeof(*hdr)])), hdr.NumAttrs))
	hasRings := hdr.ObjectID == abi.UVERBS_OBJECT_CQ || hdr.ObjectID == abi.UVERBS_OBJECT_QP
	if hdr.ObjectID == abi.UVERBS_OBJECT_PD || hdr.ObjectID == abi.UVERBS_OBJECT_MR || hasRings && hdr.MethodID != abi.UVERBS_METHOD_CQ_CREATE {
		k.Objects--
		return nil
	}
	if err := k.fail(); err != nil {
		return err
	}
	switch hdr.ObjectID {
	case abi.UVERBS_OBJECT_ASYNC_EVENT:
		fd, err := k.eventFile()
		c.attr(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).Data = uint64(fd)
		return err
	case abi.UVERBS_OBJECT_CQ:
		depth := uint32(c.attr(abi.UVERBS_ATTR_CREATE_CQ_CQE).Data)
		*at[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE) = depth
		at[abi.RxeCreateCQResp](c, abi.UVERBS_ATTR_UHW_OUT).MI = k.newRing(depth, 7)
	case abi.UVERBS_OBJECT_QP:
		want := *at[abi.QPCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP)
		*at[abi.QPCap](c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP) = want
		*at[abi.RxeCreateQPResp](c, abi.UVERBS_ATTR_UHW_OUT) = abi.RxeCreateQPResp{SQMI: k.newRing(want.MaxSendWR, 8), RQMI: k.newRing(want.MaxRecvWR, 6)}
	default:
		return k.deviceMethod(hdr.MethodID, c)
	}
	k.Objects++
	return nil
}

func (k *Kernel) deviceMethod(method uint16, c command) (err error) {
	switch method {
	case abi.UVERBS_METHOD_GET_CONTEXT:
		return nil
	case abi.UVERBS_METHOD_QUERY_PORT:
		at[abi.QueryPortRespEx](c, abi.UVERBS_ATTR_QUERY_PORT_RESP).LegacyResp.State = abi.IB_PORT_ACTIVE
		return nil
	}
	switch c.attr(abi.UVERBS_ATTR_WRITE_CMD).Data {
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		at[abi.ExQueryDeviceResp](c, abi.UVERBS_ATTR_CORE_OUT).Base = abi.QueryDeviceResp{
			MaxMRSize: 1 << 30, MaxCQE: 1 << 14, MaxQPWR: 1 << 14, MaxSGE: 1, PhysPortCnt: 1,
		}
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		at[abi.CreateCompChannelResp](c, abi.UVERBS_ATTR_CORE_OUT).FD, err = k.eventFile()
	case abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.IB_USER_VERBS_CMD_REG_MR:
		k.Objects++
	case abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.IB_USER_VERBS_CMD_QUERY_QP:
	default:
		return syscall.EOPNOTSUPP
	}
	return err
}

// eventFile returns an fd on which nothing ever arrives.
func (k *Kernel) eventFile() (uint32, error) {
	var ends [2]int
	if err := syscall.Pipe(ends[:]); err != nil {
		return 0, err
	}
	k.pipes = append(k.pipes, ends[1])
	return uint32(ends[0]), nil
}

func (k *Kernel) newRing(depth, log2Slot uint32) abi.RxeMmapInfo {
	slots := uint32(1) << bits.Len32(depth)
	k.heads = append(k.heads, abi.RxeQueueBuf{Log2ElemSize: log2Slot, IndexMask: slots - 1})
	return abi.RxeMmapInfo{Offset: uint64(len(k.heads) - 1), Size: uint32(unsafe.Sizeof(abi.RxeQueueBuf{})) + slots<<log2Slot}
}

// Mmap implements sys.Kernel.
func (k *Kernel) Mmap(offset uint64, length int, _ sys.Protection) ([]byte, error) {
	if err := k.fail(); err != nil {
		return nil, err
	}
	mapping, err := sys.MapAnonymous(length)
	if err != nil {
		return nil, err
	}
	head := (*abi.RxeQueueBuf)(unsafe.Pointer(&mapping.Bytes[0]))
	*head = k.heads[offset]
	if k.Spoil != nil {
		k.Spoil(head)
	}
	k.Rings = append(k.Rings, head)
	return mapping.Bytes, nil
}

// Close implements sys.Kernel.
func (k *Kernel) Close() error {
	for _, fd := range k.pipes {
		_ = syscall.Close(fd)
	}
	k.pipes = nil
	return nil
}
