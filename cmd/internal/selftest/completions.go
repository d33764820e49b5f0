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

// A due is a completion that should come.
type due struct {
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
func (e *endpoint) post(requests ...work.Send) (dues []due) {
	for i := range requests {
		s := &requests[i]
		if s.ID, s.To = e.rig.id(), e.to; s.Flags&work.Unsignaled == 0 {
			dues = append(dues, due{s.ID, kinds[s.Op]})
		}
		if e.rig.tamper != nil {
			e.rig.tamper(e.rig, s)
		}
	}
	must(e.qp.PostSend(requests))
	return dues
}

// do posts requests, and waits for them to succeed.
func (e *endpoint) do(requests ...work.Send) []work.Completion {
	return e.await(e.post(requests...)...)
}

// receive posts a receive for each list of spans, in one batch.
func (e *endpoint) receive(kind work.Kind, buffers ...[]span) (dues []due) {
	var requests []work.Recv
	for _, spans := range buffers {
		id := e.rig.id()
		requests, dues = append(requests, work.Recv{ID: id, SGL: e.sgl(spans...)}), append(dues, due{id, kind})
	}
	post := e.qp.PostRecv
	if srq := e.qp.Config().SRQ; srq != nil {
		post = srq.PostRecv
	}
	must(post(requests))
	return dues
}

// next polls for a completion. It does not use Wait, so that events are a check of their own.
func (e *endpoint) next() (c work.Completion, came bool) {
	ctx, cancel := e.rig.within()
	defer cancel()
	var one [1]work.Completion
	for nap := 10 * time.Microsecond; ; nap = min(2*nap, time.Millisecond) {
		late := ctx.Err() != nil
		if must(e.cq.Poll(one[:])) == 1 {
			return one[0], true
		}
		if late {
			return c, false
		}
		time.Sleep(nap) // A software device needs the processor.
	}
}

// await returns the completions that are due, in that order. Only on a datagram transport may they come in another.
func (e *endpoint) await(dues ...due) []work.Completion {
	all, seen := make([]work.Completion, len(dues)), make([]bool, len(dues))
	for n := range dues {
		c, came := e.next()
		oldest := slices.Index(seen, false)
		if !came {
			stallf("the %s got no completion (%s) for request %d in %v, after %d of %d",
				e.name, dues[oldest].kind, dues[oldest].id, e.rig.patience, n, len(dues))
		}
		i := slices.IndexFunc(dues, func(d due) bool { return d.id == c.ID })
		switch {
		case c.Status != work.Success:
			failf("the %s's %s", e.name, describe(&c))
		case i < 0 || seen[i]:
			failf("the %s got %s, which was not due", e.name, describe(&c))
		case i != oldest && !datagram(e.rig.transport):
			failf("the %s got %s, but none for request %d before it", e.name, describe(&c), dues[oldest].id)
		case c.Kind != dues[i].kind:
			failf("the %s got %s, not of the kind %q", e.name, describe(&c), dues[i].kind)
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
		stallf("the %s got no completion for request %d in %v", e.name, id, e.rig.patience)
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
