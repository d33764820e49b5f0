//go:build linux

package walk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Every request has an ID and memory that no other ever has, and a message begins with its ID. So
// whoever polls a completion can check it, whatever else has happened to the QPs.

const (
	checkedMessages  = "messages checked"
	checkedTransfers = "writes, reads and atomics checked"
	failedRequests   = "requests that failed"
)

const idSize = 8

var noise = func() []byte {
	b := make([]byte, 1<<18)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It cannot fail.
	return b
}()

// content returns the bytes that go with an ID.
func content(id uint64, size int) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, id), noise[id*977%(1<<17):][:size]...)[:size]
}

// An entry is a request that has been posted, or is about to be.
type entry struct {
	// qp is nil for a receive on an SRQ.
	qp      *queuePair
	receive bool
	send    work.Send
	size    int
	// local and remote are the request's memory. remote is nil if it is not known.
	local, remote []byte
	completed     atomic.Bool
}

type requestTable struct {
	lastID  atomic.Uint64
	entries sync.Map
	// bindings holds every work.Binding that was ever made, and datagrams the newest that arrived.
	bindings  pool[work.Binding]
	datagrams atomic.Pointer[datagram]
}

type datagram struct {
	qp  *queuePair
	c   work.Completion
	buf []byte
}

func (l *requestTable) entry(id uint64) *entry {
	found, _ := l.entries.Load(id)
	e, _ := found.(*entry)
	return e
}

// checkCompletions checks completions against their requests.
func (w *walker) checkCompletions(completions []work.Completion) {
	for _, c := range completions {
		e := w.entry(c.ID)
		switch {
		case e == nil:
			w.fail("a completion is for nothing that was posted: %+v", c)
		case e.completed.Swap(true):
			w.fail("a request completed twice: %+v", c)
		case e.qp != nil && (c.QP != e.qp.v.Number() || c.Tag != e.qp.v.Config().Tag):
			w.fail("a request on %s with tag %d completed as %+v", e.qp.v, e.qp.v.Config().Tag, c)
		case c.Err() != nil:
			w.counts.add(failedRequests, 1)
			if e.qp != nil {
				e.qp.tainted.Store(true)
			}
		case e.receive:
			w.checkReceive(e, c)
		default:
			w.checkSend(e, c)
		}
	}
}

func (w *walker) checkReceive(e *entry, c work.Completion) {
	qp, data := e.qp, e.local
	if c.Kind == work.KindRecvWrite {
		if sent := w.entry(uint64(c.Imm)); sent == nil || sent.send.Op != work.WriteImm || !zeros(data) {
			w.fail("a receive was used by a write that nobody sent, or was written to: %+v", c)
		} else if sent.remote != nil && !bytes.Equal(sent.remote, content(sent.send.ID, sent.size)) {
			w.fail("a write was announced before its bytes were there: %+v", c)
		}
		return
	}
	if c.Kind != work.KindRecv || int(c.Length) > len(data) || !zeros(data[c.Length:]) {
		w.fail("a receive of %d bytes completed as %+v, or was written beyond that length", len(data), c)
		return
	}
	data = data[:c.Length]
	if qp == nil { // Every QP on an SRQ has a tag.
		for _, other := range w.qps.all() {
			if other.v.Config().Tag == c.Tag {
				qp = other
			}
		}
		if qp == nil || c.Tag == 0 || qp.v.Number() != c.QP {
			w.fail("a receive on an SRQ is for no known QP: %+v", c)
			return
		}
	}
	if qp.transport == uverbs.UD {
		w.datagrams.Store(&datagram{qp, c, data})
		data = data[min(work.GRHSize, len(data)):]
	}
	if len(data) == 0 {
		return
	}
	var sent *entry
	if len(data) >= idSize {
		sent = w.entry(binary.LittleEndian.Uint64(data))
	}
	switch {
	case sent == nil || sent.receive || !bytes.Equal(data, content(sent.send.ID, sent.size)):
		w.fail("a message arrived on %s that nobody sent: %+v %x", qp.transport, c, data[:min(len(data), 32)])
	case (sent.send.Op == work.SendImm) != (c.Flags&work.HasImm != 0), sent.send.Op == work.SendImm && c.Imm != sent.send.Imm:
		w.fail("a %s with %d arrived as %+v", sent.send.Op, sent.send.Imm, c)
	default:
		w.counts.add(checkedMessages, 1)
	}
}

func zeros(b []byte) bool { return bytes.Count(b, []byte{0}) == len(b) }

func (w *walker) checkSend(e *entry, c work.Completion) {
	s := &e.send
	if s.Flags&work.Unsignaled != 0 {
		w.fail("an unsignalled %s completed: %+v", s.Op, c)
	}
	if e.remote == nil || e.qp.transport == uverbs.UC {
		return
	}
	local, remote := content(s.ID, e.size), content(s.ID, e.size)
	switch s.Op {
	case work.Write, work.WriteImm:
		local = e.local
	case work.Read:
	case work.FetchAdd:
		binary.NativeEndian.PutUint64(remote, binary.NativeEndian.Uint64(local)+s.Value)
	case work.CompareSwap, work.AtomicWrite:
		if s.Op == work.AtomicWrite || s.Compare == binary.NativeEndian.Uint64(local) {
			binary.NativeEndian.PutUint64(remote, s.Value)
		}
	default:
		return
	}
	if e.qp.wrongPSN.Load() && (s.Op < work.Read && zeros(e.remote) || s.Op == work.AtomicWrite && bytes.Equal(e.remote, local)) {
		return // It was acknowledged as a repeat, and must then have changed nothing.
	}
	if !bytes.Equal(e.remote, remote) || e.local != nil && !bytes.Equal(e.local, local) {
		w.fail("a %s of %d bytes on %s completed, and the memory is wrong: it begins %x, not %x", s.Op, e.size, e.qp.transport, e.remote[:idSize], remote[:idSize])
	}
	w.counts.add(checkedTransfers, 1)
}

// drainAll drains the QPs that are left, and returns those that cannot have lost a completion to an overrun or a reset.
func (w *walker) drainAll() (drained []*queuePair) {
	for _, qp := range w.qps.all() {
		if qp.isClosed() {
			continue
		}
		completions, err := qp.v.Drain(context.Background())
		w.checkCompletions(completions)
		roomy := func(cq *completionQueue) bool { return !cq.tainted.Load() && cq.used.Load() < roomyDepth }
		switch roomy := roomy(qp.sendCQ) && roomy(qp.recvCQ); {
		case err == nil && roomy && !qp.wasReset.Load():
			drained = append(drained, qp)
		case err != nil && !errors.Is(err, errors.ErrUnsupported) && (roomy || !errors.Is(err, uverbs.ErrOverrun)):
			w.fail("at the end: %v", err)
		}
	}
	return drained
}

// audit checks, once nobody is polling, that the drained QPs gave back all that was posted.
func (w *world) audit(drained []*queuePair) {
	whole := map[*queuePair]bool{}
	for _, qp := range drained {
		whole[qp] = true
	}
	for id, value := range w.entries.Range {
		if e := value.(*entry); whole[e.qp] && e.send.Flags&work.Unsignaled == 0 && !e.completed.Load() {
			w.fail("request %d (a receive: %t, %s) on a drained %s QP never completed", id, e.receive, e.send.Op, e.qp.transport)
		}
	}
	w.counts.add("drained QPs audited", len(drained))
}
