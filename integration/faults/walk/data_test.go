//go:build linux

package walk

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var dataSteps = append(singleSteps(), []step{
	{50, func(w *walker) { w.postSends(w.workingQP(nil)) }, "PostSend Slice Remote Dest"},
	{8, func(w *walker) { w.postRecvs(w.anyQP(), nil) }, "QP.PostRecv QP.RecvOne"},
	{4, func(w *walker) { w.postRecvs(nil, w.srqs.pick(w, nil, nil)) }, "SRQ.PostRecv SRQ.RecvOne"},
	{8, (*walker).bind, "Bind Unbind"},
	{16, func(w *walker) { w.poll(w.cqs.pick(w, nil, nil)) }, "Poll"},
	{8, (*walker).wait, "Wait"},
	{4, (*walker).drain, "Drain"},
	{5, (*walker).recoverQP, "Recover"},
	{4, (*walker).reply, "ReplyAddress"},
	{2, (*walker).exchangeUndisturbed, ""},
}...)

const (
	maxInline = 32
	recvSize  = 3000
)

// A slot is memory that one request has to itself.
type slot struct {
	mr     *region
	offset int
	bytes  []byte
	sgl    []work.SGE
	remote work.Remote
}

// slot returns memory in a PD. Misuse may give another PD's, or some that is no longer registered.
func (w *walker) slot(pd *domain, size, pieces int) (s slot) {
	mustFail, room := w.mustFail, int64(size+7)&^7
	s.mr = w.mrs.pick(w, func(mr *region) bool { return mr.pd == pd && !mr.tainted.Load() && mr.used.Load()+room <= regionSize },
		func(w *walker) *region {
			if pd == nil {
				return nil
			}
			return w.newMR(pd)
		})
	mr := s.mr.v
	s.offset = int(s.mr.used.Add(room) - room)
	cut := size / pieces
	s.sgl = []work.SGE{mr.Slice(s.offset, cut), mr.Slice(s.offset+cut, size-cut)}[:pieces]
	memory := mr.Bytes()
	s.remote = mr.Remote(s.offset)
	w.counts.call("uverbs.MR.Slice", nil)
	w.counts.call("uverbs.MR.Remote", nil)
	if s.mr.tainted.Load() || s.offset+size > len(memory) {
		s.sgl[0] = mr.Slice(oneOf(w, -1, math.MaxInt, 2*regionSize, math.MinInt), oneOf(w, 8, -1, math.MaxInt))
		s.remote, s.bytes, w.mustFail = work.Remote{Addr: 1 << 60, Key: s.remote.Key}, make([]byte, size), "an SGE outside its region"
		return s
	}
	s.bytes = memory[s.offset:][:size]
	if w.misuses() {
		s.sgl[0].Key, s.remote.Key = 0x7fffff00, 0x7fffff00
	}
	if mustFail != "" {
		w.mustFail = mustFail
	}
	return s
}

// remoteSlot returns a slot for the peer's side. A bad one fails at the peer, so the post may succeed.
func (w *walker) remoteSlot(pd *domain, size int) slot {
	defer func(mustFail string) { w.mustFail = mustFail }(w.mustFail)
	return w.slot(pd, size, 1)
}

func (w *walker) workingQP(transport *uverbs.Transport) *queuePair {
	return w.qps.pick(w, func(qp *queuePair) bool {
		peer := qp.peer.Load()
		return qp.ready.Load() && !qp.tainted.Load() && (transport == nil || qp.transport == *transport) &&
			(peer == nil || !peer.isClosed() && !peer.tainted.Load())
	}, func(w *walker) *queuePair { return w.readyQP(transport) })
}

