//go:build linux

package walk

import (
	"strings"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A singleSend is one of the calls that post a single request to a send queue.
type singleSend struct {
	name       string
	op         work.Op
	transports []uverbs.Transport // those on which it can succeed
	post       func(*uverbs.QP, work.Send) error
}

var connected, datagrams = []uverbs.Transport{uverbs.RC, uverbs.RC, uverbs.UC}, []uverbs.Transport{uverbs.UD, uverbs.UD, uverbs.SRD}

var singleSends = []singleSend{
	{"QP.SendOne", work.SendMessage, connected, func(qp *uverbs.QP, s work.Send) error { return qp.SendOne(s.ID, s.SGL[0], s.Flags) }},
	{"QP.SendInline", work.SendMessage, connected, func(qp *uverbs.QP, s work.Send) error { return qp.SendInline(s.ID, s.Inline, s.Flags) }},
	{"QP.WriteOne", work.Write, connected, func(qp *uverbs.QP, s work.Send) error { return qp.WriteOne(s.ID, s.SGL[0], s.Remote, s.Flags) }},
	{"QP.WriteInline", work.Write, connected, func(qp *uverbs.QP, s work.Send) error {
		return qp.WriteInline(s.ID, s.Inline, s.Remote, s.Flags)
	}},
	{"QP.ReadOne", work.Read, connected[:1], func(qp *uverbs.QP, s work.Send) error { return qp.ReadOne(s.ID, s.SGL[0], s.Remote, s.Flags) }},
	{"Sender.SendOne", work.SendMessage, datagrams, func(qp *uverbs.QP, s work.Send) error { return qp.To(s.To).SendOne(s.ID, s.SGL[0], s.Flags) }},
	{"Sender.SendInline", work.SendMessage, datagrams, func(qp *uverbs.QP, s work.Send) error {
		return qp.To(s.To).SendInline(s.ID, s.Inline, s.Flags)
	}},
	{"Sender.WriteOne", work.Write, datagrams[2:], func(qp *uverbs.QP, s work.Send) error {
		return qp.To(s.To).WriteOne(s.ID, s.SGL[0], s.Remote, s.Flags)
	}},
	{"Sender.ReadOne", work.Read, datagrams[2:], func(qp *uverbs.QP, s work.Send) error {
		return qp.To(s.To).ReadOne(s.ID, s.SGL[0], s.Remote, s.Flags)
	}},
}

// singleSteps has a step for each such call, so that an extra round can favour it.
func singleSteps() (steps []step) {
	for _, call := range singleSends {
		steps = append(steps, step{3, func(w *walker) { w.postSingle(call) }, call.name + " To"})
	}
	return steps
}

func (w *walker) postSingle(call singleSend) {
	qp := w.workingQP(new(mayBe(w, oneOf(w, call.transports...), uverbs.RC, uverbs.UC, uverbs.UD, uverbs.SRD)))
	peer := w.peerOf(qp)
	e := &entry{qp: qp, size: oneOf(w, idSize, maxInline)}
	s := &e.send
	s.ID, s.Op, s.Flags = w.lastID.Add(1), call.op, w.sendFlags()
	if !qp.v.PD().Device().Supports(qp.transport, s.Op) {
		w.mustFail = "an operation that its transport lacks"
	}
	if strings.HasSuffix(call.name, "Inline") {
		s.Inline = orBad(w, "Inline", content(s.ID, e.size), noise)
	} else {
		e.size += w.IntN(2900)
		s.SGL = w.localMemory(qp, e, 1)
	}
	if s.Op == work.SendMessage {
		w.careful().postRecvs(peer, nil)
	} else {
		w.remoteMemory(peer, e)
	}
	if strings.HasPrefix(call.name, "Sender.") {
		s.To = w.destination(qp, peer)
		w.counts.call("uverbs.QP.To", nil)
	} else if qp.datagram() {
		w.mustFail = "no destination"
	}
	w.entries.Store(s.ID, e)
	if qp.sendCQ != nil {
		qp.sendCQ.used.Add(1)
	}
	n, err := countOne(call.post(qp.v, *s))
	w.posted("uverbs."+call.name, []uint64{s.ID}, n, err)
	w.mayPoll(qp, peer)
}

// countOne gives a call that posts one request the results of a call that posts several.
func countOne(err error) (int, error) {
	if err != nil {
		return 0, err
	}
	return 1, nil
}
