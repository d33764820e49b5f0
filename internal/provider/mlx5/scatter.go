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
		for index := range len(*mr.owner.qps.entries.Load()) {
			if qp := mr.owner.qps.find(uint32(index)); qp != nil {
				qp.recvCQ.copying.Lock()
				qp.recvCQ.copying.Unlock() //nolint:staticcheck // It only waits.
			}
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

func (mr *memoryRegion) Destroy() (err error) {
	mr.withdraw()
	if err = mr.MR.Destroy(); err != nil {
		mr.publish(mr.region.MRSpec)
	}
	return err
}

// decodeScattered runs decode and lets it copy messages. If a copy faults, it marks the region as
// unreachable and returns. The poll then meets the same entry again, and uses the relay.
func (cq *CQ) decodeScattered(dst []work.Completion, from int) (n int, more bool) {
	cq.copying.Lock()
	defer func(panicOnFault bool) {
		debug.SetPanicOnFault(panicOnFault)
		cq.copying.Unlock()
		if cause := recover(); cause != nil {
			fault, ok := cause.(interface{ Addr() uintptr })
			if r := cq.lastRegion; !ok || r == nil || uint64(fault.Addr())-r.Start >= r.Length {
				panic(cause)
			}
			cq.lastRegion.unreachable.Store(true)
			n, more = cq.decoded, true
		}
	}(debug.SetPanicOnFault(true))
	return cq.decode(dst, from, true)
}

// scatter places an entry's message, before decode frees the receive's slot. A receive that cannot
// take it fails, and its QP too, as they would have if the adapter had tried.
func (cq *CQ) scatter(qp *QP, e *abi.Mlx5CQE, sges unsafe.Pointer, room int) work.Status {
	r, sge, length := cq.lastRegion, (*abi.Mlx5DataSeg)(sges), be32(e.ByteCnt)
	if r == nil || length > maxScattered || length > be32(sge.ByteCount) || !r.allows(qp, sge, length) || r.unreachable.Load() {
		return cq.scatterAny(qp, unsafe.Pointer(e), length, sges, room)
	}
	r.write(sge, unsafe.Pointer(e), length)
	return work.Success
}

// scatterAny is scatter for any number of SGEs, in any regions.
func (cq *CQ) scatterAny(qp *QP, data unsafe.Pointer, left uint32, sges unsafe.Pointer, room int) work.Status {
	for ; left > 0; sges, room = unsafe.Add(sges, segmentSize), room-1 {
		sge := (*abi.Mlx5DataSeg)(sges)
		if room == 0 || left > maxScattered || sge.ByteCount == 0 && sge.LKey == be32(endOfList) {
			return qp.fail(work.LocalLength)
		}
		r, length := cq.findRegion(be32(sge.LKey)), min(left-1, be32(sge.ByteCount)-1)+1 // A count of zero stands for 2 GiB.
		switch {
		case r == nil || !r.allows(qp, sge, length):
			return qp.fail(work.LocalProtection)
		case !r.unreachable.Load():
			r.write(sge, data, length)
		case !qp.relay.place(qp, work.SGE{Addr: be64(sge.Addr), Length: length, Key: work.LKey(r.key)}, unsafe.Slice((*byte)(data), length)):
			return qp.fail(work.General)
		}
		data, left = unsafe.Add(data, length), left-length
	}
	return work.Success
}

func (r *region) allows(qp *QP, sge *abi.Mlx5DataSeg, length uint32) bool {
	offset := be64(sge.Addr) - r.IOVA
	return r.key == be32(sge.LKey) && r.PD == qp.recvPD && offset < r.Length && uint64(length) <= r.Length-offset && !r.closed.Load()
}

func (r *region) write(sge *abi.Mlx5DataSeg, data unsafe.Pointer, length uint32) {
	to := uintptr(be64(sge.Addr) - r.IOVA + r.Start)
	copy(unsafe.Slice(*(**byte)(unsafe.Pointer(&to)), length), unsafe.Slice((*byte)(data), length))
}

// fail tells the poll of a failure, and moves the QP to the error state unless it has been reset or
// destroyed since the message came.
func (qp *QP) fail(status work.Status) work.Status {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.recvCQ.failed = true; qp.connected {
		_ = qp.QP.Modify(abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}) // Only a failed adapter refuses.
	}
	return status
}

// findRegion sets a region's used before allows reads its closed. withdraw sets closed and then reads
// used. So either the poll refuses the region, or withdraw waits for the poll.
func (cq *CQ) findRegion(key uint32) *region {
	found, _ := cq.owner.regions.Load(key)
	if cq.lastRegion, _ = found.(*region); cq.lastRegion != nil && !cq.lastRegion.used.Load() {
		cq.lastRegion.used.Store(true)
	}
	return cq.lastRegion
}