// postRecvs posts to a QP, or to its SRQ, or to the SRQ that is given.
func (w *walker) postRecvs(qp *queuePair, srq *sharedQueue) {
	if qp != nil && qp.srq != nil && !w.misuses() {
		qp, srq, w.mustFail = nil, qp.srq, ""
	}
	var post func([]work.Recv) (int, error)
	var postOne func(uint64, work.SGE) error
	var pd *domain
	receiver := "uverbs.SRQ."
	if qp != nil {
		receiver, post, postOne, pd = "uverbs.QP.", qp.v.PostRecv, qp.v.RecvOne, qp.pd
	} else {
		post, postOne, pd = srq.v.PostRecv, srq.v.RecvOne, srq.pd
	}
	batch := make([]work.Recv, mayBe(w, 1+w.IntN(2), 20))
	single := len(batch) == 1 && w.chance(2)
	ids := make([]uint64, len(batch))
	for i := range batch {
		var s slot
		if size := mayBe(w, recvSize, 16); single {
			s = w.slot(pd, size, 1)
		} else {
			s = w.slot(pd, size, 1+w.IntN(2))
			s.sgl = orBad(w, "SGL", s.sgl, make([]work.SGE, 999))
		}
		ids[i] = w.lastID.Add(1)
		batch[i] = work.Recv{ID: ids[i], SGL: s.sgl}
		w.entries.Store(ids[i], &entry{qp: qp, receive: true, local: s.bytes})
	}
	if qp != nil && qp.recvCQ != nil {
		qp.recvCQ.used.Add(int64(len(batch)))
	}
	if single {
		n, err := countOne(postOne(ids[0], batch[0].SGL[0]))
		w.posted(receiver+"RecvOne", ids, n, err)
		return
	}
	n, err := post(batch)
	w.posted(receiver+"PostRecv", ids, n, err)
}

func (w *walker) posted(call string, ids []uint64, n int, err error) {
	if w.did(call, err); n < 0 || n > len(ids) || n < len(ids) && err == nil {
		w.fail("%s of %d requests returned %d and %v", call, len(ids), n, err)
		return
	}
	for _, id := range ids[n:] {
		if e := w.entry(id); e.completed.Load() {
			w.fail("%s refused a request that then completed: %v", call, err)
		}
		w.entries.Delete(id)
	}
}

// peerOf returns the QP that will get a QP's next requests, or the QP itself if it has no peer.
func (w *walker) peerOf(qp *queuePair) *queuePair {
	if qp.datagram() {
		return w.careful().workingQP(&qp.transport)
	}
	return cmp.Or(qp.peer.Load(), qp)
}

func (w *walker) postSends(qp *queuePair) {
	peer := w.peerOf(qp)
	entries := make([]*entry, mayBe(w, 1+w.IntN(2), 20))
	for i := range entries {
		entries[i] = w.newSend(qp, peer)
		if op := entries[i].send.Op; (op <= work.SendInvalidate || op == work.WriteImm) && !w.misuses() {
			w.careful().postRecvs(peer, nil)
		}
	}
	w.post(qp, entries...)
	w.mayPoll(qp, peer)
}

func (w *walker) mayPoll(qp, peer *queuePair) {
	for _, cq := range []*completionQueue{qp.sendCQ, peer.recvCQ} {
		if cq != nil && w.chance(2) {
			w.poll(cq)
		}
	}
}

func (w *walker) post(qp *queuePair, entries ...*entry) {
	batch, ids := make([]work.Send, len(entries)), make([]uint64, len(entries))
	for i, e := range entries {
		batch[i], ids[i], e.qp = e.send, e.send.ID, qp
		w.entries.Store(ids[i], e)
	}
	if qp.sendCQ != nil {
		qp.sendCQ.used.Add(int64(len(batch)))
	}
	n, err := qp.v.PostSend(batch)
	w.posted("uverbs.QP.PostSend", ids, n, err)
}

func (w *walker) chooseOp(qp *queuePair) work.Op {
	op := oneOf(w, work.SendMessage, work.SendMessage, work.SendImm, work.Write, work.WriteImm, work.Read, work.Read,
		work.CompareSwap, work.FetchAdd, work.AtomicWrite, work.Flush)
	if op == work.WriteImm && w.smallCQs && onSoftRoCE {
		op = work.Write
	}
	if op = mayBe(w, op, work.SendInvalidate, work.LocalInvalidate, work.FlushPersistent, work.Bind, 13, 64, 255); qp.v.PD().Device().Supports(qp.transport, op) {
		return op
	}
	return orBad(w, "Op", work.SendMessage, op)
}

