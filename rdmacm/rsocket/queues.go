package rsocket

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// maxInline is the longest write that skips the send buffer.
	maxInline = 64
	// spareSends is the room that data leaves in the send queue for control messages.
	spareSends = 4
	// spareRecvs are posted beyond the credits, for the control messages that can come between two
	// polls: two with buffers, two with only credits, a shutdown and a disconnection.
	spareRecvs = 8
	// recvID marks a receive's ID, whose other bits on iWARP are its index in messages.
	recvID = 1 << 63
	// batchSize is how many completions are taken at once.
	batchSize = 16

	// defaultACKTimeout is rounded up to 537 ms. An adapter waits that long eight times at most, so with
	// any less a stream would not outlast an outage of a few seconds.
	defaultACKTimeout = 500 * time.Millisecond
	softRoCEVendor    = 0xffffff
)

// queues is a connection's objects on its device. It has a PD of its own, so that its peer's key
// opens nothing else, and fresh memory, so that no other connection's bytes are ever in it.
type queues struct {
	sizes
	// counted is set if takeLarge has counted the connection.
	counted bool

	dev *device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	qp  *uverbs.QP
	// exposed is all that the peer can write: the receive buffer, then the list.
	exposed    *uverbs.MR
	ring, list []byte
	// private is the send buffer, and then on iWARP a slot for each receive's message, and a byte for probes.
	private  *uverbs.MR
	messages []byte
	// probeTarget is all that the peer can read: on iWARP, one byte that stays zero.
	probeTarget *uverbs.MR

	iwarp bool
	// recvs is how many receives there are. Of them, unposted wait to be posted, from nextRecv on.
	recvs, unposted, nextRecv int
	// capacity is the most completions that the CQ can have waiting.
	capacity int
}

// newQueues makes a QP for a link, with its receives posted. If memory is short, the error matches syscall.ENOMEM.
func newQueues(ctx context.Context, link *rdmacm.Link, config *Config) (q *queues, err error) {
	try := func(s sizes, counted bool) error {
		q = &queues{sizes: s, counted: counted, recvs: s.recvDepth + spareRecvs}
		err := q.build(link, config)
		if err != nil {
			_ = q.destroy() // The first error says more.
		}
		return err
	}
	err = inKernel(ctx, func() error {
		if s := config.sizes(); s != (sizes{}) {
			return try(s, false)
		}
		if takeLarge() {
			if err := try(largeSizes, true); !errors.Is(err, syscall.ENOMEM) {
				return err
			}
		}
		return try(smallSizes, false)
	})
	return q, err
}

func (q *queues) build(link *rdmacm.Link, config *Config) (err error) {
	if q.dev, err = holdDevice(link.Device); err != nil {
		return err
	}
	q.iwarp = q.dev.Attr().IWARP
	// One more send is for a write that found room, and was then overtaken by control messages.
	qp := uverbs.QPConfig{
		SendDepth: q.sendDepth + spareSends + 1, RecvDepth: q.recvs, MaxInline: maxInline,
		ResponderResources: uverbs.None, Port: link.Port, PKeyIndex: link.PKeyIndex,
	}
	exposed := uverbs.MRConfig{Access: uverbs.RemoteWrite, IOVA: uverbs.ZeroIOVA}
	privateSize := q.sendBuffer
	if q.iwarp {
		qp.SendDepth *= 2
		qp.InitiatorDepth, qp.ResponderResources = 1, 1 // for probes
		exposed.IOVA = 0                                // In Linux 6.1 and 6.12, siw_mr_add_mem ignores any other.
		privateSize += q.recvs*messageSize + 1
	}
	q.capacity = qp.SendDepth + qp.RecvDepth
	if q.pd, err = q.dev.NewPD(); err != nil {
		return err
	}
	if q.exposed, err = q.pd.Alloc(q.recvBuffer+listLength*extentSize, exposed); err != nil {
		return err
	}
	if q.private, err = q.pd.Alloc(privateSize, uverbs.MRConfig{}); err != nil {
		return err
	}
	if q.iwarp {
		if q.probeTarget, err = q.pd.Alloc(1, uverbs.MRConfig{Access: uverbs.RemoteRead}); err != nil {
			return err
		}
	}
	q.ring, q.list = q.exposed.Bytes()[:q.recvBuffer], q.exposed.Bytes()[q.recvBuffer:]
	q.messages = q.private.Bytes()[q.sendBuffer:]
	if q.cq, err = q.dev.NewCQ(uverbs.CQConfig{Depth: q.capacity, Spin: config.Spin}); err != nil {
		return err
	}
	qp.SendCQ = q.cq
	if q.qp, err = q.pd.NewQP(qp); err != nil {
		return err
	}
	q.unposted = q.recvs
	return q.postRecvs()
}

