package rxe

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

// CQ is a completion queue.
type CQ struct {
	ring *cqRing
	// audited counts the QPs that send through this CQ and have their results checked.
	audited atomic.Int32
	lastQP  *QP // caches findQP
	command.CQ
	dev        *device
	userHandle uint64
}

// cqRing stays mapped for as long as its peek is reachable.
type cqRing struct {
	ring
	peek provider.Peek
}

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	var resp abi.RxeCreateCQResp
	core, err := command.NewCQ(d.Dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	cq := &CQ{CQ: core, dev: d, userHandle: spec.UserHandle}
	if err := cq.adopt(resp.MI, spec.Depth); err != nil {
		return nil, provider.Abandon(cq, err)
	}
	return cq, nil
}

// adopt maps the kernel's current ring in place of any earlier one.
func (cq *CQ) adopt(info abi.RxeMmapInfo, asked uint32) error {
	r, err := mapRing(cq.Device, info, uint32(cq.Depth()), unsafe.Sizeof(abi.WC{}))
	cq.Release()
	if err != nil {
		return err
	}
	cq.ring = &cqRing{ring: r}
	cq.ring.peek.Watch(&r.head.ProducerIndex, r.head.ConsumerIndex&r.mask)
	return provider.CheckGranted("the CQ's depth", cq.Depth(), asked)
}

// Resize gives the CQ a new ring, into which the kernel moves what the old one held.
func (cq *CQ) Resize(depth uint32) error {
	var resp abi.RxeResizeCQResp
	if err := cq.ResizeWith(depth, command.Driver{Out: abi.Bytes(&resp)}); err != nil {
		return err
	}
	if err := cq.adopt(resp.MI, depth); err != nil {
		return errs.Match(err, provider.ErrBroken)
	}
	return nil
}

// Release lets go of the ring.
func (cq *CQ) Release() {
	if cq.ring != nil {
		cq.ring.mapping.Retire()
		cq.ring = nil
	}
}

// Arm asks for an event.
func (cq *CQ) Arm(solicitedOnly bool) error { return cq.Device.Arm(cq.Handle(), solicitedOnly) }

// Empty reports whether there is nothing to poll.
func (cq *CQ) Empty() bool { return cq.ring == nil || cq.ring.pending() == 0 }

// Exceeds implements provider.Gauge.
func (cq *CQ) Exceeds(n int) bool { return int(cq.ring.pending()) > n }

// Peek watches the ring's producer index.
func (cq *CQ) Peek() *provider.Peek { return &cq.ring.peek }

// Poll moves completions into dst.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	r := cq.ring
	index := r.head.ConsumerIndex & r.mask
	n = min(int((atomic.LoadUint32(&r.head.ProducerIndex)-index)&r.mask), len(dst))
	if n == 0 {
		return 0, false
	}
	if toEnd := int(r.mask + 1 - index); n > toEnd { // They go round the ring's end.
		_, failed = cq.Poll(dst[:toEnd])
		_, alsoFailed := cq.Poll(dst[toEnd:n])
		return n, failed || alsoFailed
	}
	statuses, flags, kinds := copyCompletions(dst[:n], r.slot(index), 1<<(r.shift&31))
	index = (index + uint32(n)) & r.mask
	r.peek.See(index)
	atomic.StoreUint32(&r.head.ConsumerIndex, index)
	if flags&work.HasImm != 0 {
		fixImmediates(dst[:n])
	}
	if statuses != work.Success || kinds&work.KindRecv == 0 && cq.audited.Load() > 0 {
		return n, cq.inspect(dst[:n])
	}
	return n, false
}

// fixImmediates turns immediate data to host order. In Linux 6.1 and 6.12, make_send_cqe also flags
// the sender's completion, which carries none.
func fixImmediates(completions []work.Completion) {
	for i := range completions {
		switch c := &completions[i]; {
		case c.Kind < work.KindRecv:
			c.Flags &^= work.HasImm
		case c.Flags&work.HasImm != 0:
			c.Imm = bits.ReverseBytes32(c.Imm)
		}
	}
}
