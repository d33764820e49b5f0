package rxe

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

const cqeSize = unsafe.Sizeof(abi.WC{})

// CQ is a completion queue.
type CQ struct {
	// ring is replaced by Resize while Empty may be reading it.
	ring atomic.Pointer[ring]
	command.CQ
}

func (d *device) NewCQ(spec command.CQSpec) (provider.CQ, error) {
	var resp abi.RxeCreateCQResp
	core, err := command.NewCQ(d.dev, spec, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	cq := &CQ{CQ: core}
	if err := cq.adopt(resp.MI); err != nil {
		return nil, abandon(cq, err)
	}
	return cq, nil
}

// adopt maps the kernel's current ring in place of any earlier one.
func (cq *CQ) adopt(info abi.RxeMmapInfo) error {
	r, err := mapRing(cq.Device, info, uint32(cq.Depth()), cqeSize)
	if err != nil {
		return err
	}
	cq.replace(&r)
	return nil
}

func (cq *CQ) replace(r *ring) {
	if old := cq.ring.Swap(r); old != nil && old.mapping != nil {
		old.mapping.Retire()
	}
}

// Resize gives the CQ a new ring, into which the kernel moves what the old one held.
func (cq *CQ) Resize(depth uint32) error {
	var resp abi.RxeResizeCQResp
	if err := cq.ResizeWith(depth, command.Driver{Out: abi.Bytes(&resp)}); err != nil {
		return err
	}
	if err := cq.adopt(resp.MI); err != nil {
		cq.Release()
		return &provider.BrokenError{Err: err}
	}
	return nil
}

// noRing is always empty.
var noRing = &ring{head: new(abi.RxeQueueBuf)}

// Release lets go of the ring.
func (cq *CQ) Release() { cq.replace(noRing) }

// Arm asks for an event.
func (cq *CQ) Arm(solicitedOnly bool) error { return cq.Device.Arm(cq.Handle(), solicitedOnly) }

// Event has nothing to do: the kernel keeps the arming state.
func (*CQ) Event() {}

// Empty reports whether there is nothing to poll.
func (cq *CQ) Empty() bool {
	r := cq.ring.Load()
	empty := atomic.LoadUint32(&r.head.ProducerIndex) == atomic.LoadUint32(&r.head.ConsumerIndex)
	runtime.KeepAlive(r)
	return empty
}

// Poll moves completions into dst.
func (cq *CQ) Poll(dst []work.Completion) (n int, failed bool) {
	r := cq.ring.Load()
	index := r.head.ConsumerIndex
	n = min(int((atomic.LoadUint32(&r.head.ProducerIndex)-index)&r.mask), len(dst))
	if n == 0 {
		return 0, false
	}
	var statuses work.Status
	for i := range dst[:n] {
		c := &dst[i]
		*(*[cqeSize / 8]uint64)(unsafe.Pointer(c)) = *(*[cqeSize / 8]uint64)(r.slot(index))
		c.Tag, c.Timestamp = 0, 0
		statuses |= c.Status
		if c.Flags&work.HasImm != 0 {
			fixImmediate(c)
		}
		index++
	}
	atomic.StoreUint32(&r.head.ConsumerIndex, index&r.mask)
	return n, statuses != work.Success
}

// fixImmediate turns immediate data to host order. The kernel also flags the sender's completion,
// which carries none.
func fixImmediate(c *work.Completion) {
	c.Imm = bits.ReverseBytes32(c.Imm)
	if c.Kind < work.KindRecv {
		c.Flags &^= work.HasImm
	}
}