func (q *queues) close() error { return inKernel(context.Background(), q.destroy) }

// abandonSlots bounds the goroutines that abandon has blocked in the kernel.
var abandonSlots = ucma.NewLimiter()

// abandon frees the queues after a failed handshake. If ctx cut that short, then in Linux 6.12
// siw_destroy_qp waits until the handshake times out, so the queues are freed in the background.
func (q *queues) abandon(ctx context.Context) error {
	if !q.iwarp || ctx.Err() == nil {
		return q.close()
	}
	go func() { _ = abandonSlots.Do(q.destroy) }() // There is nobody to tell.
	return nil
}

func (q *queues) destroy() error {
	if q.counted {
		defer largeCount.Add(-1)
	}
	return cmp.Or(q.qp.Close(), q.cq.Close(), q.probeTarget.Close(), q.private.Close(), q.exposed.Close(), q.pd.Close(), q.dev.release())
}

func (q *queues) params(config *Config) *rdmacm.Params {
	h := hello{
		order: littleEndian, credits: uint16(q.recvDepth),
		list:   extent{q.exposed.Remote(len(q.ring)), listLength},
		buffer: extent{q.exposed.Remote(0), uint32(len(q.ring) / 2)},
	}
	if q.probeTarget != nil {
		h.probeTarget = extent{q.probeTarget.Remote(0), 1}
	}
	p := &rdmacm.Params{PrivateData: h.marshal(), MinRNRTimer: config.MinRNRTimer, ACKTimeout: cmp.Or(config.ACKTimeout, defaultACKTimeout)}
	if config.KeepAlive != uverbs.None {
		p.Retries = 7 // Soft-RoCE's rxe_completer takes this as no limit, so keep-alives decide when the peer has gone.
		if q.dev.Attr().VendorID == softRoCEVendor {
			p.ACKTimeout = cmp.Or(config.ACKTimeout, defaultACKTimeout/2)
		}
	}
	return p
}

// emptyRecvs are receives for messages that come as immediate data, and so need no buffer.
var emptyRecvs = slices.Repeat([]work.Recv{{ID: recvID}}, batchSize)

// postRecvs posts again the receives that have completed.
func (q *queues) postRecvs() (err error) {
	for n := 1; q.unposted > 0 && err == nil; q.unposted -= n {
		if q.iwarp {
			err = q.qp.RecvOne(recvID|uint64(q.nextRecv), q.private.Slice(q.sendBuffer+q.nextRecv*messageSize, messageSize))
			q.nextRecv = (q.nextRecv + 1) % q.recvs
		} else {
			n, err = q.qp.PostRecv(emptyRecvs[:min(q.unposted, batchSize)])
		}
	}
	return err
}

// unknownLength stands for the length of a write on iWARP, of which the receiver is not told.
const unknownLength = -1

// received returns a receive's message, and the length of the write that came with it.
func (q *queues) received(c *work.Completion) (m message, written int, err error) {
	q.unposted++
	switch {
	case q.iwarp && c.Kind == work.KindRecv && c.Length == messageSize:
		return message(binary.LittleEndian.Uint32(q.messages[(c.ID&^recvID)*messageSize:])), unknownLength, nil
	case !q.iwarp && c.Kind == work.KindRecvWrite:
		return message(c.Imm), int(c.Length), nil
	}
	return 0, 0, violation("it sent %d bytes that are no message", c.Length)
}

// entry copies an entry out of the list. The peer can change the list at any time, so only the copy is used.
func (q *queues) entry(index int) entry { return entry(q.list[index*extentSize:]) }

// clearBefore clears the slot before the entry that is being taken. The device may still be storing to the
// entry's own slot, even if that looks complete, but has finished with the previous one. The peer cannot
// reuse the previous slot until this entry's buffer has been filled.
func (q *queues) clearBefore(index int) {
	clear(q.list[(index+listLength-1)%listLength*extentSize:][:extentSize])
}
