package selftest

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// These check the shapes that a request can take, and the ways in which it can be addressed.

func checkEmpty(r *rig) {
	r.pair(plan{})
	r.startStep("a send with no SGL")
	m := r.message(0)
	m.SGL = nil
	r.exchange(m)
}

func checkInline(r *rig) {
	r.startStep("finding the limit")
	limit := must(r.dev.QPLimits(uverbs.QPConfig{Transport: r.transport, SendDepth: queueDepth, RecvDepth: queueDepth})).MaxInline
	if limit == 0 {
		end(notOffered, "")
	}
	r.pair(plan{qp: uverbs.QPConfig{MaxInline: limit}})
	limit = min(limit, r.longestMessage())
	stride := r.header() + limit
	for size := 1; size <= limit; {
		var messages []message
		for ; size <= limit && len(messages) < min(queueDepth, regionSize/stride); size++ {
			data := r.fresh(size)
			messages = append(messages, message{work.Send{Inline: data}, data, []span{{len(messages) * stride, stride}}})
		}
		r.startStep("sends of %d to %d bytes", size-len(messages), size-1)
		r.exchange(messages...)
	}
	if r.supports(work.Write) && !datagram(r.transport) {
		for _, size := range r.sizes(limit) {
			r.startStep("a write of %s", byteCount(size))
			data := r.fresh(size)
			r.write(work.Send{Op: work.Write, Inline: data}, data, 5)
		}
	}
	r.notef("every size up to %d bytes", limit)
}

// pieces cuts length bytes into n unequal spans, which lie apart and in reverse order.
func pieces(n, length int) (spans []span) {
	for i, offset := 0, regionSize/2; i < n; i++ {
		size := length
		if i < n-1 {
			size = max(1, length/(n-i)+i%3-1)
		}
		length, offset = length-size, offset-size-7
		spans = append(spans, span{offset, size})
	}
	return spans
}

func checkPieces(r *rig) {
	r.pair(plan{qp: uverbs.QPConfig{MaxSendSGE: uverbs.Max, MaxRecvSGE: uverbs.Max}})
	c := r.a.qp.Config()
	reads, writes := min(c.MaxSendSGE, max(r.attr.MaxReadSGE, 1)), c.MaxSendSGE
	if datagram(r.transport) {
		writes = reads
	}
	length := min(r.longestMessage(), 5000)
	most := max(c.MaxSendSGE, c.MaxRecvSGE)
	for _, n := range slices.Compact([]int{min(2, most), min(3, most), min(4, most), most}) {
		from, into := min(n, c.MaxSendSGE), min(n, c.MaxRecvSGE)
		r.startStep("a send from %d pieces into %d", from, into)
		r.exchange(r.gathered(pieces(from, length), pieces(into, r.header()+length+1)))
		if r.supports(work.Write) {
			r.startStep("a write from %d pieces", min(n, writes))
			r.writeFrom(work.Send{Op: work.Write}, 5, pieces(min(n, writes), length)...)
		}
		if r.supports(work.Read) {
			r.startStep("a read into %d pieces", min(n, reads))
			r.read(3, pieces(min(n, reads), length)...)
		}
	}
	r.notef("up to %d pieces sent, %d received", c.MaxSendSGE, c.MaxRecvSGE)
	if r.supports(work.Read) {
		r.note += fmt.Sprintf(", %d read", reads)
	}
}

func checkUnsignaled(r *rig) {
	r.pair(plan{})
	depth := min(r.a.qp.Config().SendDepth, r.b.qp.Config().RecvDepth, r.b.cq.Depth())
	// Each round's places in the queue must be freed by its one completion.
	for round := 1; round <= 3; round++ {
		r.startStep("round %d, with one signalled send in %d", round, depth)
		messages := r.batch(depth)
		for i := range depth - 1 {
			messages[i].Flags = work.Unsignaled
		}
		r.exchange(messages...)
	}
	r.notef("runs of %d", depth-1)
}

func checkFence(r *rig) {
	r.pair(plan{})
	r.startStep("a read, and a fenced send of what it brings")
	const size = 32 << 10
	data, low, high := r.fresh(size), span{0, size}, span{size, size}
	r.b.store(data, low)
	r.a.expect(data, low)
	receives := r.b.receive(work.KindRecv, []span{high})
	r.a.do(work.Send{Op: work.Read, SGL: r.a.sgl(low), Remote: r.b.mr.Remote(0)}, work.Send{Flags: work.Fence, SGL: r.a.sgl(low)})
	r.checkReceived([]message{{data: data, into: []span{high}}}, r.b.await(receives...))
}

func checkRefusal(r *rig) {
	r.pair(plan{})
	r.startStep("a read beyond the end of a region")
	c := r.a.wantRefused(work.Send{Op: work.Read, SGL: r.a.sgl(span{0, 8}), Remote: r.b.mr.Remote(0).Add(regionSize)})
	r.notef("%s, vendor code %#x", c.Status, c.VendorError)
}

// checkTraffic shows that a pair works.
func (r *rig) checkTraffic() []work.Completion {
	r.startStep("a send")
	completions := r.exchange(r.message(200))
	if r.supports(work.Write) {
		r.startStep("a write")
		r.writeFrom(work.Send{Op: work.Write}, 1000, span{2000, 200})
	}
	if r.supports(work.Read) {
		r.startStep("a read")
		r.read(3000, span{4000, 200})
	}
	return completions
}

func checkByGID(r *rig) {
	r.pair(plan{byGID: true})
	if c := &r.checkTraffic()[0]; r.transport == uverbs.UD {
		wantField(c, "HasGRH", c.HasGRH(), true)
	}
}

func checkCM(r *rig) {
	r.pair(plan{byCM: true})
	r.checkTraffic()
}

func checkReply(r *rig) {
	r.pair(plan{})
	r.startStep("the question")
	m := r.message(100)
	c := &r.exchange(m)[0]
	r.startStep("the reply")
	address, err := r.b.qp.ReplyAddress(c, r.b.load(m.into...))
	offered(err)
	r.b.to = must(r.pd.NewAH(address)).Dest(c.SourceQP, peer.QKey)
	r.a, r.b = r.b, r.a
	r.exchange(r.message(100))
}

func checkZeroBased(r *rig) {
	region := uverbs.MRConfig{IOVA: uverbs.ZeroIOVA}
	_, err := r.domain().Alloc(8, region)
	offered(err)
	r.pair(plan{region: region})
	r.checkTraffic()
}

func checkReregister(r *rig) {
	r.pair(plan{})
	r.startStep("opening a local region to the peer")
	mr := must(r.pd.Register(r.b.mr.Bytes(), uverbs.MRConfig{}))
	offered(mr.Reregister(nil, nil, uverbs.MRConfig{Access: r.access()}))
	r.b.mr = mr
	r.checkTraffic()
}
