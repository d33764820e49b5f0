package selftest

import (
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

var kinds = map[work.Op]work.Kind{
	work.SendMessage: work.KindSend, work.SendImm: work.KindSend, work.SendInvalidate: work.KindSend,
	work.Write: work.KindWrite, work.WriteImm: work.KindWrite, work.Read: work.KindRead,
	work.CompareSwap: work.KindCompareSwap, work.FetchAdd: work.KindFetchAdd, work.AtomicWrite: work.KindAtomicWrite,
	work.Flush: work.KindFlush, work.FlushPersistent: work.KindFlush, work.Bind: work.KindBind, work.LocalInvalidate: work.KindLocalInvalidate,
}

// An expectation is a completion that should come.
type expectation struct {
	id   uint64
	kind work.Kind
}

func describe(c *work.Completion) string {
	if c.Status == work.Success {
		return fmt.Sprintf("a completion (%s) for request %d", c.Kind, c.ID)
	}
	return fmt.Sprintf("request %d failed with status %d (%s), vendor code %#x", c.ID, uint32(c.Status), c.Status, c.VendorError)
}

// post numbers, addresses and posts requests, and returns the completions that they should have.
func (e *endpoint) post(requests ...work.Send) (expected []expectation) {
	for i := range requests {
		s := &requests[i]
		if s.ID, s.To = e.rig.id(), e.to; s.Flags&work.Unsignaled == 0 {
			expected = append(expected, expectation{s.ID, kinds[s.Op]})
		}
		if e.rig.tamper != nil {
			e.rig.tamper(e.rig, s)
		}
	}
	ok(e.postSends(requests))
	return expected
}

// postSends uses the call for one request where there is one, so that the checks cover both ways to post.
func (e *endpoint) postSends(requests []work.Send) error {
	s, to := &requests[0], e.qp.To(e.to)
	inline, oneSGE := len(requests) == 1 && len(s.Inline) > 0, len(requests) == 1 && len(s.SGL) == 1
	switch {
	case s.Op == work.SendMessage && inline:
		return to.SendInline(s.ID, s.Inline, s.Flags)
	case s.Op == work.SendMessage && oneSGE:
		return to.SendOne(s.ID, s.SGL[0], s.Flags)
	case s.Op == work.Write && inline:
		return e.qp.WriteInline(s.ID, s.Inline, s.Remote, s.Flags)
	case s.Op == work.Write && oneSGE:
		return to.WriteOne(s.ID, s.SGL[0], s.Remote, s.Flags)
	case s.Op == work.Read && oneSGE:
		return to.ReadOne(s.ID, s.SGL[0], s.Remote, s.Flags)
	}
	_, err := e.qp.PostSend(requests)
	return err
}

// do posts requests, and waits for them to succeed.
func (e *endpoint) do(requests ...work.Send) []work.Completion {
	return e.await(e.post(requests...)...)
}

// receive posts a receive for each list of spans, in one batch.
func (e *endpoint) receive(kind work.Kind, buffers ...[]span) (expected []expectation) {
	var requests []work.Recv
	for _, spans := range buffers {
		id := e.rig.id()
		requests, expected = append(requests, work.Recv{ID: id, SGL: e.sgl(spans...)}), append(expected, expectation{id, kind})
	}
	post, postOne := e.qp.PostRecv, e.qp.RecvOne
	if srq := e.qp.Config().SRQ; srq != nil {
		post, postOne = srq.PostRecv, srq.RecvOne
	}
	if r := requests[0]; len(requests) == 1 && len(r.SGL) == 1 {
		ok(postOne(r.ID, r.SGL[0]))
	} else {
		must(post(requests))
	}
	return expected
}

// next polls for a completion. It does not use Wait, so that events are a check of their own.
func (e *endpoint) next() (c work.Completion, came bool) {
	ctx, cancel := e.rig.withTimeout()
	defer cancel()
	var one [1]work.Completion
	for sleep := 10 * time.Microsecond; ; sleep = min(2*sleep, time.Millisecond) {
		late := ctx.Err() != nil
		if must(e.cq.Poll(one[:])) == 1 {
			return one[0], true
		}
		if late {
			return c, false
		}
		time.Sleep(sleep) // A software device needs the processor.
	}
}

// await returns the completions that are due, in that order. Only on a datagram transport may they come in another.
func (e *endpoint) await(expected ...expectation) []work.Completion {
	all, seen := make([]work.Completion, len(expected)), make([]bool, len(expected))
	for n := range expected {
		c, came := e.next()
		oldest := slices.Index(seen, false)
		if !came {
			stallf("the %s got no completion (%s) for request %d in %v, after %d of %d",
				e.name, expected[oldest].kind, expected[oldest].id, e.rig.timeout, n, len(expected))
		}
		i := slices.IndexFunc(expected, func(d expectation) bool { return d.id == c.ID })
		switch {
		case c.Status != work.Success:
			failf("the %s's %s", e.name, describe(&c))
		case i < 0 || seen[i]:
			failf("the %s got %s, which was not due", e.name, describe(&c))
		case i != oldest && !datagram(e.rig.transport):
			failf("the %s got %s, but none for request %d before it", e.name, describe(&c), expected[oldest].id)
		case c.Kind != expected[i].kind:
			failf("the %s got %s, not of the kind %q", e.name, describe(&c), expected[i].kind)
		case c.QP != e.qp.Number():
			failf("the %s got %s with the QP number %d, not %d", e.name, describe(&c), c.QP, e.qp.Number())
		}
		all[i], seen[i] = c, true
	}
	return all
}

// wantRefused posts a request that the peer must not allow.
func (e *endpoint) wantRefused(request work.Send) work.Completion {
	id := e.post(request)[0].id
	c, came := e.next()
	// An iWARP peer ends the connection instead, and its reason need not reach the completion.
	switch {
	case !came:
		stallf("the %s got no completion for request %d in %v", e.name, id, e.rig.timeout)
	case c.ID != id || c.Status == work.Success || c.Status != work.RemoteAccess && !e.rig.iWARP():
		failf("request %d should end in a %s, but: %s", id, work.RemoteAccess, describe(&c))
	}
	e.rig.verify()
	return c
}

// wantNoMore fails if a completion has come that nothing asked for.
func (r *rig) wantNoMore() {
	for _, e := range r.ends {
		if extra := make([]work.Completion, 1); must(e.cq.Poll(extra)) > 0 {
			failf("the %s got one completion too many: %s", e.name, describe(&extra[0]))
		}
	}
}

// firstFailure empties the CQ, and returns the first failure in it that is not a mere flush.
func (e *endpoint) firstFailure() *work.Completion {
	all := make([]work.Completion, e.cq.Depth())
	n, _ := e.cq.Poll(all) // The check has failed already.
	for i := range all[:n] {
		if all[i].Status != work.Success && all[i].Status != work.Flushed {
			return &all[i]
		}
	}
	return nil
}

func wantField[T comparable](c *work.Completion, field string, got, want T) {
	if got != want {
		failf("%s has %s %#v, not %#v", describe(c), field, got, want)
	}
}

func wantLength(c *work.Completion, want int) { wantField(c, "the length", int(c.Length), want) }

// wantImmediate checks what came with a message.
func wantImmediate(c *work.Completion, sent *work.Send) {
	flags, value := work.CompletionFlags(0), c.Imm
	switch sent.Op {
	case work.SendImm, work.WriteImm:
		flags, value = work.HasImm, sent.Imm
	case work.SendInvalidate:
		flags, value = work.HasInvalidate, uint32(sent.Invalidate)
	}
	wantField(c, "the flags", c.Flags&(work.HasImm|work.HasInvalidate), flags)
	wantField(c, "the immediate data", c.Imm, value)
}
