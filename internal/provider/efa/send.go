package efa

import (
	"fmt"
	"os"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sendQueue is a ring in the adapter's own memory. The adapter takes WQEs from it in order, so
// while a ticket is free, so is the next place in the ring.
type sendQueue struct {
	requests ledger
	ring     *sys.Registers
	// start is where the ring begins in its mapping.
	start    int
	depth    int
	produced uint16
	phase    uint8
	// batch is the most WQEs that one doorbell may announce.
	batch    int
	doorbell doorbell
	// staged is where WQEs are built, since the ring must be written whole and in order.
	staged [16]wqe
	pd     *domain
}

func (q *sendQueue) init(dev *sys.Device, depth uint32, context *abi.EFAAllocContextResp, resp *abi.EFACreateQPResp) (err error) {
	if resp.LLQDescOffset%8 != 0 || resp.LLQDescOffset >= uint32(os.Getpagesize()) {
		return fmt.Errorf("the kernel put a send queue at offset %d, which is no word of its first page", resp.LLQDescOffset)
	}
	q.requests.init(depth)
	q.start, q.depth, q.batch = int(resp.LLQDescOffset), int(depth), int(depth)
	if context.MinSQWR != 0 { // Such an adapter cannot take a whole ring at once.
		q.batch = max(q.depth-1, 1)
	}
	if context.MaxTxBatch != 0 {
		q.batch = min(q.batch, int(context.MaxTxBatch))
	}
	if q.doorbell, err = mapDoorbell(dev, resp.SQDBMmapKey, resp.SQDBOffset); err != nil {
		return err
	}
	q.ring, err = dev.MapRegisters(resp.LLQDescMmapKey, int(wholePages(uint64(q.start+q.depth*wqeSize))))
	return err
}

func (q *sendQueue) release() {
	q.doorbell.unmap()
	if q.ring != nil {
		q.ring.Unmap()
		q.ring = nil
	}
}

// PostSend posts as many requests as fit. It rings one doorbell, or as few as the adapter allows.
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (int, error) {
	q := &qp.send
	requests = requests[:min(len(requests), q.requests.room())]
	if len(requests) != 1 {
		q.postBatch(requests, refs)
		return len(requests), nil
	}
	q.stage(&q.staged[0], &requests[0], refs[0].AH)
	at := int(q.produced) & (q.depth - 1)
	q.advance(at, 1)
	q.ring.BurstBlock(q.start+at*wqeSize, (*[wqeSize]byte)(unsafe.Pointer(&q.staged[0])))
	q.doorbell.ring(uint32(q.produced))
	return 1, nil
}

// advance moves past WQEs that begin at this place in the ring, and do not wrap.
func (q *sendQueue) advance(at, count int) {
	if q.produced += uint16(count); at+count == q.depth {
		q.phase ^= controlPhase
	}
}

// postBatch posts requests that all fit.
func (q *sendQueue) postBatch(requests []work.Send, refs []provider.Ref) {
	unannounced := 0
	for n := 0; n < len(requests); {
		at := int(q.produced) & (q.depth - 1)
		built := min(len(requests)-n, len(q.staged), q.depth-at, q.batch-unannounced)
		for i := range built {
			q.stage(&q.staged[i], &requests[n+i], refs[n+i].AH)
		}
		q.ring.Burst(q.start+at*wqeSize, abi.Bytes(&q.staged)[:built*wqeSize], nil)
		q.advance(at, built)
		n += built
		if unannounced += built; unannounced == q.batch {
			q.doorbell.ring(uint32(q.produced))
			unannounced = 0
		}
	}
	if unannounced > 0 {
		q.doorbell.ring(uint32(q.produced))
	}
}

// sendOps gives each operation's code in a WQE, and its kind of completion.
var sendOps = [...]struct {
	code uint8
	kind work.Kind
}{
	work.SendMessage: {opSend, work.KindSend},
	work.SendImm:     {opSend | opHasImm, work.KindSend},
	work.Write:       {opWrite, work.KindWrite},
	work.WriteImm:    {opWrite | opHasImm, work.KindWrite},
	work.Read:        {opRead, work.KindRead},
}

// stage gives a request a ticket, and builds its WQE.
func (q *sendQueue) stage(w *wqe, s *work.Send, ah provider.AH) {
	op := sendOps[s.Op]
	r, code, count := request{id: s.ID, kind: op.kind}, opHeader|op.code, len(s.SGL)
	w.buffers = [sendBuffers]buffer{}
	local := w.buffers[:]
	if op.kind != work.KindSend {
		length := uint32(provider.Length(s.SGL))
		if s.Op == work.Read {
			r.length = length
		}
		w.buffers[0], local = newBuffer(s.Remote.Addr, length, uint32(s.Remote.Key)), local[1:]
		if count == 0 {
			nothing := &q.pd.nothing.Load()[0]
			local[0], count = newBuffer(nothing.Addr, 0, uint32(nothing.Key)&keyMask), 1
		}
	}
	for i := range s.SGL {
		sge := &s.SGL[i]
		local[i] = newBuffer(sge.Addr, sge.Length, uint32(sge.Key)&keyMask)
	}
	if len(s.Inline) > 0 {
		code, count = code|opInline, len(s.Inline)
	}
	w.head = uint64(q.requests.open(r)) | uint64(code)<<wqeOp | uint64(controlWhole|q.phase)<<wqeControl |
		uint64(uint16(s.To.QP))<<wqeDestQP | uint64(count)<<wqeCount
	w.immAndAH, w.qkey = uint64(s.Imm)|uint64(ahNumber(ah))<<32, uint64(s.To.QKey)
	if len(s.Inline) > 0 {
		copy((*[inlineRoom]byte)(unsafe.Pointer(&w.buffers))[:], s.Inline)
	}
}

// ahNumber gives a missing handle the number that the adapter keeps for none.
func ahNumber(ah provider.AH) uint16 {
	if ah, ok := ah.(*addressHandle); ok {
		return ah.number
	}
	return 1<<16 - 1
}
