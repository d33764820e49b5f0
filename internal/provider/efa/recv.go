package efa

import (
	"math"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// recvQueue is a ring of descriptors, one for each SGE. It has room for every ticket to take the most.
type recvQueue struct {
	requests ledger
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
	if q.mapping, err = dev.Map(resp.RQMmapKey, int(resp.RQMmapSize)); err != nil {
		return err
	}
	q.ring = unsafe.Slice((*recvDescriptor)(unsafe.Pointer(&q.mapping.Bytes[0])), descriptors)
	return nil
}

func (q *recvQueue) release() {
	q.doorbell.unmap()
	if q.mapping != nil {
		q.mapping.Unmap()
	}
	q.ring, q.mapping = nil, nil
}

// noMemory stands for an empty SGL, because the adapter knows of a receive only by its descriptors.
var noMemory = []work.SGE{{}}

// PostRecv posts as many receives as fit, and rings one doorbell.
func (qp *QP) PostRecv(requests []work.Recv) (n int, wasEmpty bool) {
	if len(requests) == 0 {
		return 0, false
	}
	q := &qp.recv
	for n < len(requests) && q.add(&requests[n]) {
		n++
	}
	q.doorbell.ring(uint32(q.produced))
	return n, false
}

func (q *recvQueue) add(r *work.Recv) bool {
	sgl := r.SGL
	if len(sgl) > q.maxSGE || provider.Length(sgl) > provider.MaxLength {
		return false
	}
	number, ok := q.requests.open(request{id: r.ID, kind: work.KindRecv})
	if !ok {
		return false
	}
	if len(sgl) == 0 {
		sgl = noMemory
	}
	for i, sge := range sgl {
		// No message is as long as a descriptor's limit, so none can tell that a piece was cut short.
		d := recvDescriptor{addr: sge.Addr, length: uint16(min(sge.Length, math.MaxUint16)), key: uint32(sge.Key) & keyMask}
		if i == 0 {
			d.request, d.key = number, d.key|recvFirst
		}
		if i == len(sgl)-1 {
			d.key |= recvLast
		}
		q.ring[int(q.produced)&(len(q.ring)-1)] = d
		q.produced++
	}
	return true
}
