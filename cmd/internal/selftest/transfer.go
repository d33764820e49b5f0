package selftest

import (
	"bytes"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A message is a send, and the receive that is posted for it.
type message struct {
	work.Send
	data []byte
	into []span
}

// header is the room that a receive leaves before its message.
func (r *rig) header() int {
	if r.transport == uverbs.UD {
		return work.GRHSize
	}
	return 0
}

// longestMessage returns the most that one send will carry in a check.
func (r *rig) longestMessage() int {
	if r.transport == uverbs.UD {
		return int(r.port.ActiveMTU)
	}
	return min(longest, r.port.MaxMessageSize)
}

// sizes straddle the sizes of a cache line and of a packet, and end with most.
func (r *rig) sizes(most int) []int {
	mtu := int(r.port.ActiveMTU)
	sizes := slices.DeleteFunc([]int{1, 31, 64, 65, mtu - 1, mtu, mtu + 1}, func(size int) bool { return size >= most || size < 1 })
	return append(sizes, most)
}

// message returns a send of fresh bytes, from odd offsets to odd ones.
func (r *rig) message(size int) message {
	return r.gathered([]span{{3, size}}, []span{{5, r.header() + size + 8}})
}

func (r *rig) gathered(from, into []span) message {
	m := message{Send: work.Send{SGL: r.a.sgl(from...)}, data: r.fresh(total(from)), into: into}
	r.a.store(m.data, from...)
	return m
}

// batch returns n messages of different sizes, of which any fits any of the receives.
func (r *rig) batch(n int) (messages []message) {
	stride := min(regionSize/n, 256)
	room := stride - work.GRHSize
	for i := range n {
		size := 8 + int(r.random.Uint64()%uint64(room-8))
		messages = append(messages, r.gathered([]span{{i * stride, size}}, []span{{i * stride, r.header() + room}}))
	}
	return messages
}

// exchange sends messages from a to b in one batch, and checks all that comes of them. It returns the receives' completions.
func (r *rig) exchange(messages ...message) []work.Completion {
	sends, receives := r.postMessages(messages)
	r.a.await(sends...)
	return r.checkReceived(messages, r.b.await(receives...))
}

func (r *rig) postMessages(messages []message) (sends, receives []expectation) {
	receives = r.b.receive(work.KindRecv, buffersOf(messages)...)
	return r.a.post(requestsOf(messages)...), receives
}

func requestsOf(messages []message) (requests []work.Send) {
	for _, m := range messages {
		requests = append(requests, m.Send)
	}
	return requests
}

func buffersOf(messages []message) (buffers [][]span) {
	for _, m := range messages {
		buffers = append(buffers, m.into)
	}
	return buffers
}

// checkReceived checks the completions of the messages' receives, and the memory.
func (r *rig) checkReceived(messages []message, completions []work.Completion) []work.Completion {
	waiting := slices.Clone(messages)
	for i := range completions {
		c, into := &completions[i], messages[i].into
		held := r.b.load(into...)
		// Datagrams may overtake each other, so each is known by its contents.
		which := 0
		if datagram(r.transport) {
			which = max(0, slices.IndexFunc(waiting, func(m message) bool {
				return int(c.Length) == r.header()+len(m.data) && bytes.HasPrefix(held[r.header():], m.data)
			}))
			wantField(c, "the source QP", c.SourceQP, r.a.qp.Number())
		}
		m := waiting[which]
		waiting = slices.Delete(waiting, which, which+1)
		wantLength(c, r.header()+len(m.data))
		wantImmediate(c, &m.Send)
		r.b.expect(slices.Concat(held[:r.header()], m.data), into...)
	}
	r.verify()
	return completions
}

// marker is where a message lands that shows the writes before it to have been placed.
var marker = span{regionSize - 8, 8}

// write carries out a write of data, which should land at this offset of b's memory.
func (r *rig) write(request work.Send, data []byte, offset int) {
	if request.Remote == (work.Remote{}) {
		request.Remote = r.b.mr.Remote(offset)
	}
	r.b.expect(data, span{offset, len(data)})
	switch {
	case request.Op == work.WriteImm:
		receives := r.b.receive(work.KindRecvWrite, []span{marker})
		r.a.do(request)
		c := &r.b.await(receives...)[0]
		wantLength(c, len(data))
		wantImmediate(c, &request)
		r.verify()
	case datagram(r.transport):
		r.a.do(request)
		r.verify()
	default:
		// On UC and iWARP, a write's completion says only that it has left.
		r.a.do(request)
		r.exchange(r.gathered([]span{marker}, []span{marker}))
	}
}

// writeFrom writes fresh bytes that are gathered from a's memory.
func (r *rig) writeFrom(request work.Send, offset int, from ...span) {
	m := r.gathered(from, nil)
	request.SGL = m.SGL
	r.write(request, m.data, offset)
}

// read reads fresh bytes from this offset of b's memory.
func (r *rig) read(offset int, into ...span) {
	data := r.fresh(total(into))
	r.b.store(data, span{offset, len(data)})
	r.a.expect(data, into...)
	r.a.do(work.Send{Op: work.Read, SGL: r.a.sgl(into...), Remote: r.b.mr.Remote(offset)})
	r.verify()
}
