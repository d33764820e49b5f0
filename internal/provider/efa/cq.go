package efa

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// CQ is a completion queue. It is several rings, each of the full depth, and the adapter chooses
// one of them for each queue of each QP.
type CQ struct {
	rings []cqRing
	// turn is the ring to look at first, so that a busy one starves no other.
	turn      int
	entrySize int
	qps       *qpTable
	// doorbell has no page if the adapter gave the CQ none.
	doorbell doorbell
	taken    uint16
	events   uint32

	mapping *sys.Mapping
	command.CQ
}

type cqRing struct {
	entries []byte
	at      int
	// phase is the bit that a new entry has on this lap.
	phase cqeHead
}

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	if most := d.caps.Device.Base.MaxCQE; spec.Depth > most {
		return nil, fmt.Errorf("a CQ of %d is deeper than the limit of %d: %w", spec.Depth, most, syscall.EINVAL)
	}
	spec.Depth = provider.CeilPow2(spec.Depth)
	cmd := abi.EFACreateCQ{CQEntrySize: uint32(unsafe.Sizeof(cqe{})), NumSubCQs: d.context.SubCQsPerCQ}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE) {
		cmd.CQEntrySize = uint32(unsafe.Sizeof(wideCQE{}))
	}
	if spec.Channel != nil {
		if d.caps.NoEvents { // The kernel does not check this, and would use an event queue that it lacks.
			return nil, fmt.Errorf("this adapter has no completion events: %w", errors.ErrUnsupported)
		}
		cmd.Flags = abi.EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL
	}
	var resp abi.EFACreateCQResp
	core, err := command.NewCQ(d.dev, spec, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	cq := &CQ{CQ: core, entrySize: int(cmd.CQEntrySize), qps: &d.qps}
	if err := cq.adopt(&spec, int(cmd.NumSubCQs), &resp); err != nil {
		return nil, provider.Abandon(cq, err)
	}
	return cq, nil
}

// adopt maps what the kernel has made.
func (cq *CQ) adopt(spec *command.CQSpec, rings int, resp *abi.EFACreateCQResp) (err error) {
	hasDoorbell := resp.CompMask&abi.EFA_CREATE_CQ_RESP_DB_OFF != 0
	switch {
	case cq.Depth() != int(spec.Depth): // The kernel has sized the rings for what was asked.
		return fmt.Errorf("the adapter made a CQ of %d entries in room for %d", cq.Depth(), spec.Depth)
	case spec.Channel != nil && !hasDoorbell:
		return errors.New("the adapter has completion events, but gave the CQ no doorbell to ask for them")
	}
	size := cq.Depth() * cq.entrySize
	if err := checkRing("CQ", resp.QMmapSize, uint64(rings*size)); err != nil {
		return err
	}
	if cq.mapping, err = cq.Device.MapReadOnly(resp.QMmapKey, int(resp.QMmapSize)); err != nil {
		return err
	}
	for i := range rings {
		cq.rings = append(cq.rings, cqRing{entries: cq.mapping.Bytes[i*size:][:size], phase: cqePhase})
	}
	if hasDoorbell {
		cq.doorbell, err = mapDoorbell(cq.Device, resp.DBMmapKey, resp.DBOff)
	}
	return err
}

// Release lets go of the rings. Nothing reads them without the CQ's lock, since there is no Peek.
func (cq *CQ) Release() {
	cq.doorbell.unmap()
	if cq.mapping != nil {
		cq.mapping.Unmap()
	}
	cq.rings, cq.mapping = nil, nil
}

// Capacity returns how many entries the rings hold between them.
func (cq *CQ) Capacity() int { return len(cq.rings) * cq.Depth() }

// Peek returns nil: no one word tells whether all the rings are empty.
func (*CQ) Peek() *provider.Peek { return nil }

// Resize is not on offer.
func (*CQ) Resize(uint32) error {
	return fmt.Errorf("EFA cannot resize a CQ: %w", errors.ErrUnsupported)
}

// Arm asks for an event, which comes at once if the adapter has written more than has been taken.
func (cq *CQ) Arm(solicitedOnly bool) error {
	switch {
	case solicitedOnly:
		return fmt.Errorf("EFA has no solicited events: %w", errors.ErrUnsupported)
	case cq.doorbell.page == nil:
		return fmt.Errorf("the CQ has no completion events: %w", errors.ErrUnsupported)
	}
	cq.report(cqArm)
	return nil
}

// Event counts an event, so that the adapter can tell the next Arm from the last.
func (cq *CQ) Event() { cq.events++ }

func (cq *CQ) report(flags uint32) {
	cq.doorbell.ring(uint32(cq.taken) | cq.events%4<<cqEventShift | flags)
}

// next returns the ring's next entry, or nil if the adapter has not written it yet.
func (r *cqRing) next() *cqe {
	e := (*cqe)(unsafe.Pointer(&r.entries[r.at]))
	if cqeHead(atomic.LoadUint32((*uint32)(&e.head)))&cqePhase != r.phase {
		return nil
	}
	return e
}

// Empty reports whether there is nothing to poll.
func (cq *CQ) Empty() bool {
	for i := range cq.rings {
		if cq.rings[i].next() != nil {
			return false
		}
	}
	return true
}

// Poll moves completions into dst, taking one from each ring in turn.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	took := false
	for empty := 0; n < len(dst) && empty < len(cq.rings); {
		r := &cq.rings[cq.turn]
		if cq.turn++; cq.turn == len(cq.rings) {
			cq.turn = 0
		}
		e := r.next()
		if e == nil {
			empty++
			continue
		}
		fromDevice()
		if cq.decode(e, &dst[n]) {
			failed = failed || dst[n].Status != work.Success
			n++
		}
		if r.at += cq.entrySize; r.at == len(r.entries) {
			r.at, r.phase = 0, r.phase^cqePhase
		}
		cq.taken++
		empty, took = 0, true
	}
	if took && cq.doorbell.page != nil {
		fromDevice()
		cq.report(0)
	}
	return n, failed
}

// decode reports whether an entry is for an outstanding request of a queue that completes here.
// One that is not, such as for a request that a reset has discarded, is of no use to anybody.
func (cq *CQ) decode(entry *cqe, c *work.Completion) bool {
	e := *entry
	qp := cq.qps.find(e.qp)
	var requests *requestTable
	switch {
	case qp == nil || e.head&cqeUnsolicited != 0:
		return false
	case e.head.queue() == queueSend && qp.sendCQ == cq:
		requests = &qp.send.requests
	case e.head.queue() == queueRecv && qp.recvCQ == cq:
		requests = &qp.recv.requests
	default:
		return false
	}
	if !requests.complete(e.head.request(), c) {
		return false
	}
	c.QP = work.QPN(e.qp)
	if code := e.head.code(); code != 0 {
		c.Status, c.VendorError = statusOf(code), uint32(code)
	}
	if c.Kind != work.KindRecv {
		return true
	}
	c.Length, c.SourceQP, c.SourceLID = uint32(e.length), work.QPN(e.sourceQP), e.ah
	if e.head&cqeHasImm != 0 {
		c.Flags, c.Imm = work.HasImm, e.imm
	}
	if e.head.op() == opWrite {
		c.Kind = work.KindRecvWrite
		if cq.entrySize == int(unsafe.Sizeof(wideCQE{})) {
			c.Length |= uint32((*wideCQE)(unsafe.Pointer(entry)).lengthHigh) << 16
		}
	}
	return true
}
