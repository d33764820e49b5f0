package mlx5

import (
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// With scatter to CQE, the adapter puts a small message on RC or UC in the first half of its CQE,
// which saves a write over the bus, and the poll copies it to the receive's buffers. The poll trusts
// no SGE: it checks the key, the PD, the access and the bounds, as the adapter would.
const (
	scatterBit   trailer = 4 << 24
	maxScattered         = 32
)

// region is memory that polls may copy into.
type region struct {
	command.MRSpec
	key          uint32
	used, closed atomic.Bool
	// unreachable means that the CPU cannot write to it: it is a dma-buf, a GPU's, or no longer mapped.
	unreachable atomic.Bool
}

// memoryRegion keeps an MR's region in the device's table.
type memoryRegion struct {
	*command.MR
	owner  *device
	region *region
}

func (d *device) NewMR(spec command.MRSpec) (provider.MR, error) {
	kernel, err := command.NewMR(d.Dev, spec, command.Driver{})
	if err != nil {
		return nil, err
	}
	mr := &memoryRegion{MR: kernel, owner: d}
	mr.publish(spec)
	return mr, nil
}

func (mr *memoryRegion) publish(spec command.MRSpec) {
	mr.region = &region{MRSpec: spec, key: mr.LKey}
	mr.region.unreachable.Store(spec.DMABuf != nil)
	if spec.Access&abi.IB_UVERBS_ACCESS_LOCAL_WRITE != 0 {
		mr.owner.regions.Store(mr.LKey, mr.region)
	}
}

// withdraw returns once no poll can be copying into the region, so that its memory may be reused.
func (mr *memoryRegion) withdraw() {
	mr.owner.regions.Delete(mr.LKey)
	if mr.region.closed.Store(true); mr.region.used.Load() {
		for qp := range mr.owner.qps.all {
			qp.recvCQ.copying.Lock()
			qp.recvCQ.copying.Unlock() //nolint:staticcheck // It only waits.
		}
	}
}

func (mr *memoryRegion) Reregister(flags uint32, spec command.MRSpec) error {
	mr.withdraw()
	err := mr.MR.Reregister(flags, spec)
	if err != nil {
		spec = mr.region.MRSpec
	}
	mr.publish(spec)
	return err
}

func (mr *memoryRegion) Destroy() error {
	mr.withdraw()
	err := mr.MR.Destroy()
	if err != nil {
		mr.publish(mr.region.MRSpec)
	}
	return err
}

// pollScattered carries a poll on from an entry that holds a message. If a copy faults, it marks the
// region and returns, so that the poll meets the same entry again.
func (cq *CQ) pollScattered(dst []work.Completion, n0 int, count0 uint32, failed0 bool) (n int, count uint32, failed bool) {
	cq.copying.Lock()
	defer cq.endCopying(debug.SetPanicOnFault(true))
	for n, count, failed = n0, count0, failed0; n < len(dst); count++ {
		e := cq.ring.entry(count)
		t, written := cq.ring.look(e, count)
		if !written {
			break
		}
		fromDevice()
		status, c := work.Success, &dst[n]
		if t&scatterBit != 0 {
			status = cq.scatter(e, t)
		}
		if !cq.decode(c, e, t) {
			continue
		}
		if status != work.Success {
			*c = work.Completion{ID: c.ID, Kind: c.Kind, QP: c.QP, Status: status}
		} else if t&scatterBit != 0 { // The message has taken the place of these fields.
			c.SourceQP, c.SourceLID, c.ServiceLevel, c.PathBits, c.Flags = 0, 0, 0, 0, c.Flags&^abi.IB_WC_GRH
		}
		n, failed = n+1, failed || c.Status != work.Success
	}
	return n, count, failed
}

func (cq *CQ) endCopying(panicOnFault bool) {
	debug.SetPanicOnFault(panicOnFault)
	cq.copying.Unlock()
	if cause := recover(); cause != nil {
		fault, ok := cause.(interface{ Addr() uintptr })
		if r := cq.lastRegion; !ok || r == nil || uint64(fault.Addr())-r.Start >= r.Length {
			panic(cause)
		}
		cq.lastRegion.unreachable.Store(true)
	}
}

// scatter places an entry's message, before decode frees the receive's slot. A receive that cannot
// take it fails, and its QP too, as they would have if the adapter had tried.
func (cq *CQ) scatter(e *abi.Mlx5CQE, t trailer) work.Status {
	qp := cq.owner.qps.find(be32(e.UserIndex) & max24)
	if qp == nil || qp.number != be32(e.OpcodeQPN)&max24 || qp.recvCQ != cq || t.kind() < abi.MLX5_CQE_RESP_SEND || t.kind() > abi.MLX5_CQE_RESP_SEND_INV {
		return work.Success // It is for decode to judge.
	}
	var sges unsafe.Pointer
	var room int
	if q, done := &qp.rq, qp.rq.done.load(); done != q.posted.load() {
		sges, room = unsafe.Add(q.ring, done&uint32(len(q.ids)-1)<<(q.shift&31)), q.maxSGE
	} else if qp.srq != nil && qp.srq.isPosted(t.counter()) {
		sges, room = unsafe.Add(qp.srq.wqe(t.counter()), segmentSize), qp.srq.maxSGE
	} else {
		return work.Success
	}
	data, left := unsafe.Pointer(e), be32(e.ByteCnt)
	for ; left > 0; sges, room = unsafe.Add(sges, segmentSize), room-1 {
		sge := (*abi.Mlx5DataSeg)(sges)
		if room == 0 || left > maxScattered || sge.ByteCount == 0 && sge.LKey == be32(endOfList) {
			return qp.fail(work.LocalLength)
		}
		r, key, length := cq.lastRegion, be32(sge.LKey), min(left-1, be32(sge.ByteCount)-1)+1 // A count of zero stands for 2 GiB.
		if r == nil || r.key != key || r.closed.Load() {
			if r = cq.findRegion(key); r == nil {
				return qp.fail(work.LocalProtection)
			}
		}
		offset, piece := be64(sge.Addr)-r.IOVA, unsafe.Slice((*byte)(data), length)
		if r.PD != qp.recvPD || offset >= r.Length || uint64(length) > r.Length-offset {
			return qp.fail(work.LocalProtection)
		}
		if to := uintptr(r.Start + offset); !r.unreachable.Load() {
			copy(unsafe.Slice(*(**byte)(unsafe.Pointer(&to)), length), piece)
		} else if !qp.relay.place(qp, work.SGE{Addr: r.IOVA + offset, Length: length, Key: work.LKey(key)}, piece) {
			return qp.fail(work.General)
		}
		data, left = unsafe.Add(data, length), left-length
	}
	return work.Success
}

// fail moves the QP to the error state, unless it has been reset or destroyed since the message came.
func (qp *QP) fail(status work.Status) work.Status {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.connected {
		_ = qp.QP.Modify(abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}) // Only a failed adapter refuses.
	}
	return status
}

// findRegion marks a region as used before it looks at closed, and withdraw does the reverse, so one sees the other.
func (cq *CQ) findRegion(key uint32) *region {
	found, _ := cq.owner.regions.Load(key)
	r, _ := found.(*region)
	if r != nil && !r.used.Load() {
		r.used.Store(true)
	}
	if r == nil || r.closed.Load() {
		return nil
	}
	cq.lastRegion = r
	return r
}
