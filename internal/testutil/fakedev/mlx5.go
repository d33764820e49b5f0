//go:build linux

package fakedev

import (
	"math/bits"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// MLX5 is a ConnectX with one port. On InfiniBand that has LID 0x11 and two GIDs. On RoCE its GIDs
// are fe80::1 (v1 and v2), and then 192.0.2.1 (v1 and v2).
type MLX5 struct {
	RoCE bool
	// NoBlueFlame is a machine that cannot combine writes, as many virtual ones cannot.
	NoBlueFlame bool
}

const (
	mlx5BlueFlameSize = 512
	mlx5MaxSendWQE    = 1024
	mlx5MaxRecvWQE    = 512
	mlx5MaxQueue      = 1 << 15
	mlx5MaxCQ         = 1 << 22
	mlx5MaxReads      = 16
	mlx5SegmentSize   = 16
)

// Driver implements [Model].
func (MLX5) Driver() sys.DriverID { return abi.RDMA_DRIVER_MLX5 }

func (m MLX5) port() abi.QueryPortResp {
	if m.RoCE {
		return abi.QueryPortResp{MaxMsgSz: 1 << 30, GIDTblLen: 255, PKeyTblLen: 1, LinkLayer: abi.IB_LINK_LAYER_ETHERNET, Flags: abi.IB_UVERBS_QPF_GRH_REQUIRED}
	}
	return abi.QueryPortResp{MaxMsgSz: 1 << 30, GIDTblLen: 8, PKeyTblLen: 128, LinkLayer: abi.IB_LINK_LAYER_INFINIBAND, LID: 0x11, SMLID: 1}
}

func gid(index uint32, addr string, gidType uint32) abi.GIDEntry {
	return abi.GIDEntry{GID: netip.MustParseAddr(addr).As16(), GIDIndex: index, PortNum: 1, GIDType: gidType}
}

func (m MLX5) gids() []abi.GIDEntry {
	if m.RoCE {
		return []abi.GIDEntry{
			gid(0, "fe80::1", abi.IB_UVERBS_GID_TYPE_ROCE_V1), gid(1, "fe80::1", abi.IB_UVERBS_GID_TYPE_ROCE_V2),
			gid(2, "192.0.2.1", abi.IB_UVERBS_GID_TYPE_ROCE_V1), gid(3, "192.0.2.1", abi.IB_UVERBS_GID_TYPE_ROCE_V2),
		}
	}
	return []abi.GIDEntry{gid(0, "fe80::2:c903:0:1", abi.IB_UVERBS_GID_TYPE_IB), gid(1, "fe80::2:c903:0:2", abi.IB_UVERBS_GID_TYPE_IB)}
}

func (m MLX5) getContext(k *Kernel, c *command) error {
	req := driverInput[struct {
		_          [4]uint32
		cqeVersion uint8
	}](c)
	k.userIndexes = req.cqeVersion > 0
	resp := struct {
		qpTableSize, blueFlameSize, staticRegisters, cacheLine uint32
		maxSendWQE, maxRecvWQE                                 uint16
		maxSendBlocks, maxRecvs, maxSRQRecvs                   uint32
		ports, _                                               uint16
		compMask, length                                       uint32
		cqeVersion, takesDriverData, _, _                      uint8
		_                                                      uint64
		logUARSize, uarsPerPage, _, _                          uint32
	}{
		qpTableSize: 1 << 18, cacheLine: 64, maxSendWQE: mlx5MaxSendWQE, maxRecvWQE: mlx5MaxRecvWQE,
		maxSendBlocks: mlx5MaxQueue, maxRecvs: mlx5MaxQueue, maxSRQRecvs: mlx5MaxQueue, ports: 1,
		cqeVersion: min(req.cqeVersion, 1), takesDriverData: 3, logUARSize: 12, uarsPerPage: uint32(pageSize / uarSize),
	}
	if !m.NoBlueFlame {
		resp.blueFlameSize = mlx5BlueFlameSize
	}
	resp.length = uint32(min(c.driverRoom(), len(abi.Bytes(&resp))))
	driverReply(c, resp)
	return nil
}

func (m MLX5) queryDevice(c *command, resp *abi.ExQueryDeviceResp) {
	const shortest = 8
	const maxSGE = 30
	resp.Base = abi.QueryDeviceResp{
		FWVer: 16<<32 | 35<<16 | 1012, NodeGUID: [8]byte{0, 2, 0xc9, 3, 0, 0, 0, 1}, VendorID: 0x2c9, VendorPartID: 0x1017,
		MaxMRSize: 1<<64 - 1, PageSizeCap: 1<<64 - 1<<12, MaxQP: 1 << 18, MaxQPWR: mlx5MaxQueue, MaxSGE: maxSGE, MaxSGERd: maxSGE,
		MaxCQ: 1 << 24, MaxCQE: mlx5MaxCQ - 1, MaxMR: 1 << 24, MaxMW: 1 << 24, MaxPD: 1 << 23, MaxAH: 1<<31 - 1, MaxPKeys: m.port().PKeyTblLen,
		MaxQPRdAtom: mlx5MaxReads, MaxQPInitRdAtom: mlx5MaxReads, MaxResRdAtom: mlx5MaxReads << 18, AtomicCap: abi.IB_ATOMIC_HCA,
		MaxMcastGrp: 1 << 21, MaxMcastQPAttach: 240, MaxTotalMcastQPAttach: 240 << 21,
		MaxSRQ: 1 << 23, MaxSRQWR: mlx5MaxQueue - 1, MaxSRQSGE: mlx5MaxRecvWQE/mlx5SegmentSize - 1, LocalCAACKDelay: 16,
		DeviceCapFlags: abi.IB_UVERBS_DEVICE_MEM_WINDOW | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B | abi.IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS,
	}
	resp.TimestampMask, resp.HCACoreClock = 1<<63-1, 156250
	driverReply(c, [2]uint32{1: shortest})
}

func (MLX5) allocPD(c *command, pd *PD) {
	driverReply(c, 0x10+pd.serial)
}

func (MLX5) allocMW(c *command) error {
	driverReply(c, [2]uint32{1: uint32(min(c.driverRoom(), 8))})
	return nil
}

// createAH resolves a GID to a MAC address that ends as the GID does.
func (m MLX5) createAH(c *command, ah *AH) error {
	if !m.RoCE {
		return nil
	}
	resp := [10]byte{0: 10, 4: 2, 5: 0xac}
	copy(resp[6:], ah.Attr.GRH.DGID[12:])
	driverReply(c, resp)
	return nil
}

// uar is a page of doorbells.
type uar struct {
	header
	// page is the number of the first of the adapter's own pages within it.
	page uint32
	// lastHalf holds the place of the last doorbell in each BlueFlame register, by the register's number.
	lastHalf map[int]int
}

const (
	uarSize = 4096

	objectUAR = 0x1008
	// The ids of a driver's own methods and attributes begin here.
	driverID = 0x1000

	attrUARHandle, attrUARType, attrUAROffset, attrUARLength, attrUARPage = driverID, driverID + 1, driverID + 2, driverID + 3, driverID + 4
)

func (m MLX5) methods() map[sys.Method]*method {
	return map[sys.Method]*method{
		{Object: objectUAR, ID: driverID}: {"create UAR", m.allocUAR, []param{
			{attrUARHandle, "handle", created, needed, 0},
			{attrUARType, "type", input, needed, 8},
			{attrUAROffset, "offset", output, needed, 8},
			{attrUARLength, "length", output, needed, 4},
			{attrUARPage, "page", output, needed, 4},
		}},
		{Object: objectUAR, ID: driverID + 1}: destructor(kindUAR, attrUARHandle, 0),
	}
}

func (m MLX5) allocUAR(k *Kernel, c *command) error {
	const blueFlame, uncached = 0, 1
	caching := Uncached
	if uarType := c.value(attrUARType); uarType == blueFlame && !m.NoBlueFlame {
		caching = WriteCombined
	} else if uarType != uncached {
		return refuse(syscall.EOPNOTSUPP, "there are no UARs of type %d", uarType)
	}
	u := &uar{header: k.newHeader(kindUAR), lastHalf: map[int]int{}}
	u.page = (0x80 + u.serial) * uint32(pageSize/uarSize)
	a, err := k.newArea(&u.header, "page", pageSize, caching, u.stored)
	if err != nil {
		return err
	}
	k.uars[u.page] = u
	c.args[attrUARHandle].wire.Data = uint64(k.add(u))
	reply(c, attrUAROffset, a.key)
	reply(c, attrUARLength, uint32(pageSize))
	reply(c, attrUARPage, u.page)
	return nil
}

func (k *Kernel) findUAR(page uint32) (*uar, error) {
	u := k.uars[page&^uint32(pageSize/uarSize-1)]
	if u == nil {
		return nil, refuse(syscall.EINVAL, "the firmware knows no UAR page %#x", page)
	}
	return u, nil
}

// queueMemory is how the driver data of each queue begins.
type queueMemory struct{ ring, record uint64 }

// pinQueue refuses a ring that the adapter could not address. It counts in 64ths of a page.
func (k *Kernel) pinQueue(c *command, m queueMemory, length int) (ring, record []byte, err error) {
	c.hide(abi.UVERBS_ATTR_UHW_IN, 0, 16)
	if ring, err = k.pin("the ring", m.ring, length, 64); err != nil {
		return nil, nil, err
	}
	record, err = k.pin("the doorbell record", m.record, 8, 8)
	return ring, record, err
}

func powerOfTwoAbove(n uint32) uint32 { return 1 << bits.Len32(n) }

func (MLX5) createCQ(k *Kernel, c *command, cq *CQ, depth uint32) (granted uint32, err error) {
	req := driverInput[struct {
		queueMemory
		entrySize uint32
		_         uint32
		uar       uint16
	}](c)
	switch {
	case depth >= mlx5MaxCQ:
		return 0, refuse(syscall.EINVAL, "a CQ cannot hold %d entries", depth)
	case req.entrySize != 64 && req.entrySize != 128:
		return 0, refuse(syscall.EINVAL, "a CQE cannot have %d bytes", req.entrySize)
	}
	cq.Number, cq.Entries, cq.EntrySize, cq.produced = 0x810450+cq.serial, int(powerOfTwoAbove(depth)), int(req.entrySize), make([]uint32, 1)
	if cq.uar, err = k.findUAR(uint32(req.uar)); err != nil {
		return 0, err
	}
	if cq.Ring, cq.Record, err = k.pinQueue(c, req.queueMemory, cq.Entries*cq.EntrySize); err != nil {
		return 0, err
	}
	cq.checkFresh()
	driverReply(c, cq.Number)
	return uint32(cq.Entries - 1), nil
}

func (MLX5) resizeCQ(k *Kernel, c *command, cq *CQ, depth uint32) (uint32, error) {
	req := driverInput[struct {
		ring      uint64
		entrySize uint16
	}](c)
	c.hide(abi.UVERBS_ATTR_UHW_IN, 0, 8)
	entries := int(powerOfTwoAbove(depth))
	switch {
	case depth < 1 || depth >= mlx5MaxCQ || int(req.entrySize) != cq.EntrySize:
		return 0, refuse(syscall.EINVAL, "a CQ cannot become %d entries of %d bytes", depth, req.entrySize)
	case entries == cq.Entries:
		return uint32(entries - 1), nil
	case int(cq.unconsumed()) >= min(entries, cq.Entries):
		return 0, refuse(syscall.EINVAL, "%s holds too much to be resized", cq)
	}
	ring, err := k.pin("the ring", req.ring, entries*cq.EntrySize, 64)
	if err != nil {
		return 0, err
	}
	// The adapter's last entry in the old ring says that it has moved on.
	cq.writeMLX5(&[cqeSize]byte{}, cqeResized, false)
	cq.Ring, cq.Entries = ring, entries
	cq.checkFresh()
	return uint32(entries - 1), nil
}

func (MLX5) createSRQ(k *Kernel, c *command, srq *SRQ, depth uint32) (err error) {
	if depth >= mlx5MaxQueue || srq.maxSGE > mlx5MaxRecvWQE/mlx5SegmentSize {
		return refuse(syscall.EINVAL, "an SRQ cannot hold %d receives of %d pieces", depth, srq.maxSGE)
	}
	srq.Number, srq.Stride = 0x820560+srq.serial, max(32, int(powerOfTwoAbove(srqLinkSize+srq.maxSGE*mlx5SegmentSize-1)))
	if srq.Ring, srq.Record, err = k.pinQueue(c, driverInput[queueMemory](c), int(powerOfTwoAbove(depth))*srq.Stride); err != nil {
		return err
	}
	driverReply(c, [2]uint32{srq.Number})
	return nil
}

func (MLX5) createQP(k *Kernel, c *command, qp *QP) (err error) {
	req := driverInput[struct {
		queueMemory
		blocks, recvs, recvShift, flags, userIndex, uar uint32
	}](c)
	power := func(n uint32) bool { return n&(n-1) == 0 && n <= mlx5MaxQueue }
	hasRecvs := qp.SRQ == nil && qp.Cap.MaxRecvWR > 0
	switch {
	case qp.Type != abi.IB_UVERBS_QPT_RC && qp.Type != abi.IB_UVERBS_QPT_UC && qp.Type != abi.IB_UVERBS_QPT_UD:
		return refuse(syscall.EOPNOTSUPP, "QPs of type %d are not modelled", qp.Type)
	case !power(req.blocks) || qp.Cap.MaxRecvWR > mlx5MaxQueue:
		return refuse(syscall.EINVAL, "a QP cannot have %d send blocks and %d receives", req.blocks, qp.Cap.MaxRecvWR)
	case hasRecvs && (req.recvs == 0 || !power(req.recvs) || req.recvShift < 4 || 1<<min(req.recvShift, 16) > mlx5MaxRecvWQE):
		return refuse(syscall.EINVAL, "a QP cannot have %d receives of 1<<%d bytes", req.recvs, req.recvShift)
	case !hasRecvs:
		req.recvs, req.recvShift, qp.Cap.MaxRecvWR, qp.Cap.MaxRecvSGE = 0, 0, 0, 0
	}
	if qp.uar, err = k.findUAR(req.uar); err != nil {
		return err
	}
	recvBytes := int(req.recvs << req.recvShift)
	ring, record, err := k.pinQueue(c, req.queueMemory, recvBytes+int(req.blocks)*blockSize)
	if err != nil {
		return err
	}
	if !zeros(record) {
		k.fault("%s begins with the doorbell record %x", qp, record)
	}
	qp.Number, qp.userIndex, qp.RecvStride = 0x830a40+qp.serial, req.userIndex, 1<<req.recvShift
	const scatterToCQE = 1 << 1
	qp.Scatters = req.flags&scatterToCQE != 0 && qp.Type != abi.IB_UVERBS_QPT_UD
	qp.RecvRing, qp.SendRing, qp.Record = ring[:recvBytes], ring[recvBytes:], record
	const noRegister = 1 << 31
	driverReply(c, [10]uint32{noRegister})
	return nil
}
