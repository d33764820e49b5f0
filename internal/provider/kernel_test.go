//go:build linux

package provider_test

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"os"
	"reflect"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// kernel answers for any of the drivers, and checks nothing. All that it says goes through tell,
// which can make it false.
type kernel struct {
	driver sys.DriverID
	tell   func(name string, statement []byte)

	objects int
	lastQP  uint32
	// anyQP answers every query of a QP. It is settled at the start, because the library also asks in the background.
	anyQP abi.QueryQPResp
	// heads holds the head of each Soft-RoCE ring, by its key.
	heads map[uint64]abi.RxeQueueBuf
	// cq is the newest CQ's ring, and rings holds all that are mapped for reading, that one too.
	cq    []byte
	rings [][]byte
	// newCQ is set while the next mapping is a CQ's.
	newCQ  bool
	events int

	fds    []int
	guards []unsafe.Pointer
}

var pageSize = os.Getpagesize()

func wholePages(n int) int { return (n + pageSize - 1) / pageSize * pageSize }

type command []abi.IoctlAttr

func (c command) attr(id uint16) *abi.IoctlAttr {
	for i := range c {
		if c[i].AttrID == id {
			return &c[i]
		}
	}
	return new(abi.IoctlAttr)
}

func pointee(address *uint64, length int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(address)), length)
}

func get[T any](c command, id uint16) (v T) {
	if a := c.attr(id); a.Len > 8 {
		copy(abi.Bytes(&v), pointee(&a.Data, int(a.Len)))
	} else {
		copy(abi.Bytes(&v), abi.Bytes(&a.Data))
	}
	return v
}

func put[T any](k *kernel, c command, id uint16, v T) {
	k.tell(reflect.TypeFor[T]().Name(), abi.Bytes(&v))
	a := c.attr(id)
	copy(pointee(&a.Data, int(a.Len)), abi.Bytes(&v))
}

func (k *kernel) Ioctl(raw []byte) (err error) {
	hdr := (*abi.IoctlHdr)(unsafe.Pointer(&raw[0]))
	c := command(unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&raw[unsafe.Sizeof(*hdr)])), hdr.NumAttrs))
	switch (sys.Method{Object: hdr.ObjectID, ID: hdr.MethodID}) {
	case sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_INVOKE_WRITE}:
		return k.verb(c)
	case sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_GET_CONTEXT}:
		k.getContext(c)
	case sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_PORT}:
		put(k, c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortRespEx{LegacyResp: abi.QueryPortResp{
			State: abi.IB_PORT_ACTIVE, MaxMsgSz: 1 << 20, GIDTblLen: 2, PKeyTblLen: 1, ActiveMTU: abi.IB_MTU_4096, LID: 1, LinkLayer: abi.IB_LINK_LAYER_INFINIBAND,
		}})
	case sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_GID_ENTRY}:
		put(k, c, abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, abi.GIDEntry{GID: gid.As16(), PortNum: 1})
	case sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_GID_TABLE}:
		put(k, c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, abi.GIDEntry{GID: gid.As16(), PortNum: 1})
		put(k, c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(1))
	case sys.Method{Object: abi.UVERBS_OBJECT_ASYNC_EVENT, ID: abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC}:
		var fd int
		fd, k.events, err = k.pipe()
		c.attr(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).Data = uint64(fd)
	case sys.Method{Object: abi.UVERBS_OBJECT_CQ, ID: abi.UVERBS_METHOD_CQ_CREATE}:
		k.createCQ(c)
	case sys.Method{Object: abi.UVERBS_OBJECT_QP, ID: abi.UVERBS_METHOD_QP_CREATE}:
		k.createQP(c)
	case sys.Method{Object: abi.UVERBS_OBJECT_SRQ, ID: abi.UVERBS_METHOD_SRQ_CREATE}:
		k.createSRQ(c)
	case sys.Method{Object: abi.MLX5_IB_OBJECT_UAR, ID: abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC}:
		k.objects++
		put(k, c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uarLength(pageSize))
		put(k, c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, uint32(1))
	default: // All else destroys something.
		k.objects--
	}
	return err
}

type uarLength uint32

var gid = netip.MustParseAddr("fe80::1")

func (k *kernel) pipe() (theirs, ours int, err error) {
	var ends [2]int
	if err := syscall.Pipe2(ends[:], syscall.O_CLOEXEC); err != nil {
		return 0, 0, err
	}
	k.fds = append(k.fds, ends[1])
	return ends[0], ends[1], nil
}

