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
// while a slot is free, so is the next place in the ring.
type sendQueue struct {
	requests requestTable
	ring     *sys.Registers
	// start is where the ring begins in its mapping.
	start    int
	depth    int
	produced uint16
	// phase is the bit that a WQE's head has on this lap.
	phase uint64
	// batch is the most WQEs that one doorbell may announce.
	batch    int
	doorbell doorbell
	// staged is where WQEs are built, since the ring must be written whole and in order.
	staged [16]wqe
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

// PostOne implements provider.Direct.
func (qp *QP) PostOne(id uint64, op work.Op, _ work.Flags, sge work.SGE, remote work.Remote, x provider.Extra) bool {
	q := &qp.send
	if q.requests.room() == 0 {
		return false
	}
	w, o := &q.staged[0], &sendOps[op%8]
	w.putSGE(op, sge, remote)
	w.putHead(o.head|q.phase|1<<wqeCount|uint64(q.requests.add(id, o.kind, sge.Length)), ahNumber(x.AH), x.QP, x.QKey, x.Imm)
	q.ring.BurstBlock(q.advance(1), (*[wqeSize]byte)(unsafe.Pointer(w)))
	q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
	return true
}

// PostInline implements provider.Direct. Only a send can be inline.
func (qp *QP) PostInline(id uint64, op work.Op, _ work.Flags, data []byte, _ work.Remote, x provider.Extra) bool {
	q := &qp.send
	if q.requests.room() == 0 {
		return false
	}
	w := &q.staged[0]
	w.putHead(sendOps[op%8].head|q.phase|inlineHead(data)|uint64(q.requests.add(id, work.KindSend, 0)), ahNumber(x.AH), x.QP, x.QKey, x.Imm)
	provider.CopyShort(w.clearBuffers(), data)
	q.ring.BurstBlock(q.advance(1), (*[wqeSize]byte)(unsafe.Pointer(w)))
	q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
	return true
}

// PostSend posts as many requests as fit. It rings one doorbell, or as few as the adapter allows.
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (int, error) {
	q := &qp.send
	requests = requests[:min(len(requests), q.requests.room())]
	for n, unannounced := 0, 0; n < len(requests); {
		count := min(len(requests)-n, len(q.staged), q.depth-int(q.produced)&(q.depth-1), q.batch-unannounced)
		qp.stage(requests[n:n+count], refs[min(n, len(refs)-1):])
		q.ring.Burst(q.advance(count), abi.Bytes(&q.staged)[:count*wqeSize], nil)
		if n, unannounced = n+count, unannounced+count; unannounced == q.batch || n == len(requests) {
			q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
			unannounced = 0
		}
	}
	return len(requests), nil
}

// advance moves past WQEs that do not wrap, and returns where in the mapping they go.
func (q *sendQueue) advance(count int) int {
	at := int(q.produced) & (q.depth - 1)
	if q.produced += uint16(count); at+count == q.depth {
		q.phase ^= controlPhase << wqeControl
	}
	return q.start + at*wqeSize
}

const everyHead = opHeader<<wqeOp | controlWhole<<wqeControl

// sendOps gives each operation's bits in a WQE's head, and its kind of completion.
var sendOps = [8]struct {
	head uint64
	kind work.Kind
}{
	work.SendMessage: {everyHead | opSend<<wqeOp, work.KindSend},
	work.SendImm:     {everyHead | (opSend|opHasImm)<<wqeOp, work.KindSend},
	work.Write:       {everyHead | opWrite<<wqeOp, work.KindWrite},
	work.WriteImm:    {everyHead | (opWrite|opHasImm)<<wqeOp, work.KindWrite},
	work.Read:        {everyHead | opRead<<wqeOp, work.KindRead},
}

// stage gives each request a slot, and builds its WQE.
func (qp *QP) stage(requests []work.Send, refs []provider.Ref) {
	q, staged, ah := &qp.send, qp.send.staged[:len(requests)], uint16(0)
	for i := range requests {
		s, w := &requests[i], &staged[i]
		o, length := &sendOps[s.Op%8], uint32(0)
		head := o.head | q.phase
		switch {
		case len(s.SGL) == 1:
			head, length = head|1<<wqeCount, s.SGL[0].Length
			w.putSGE(s.Op, s.SGL[0], s.Remote)
		case len(s.Inline) > 0:
			head |= inlineHead(s.Inline)
			provider.CopyShort(w.clearBuffers(), s.Inline)
		case s.Op >= work.Write: // It has no SGL, and needs a key even so.
			head |= 1 << wqeCount
			w.putSGE(s.Op, qp.pd.emptySGL.Load()[0], s.Remote)
		case len(s.SGL) == 2:
			w.buffers[0], w.buffers[1], head = localBuffer(s.SGL[0]), localBuffer(s.SGL[1]), head|2<<wqeCount
		default:
			w.clearBuffers()
		}
		if i < len(refs) {
			ah = ahNumber(refs[i].AH)
		}
		w.putHead(head, ah, s.To.QP, s.To.QKey, s.Imm)
		w.head |= uint64(q.requests.add(s.ID, o.kind, length))
	}
}

func (w *wqe) putHead(head uint64, ah uint16, qp work.QPN, qkey work.QKey, imm uint32) {
	w.head, w.immAndAH, w.qkey = head|uint64(qp)<<wqeDestQP, uint64(imm)|uint64(ah)<<32, uint64(qkey)
}

// putSGE writes the buffers of a request that has one SGE.
func (w *wqe) putSGE(op work.Op, sge work.SGE, remote work.Remote) {
	if local := localBuffer(sge); op < work.Write {
		w.buffers[0], w.buffers[1] = local, buffer{}
	} else {
		w.buffers[0], w.buffers[1] = buffer{uint64(sge.Length) | uint64(remote.Key)<<32, remote.Addr}, local
	}
}

func localBuffer(sge work.SGE) buffer {
	return buffer{uint64(sge.Length) | uint64(sge.Key&keyMask)<<32, sge.Addr}
}

// clearBuffers returns where inline data goes.
func (w *wqe) clearBuffers() unsafe.Pointer {
	w.buffers = [sendBuffers]buffer{}
	return unsafe.Pointer(&w.buffers)
}

func inlineHead(data []byte) uint64 { return opInline<<wqeOp | uint64(len(data))<<wqeCount }

// ahNumber gives a missing handle the number that the adapter keeps for none.
func ahNumber(ah provider.AH) uint16 {
	if ah, ok := ah.(*addressHandle); ok {
		return ah.number
	}
	return 1<<16 - 1
}
