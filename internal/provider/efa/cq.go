package efa

import (
	"cmp"
	"errors"
	"fmt"
	"math"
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
	taken    uint32
	events   uint32

	command.CQ
}

type cqRing struct {
	entries []byte
	at      int
	// phase is the bit that a new entry has on this lap.
	phase cqeHead
	peek  provider.Peek
	// mapping holds every ring. It stays readable for as long as a peek is reachable.
	mapping *sys.Mapping
}

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	if most := d.Caps.Device.Base.MaxCQE; spec.Depth > most {
		return nil, fmt.Errorf("a CQ of %d is deeper than the limit of %d: %w", spec.Depth, most, syscall.EINVAL)
	}
	spec.Depth = provider.CeilPow2(spec.Depth)
	cmd := abi.EFACreateCQ{CQEntrySize: uint32(unsafe.Sizeof(cqe{})), NumSubCQs: d.context.SubCQsPerCQ}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE) {
		cmd.CQEntrySize = uint32(unsafe.Sizeof(wideCQE{}))
	}
	if spec.Channel != nil {
		if d.Caps.NoEvents { // The kernel does not check this, and would use an event queue that it lacks.
			return nil, fmt.Errorf("this adapter has no completion events: %w", errors.ErrUnsupported)
		}
		cmd.Flags = abi.EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL
	}
	var resp abi.EFACreateCQResp
	core, err := command.NewCQ(d.Dev, spec, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)})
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
	mapping, err := cq.Device.Map(resp.QMmapKey, int(resp.QMmapSize), sys.ReadOnly)
	if err != nil {
		return err
	}
	cq.rings = make([]cqRing, rings)
	for i := range cq.rings {
		r := &cq.rings[i]
		r.entries, r.phase, r.mapping = mapping.Bytes[i*size:][:size], cqePhase, mapping
		if r.watch(); i > 0 {
			cq.rings[i-1].peek.Next = &r.peek
		}
	}
	if hasDoorbell {
		cq.doorbell, err = mapDoorbell(cq.Device, resp.DBMmapKey, resp.DBOff)
	}
	return err
}

// Release lets go of the rings.
func (cq *CQ) Release() {
	cq.doorbell.page.Unmap()
	if cq.rings != nil {
		cq.rings[0].mapping.Retire()
	}
	cq.rings = nil
}

// Capacity returns how many entries the rings hold between them.
func (cq *CQ) Capacity() int { return len(cq.rings) * cq.Depth() }

// Peek watches the next entry of each ring.
func (cq *CQ) Peek() *provider.Peek { return &cq.rings[0].peek }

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
	cq.doorbell.page.Store32(cq.doorbell.at, cq.taken&0xffff|cq.events%4<<cqEventShift|flags)
}

// next returns the ring's next entry, or nil if the adapter has not written it yet.
func (r *cqRing) next() *cqe {
	e := (*cqe)(unsafe.Pointer(&r.entries[r.at]))
	if cqeHead(atomic.LoadUint32((*uint32)(&e.head)))&cqePhase != r.phase {
		return nil
	}
	return e
}

// watch points the peek at the next entry. The value that it expects has the phase of the lap before,
// so it differs from that of a new entry.
func (r *cqRing) watch() {
	word := (*uint32)(unsafe.Pointer(&r.entries[r.at]))
	stale := cqeHead(atomic.LoadUint32(word))&^cqePhase | (r.phase ^ cqePhase)
	r.peek.Watch(word, min(uint32(stale), math.MaxUint32-1))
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

// Poll moves completions into dst, taking one from each ring in turn while several have any.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	before := cq.taken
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
		for alone := empty == len(cq.rings)-1; e != nil; e = r.next() {
			sys.FromDevice()
			if c := &dst[n]; cq.decode(e, c) {
				failed = failed || c.Status != work.Success
				n++
			}
			if r.at += cq.entrySize; r.at == len(r.entries) {
				r.at, r.phase = 0, r.phase^cqePhase
			}
			if cq.taken++; !alone || n == len(dst) {
				break
			}
		}
		r.watch()
		empty = 0
	}
	if cq.taken != before && cq.doorbell.page != nil {
		sys.FromDevice()
		cq.report(0)
	}
	return n, failed
}

// decode fills c and reports true if the entry is for an outstanding request of a queue that completes here.
// Any other entry, such as for a request that a reset has discarded, is skipped.
func (cq *CQ) decode(e *cqe, c *work.Completion) bool {
	head := e.head
	qp := cq.qps.find(e.qp)
	var requests *requestTable
	switch {
	case qp == nil || head&cqeUnsolicited != 0:
		return false
	case head.queue() == queueSend && qp.sendCQ == cq:
		requests = &qp.send.requests
	case head.queue() == queueRecv && qp.recvCQ == cq:
		requests = &qp.recv.requests
	default:
		return false
	}
	s := requests.claim(head.request())
	if s == nil {
		return false
	}
	// A literal would be built on the stack, and the copy from there would stall on its narrow stores.
	*c = work.Completion{}
	if c.ID, c.Kind, c.QP = s.id, work.Kind(s.kind), work.QPN(e.qp); c.Kind == work.KindRead {
		c.Length = s.length
	}
	requests.complete(s, head.request())
	if code := head.code(); code != 0 {
		c.Status, c.VendorError = cmp.Or(statuses[code], work.General), uint32(code)
	}
	if c.Kind != work.KindRecv {
		return true
	}
	c.Length, c.SourceQP, c.SourceLID = uint32(e.length), work.QPN(e.sourceQP), e.ah
	if head&cqeHasImm != 0 {
		c.Flags, c.Imm = work.HasImm, e.imm
	}
	if head.op() == opWrite {
		c.Kind = work.KindRecvWrite
		if cq.entrySize == int(unsafe.Sizeof(wideCQE{})) {
			c.Length |= uint32((*wideCQE)(unsafe.Pointer(e)).lengthHigh) << 16
		}
	}
	return true
}