func (k *kernel) getContext(c command) {
	put(k, c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
	k.anyQP = abi.QueryQPResp{QPState: abi.IB_QPS_RTS, PathMTU: abi.IB_MTU_4096, PortNum: 1}
	k.tell("QP", abi.Bytes(&k.anyQP))
	switch k.driver {
	case abi.RDMA_DRIVER_MLX5:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5AllocUcontextResp{
			BFRegSize: 512, MaxSQDescSz: 1024, MaxRQDescSz: 512, MaxSendWQEBB: 1024, MaxRecvWR: 1024, CQEVersion: 1, NumUARsPerPage: 1,
		})
	case abi.RDMA_DRIVER_EFA:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.EFAAllocContextResp{
			CmdsSuppUdataMask: abi.EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | abi.EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
			SubCQsPerCQ:       2, InlineBufSize: 32, MaxLLQSize: 1 << 14, MaxTxBatch: 2, MinSQWR: 4,
		})
	}
}

func (k *kernel) verb(c command) error {
	switch c.attr(abi.UVERBS_ATTR_WRITE_CMD).Data {
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		put(k, c, abi.UVERBS_ATTR_CORE_OUT, abi.ExQueryDeviceResp{Base: abi.QueryDeviceResp{
			MaxMRSize: 1 << 30, MaxCQE: 1024, MaxQPWR: 1024, MaxSGE: 4, MaxSGERd: 1, MaxSRQ: 1, MaxSRQWR: 1024, MaxSRQSGE: 4, MaxPKeys: 1, PhysPortCnt: 1,
		}})
		if k.driver == abi.RDMA_DRIVER_EFA {
			put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.EFAQueryDeviceResp{
				MaxSQWR: 256, MaxRQWR: 1024, MaxSQSGE: 2, MaxRQSGE: 3, DeviceCaps: abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS,
			})
		}
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		fd, _, err := k.pipe() // A false fd would be some other part of the test's.
		binary.NativeEndian.PutUint32(pointee(&c.attr(abi.UVERBS_ATTR_CORE_OUT).Data, 4), uint32(fd))
		return err
	case abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.IB_USER_VERBS_CMD_CREATE_AH:
		k.objects++
	case abi.IB_USER_VERBS_CMD_REG_MR:
		k.objects++
		put(k, c, abi.UVERBS_ATTR_CORE_OUT, abi.RegMRResp{LKey: 1, RKey: 1})
	case abi.IB_USER_VERBS_CMD_RESIZE_CQ:
		depth := get[abi.ResizeCQ](c, abi.UVERBS_ATTR_CORE_IN).CQE
		k.newCQ = true
		put(k, c, abi.UVERBS_ATTR_CORE_OUT, abi.ResizeCQResp{CQE: depth})
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.RxeResizeCQResp{MI: k.rxeRing(depth, rxeCQShift)})
	case abi.IB_USER_VERBS_CMD_QUERY_QP:
		out := c.attr(abi.UVERBS_ATTR_CORE_OUT)
		copy(pointee(&out.Data, int(out.Len)), abi.Bytes(&k.anyQP))
	case abi.IB_USER_VERBS_CMD_QUERY_SRQ:
		put(k, c, abi.UVERBS_ATTR_CORE_OUT, abi.QuerySRQResp{})
	}
	return nil
}

// powerAbove returns the least power of two above n, up to 2^20.
func powerAbove(n uint32) uint32 { return 1 << min(bits.Len32(n), 20) }

const (
	rxeHeadSize = uint32(unsafe.Sizeof(abi.RxeQueueBuf{}))
	rxeCQShift  = 6
)

func (k *kernel) rxeRing(depth, shift uint32) abi.RxeMmapInfo {
	key, slots := uint64(len(k.heads)+1), powerAbove(depth)
	k.heads[key] = abi.RxeQueueBuf{Log2ElemSize: shift, IndexMask: slots - 1}
	return abi.RxeMmapInfo{Offset: key, Size: rxeHeadSize + slots<<shift}
}

func (k *kernel) createCQ(c command) {
	k.objects++
	depth := get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)
	put(k, c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, depth)
	switch k.newCQ = true; k.driver {
	case abi.RDMA_DRIVER_RXE:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.RxeCreateCQResp{MI: k.rxeRing(depth, rxeCQShift)})
	case abi.RDMA_DRIVER_SIW:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.SIWCreateCQResp{NumCQE: powerAbove(depth - 1)})
	case abi.RDMA_DRIVER_MLX5:
		cmd := get[abi.Mlx5CreateCQ](c, abi.UVERBS_ATTR_UHW_IN)
		k.newCQ, k.cq = false, pointee(&cmd.BufAddr, int((depth+1)*cmd.CQESize))
		k.rings = append(k.rings, k.cq)
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5CreateCQResp{CQN: 1})
	case abi.RDMA_DRIVER_EFA:
		cmd := get[abi.EFACreateCQ](c, abi.UVERBS_ATTR_UHW_IN)
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.EFACreateCQResp{
			CompMask: abi.EFA_CREATE_CQ_RESP_DB_OFF, QMmapSize: uint64(wholePages(int(depth) * int(cmd.CQEntrySize) * int(cmd.NumSubCQs))),
		})
	}
}

