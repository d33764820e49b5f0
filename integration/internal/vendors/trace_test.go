//go:build linux

package vendors

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs/work"
)

// class is a class of thing that is compared.
type class string

const (
	command    class = "command"
	store      class = "store"
	record     class = "doorbell record"
	sendWQE    class = "send WQE"
	recvWQE    class = "receive WQE"
	cqe        class = "CQE"
	completion class = "completion"
	payload    class = "payload"
	outcome    class = "outcome"
)

// An event is one thing that a library did, or that the adapter did for it.
type event struct {
	class class
	// of is the command, the object or the mapping, and part is one of a command's arguments.
	of, part string
	// at is where a store is in its mapping, or a request's counter.
	at         int
	data       string
	completion work.Completion
}

func (e event) String() string {
	switch e.class {
	case completion:
		return fmt.Sprintf("%s %s: %+v", e.of, e.class, e.completion)
	case outcome:
		return fmt.Sprintf("%s: %s", e.of, e.data)
	}
	var words []string
	for word := range slices.Chunk([]byte(e.data), 8) {
		words = append(words, fmt.Sprintf("%x", word))
	}
	if e.class == command {
		return fmt.Sprintf("%s, %s: %s", e.of, e.part, strings.Join(words, " "))
	}
	return fmt.Sprintf("%s %s at %#x: %s", e.of, e.class, e.at, strings.Join(words, " "))
}

// A side is one library on its own kernel, with an adapter that records all that it sees.
type side struct {
	verbs
	kernel *fakedev.Kernel
	// quiet leaves out the stores to write-combined memory.
	quiet bool
	// pollsFirst makes it poll before it closes any QP.
	pollsFirst bool
	// meddle, if set, changes memory before the adapter next looks at it.
	meddle func()

	events []event
	// rest holds the stores of a run after its first. They follow what the first announced, as they
	// do when each is reported alone.
	rest   []event
	faults []error
	cqs    []*completionQueue
	srqs   []*sharedQueue
	qps    []*queuePair
}

// A watched is a queue's name and its doorbell record as it was last seen.
type watched struct {
	name   string
	seen   [8]byte
	closed bool
}

type completionQueue struct {
	*fakedev.CQ
	watched
}

type sharedQueue struct {
	*fakedev.SRQ
	watched
	recvs []fakedev.Recv
}

// A queuePair holds the requests that the adapter has fetched and not yet completed.
type queuePair struct {
	*fakedev.QP
	watched
	sends []fakedev.Send
	recvs *[]fakedev.Recv
}

func newSide(v verbs, k *fakedev.Kernel, quiet bool) *side {
	s := &side{verbs: v, kernel: k, quiet: quiet}
	k.Hooks = fakedev.Hooks{Called: s.called, Store: s.stored, SendDoorbell: s.fetchSends, RecvDoorbell: func(*fakedev.QP) { s.look() }}
	return s
}

func (s *side) note(e event) { s.events = append(s.events, e) }

// report records what a call returned.
func (s *side) report(what string, value any) {
	s.look()
	s.note(event{class: outcome, of: what, data: fmt.Sprintf("%+v", value)})
}

func (s *side) called(c fakedev.Call) {
	if c.Err != nil {
		s.note(event{class: outcome, of: c.Name, part: "refused", data: c.Err.Error()})
		return
	}
	for _, name := range slices.Sorted(maps.Keys(c.Args)) {
		s.note(event{class: command, of: c.Name, part: name, data: string(c.Args[name])})
	}
	s.adopt()
}

// adopt starts to watch a new queue, and stops watching one that is gone.
func (s *side) adopt() {
	for _, q := range s.cqs {
		q.closed = s.kernel.CQs[q.Number] != q.CQ
	}
	for _, q := range s.srqs {
		q.closed = s.kernel.SRQs[q.Number] != q.SRQ
	}
	for _, q := range s.qps {
		q.closed = s.kernel.QPs[q.Number] != q.QP
	}
	for _, cq := range s.kernel.CQs {
		if !slices.ContainsFunc(s.cqs, func(q *completionQueue) bool { return q.CQ == cq }) {
			q := &completionQueue{cq, watched{name: cq.String()}}
			cq.Written = func(entry []byte) { s.note(event{class: cqe, of: q.name, data: string(entry)}) }
			s.cqs = append(s.cqs, q)
		}
	}
	for _, srq := range s.kernel.SRQs {
		if s.shared(srq) == nil {
			s.srqs = append(s.srqs, &sharedQueue{SRQ: srq, watched: watched{name: srq.String()}})
		}
	}
	for _, qp := range s.kernel.QPs {
		if s.pair(qp) == nil {
			q := &queuePair{QP: qp, watched: watched{name: qp.String()}, recvs: new([]fakedev.Recv)}
			if qp.SRQ != nil {
				q.recvs = &s.shared(qp.SRQ).recvs
			}
			s.qps = append(s.qps, q)
		}
	}
}

func first[T any](list []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i]
	}
	return nil
}

func (s *side) shared(srq *fakedev.SRQ) *sharedQueue {
	return first(s.srqs, func(q *sharedQueue) bool { return q.SRQ == srq })
}

