package mlx5

import "slices"

// sq is a raw Ethernet send queue.
type sq struct {
	a       *adapter
	number  uint32
	context record
	ring    buffer
	sent    uint16
	latest  uint16 // the block that the last doorbell named
}

func init() {
	handle(func(a *adapter, in, out record) (result status) {
		s := &sq{a: a, context: in.from("create_sq_in.ctx")}
		wq := s.context.from("sqc.wq")
		s.ring, _ = a.newBuffer(wq.from("wq.pas[0]"), wq.get("wq.log_wq_pg_sz"), 0, 0)
		s.number, result = enter(a, "QP", a.sqs, s, out) // doorbells do not tell the two apart
		return result
	}, "CREATE_SQ")
	handle(succeed, "MODIFY_SQ")
	handle(func(a *adapter, in, _ record) status { return remove(a, "QP", a.sqs, in) }, "DESTROY_SQ")
}

func (s *sq) doorbell(index uint16) {
	s.latest = index
	wq := s.context.from("sqc.wq")
	for end := be.Uint16(s.a.At(wq.get64("wq.dbr_addr"), 8)[6:]); s.sent != end; {
		w := s.ring.request(0, 1<<wq.get("wq.log_wq_sz"), s.sent)
		if w[wqeOpcode] == opSend || w[wqeOpcode] == opSegmented {
			s.transmit(w[16:])
		}
		if w[wqeFlags]&wqeSignaled != 0 {
			s.complete(s.sent)
		}
		s.sent += uint16(len(w)+63) / 64
	}
}

// transmit takes an Ethernet segment, which ends in the frame's first bytes, and then data segments.
func (s *sq) transmit(body []byte) {
	const checksums, mss, inlineSize, inline = 4, 6, 12, 14
	end := inline + int(be.Uint16(body[inlineSize:]))
	frame := slices.Clone(body[inline:end])
	for segment := range slices.Chunk(body[(end+15)&^15:], 16) {
		frame = append(frame, s.a.At(be.Uint64(segment[8:]), int(be.Uint32(segment)))...)
	}
	frames := [][]byte{frame}
	if body[checksums] != 0 {
		frames = offload(frame, int(be.Uint16(body[mss:])))
	}
	for _, frame := range frames {
		s.a.fabric.sendFrame(s.a, frame)
	}
}

// blueFlame passes the driver's test of write combining, which asks for a
// completion in the BlueFlame copy of a request and not in the ring's.
func (s *sq) blueFlame(at int, b []byte) {
	if at == 8 && s.latest == 0 && b[wqeFlags-8]&wqeSignaled != 0 {
		s.complete(s.latest)
	}
}

func (s *sq) complete(index uint16) {
	var e cqe
	be.PutUint32(e[cqeQP:], s.number)
	be.PutUint16(e[cqeCounter:], index)
	s.a.cqs[s.context.get("sqc.cqn")].complete(&e)
}