func (k *kernel) createQP(c command) {
	k.objects++
	k.lastQP++
	want := get[abi.QPCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP)
	put(k, c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, want)
	put(k, c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, k.lastQP)
	switch k.driver {
	case abi.RDMA_DRIVER_RXE:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.RxeCreateQPResp{SQMI: k.rxeRing(want.MaxSendWR, 9), RQMI: k.rxeRing(want.MaxRecvWR, 7)})
	case abi.RDMA_DRIVER_SIW:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.SIWCreateQPResp{NumSQE: powerAbove(want.MaxSendWR), NumRQE: powerAbove(want.MaxRecvWR)})
	case abi.RDMA_DRIVER_EFA:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.EFACreateQPResp{RQMmapSize: uint64(wholePages(int(get[abi.EFACreateQP](c, abi.UVERBS_ATTR_UHW_IN).RQRingSize)))})
	}
}

func (k *kernel) createSRQ(c command) {
	k.objects++
	depth := get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR)
	put(k, c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, depth)
	put(k, c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE))
	switch k.driver {
	case abi.RDMA_DRIVER_RXE:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.RxeCreateSRQResp{MI: k.rxeRing(depth, 7)})
	case abi.RDMA_DRIVER_SIW:
		put(k, c, abi.UVERBS_ATTR_UHW_OUT, abi.SIWCreateSRQResp{NumRQE: powerAbove(depth)})
	}
}

// Mmap gives whatever is asked for, with a page after it that faults. Only a CQ's size is limited,
// because the library rightly makes room for all the completions that one holds.
func (k *kernel) Mmap(key uint64, length int, access sys.Protection) ([]byte, error) {
	if length <= 0 || k.newCQ && length > 1<<20 {
		return nil, syscall.EINVAL
	}
	size := wholePages(length)
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size+pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	guard := unsafe.Add(start, size)
	k.guards = append(k.guards, guard)
	b := unsafe.Slice((*byte)(start), length)
	if head, ok := k.heads[key]; ok {
		k.tell("head", abi.Bytes(&head)[:8])
		copy(b, abi.Bytes(&head))
	}
	if access&sys.ReadOnly != 0 {
		k.rings = append(k.rings, b)
	}
	if k.newCQ {
		k.newCQ, k.cq = false, b
	}
	return b, unix.Mprotect(unsafe.Slice((*byte)(guard), pageSize), unix.PROT_NONE)
}

func (k *kernel) Close() error {
	for _, fd := range k.fds {
		_ = syscall.Close(fd)
	}
	for _, guard := range k.guards {
		_ = unix.MunmapPtr(guard, uintptr(pageSize))
	}
	return nil
}

// complete makes the nth entry of the CQ report the success of a QP's first send or receive. QPs
// count from 1.
func (k *kernel) complete(n int, qp uint32, id uint64, send bool) {
	either := func(forSend, forRecv uint8) uint8 {
		if send {
			return forSend
		}
		return forRecv
	}
	var entry []byte
	ring := k.cq
	switch k.driver {
	case abi.RDMA_DRIVER_RXE:
		(*abi.RxeQueueBuf)(unsafe.Pointer(&ring[0])).ProducerIndex++
		ring, entry = ring[rxeHeadSize:], make([]byte, 1<<rxeCQShift)
		copy(entry, abi.Bytes(&abi.WC{WRID: id, Opcode: uint32(either(abi.IB_WC_SEND, abi.IB_WC_RECV)), QPNum: qp}))
	case abi.RDMA_DRIVER_SIW:
		entry = abi.Bytes(&abi.SIWCQE{ID: id, Flags: abi.SIW_WQE_VALID, Opcode: either(abi.SIW_OP_SEND, abi.SIW_OP_RECEIVE), QPID: uint64(qp)})
	case abi.RDMA_DRIVER_MLX5:
		entry = abi.Bytes(&abi.Mlx5CQE{
			UserIndex: bits.ReverseBytes32(qp - 1), OpcodeQPN: bits.ReverseBytes32(qp), OpOwn: either(abi.MLX5_CQE_REQ, abi.MLX5_CQE_RESP_SEND) << 4,
		})
	case abi.RDMA_DRIVER_EFA:
		const phase = 1
		entry = []byte{3: phase | either(1, 2)<<1, 4: byte(qp), 15: 0}
	}
	k.tell("completion", entry)
	copy(ring[min(n*len(entry), len(ring)):], entry)
}

func (k *kernel) raise(event abi.AsyncEventDesc) error {
	_, err := syscall.Write(k.events, abi.Bytes(&event))
	return err
}