func (s *side) pair(qp *fakedev.QP) *queuePair {
	return first(s.qps, func(q *queuePair) bool { return q.QP == qp })
}

// stored records each store after what memory then held, so that a record written late is a difference.
func (s *side) stored(st fakedev.Store) {
	if s.quiet && st.Caching == fakedev.WriteCombined {
		return
	}
	s.look()
	for at := 0; at < len(st.Data); at += st.Width {
		s.rest = append(s.rest, event{class: store, of: st.Area, at: st.At + at, data: string(st.Data[at:][:st.Width])})
	}
	if len(s.rest) > 0 {
		s.note(s.rest[0])
		s.rest = s.rest[1:]
	}
}

// look records each doorbell record that has changed, and fetches the receives that have been announced.
func (s *side) look() {
	if s.meddle != nil {
		s.meddle()
		s.meddle = nil
	}
	s.events, s.rest = append(s.events, s.rest...), nil
	for _, q := range s.cqs {
		s.lookAt(&q.watched, q.Record)
	}
	for _, q := range s.srqs {
		if s.lookAt(&q.watched, q.Record); !q.closed {
			s.fetchRecvs(q.name, &q.recvs, q.NextRecv)
		}
	}
	for _, q := range s.qps {
		if s.lookAt(&q.watched, q.Record); !q.closed && q.SRQ == nil {
			s.fetchRecvs(q.name, q.recvs, q.NextRecv)
		}
	}
}

func (s *side) lookAt(w *watched, now []byte) {
	if !w.closed && now != nil && !bytes.Equal(now, w.seen[:]) {
		w.seen = [8]byte(now)
		s.note(event{class: record, of: w.name, data: string(now)})
	}
}

func (s *side) fetchRecvs(name string, into *[]fakedev.Recv, next func() (fakedev.Recv, bool)) {
	for r, ok := next(); ok; r, ok = next() {
		*into = append(*into, r)
		s.note(event{class: recvWQE, of: name, at: int(r.Counter), data: string(r.WQE)})
	}
}

func (s *side) fetchSends(qp *fakedev.QP) {
	q := s.pair(qp)
	for w, ok := qp.NextSend(); ok; w, ok = qp.NextSend() {
		q.sends = append(q.sends, w)
		s.note(event{class: sendWQE, of: q.name, at: int(w.Counter), data: string(w.WQE)})
	}
}

const (
	blockSize = 64
	// srqLink is the size of what comes before the receive in a slot of an SRQ.
	srqLink = 16
)

// checkIntact finds a request of mlx5's that was overwritten before its completion. The adapter may
// read one again at any time, whereas EFA reads each once.
func (s *side) checkIntact(q *queuePair, ring []byte, at int, wqe []byte) {
	if q.Record == nil {
		return
	}
	at %= len(ring)
	head := min(len(wqe), len(ring)-at)
	if !bytes.HasPrefix(ring[at:], wqe[:head]) || !bytes.HasPrefix(ring, wqe[head:]) {
		s.faults = append(s.faults, fmt.Errorf("%s: the request %x was overwritten while it was outstanding", q.name, wqe))
	}
}

// completeSend finishes the ith of a QP's outstanding sends.
func (s *side) completeSend(qp, i int, r fakedev.Result) {
	q := s.qps[qp]
	w := q.sends[i]
	q.sends = remove(q.sends, i)
	s.checkIntact(q, q.SendRing, int(w.Counter)*blockSize, w.WQE)
	if w.Signaled || r.Status != 0 {
		q.CompleteSend(w, r)
	}
}

// completeRecv finishes the ith of the receives that a QP could use.
func (s *side) completeRecv(qp, i int, r fakedev.Result) {
	q := s.qps[qp]
	w := (*q.recvs)[i]
	*q.recvs = remove(*q.recvs, i)
	if q.SRQ != nil {
		s.checkIntact(q, q.SRQ.Ring, int(w.Counter)*q.SRQ.Stride+srqLink, w.WQE)
	} else {
		s.checkIntact(q, q.RecvRing, int(w.Counter)*q.RecvStride, w.WQE)
	}
	q.CompleteRecv(w, r)
}

// remove is quick for the head of a long list.
func remove[T any](list []T, i int) []T {
	copy(list[1:], list[:i])
	return list[1:]
}

// pollInto records a poll's completions, of each only the fields that both APIs call valid.
func (s *side) pollInto(cq, room int) []work.Completion {
	completions := s.poll(cq, room)
	for _, c := range completions {
		if c.Status != work.Success {
			c = work.Completion{ID: c.ID, Status: c.Status, VendorError: c.VendorError, QP: c.QP}
		}
		s.note(event{class: completion, of: s.cqs[cq].name, completion: c})
	}
	return completions
}

// take runs a step, and returns its events.
func (s *side) take(st *step) ([]event, error) {
	st.run(s)
	if !st.last {
		s.look()
	}
	events := s.events
	s.events = nil
	return events, errors.Join(s.err(), s.kernel.Faults(), errors.Join(s.faults...))
}
