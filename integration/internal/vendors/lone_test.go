//go:build linux

package vendors

import (
	"runtime"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs/work"
)

// loneVerbs posts through the calls for one request wherever it can, and counts what each has
// posted without falling back on the provider's general post.
type loneVerbs struct {
	*ourVerbs
	counts map[string]int
}

// postOne tells a fallback by the stack at the first store to the adapter. A receive on mlx5 has no store.
func (v loneVerbs) postOne(call string, f func() error) int {
	watch, fellBack := v.kernel.Store, false
	defer func() { v.kernel.Store = watch }()
	v.kernel.Store = func(s fakedev.Store) {
		v.kernel.Store, fellBack = watch, inGeneralPost()
		watch(s)
	}
	n := v.post(func() (int, error) {
		err := f()
		return int(flag(err == nil)), err
	})
	if !fellBack {
		v.counts[call] += n
	}
	return n
}

func inGeneralPost() bool {
	var stack [32]uintptr
	frames := runtime.CallersFrames(stack[:runtime.Callers(0, stack[:])])
	for frame, more := frames.Next(); more; frame, more = frames.Next() {
		if strings.HasSuffix(frame.Function, "(*QP).PostSend") || strings.HasSuffix(frame.Function, "(*QP).PostRecv") {
			return true
		}
	}
	return false
}

// sender is a connected QP, or a datagram QP with a destination.
type sender interface {
	SendOne(uint64, work.SGE, work.Flags) error
	SendInline(uint64, []byte, work.Flags) error
	WriteOne(uint64, work.SGE, work.Remote, work.Flags) error
	ReadOne(uint64, work.SGE, work.Remote, work.Flags) error
}

func (v loneVerbs) postSend(qp int, sends []send) int {
	s, from, prefix := sends[0], sender(v.qps[qp]), ""
	if (&qpSpec{transport: v.qps[qp].Config().Transport}).datagram() {
		from, prefix = v.qps[qp].To(v.ahs[s.ah].Dest(s.To.QP, s.To.QKey)), "To."
	}
	switch one, inline := len(s.SGL) == 1, len(s.Inline) > 0; {
	case len(sends) > 1:
	case s.Op == work.SendMessage && one:
		return v.postOne(prefix+"SendOne", func() error { return from.SendOne(s.ID, s.SGL[0], s.Flags) })
	case s.Op == work.SendMessage && inline:
		return v.postOne(prefix+"SendInline", func() error { return from.SendInline(s.ID, s.Inline, s.Flags) })
	case s.Op == work.Write && one:
		return v.postOne(prefix+"WriteOne", func() error { return from.WriteOne(s.ID, s.SGL[0], s.Remote, s.Flags) })
	case s.Op == work.Write && inline:
		return v.postOne("WriteInline", func() error { return v.qps[qp].WriteInline(s.ID, s.Inline, s.Remote, s.Flags) })
	case s.Op == work.Read && one:
		return v.postOne(prefix+"ReadOne", func() error { return from.ReadOne(s.ID, s.SGL[0], s.Remote, s.Flags) })
	}
	return v.ourVerbs.postSend(qp, sends)
}

func (v loneVerbs) postRecv(of kind, queue int, recvs []work.Recv) int {
	switch r := recvs[0]; {
	case len(recvs) > 1 || len(r.SGL) != 1:
		return v.ourVerbs.postRecv(of, queue, recvs)
	case of == anSRQ:
		return v.postOne("SRQ.RecvOne", func() error { return v.srqs[queue].RecvOne(r.ID, r.SGL[0]) })
	default:
		return v.postOne("RecvOne", func() error { return v.qps[queue].RecvOne(r.ID, r.SGL[0]) })
	}
}
