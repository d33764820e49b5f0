//go:build linux

package fakedev

import (
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// EFA is an Elastic Fabric Adapter with one port, whose GID is fe80::ef:a. The zero EFA is the
// first generation, which only sends and receives.
type EFA struct {
	Read, Write bool
	// Events gives CQs a doorbell, by which they can be armed.
	Events bool
}

const (
	efaSubCQs     = 2
	efaMaxInline  = 32
	efaMaxSends   = 512
	efaMinSends   = 32
	efaMaxRecvs   = 32768
	efaMaxSendSGE = 2
	efaMaxRecvSGE = 3
	efaMaxCQ      = 1 << 20
	efaMTU        = 8928
	// efaMaxBurst is the most that one doorbell may announce, in blocks.
	efaMaxBurst  = 16
	efaPieceSize = 16
)

// Driver implements [Model].
func (EFA) Driver() sys.DriverID { return abi.RDMA_DRIVER_EFA }

func (EFA) port() abi.QueryPortResp {
	return abi.QueryPortResp{MaxMsgSz: efaMTU, GIDTblLen: 1, PKeyTblLen: 1, LMC: 1}
}

func (EFA) gids() []abi.GIDEntry {
	return []abi.GIDEntry{gid(0, "fe80::ef:a", abi.IB_UVERBS_GID_TYPE_IB)}
}

func (EFA) methods() map[sys.Method]*method { return nil }

func (EFA) getContext(_ *Kernel, c *command) error {
	driverReply(c, abi.EFAAllocContextResp{
		CmdsSuppUdataMask: abi.EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | abi.EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
		SubCQsPerCQ:       efaSubCQs, InlineBufSize: efaMaxInline, MaxLLQSize: efaMaxSends * blockSize, MaxTxBatch: efaMaxBurst, MinSQWR: efaMinSends,
	})
	return nil
}

func when(condition bool, bits uint32) uint32 {
	if condition {
		return bits
	}
	return 0
}

func (m EFA) queryDevice(c *command, resp *abi.ExQueryDeviceResp) {
	rdma := m.Read || m.Write
	resp.Base = abi.QueryDeviceResp{
		VendorID: 0x1d0f, VendorPartID: 0xefa1, MaxMRSize: 1 << 37, PageSizeCap: 0xfffff000,
		MaxQP: 256, MaxCQ: 512, MaxPD: 256, MaxMR: 1 << 18, MaxAH: 1 << 14, MaxCQE: efaMaxCQ, MaxPKeys: 1,
		MaxQPWR: efaMaxSends, MaxSGE: efaMaxSendSGE, MaxSGERd: when(rdma, 1),
	}
	driverReply(c, abi.EFAQueryDeviceResp{
		MaxSQWR: efaMaxSends, MaxRQWR: efaMaxRecvs, MaxSQSGE: efaMaxSendSGE, MaxRQSGE: efaMaxRecvSGE, MaxRDMASize: when(rdma, 1<<30),
		DeviceCaps: abi.EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID | when(m.Read, abi.EFA_QUERY_DEVICE_CAPS_RDMA_READ|abi.EFA_QUERY_DEVICE_CAPS_RNR_RETRY) |
			when(m.Write, abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE) | when(m.Events, abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS),
	})
}

func (EFA) allocPD(c *command, pd *PD) { driverReply(c, abi.EFAAllocPDResp{PDN: uint16(pd.serial)}) }

func (EFA) allocMW(*command) error { return refuse(syscall.EOPNOTSUPP, "EFA has no windows") }

func (EFA) createSRQ(*Kernel, *command, *SRQ, uint32) error {
	return refuse(syscall.EPROTONOSUPPORT, "EFA has no SRQs")
}

func (EFA) resizeCQ(*Kernel, *command, *CQ, uint32) (uint32, error) {
	return 0, refuse(syscall.EOPNOTSUPP, "EFA cannot resize a CQ")
}

func (EFA) createAH(c *command, ah *AH) error {
	driverReply(c, abi.EFACreateAHResp{EFAAddressHandle: uint16(ah.Number)})
	return nil
}

// Each doorbell and send ring lies at its own place within a page, as they do in a real adapter's BAR.
func efaCQDoorbell(cq *CQ) int   { return 0x800 + int(cq.serial)%64*8 }
func efaSendDoorbell(qp *QP) int { return 0x100 + int(qp.serial)%64*8 }
func efaRecvDoorbell(qp *QP) int { return 0x404 + int(qp.serial)%64*8 }
func efaRingOffset(qp *QP) int   { return int(qp.serial) % 2 * 0x800 }

func (m EFA) createCQ(k *Kernel, c *command, cq *CQ, depth uint32) (uint32, error) {
	const narrow, wide = 16, 32
	req := driverInput[abi.EFACreateCQ](c)
	interrupts := req.Flags&abi.EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0
	switch {
	case depth < 1 || depth > efaMaxCQ || depth&(depth-1) != 0:
		return 0, refuse(syscall.EINVAL, "a CQ cannot have a depth of %d", depth)
	case req.CQEntrySize != wide && (req.CQEntrySize != narrow || req.Flags&abi.EFA_CREATE_CQ_WITH_SGID != 0):
		return 0, refuse(syscall.EINVAL, "a CQE cannot have %d bytes", req.CQEntrySize)
	case interrupts && !m.Events:
		return 0, refuse(syscall.EINVAL, "this adapter has no event queues, and the real driver would not check")
	case !interrupts:
		cq.channel = nil
	}
	cq.Number, cq.Entries, cq.EntrySize, cq.produced = 0x20+cq.serial, int(depth), int(req.CQEntrySize), make([]uint32, efaSubCQs)
	ring, err := k.newArea(&cq.header, "ring", cq.Entries*cq.EntrySize*efaSubCQs, RAM, nil)
	if err != nil {
		return 0, err
	}
	cq.Ring = ring.bytes
	resp := abi.EFACreateCQResp{QMmapKey: ring.key, QMmapSize: uint64(len(ring.bytes)), CQIdx: uint16(cq.Number)}
	if m.Events {
		doorbell, err := k.newArea(&cq.header, "doorbell", pageSize, Uncached, k.doorbell(efaCQDoorbell(cq), cq.rung))
		if err != nil {
			return 0, err
		}
		resp.CompMask, resp.DBOff, resp.DBMmapKey = abi.EFA_CREATE_CQ_RESP_DB_OFF, uint32(efaCQDoorbell(cq)), doorbell.key
	}
	driverReply(c, resp)
	return depth, nil
}

func (EFA) createQP(k *Kernel, c *command, qp *QP) (err error) {
	req := driverInput[abi.EFACreateQP](c)
	size := &qp.Cap
	power := func(n uint32) bool { return n&(n-1) == 0 }
	switch {
	case size.MaxSendWR > efaMaxSends || size.MaxRecvWR > efaMaxRecvs || size.MaxSendSGE > efaMaxSendSGE ||
		size.MaxRecvSGE > efaMaxRecvSGE || size.MaxInlineData > efaMaxInline:
		return refuse(syscall.EINVAL, "the capacities %+v are too great", *size)
	case qp.SRQ != nil || qp.Type != abi.IB_UVERBS_QPT_UD && qp.Type != abi.IB_UVERBS_QPT_DRIVER:
		return refuse(syscall.EOPNOTSUPP, "EFA has only UD and SRD, and no SRQs")
	case !power(req.SQRingSize) || req.SQRingSize < max(size.MaxSendWR, efaMinSends)*blockSize || req.SQRingSize > efaMaxSends*blockSize:
		return refuse(syscall.EINVAL, "%d sends cannot have a ring of %d bytes", size.MaxSendWR, req.SQRingSize)
	case !power(req.RQRingSize) || req.RQRingSize < size.MaxRecvWR*size.MaxRecvSGE*efaPieceSize:
		return refuse(syscall.EINVAL, "%d receives cannot have a ring of %d bytes", size.MaxRecvWR, req.RQRingSize)
	}
	qp.Number, qp.RecvStride = 0x8100+qp.serial%0x100, efaPieceSize
	qp.sendSub, qp.recvSub = int(qp.serial%efaSubCQs), int(qp.serial/efaSubCQs%efaSubCQs)
	resp := abi.EFACreateQPResp{
		SQDBOffset: uint32(efaSendDoorbell(qp)), RQDBOffset: uint32(efaRecvDoorbell(qp)), LLQDescOffset: uint32(efaRingOffset(qp)),
		SendSubCQIdx: uint16(qp.sendSub), RecvSubCQIdx: uint16(qp.recvSub),
	}
	add := func(key *uint64, name string, length int, caching Caching, stored func(Store)) []byte {
		a, failure := k.newArea(&qp.header, name, length, caching, stored)
		if failure != nil {
			err = failure
			return make([]byte, length)
		}
		*key = a.key
		return a.bytes
	}
	add(&resp.SQDBMmapKey, "send doorbell", pageSize, Uncached, k.doorbell(efaSendDoorbell(qp), qp.rungEFASend))
	offset, length := efaRingOffset(qp), int(req.SQRingSize)
	qp.SendRing = add(&resp.LLQDescMmapKey, "send ring", offset+length, WriteCombined, qp.storedSend)[offset:][:length]
	if length := int(req.RQRingSize); length > 0 {
		add(&resp.RQDBMmapKey, "receive doorbell", pageSize, Uncached, k.doorbell(efaRecvDoorbell(qp), qp.rungEFARecv))
		qp.RecvRing = add(&resp.RQMmapKey, "receive ring", length, RAM, nil)[:length]
		resp.RQMmapSize = uint64(pageAlign(length))
	}
	driverReply(c, resp)
	return err
}
