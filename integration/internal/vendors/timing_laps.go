//go:build linux

package vendors

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// lapper does for goverbs what peer/bench.c does for the C libraries.
type lapper struct {
	qp *uverbs.QP
	cq *uverbs.CQ
	// buffer is the first of lapDepth, and to is set on EFA only.
	buffer  work.SGE
	to      work.Dest
	payload []byte

	adapter  *fakedev.QP
	efa      bool
	produced int
	// done counts the sends and the receives that the adapter has completed.
	done [2]uint32
}

func (t Timing) startOurs() (_ contender, stop func(), err error) {
	v := &ourVerbs{kernel: fakedev.New(t.Model), unwatched: true}
	stop = func() { _ = v.dev.Close() }
	adapter, err := t.prepare(v, v.kernel)
	if err != nil {
		stop()
		return nil, nil, err
	}
	p := &lapper{
		qp: v.qps[0], cq: v.cqs[0], buffer: v.regions[0].Slice(0, bufferSize), payload: make([]byte, inlineSize), adapter: adapter, efa: t.efa(),
	}
	if p.efa {
		p.to = v.ahs[0].Dest(1, 1)
	}
	stackOffset := int(pageOffset())
	return func(l load, laps int) (times []uint64, err error) {
		deeper(stackOffset, func() { times, err = p.run(l, laps) })
		return times, err
	}, stop, nil
}

// deeper calls f about this many bytes further down the stack.
//
//go:noinline
func deeper(bytes int, f func()) {
	const frame = 32
	if bytes < frame {
		f()
		return
	}
	deeper(bytes-frame, f)
}

func (p *lapper) run(l load, laps int) ([]uint64, error) {
	times, origin := make([]uint64, 0, laps*int(phases)), time.Now()
	for range laps {
		start := time.Since(origin)
		postErr := p.post(l)
		posted := time.Since(origin)
		p.complete(l.op)
		completed := time.Since(origin)
		sum, pollErr := pollLap(p.cq, lapDepth/batchSize, batchSize)
		polled := time.Since(origin)
		_, emptyErr := pollLap(p.cq, lapDepth, 0)
		end := time.Since(origin)
		if err := errors.Join(postErr, pollErr, emptyErr); err != nil {
			return nil, err
		}
		if want := lapDepth*(lapDepth-1)/2 + flag(l.op >= opRecv)*lapDepth*inlineSize; sum != want {
			return nil, fmt.Errorf("a lap's IDs and lengths add up to %d, not %d", sum, want)
		}
		times = append(times, uint64(posted-start), uint64(polled-completed), uint64(end-polled))
	}
	return times, nil
}

func (p *lapper) post(l load) error {
	switch {
	case l.alternative:
		return p.postOnes(l.op)
	case l.op >= opRecv:
		return p.postRecvs(l.batch)
	}
	return p.postSends(l.op, l.batch)
}

// postOnes has a loop for each call, as a program would have.
func (p *lapper) postOnes(o op) (err error) {
	qp, to, payload, addr, key := p.qp, p.to, p.payload, p.buffer.Addr, p.buffer.Key
	buffer := func(id uint64) work.SGE { return work.SGE{Addr: addr + id*bufferSize, Length: bufferSize, Key: key} }
	remote := work.Remote{Addr: remoteAddr, Key: remoteKey}
	switch {
	case o == opRecv:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.RecvOne(id, buffer(id))
		}
	case p.efa && o == opSend:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.To(to).SendOne(id, buffer(id), 0)
		}
	case p.efa && o == opSendInline:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.To(to).SendInline(id, payload, 0)
		}
	case p.efa && o == opWrite:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.To(to).WriteOne(id, buffer(id), remote, 0)
		}
	case p.efa && o == opRead:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.To(to).ReadOne(id, buffer(id), remote, 0)
		}
	case o == opSend:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.SendOne(id, buffer(id), 0)
		}
	case o == opSendInline:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.SendInline(id, payload, 0)
		}
	case o == opWrite:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.WriteOne(id, buffer(id), remote, 0)
		}
	case o == opRead:
		for id := uint64(0); id < lapDepth && err == nil; id++ {
			err = qp.ReadOne(id, buffer(id), remote, 0)
		}
	}
	return err
}

