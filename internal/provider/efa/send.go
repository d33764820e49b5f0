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

// PostOneTo implements provider.DirectDatagramSender.
func (qp *QP) PostOneTo(id uint64, op work.Op, _ work.Flags, sge work.SGE, remote work.Remote, to provider.Dest) bool {
	q := &qp.send
	if q.requests.room() == 0 {
		return false
	}
	w, o := &q.staged[0], &sendOps[op]
	w.putSGE(op, sge, remote)
	w.putHead(o.head|q.phase|1<<wqeCount|uint64(q.requests.add(id, o.kind, sge.Length)), &to)
	q.ring.BurstBlock(q.advance(1), (*[wqeSize]byte)(unsafe.Pointer(w)))
	q.doorbell.page.Store32(q.doorbell.at, uint32(q.produced))
	return true
}

// SendInlineTo implements provider.DirectDatagramSender.
func (qp *QP) SendInlineTo(id uint64, op work.Op, _ work.Flags, data []byte, to provider.Dest) bool {
	q := &qp.send
	if q.requests.room() == 0 {
		return false
	}
	w := &q.staged[0]
	w.putHead(sendOps[op].head|q.phase|inlineHead(data)|uint64(q.requests.add(id, work.KindSend, 0)), &to)
	w.putInline(data)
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
		q.stage(requests[n:n+count], refs[n:])
		q.ring.Burst(q.advance(count), abi.Bytes(&q.staged)[:count*wqeSize], nil)
		if n, unannounced = n+count, unannounced+count; unannounced == q.batch || n == len(requests) {
			q.doorbell.ring(uint32(q.produced))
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
var sendOps = [...]struct {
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
func (q *sendQueue) stage(requests []work.Send, refs []provider.Ref) {
	staged, refs := q.staged[:len(requests)], refs[:len(requests)]
	for i := range requests {
		s, w := &requests[i], &staged[i]
		head, length := uint64(1<<wqeCount), uint32(0)
		switch {
		case len(s.SGL) == 1:
			w.putSGE(s.Op, s.SGL[0], s.Remote)
			length = s.SGL[0].Length
		case s.Op >= work.Write: // It has no SGL, and needs a key even so.
			w.putSGE(s.Op, q.pd.nothing.Load()[0], s.Remote)
		case len(s.SGL) == 2:
			w.buffers[0], w.buffers[1], head = localBuffer(s.SGL[0]), localBuffer(s.SGL[1]), 2<<wqeCount
		case len(s.Inline) == 0:
			w.buffers, head = [sendBuffers]buffer{}, 0
		default:
			w.putInline(s.Inline)
			head = inlineHead(s.Inline)
		}
		o := &sendOps[s.Op]
		w.putHead(head|o.head|q.phase|uint64(q.requests.add(s.ID, o.kind, length)), &provider.Dest{AH: refs[i].AH, QP: s.To.QP, QKey: s.To.QKey, Imm: s.Imm})
	}
}

func (w *wqe) putHead(head uint64, to *provider.Dest) {
	w.head = head | uint64(uint16(to.QP))<<wqeDestQP
	w.immAndAH, w.qkey = uint64(to.Imm)|uint64(ahNumber(to.AH))<<32, uint64(to.QKey)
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

func (w *wqe) putInline(data []byte) {
	w.buffers = [sendBuffers]buffer{}
	copy((*[inlineRoom]byte)(unsafe.Pointer(&w.buffers))[:], data)
}

func inlineHead(data []byte) uint64 { return opInline<<wqeOp | uint64(len(data))<<wqeCount }

// ahNumber gives a missing handle the number that the adapter keeps for none.
func ahNumber(ah provider.AH) uint16 {
	if ah, ok := ah.(*addressHandle); ok {
		return ah.number
	}
	return 1<<16 - 1
}
