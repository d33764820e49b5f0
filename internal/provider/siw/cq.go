package siw

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

const cqeSize = unsafe.Sizeof(abi.SIWCQE{})

// CQ is a completion queue.
type CQ struct {
	ring *cqRing
	command.CQ
	senders senders
}

// cqRing stays mapped for as long as its peek is reachable.
type cqRing struct {
	ring
	peek provider.Peek
}

// vacant is the word of an entry that awaits the completion at this index. The kernel looks only at
// the flags, so the rest counts laps. Otherwise a Peek that was overtaken by a sweep of the ring
// would find the word as it had been, and miss the completion.
func (r *cqRing) vacant(index uint32) uint32 { return index >> bits.TrailingZeros32(r.size) << 8 }

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	var resp abi.SIWCreateCQResp
	core, err := command.NewCQ(d.Dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	cq := &CQ{CQ: core}
	if err := provider.CheckGranted("the CQ's depth", cq.Depth(), spec.Depth); err != nil {
		return nil, provider.Abandon(cq, err)
	}
	r, err := mapRing(d.Dev, resp.CQKey, resp.NumCQE, uint32(cq.Depth()), provider.MaxEntries, cqeSize, unsafe.Sizeof(abi.SIWCQControl{}))
	if err != nil {
		return nil, provider.Abandon(cq, err)
	}
	cq.ring = &cqRing{ring: r}
	cq.ring.peek.Watch(&r.at(0).word, 0)
	return cq, nil
}

// Resize is refused.
func (*CQ) Resize(uint32) error { return errs.Unsupported("Soft-iWARP has no way to resize a CQ") }

// Release lets go of the ring.
func (cq *CQ) Release() {
	if cq.ring != nil {
		cq.ring.mapping.Retire()
		cq.ring = nil
	}
}

// Arm asks for an event at the next completion of any kind. In Linux 6.1 and 6.12, siw_cq_notify_now
// counts neither a receive nor a failure as solicited, so a waiter for only those would sleep for ever.
func (cq *CQ) Arm(bool) error {
	r := cq.ring
	control := (*abi.SIWCQControl)(unsafe.Add(r.base, uintptr(r.size)*cqeSize))
	atomic.StoreUint32(&control.Flags, abi.SIW_NOTIFY_ALL)
	return nil
}

// Empty reports whether there is nothing to poll.
func (cq *CQ) Empty() bool { return cq.ring == nil || !written(cq.ring.at(cq.ring.next)) }

// Exceeds implements provider.Gauge.
func (cq *CQ) Exceeds(n int) bool { return written(cq.ring.at(cq.ring.next + uint32(n))) }

func written(h *head) bool { return atomic.LoadUint32(&h.word)&abi.SIW_WQE_VALID != 0 }

// Peek watches the next entry's flags.
func (cq *CQ) Peek() *provider.Peek { return &cq.ring.peek }

var kinds = [256]work.Kind{
	abi.SIW_OP_SEND: work.KindSend, abi.SIW_OP_WRITE: work.KindWrite, abi.SIW_OP_READ: work.KindRead, abi.SIW_OP_RECEIVE: work.KindRecv,
}

var statuses = [...]work.Status{
	abi.SIW_WC_SUCCESS:         work.Success,
	abi.SIW_WC_LOC_LEN_ERR:     work.LocalLength,
	abi.SIW_WC_LOC_PROT_ERR:    work.LocalProtection,
	abi.SIW_WC_LOC_QP_OP_ERR:   work.LocalOperation,
	abi.SIW_WC_WR_FLUSH_ERR:    work.Flushed,
	abi.SIW_WC_BAD_RESP_ERR:    work.BadResponse,
	abi.SIW_WC_LOC_ACCESS_ERR:  work.LocalAccess,
	abi.SIW_WC_REM_ACCESS_ERR:  work.RemoteAccess,
	abi.SIW_WC_REM_INV_REQ_ERR: work.RemoteInvalidRequest,
	abi.SIW_WC_GENERAL_ERR:     work.General,
}

// Poll moves completions into dst.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	r := cq.ring
	h := r.at(r.next)
	for n < len(dst) && written(h) {
		cqe := (*abi.SIWCQE)(unsafe.Pointer(h))
		status := statuses[min(cqe.Status, abi.SIW_WC_GENERAL_ERR)]
		if status != work.Success || !isAlias(cqe.ID) {
			dst[n] = work.Completion{ID: cqe.ID, Status: status, Kind: kinds[cqe.Opcode], Length: cqe.Bytes, QP: work.QPN(cqe.QPID)}
			if status != work.Success {
				dst[n].ID, failed = cq.senders.reveal(dst[n].QP, cqe.ID), true
			}
			n++
		}
		r.publish(h, r.vacant(r.next+r.size))
		h = r.at(r.next)
	}
	r.peek.Watch(&h.word, r.vacant(r.next))
	return n, failed
}
