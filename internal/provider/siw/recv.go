package siw

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// recvQueue is the ring of a QP's receives, or of an SRQ.
type recvQueue struct {
	ring
	maxSGE int
}

func mapRecvQueue(dev *sys.Device, key uint64, size, atLeast, maxSGE uint32) (recvQueue, error) {
	r, err := mapRing(dev, key, size, atLeast, provider.MaxEntries, unsafe.Sizeof(abi.SIWRecvWQE{}), 0)
	return recvQueue{r, int(min(maxSGE, abi.SIW_MAX_SGE))}, err
}

func (q *recvQueue) admits(r *work.Recv) bool {
	return len(r.SGL) <= q.maxSGE && provider.Length(r.SGL) <= provider.MaxLength
}

// PostRecv posts as many receives as fit. The kernel finds them with no doorbell.
func (q *recvQueue) PostRecv(requests []work.Recv) (n int) {
	for requests = requests[:q.admit(len(requests))]; n < len(requests); n++ {
		request, h := &requests[n], q.at(q.next)
		if q.full() || !q.admits(request) {
			break
		}
		h.id = request.ID
		sges := putSGL(&(*abi.SIWRecvWQE)(unsafe.Pointer(h)).SGE, request.SGL)
		q.publish(h, requestWord(abi.SIW_WQE_VALID, sges, 0))
	}
	return n
}

// putSGL copies the pieces that are not empty, and counts them. In Linux 6.1 and 6.12, an empty one
// in a send crashes the kernel: siw_check_sgl_tx finds it no region, and siw_tx_hdt follows the nil pointer.
func putSGL(dst *[abi.SIW_MAX_SGE]abi.SGE, sgl []work.SGE) (n int) {
	for i := range sgl {
		if sgl[i].Length > 0 {
			*(*work.SGE)(unsafe.Pointer(&dst[n])) = sgl[i]
			n++
		}
	}
	return n
}

// SRQ is a shared receive queue.
type SRQ struct {
	recvQueue
	command.SRQ
}

func (d *device) NewSRQ(spec command.SRQSpec, makeRoom func()) (provider.SRQ, error) {
	var resp abi.SIWCreateSRQResp
	core, err := command.NewSRQ(d.Dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	srq := &SRQ{SRQ: core}
	if srq.recvQueue, err = mapRecvQueue(d.Dev, resp.SRQKey, resp.NumRQE, spec.Depth, spec.MaxSGE); err != nil {
		return nil, provider.Abandon(srq, err)
	}
	srq.gate.MakeRoom = makeRoom
	return srq, nil
}

// Cap returns the ring's true size, which siw_create_srq leaves out of its general answer.
func (srq *SRQ) Cap() (depth, maxSGE int) { return int(srq.size), srq.maxSGE }

// SetLimit arms the limit event.
func (srq *SRQ) SetLimit(limit uint32) error { return srq.SetLimitWith(limit, command.Driver{}) }

// Release unmaps the ring.
func (srq *SRQ) Release() { sys.UnmapBoth(srq.mapping, nil) }