func (w *walker) newSend(qp, peer *queuePair) *entry {
	e := &entry{size: oneOf(w, idSize, maxInline, idSize+w.IntN(200), idSize+w.IntN(2900))}
	s := &e.send
	s.ID, s.Op = w.lastID.Add(1), w.chooseOp(qp)
	s.Flags = w.sendFlags()
	pieces := 1 + w.IntN(2)
	switch s.Op {
	case work.SendImm, work.WriteImm:
		s.Imm = uint32(s.ID)
	case work.SendInvalidate, work.LocalInvalidate:
		s.Invalidate = w.staleBinding().Remote.Key
		// Soft-RoCE crashes if a key is invalidated twice, and the library cannot stop a peer from doing that.
		if _, again := w.revoked.LoadOrStore(s.Invalidate, nil); again && onSoftRoCE {
			s.Invalidate = noKey
		}
	case work.Bind:
		s.Binding = w.staleBinding()
	case work.CompareSwap, work.FetchAdd, work.AtomicWrite:
		e.size, pieces, s.Value = 8, 1, w.Uint64()
		s.Compare = binary.NativeEndian.Uint64(content(s.ID, 8)) + uint64(w.IntN(2))
	}
	if qp.transport == uverbs.SRD && s.Op > work.SendInvalidate {
		pieces = 1
	}
	switch {
	case s.Op > work.FetchAdd:
	case s.Op < work.Read && e.size <= maxInline && qp.transport != uverbs.SRD:
		s.Inline = orBad(w, "Inline", content(s.ID, e.size), noise)
	default:
		s.SGL = orBad(w, "SGL", w.localMemory(qp, e, pieces), make([]work.SGE, 999))
	}
	if s.Op >= work.Write && s.Op <= work.FlushPersistent {
		w.remoteMemory(peer, e)
	}
	s.To = w.destination(qp, peer)
	return e
}

func (w *walker) sendFlags() work.Flags {
	return orBad(w, "Flags", mayBe(w, 0, work.Unsignaled, work.Fence, work.Solicited), 8, 255)
}

// localMemory gives a request its local memory, which holds the data unless the request fetches it.
func (w *walker) localMemory(qp *queuePair, e *entry, pieces int) []work.SGE {
	local := w.slot(qp.pd, e.size, pieces)
	if e.local = local.bytes; e.send.Op < work.Read {
		copy(e.local, content(e.send.ID, e.size))
	}
	return local.sgl
}

// remoteMemory gives a request its remote memory, which holds the data if the request fetches it.
func (w *walker) remoteMemory(peer *queuePair, e *entry) {
	s, far := &e.send, w.remoteSlot(peer.pd, e.size)
	if s.Remote, e.remote = far.remote, far.bytes; s.Op >= work.Read {
		copy(e.remote, content(s.ID, e.size))
	}
	if w.misuses() && e.size <= windowSize {
		s.Remote, e.remote = w.staleBinding().Remote, nil
	}
}

func (w *walker) destination(qp, peer *queuePair) work.Dest {
	if !qp.datagram() {
		return work.Dest{AH: orBad[work.Handle](w, "To", 0, 1)}
	}
	ah := w.ahs.pick(w, of[uverbs.AH](qp.pd), func(w *walker) *addressHandle { return w.newAH(qp.pd) })
	if ah.pd != qp.pd {
		w.mustFail = "another PD's address handle"
	}
	w.counts.call("uverbs.AH.Dest", nil)
	return ah.v.Dest(orBad(w, "To.QP", mayBe(w, peer.v.Number(), 0xfff0), 1<<24), mayBe(w, qkey, 7))
}

const (
	windowSize = 256
	noKey      = 0x7fffff00
)

// staleBinding returns any binding made so far, or an invented one.
func (w *walker) staleBinding() work.Binding {
	if b := w.bindings.find(w, nil); b != nil {
		return *b.v
	}
	return work.Binding{Window: 1, Remote: work.Remote{Addr: 1 << 60, Key: noKey}}
}

func (w *walker) bind() {
	qp := w.careful().workingQP(new(uverbs.RC))
	mw := w.mws.pick(w, of[uverbs.MW](qp.pd), func(w *walker) *window {
		if qp.pd == nil {
			return nil
		}
		return w.newMW(qp.pd)
	})
	var b work.Binding
	var err error
	call := "uverbs.MW.Unbind"
	if w.chance(3) {
		b, err = mw.v.Unbind()
	} else {
		s := w.remoteSlot(mw.pd, windowSize)
		call = "uverbs.MW.Bind"
		b, err = mw.v.Bind(s.mr.v, w.number("offset", s.offset), w.number("length", windowSize), orBad(w, "Access", uverbs.RemoteRead|uverbs.RemoteWrite, uverbs.BindWindows))
		if s.mr.tainted.Load() { // The window may lie over other slots.
			w.did(call, err)
			return
		}
	}
	if !w.did(call, err) {
		return
	}
	if call == "uverbs.MW.Bind" {
		w.bindings.add(&item[work.Binding]{v: &b})
	}
	if !w.misuses() {
		w.post(qp, &entry{send: work.Send{ID: w.lastID.Add(1), Op: work.Bind, Binding: b}})
	}
}

