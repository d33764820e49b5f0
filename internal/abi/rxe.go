package abi

// RxeQueueBuf is struct rxe_queue_buf, the head of every ring. The slots follow it.
type RxeQueueBuf struct {
	Log2ElemSize  uint32
	IndexMask     uint32
	_             [30]uint32
	ProducerIndex uint32
	_             [31]uint32
	ConsumerIndex uint32
	_             [31]uint32
}

// RxeMmapInfo is struct mminfo.
type RxeMmapInfo struct {
	Offset uint64
	Size   uint32
	_      uint32
}

// RxeDMAInfo is struct rxe_dma_info. The SGEs or the inline data follow it.
type RxeDMAInfo struct {
	Length    uint32
	Resid     uint32
	CurSGE    uint32
	NumSGE    uint32
	SGEOffset uint32
	_         uint32
}

// RxeRecvWQE is struct rxe_recv_wqe.
type RxeRecvWQE struct {
	WRID uint64
	_    uint64
	DMA  RxeDMAInfo
}

// RxeSendWQE is struct rxe_send_wqe. Its Args are laid out as one of the types below.
type RxeSendWQE struct {
	WRID      uint64 `c:"wr.wr_id"`
	_         uint32
	Opcode    uint32     `c:"wr.opcode"`
	SendFlags uint32     `c:"wr.send_flags"`
	Ex        uint32     `c:"wr.ex"`
	Args      [15]uint64 `c:"wr.wr"`
	Status    uint32
	State     uint32
	IOVA      uint64
	_         [6]uint32
	DMA       RxeDMAInfo
}

// RxeRDMAWR is struct rxe_send_wr, for a read, a write or an atomic write.
type RxeRDMAWR struct {
	_          [3]uint64
	RemoteAddr uint64 `c:"wr.rdma.remote_addr"`
	RKey       uint32 `c:"wr.rdma.rkey"`
	_          [108]byte
}

// RxeAtomicWR is struct rxe_send_wr, for a compare-and-swap or a fetch-and-add.
type RxeAtomicWR struct {
	_          [3]uint64
	RemoteAddr uint64 `c:"wr.atomic.remote_addr"`
	CompareAdd uint64 `c:"wr.atomic.compare_add"`
	Swap       uint64 `c:"wr.atomic.swap"`
	RKey       uint32 `c:"wr.atomic.rkey"`
	_          [92]byte
}

// RxeFlushWR is struct rxe_send_wr, for a flush.
type RxeFlushWR struct {
	_          [3]uint64
	RemoteAddr uint64 `c:"wr.flush.remote_addr"`
	Length     uint32 `c:"wr.flush.length"`
	RKey       uint32 `c:"wr.flush.rkey"`
	Type       uint8  `c:"wr.flush.type"`
	Level      uint8  `c:"wr.flush.level"`
	_          [102]byte
}

// RxeDatagramWR is struct rxe_send_wr, for a datagram.
type RxeDatagramWR struct {
	_          [3]uint64
	RemoteQPN  uint32 `c:"wr.ud.remote_qpn"`
	RemoteQKey uint32 `c:"wr.ud.remote_qkey"`
	_          uint32
	AHNum      uint32 `c:"wr.ud.ah_num"`
	_          [104]byte
}

// RxeBindWR is struct rxe_send_wr, for binding a window.
type RxeBindWR struct {
	_      [3]uint64
	Addr   uint64 `c:"wr.mw.addr"`
	Length uint64 `c:"wr.mw.length"`
	MRLKey uint32 `c:"wr.mw.mr_lkey"`
	MWRKey uint32 `c:"wr.mw.mw_rkey"`
	RKey   uint32 `c:"wr.mw.rkey"`
	Access uint32 `c:"wr.mw.access"`
	_      [88]byte
}

// RxeCreateAHResp is struct rxe_create_ah_resp.
type RxeCreateAHResp struct {
	AHNum uint32
	_     uint32
}

// RxeCreateCQResp is struct rxe_create_cq_resp.
type RxeCreateCQResp struct {
	MI RxeMmapInfo
}

// RxeResizeCQResp is struct rxe_resize_cq_resp.
type RxeResizeCQResp struct {
	MI RxeMmapInfo
}

// RxeCreateQPResp is struct rxe_create_qp_resp.
type RxeCreateQPResp struct {
	RQMI RxeMmapInfo
	SQMI RxeMmapInfo
}

// RxeCreateSRQResp is struct rxe_create_srq_resp.
type RxeCreateSRQResp struct {
	MI     RxeMmapInfo
	SRQNum uint32
	_      uint32
}

// RxeModifySRQCmd is struct rxe_modify_srq_cmd.
type RxeModifySRQCmd struct {
	MmapInfoAddr uint64
}