// Requests are built once, and each post changes only an ID and a buffer.
func (p *lapper) postRecvs(batch int) error {
	var sges [batchSize]work.SGE
	var all [batchSize]work.Recv
	qp, addr, recvs := p.qp, p.buffer.Addr, all[:batch]
	for i := range recvs {
		sges[i], recvs[i].SGL = p.buffer, sges[i:i+1]
	}
	for id := uint64(0); id < lapDepth; {
		for i := range recvs {
			recvs[i].ID, sges[i].Addr = id, addr+id*bufferSize
			id++
		}
		if _, err := qp.PostRecv(recvs); err != nil {
			return err
		}
	}
	return nil
}

func (p *lapper) postSends(o op, batch int) error {
	var sges [batchSize]work.SGE
	var all [batchSize]work.Send
	qp, addr, sends := p.qp, p.buffer.Addr, all[:batch]
	for i := range sends {
		s := &sends[i]
		sges[i], s.SGL, s.To = p.buffer, sges[i:i+1], p.to
		switch o {
		case opSendInline:
			s.SGL, s.Inline = nil, p.payload
		case opWrite:
			s.Op, s.Remote = work.Write, work.Remote{Addr: remoteAddr, Key: remoteKey}
		case opRead:
			s.Op, s.Remote = work.Read, work.Remote{Addr: remoteAddr, Key: remoteKey}
		}
	}
	for id := uint64(0); id < lapDepth; {
		for i := range sends {
			sends[i].ID, sges[i].Addr = id, addr+id*bufferSize
			id++
		}
		if _, err := qp.PostSend(sends); err != nil {
			return err
		}
	}
	return nil
}

// pollLap reads what most programs do: the status, the ID, the kind, and a receive's length. It returns their sum.
func pollLap(cq *uverbs.CQ, calls, want int) (sum uint64, err error) {
	var completions [batchSize]work.Completion
	for range calls {
		n, err := cq.Poll(completions[:])
		if n != want || err != nil {
			return 0, errors.Join(fmt.Errorf("a poll gave %d completions, not %d", n, want), err)
		}
		for i := range completions[:n] {
			c := &completions[i]
			if c.Status != work.Success {
				return 0, c.Err()
			}
			if sum += c.ID; c.Kind == work.KindRecv {
				sum += uint64(c.Length)
			}
		}
	}
	return sum, nil
}

// complete writes the least that makes a lap's completions, to leave the caches as the C program's adapter does.
func (p *lapper) complete(o op) {
	mlx5Opcode, mlx5Kind := [...]uint32{0x0a, 0x0a, 0x08, 0x10, 0, 0}[o], [...]uint32{0, 0, 0, 0, 0x20, 0x24}[o]
	qp, cq, done, be := p.adapter, p.adapter.SendCQ, &p.done[flag(o >= opRecv)], binary.BigEndian
	requests, stride := efaRequests(qp, o), 64
	if o == opRecv {
		requests, stride = requests[8:], 16
	}
	for i := range lapDepth {
		e, odd := cq.Ring[p.produced%cq.Entries*cq.EntrySize:], byte(flag(p.produced&cq.Entries != 0))
		p.produced++
		if p.efa {
			copy(e[:2], requests[i*stride:])
			e[3] = [...]byte{0x02, 0x02, 0x22, 0x12, 0x04}[o] | odd ^ 1
			le.PutUint16(e[4:], uint16(qp.Number))
			le.PutUint16(e[6:], inlineSize)
		} else {
			be.PutUint32(e[44:], inlineSize)
			be.PutUint32(e[56:], mlx5Opcode<<24|qp.Number)
			be.PutUint32(e[60:], *done<<16|mlx5Kind|uint32(odd))
			*done++
		}
	}
}