func (w *walker) poll(cq *completionQueue) {
	buf := make([]work.Completion, mayBe(w, 16, 0, 1))
	n, err := cq.v.Poll(buf)
	w.did("uverbs.CQ.Poll", err)
	w.checkCompletions(buf[:n])
}

func (w *walker) wait() {
	cq := w.cqs.pick(w, func(cq *completionQueue) bool { return cq.used.Load() > 0 }, func(w *walker) *completionQueue { return w.newCQ(w.device()) })
	ctx, buf := w.context(context.Background()), make([]work.Completion, orBad(w, "room", 4, 0))
	w.inBackground(func(w *walker) {
		n, err := cq.v.Wait(ctx, buf)
		if w.did("uverbs.CQ.Wait", err) != (n > 0) {
			w.fail("Wait returned %d and %v", n, err)
		}
		w.checkCompletions(buf[:n])
	})
}

func (w *walker) drain() {
	qp := w.anyQP()
	qp.tainted.Store(true)
	completions, err := qp.v.Drain(w.context(context.Background()))
	w.did("uverbs.QP.Drain", err)
	w.checkCompletions(completions)
}

// recoverQP prefers a QP that may have failed. The QP stays tainted, since its peer is not reconnected.
func (w *walker) recoverQP() {
	qp := w.qps.pick(w, func(qp *queuePair) bool { return qp.tainted.Load() }, (*walker).anyQP)
	state, err := qp.v.Recover(w.context(context.Background()))
	if w.did("uverbs.QP.Recover", err) && (state == uverbs.StateError || state == uverbs.StateSQE || state == uverbs.StateReset) {
		w.fail("Recover left a %s QP in %s", qp.transport, state)
	} else if err == nil && qp.datagram() && state == uverbs.StateRTS {
		qp.tainted.Store(false)
	}
}

func (w *walker) reply() {
	d := w.datagrams.Load()
	if d == nil || d.qp.isClosed() {
		w.careful().postSends(w.careful().workingQP(new(uverbs.UD)))
		d = &datagram{qp: w.anyQP()}
	}
	c := d.c
	_, err := d.qp.v.ReplyAddress(mayBe(w, &c, nil, new(work.Completion)), mayBe(w, d.buf, nil, noise))
	w.tried("uverbs.QP.ReplyAddress", err)
}

// exchangeUndisturbed uses objects of its own in a shared PD, so nothing but a Close of that may disturb it.
func (w *walker) exchangeUndisturbed() {
	pd := w.careful().domain().v
	if !pd.Device().Supports(uverbs.RC, work.SendMessage) {
		return
	}
	switch err := exchange(pd, content(w.Uint64(), 2000)); {
	case err == nil:
		w.counts.add("undisturbed exchanges", 1)
	case !errors.Is(err, uverbs.ErrClosed):
		w.fail("objects that nobody else has touched failed: %v", err)
	}
}

func exchange(pd *uverbs.PD, data []byte) error {
	cq, err := pd.Device().NewCQ(uverbs.CQConfig{})
	if err != nil {
		return err
	}
	defer cq.Close()
	mr, err := pd.Alloc(2*len(data), uverbs.MRConfig{})
	if err != nil {
		return err
	}
	defer mr.Close()
	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq})
	if err != nil {
		return err
	}
	defer qp.Close()
	self, err := qp.Endpoint()
	if err == nil {
		err = qp.Connect(self, nil)
	}
	if err != nil {
		return err
	}
	copy(mr.Bytes(), data)
	recv, send := work.Recv{SGL: []work.SGE{mr.Slice(len(data), len(data))}}, work.Send{SGL: []work.SGE{mr.Slice(0, len(data))}}
	if _, err = qp.PostRecv([]work.Recv{recv}); err == nil {
		_, err = qp.PostSend([]work.Send{send})
	}
	for i, c := 0, make([]work.Completion, 1); i < 2 && err == nil; i++ {
		if _, err = cq.Wait(context.Background(), c); err == nil {
			err = c[0].Err()
		}
	}
	if err == nil && !bytes.Equal(mr.Bytes()[len(data):], data) {
		return errors.New("the message is wrong")
	}
	// A device that is being closed has closed the QP before the region. This waits for the rest.
	if _, closing := pd.Device().Port(1); closing != nil {
		return closing
	}
	return err
}
