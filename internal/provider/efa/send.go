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
func (qp *QP) PostSend(requests []work.Send, refs []provider.Ref) (n int, err error) {
	q := &qp.send
	unannounced := 0
	for n < len(requests) {
		at := int(q.produced) & (q.depth - 1)
		run := min(len(requests)-n, len(q.staged), q.depth-at, q.batch-unannounced)
		built := q.stage(requests[n:n+run], refs[n:n+run])
		if built == 0 {
			break
		}
		q.ring.Burst(q.start+at*wqeSize, abi.Bytes(&q.staged)[:built*wqeSize], nil)
		n, q.produced = n+built, q.produced+uint16(built)
		if at+built == q.depth {
			q.phase ^= controlPhase
		}
		if unannounced += built; unannounced == q.batch {
			q.doorbell.ring(uint32(q.produced))
			unannounced = 0
		}
	}
	if unannounced > 0 {
		q.doorbell.ring(uint32(q.produced))
	}
	return n, nil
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

// stage builds a WQE for each request that gets a ticket, and returns how many did.
func (q *sendQueue) stage(requests []work.Send, refs []provider.Ref) int {
	for i := range requests {
		s := &requests[i]
		op := sendOps[s.Op]
		r := request{id: s.ID, kind: op.kind}
		if s.Op == work.Read {
			r.length = uint32(provider.Length(s.SGL))
		}
		number, ok := q.requests.open(r)
		if !ok {
			return i
		}
		w := &q.staged[i]
		*w = wqe{
			request: number, op: opHeader | op.code, control: controlWhole | q.phase, imm: s.Imm,
			destQP: uint16(s.To.QP), qkey: uint32(s.To.QKey), ah: ahNumber(refs[i].AH),
		}
		w.setData(s, op.kind != work.KindSend)
	}
	return len(requests)
}

// ahNumber gives a missing handle the number that the adapter keeps for none.
func ahNumber(ah provider.AH) uint16 {
	if ah, ok := ah.(*addressHandle); ok {
		return ah.number
	}
	return 1<<16 - 1
}

func (w *wqe) setData(s *work.Send, remote bool) {
	local := w.buffers[:]
	switch {
	case remote:
		w.buffers[0] = buffer{length: uint32(provider.Length(s.SGL)), key: uint32(s.Remote.Key), addr: s.Remote.Addr}
		local = local[1:]
	case len(s.Inline) > 0:
		w.op |= opInline
		w.count = uint16(copy((*[inlineRoom]byte)(unsafe.Pointer(&w.buffers))[:], s.Inline))
		return
	}
	w.count = uint16(len(s.SGL))
	for i, sge := range s.SGL {
		local[i] = buffer{length: sge.Length, key: uint32(sge.Key) & keyMask, addr: sge.Addr}
	}
}
