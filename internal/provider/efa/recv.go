package efa

import (
	"math"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// recvQueue is a ring of descriptors, one for each SGE. It has room for every slot to take the most.
type recvQueue struct {
	requests requestTable
	ring     []recvDescriptor
	maxSGE   int
	produced uint16
	doorbell doorbell
	mapping  *sys.Mapping
}

func (q *recvQueue) init(dev *sys.Device, size abi.QPCap, descriptors uint32, resp *abi.EFACreateQPResp) (err error) {
	if err := checkRing("receive queue", resp.RQMmapSize, uint64(descriptors*recvDescriptorSize)); err != nil {
		return err
	}
	q.requests.init(size.MaxRecvWR)
	q.maxSGE = int(size.MaxRecvSGE)
	if q.doorbell, err = mapDoorbell(dev, resp.RQDBMmapKey, resp.RQDBOffset); err != nil {
		return err
	}
	if q.mapping, err = dev.Map(resp.RQMmapKey, int(resp.RQMmapSize), sys.ReadWrite); err != nil {
		return err
	}
	q.ring = unsafe.Slice((*recvDescriptor)(unsafe.Pointer(&q.mapping.Bytes[0])), descriptors)
	return nil
}

// PostRecv posts as many receives as fit, and rings one doorbell.
func (qp *QP) PostRecv(requests []work.Recv) (n int) {
	if len(requests) == 0 {
		return 0
	}
	q := &qp.recv
	for requests = requests[:min(len(requests), q.requests.room())]; n < len(requests); n++ {
		if r := &requests[n]; len(r.SGL) == 1 && r.SGL[0].Length <= provider.MaxLength {
			q.put(r.SGL[0], uint64(q.requests.add(r.ID, work.KindRecv, 0))|recvFirst|recvLast)
		} else if !qp.addRecv(r) {
			break
		}
	}
	q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
	return n
}

// RecvOne implements provider.DirectRecv.
func (qp *QP) RecvOne(id uint64, sge work.SGE) bool {
	q := &qp.recv
	if q.requests.room() == 0 {
		return false
	}
	q.put(sge, uint64(q.requests.add(id, work.KindRecv, 0))|recvFirst|recvLast)
	q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
	return true
}

// addRecv writes a receive of any number of pieces, unless they are too many or too long.
func (qp *QP) addRecv(r *work.Recv) bool {
	q, sgl := &qp.recv, r.SGL
	if len(sgl) > q.maxSGE || provider.Length(sgl) > provider.MaxLength {
		return false
	}
	if len(sgl) == 0 { // The adapter knows of a receive only by its descriptors.
		if qp.KeyEmpty() != nil {
			return false
		}
		sgl = qp.pd.emptySGL.Load()[:]
	}
	marks := uint64(q.requests.add(r.ID, work.KindRecv, 0)) | recvFirst
	for i := range sgl {
		if i == len(sgl)-1 {
			marks |= recvLast
		}
		q.put(sgl[i], marks)
		marks = 0
	}
	return true
}

// put writes a descriptor. Its length has 16 bits, so a longer SGE is cut short. That is harmless, since every message is shorter still.
func (q *recvQueue) put(sge work.SGE, marks uint64) {
	marks |= uint64(min(sge.Length, math.MaxUint16))<<16 | uint64(sge.Key&keyMask)<<32
	*provider.Element(q.ring, uint32(q.produced)&uint32(len(q.ring)-1)) = recvDescriptor{sge.Addr, marks}
	q.produced++
}
