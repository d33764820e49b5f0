package mlx5

import (
	"maps"
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	queueReady  = 1
	cqeChecksum = 20
)

// rq is a raw Ethernet receive queue.
type rq struct {
	a        *adapter
	context  record
	ring     buffer
	received uint16
}

func init() {
	handle(func(a *adapter, in, out record) (result status) {
		r := &rq{a: a, context: in.from("create_rq_in.ctx")}
		wq := r.context.from("rqc.wq")
		r.ring, _ = a.newBuffer(wq.from("wq.pas[0]"), wq.get("wq.log_wq_pg_sz"), 0, 0)
		_, result = enter(a, "QP", a.rqs, r, out)
		return result
	}, "CREATE_RQ")
	handle(func(a *adapter, in, _ record) status {
		r := a.rqs[number(in)]
		if r == nil {
			return badResource
		}
		r.context.take(in.from("modify_rq_in.ctx"), "rqc.state")
		return ok
	}, "MODIFY_RQ")
	handle(func(a *adapter, in, _ record) status { return remove(a, "QP", a.rqs, in) }, "DESTROY_RQ")
}

// sendFrame passes a frame to every other port. Nothing is steered or filtered: it goes to the
// first queue that has room, and the guest's kernel drops what is not for it.
func (f *Fabric) sendFrame(from *adapter, frame []byte) {
	for _, a := range f.adapters {
		if a == from || a.link != Ethernet || !a.hears(from) {
			continue
		}
		for _, n := range slices.Sorted(maps.Keys(a.rqs)) {
			if a.rqs[n].receive(frame) {
				break
			}
		}
	}
}

func (r *rq) receive(frame []byte) (taken bool) {
	wq := r.context.from("rqc.wq")
	if r.context.get("rqc.state") != queueReady || be.Uint16(r.a.At(wq.get64("wq.dbr_addr"), 4)[2:]) == r.received {
		return false
	}
	stride := uint32(1) << wq.get("wq.log_wq_stride")
	var target pci.Span
	room := 0
	for segment := range slices.Chunk(r.ring.read(uint32(r.received)&(1<<wq.get("wq.log_wq_sz")-1)*stride, stride), 16) {
		if be.Uint32(segment[4:]) == endOfList {
			break
		}
		n := int(be.Uint32(segment) &^ (1 << 31))
		target, room = append(target, r.a.At(be.Uint64(segment[8:]), n)), room+n
	}
	if len(frame) > room {
		return false
	}
	target.Store(frame)
	e := cqe{cqeKind: cqeSend << 4}
	be.PutUint16(e[cqeChecksum:], sum(frame[ethernetHeader:]))
	be.PutUint32(e[cqeLength:], uint32(len(frame)))
	be.PutUint16(e[cqeCounter:], r.received)
	r.received++
	r.a.cqs[r.context.get("rqc.cqn")].complete(&e)
	return true
}
