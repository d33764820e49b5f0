//go:build linux

package vendors

import (
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A step is one call, or one turn of the adapter's, with what came of it under the C library.
type step struct {
	name string
	run  func(*side)
	// qp is the QP that it concerns, if any.
	qp *qpState
	// crowded means that the device has had more than four QPs at once.
	crowded bool
	// last means that the device is closed afterwards.
	last   bool
	theirs []event
	// unpurged is what the C library reports if it polls before the close, in a step where it does not.
	unpurged []event
}

// A recording is a scenario as the C library ran it.
type recording struct {
	model   fakedev.Model
	version int
	// quiet is the scenario's, and hidden means that it has made some stores go unseen.
	quiet, hidden bool
	qps           []*qpState
	// readLengths holds the length of each read, by its ID.
	readLengths map[uint64]uint32
	steps       []*step
	// cases holds the names of what happened in it.
	cases map[string]bool
	// lonePosts counts, by name, the requests that a replay has posted on the fast paths of the calls for one.
	lonePosts map[string]int
}

// A pair is both libraries' events for one step, from which the intended differences are taken.
type pair struct {
	*recording
	step         *step
	theirs, ours []event
}

// replay runs the steps with our provider, and returns the first difference that is not intended.
// Each that is intended is counted in used. It then runs them again, with the calls for one request
// wherever they serve.
func (r *recording) replay(used map[string]int) error {
	if err := r.replayOnce(used, false); err != nil || r.quiet { // A long run has only batches.
		return err
	}
	if err := r.replayOnce(used, true); err != nil {
		return fmt.Errorf("through the calls for one request, %w", err)
	}
	return nil
}

func (r *recording) replayOnce(used map[string]int, lone bool) error {
	s, end := r.ourSide()
	defer end()
	if lone {
		r.lonePosts = map[string]int{}
		s.verbs = loneVerbs{s.verbs.(*ourVerbs), r.lonePosts}
	}
	if err := r.follow(s, r.steps, used); err != nil {
		return err
	}
	if live := s.kernel.Live(); len(live) > 0 {
		return fmt.Errorf("closing the device left %v", live)
	}
	return nil
}

func (r *recording) ourSide() (s *side, end func()) {
	v := &ourVerbs{kernel: fakedev.New(r.model)}
	return newSide(v, v.kernel, r.hidden), func() { _ = v.dev.Close() }
}

func (r *recording) follow(s *side, steps []*step, used map[string]int) error {
	for i, st := range steps {
		ours, err := s.take(st)
		if err == nil {
			err = r.compare(st, ours, used)
		}
		if err != nil {
			return fmt.Errorf("step %d, %s: %w", i, st.name, err)
		}
	}
	return nil
}

func (r *recording) compare(st *step, ours []event, used map[string]int) error {
	if slices.Equal(st.theirs, ours) {
		return nil
	}
	p := &pair{r, st, slices.Clone(st.theirs), ours}
	for _, d := range differences {
		if d.concerns(r) && d.remove(p) {
			used[d.name]++
		}
	}
	at := 0
	for at < min(len(p.theirs), len(p.ours)) && p.theirs[at] == p.ours[at] {
		at++
	}
	if at == len(p.theirs) && at == len(p.ours) {
		return nil
	}
	var text strings.Builder
	show := func(who string, events []event) {
		for _, e := range events {
			fmt.Fprintf(&text, "\n%10s  %s", who, e)
		}
	}
	const before, after = 2, 3
	show("both", p.theirs[max(0, at-before):at])
	show("C library", p.theirs[at:min(len(p.theirs), at+after)])
	show("goverbs", p.ours[at:min(len(p.ours), at+after)])
	return fmt.Errorf("the two differ:%s", &text)
}

// drop removes the events that match, and reports whether there were any.
func drop(events *[]event, match func(event) bool) bool {
	before := len(*events)
	*events = slices.DeleteFunc(*events, match)
	return len(*events) < before
}

// only returns a copy of the events that match.
func only(events []event, match func(event) bool) []event {
	return slices.DeleteFunc(slices.Clone(events), func(e event) bool { return !match(e) })
}

// reconcile lets edit change the C library's version of each event that differs from ours. The
// change stays even if others remain, since several differences may meet in one event.
func (p *pair) reconcile(edit func(theirs *event, ours event)) (changed bool) {
	for i := range min(len(p.theirs), len(p.ours)) {
		theirs, ours := &p.theirs[i], p.ours[i]
		if was := *theirs; was != ours && was.class == ours.class && was.of == ours.of && was.part == ours.part {
			edit(theirs, ours)
			changed = changed || *theirs != was
		}
	}
	return changed
}

// argument is reconcile for one argument of a command.
func (p *pair) argument(of, part string, edit func(theirs []byte) []byte) bool {
	return p.reconcile(func(theirs *event, _ event) {
		if theirs.class == command && theirs.of == of && theirs.part == part {
			theirs.data = string(edit([]byte(theirs.data)))
		}
	})
}

// completions is reconcile for completions.
func (p *pair) completions(edit func(theirs *work.Completion)) bool {
	return p.reconcile(func(theirs *event, _ event) {
		if theirs.class == completion {
			edit(&theirs.completion)
		}
	})
}

// dropFromBoth reports whether the events that it removes were different.
func (p *pair) dropFromBoth(match func(event) bool) bool {
	same := slices.Equal(only(p.theirs, match), only(p.ours, match))
	drop(&p.theirs, match)
	drop(&p.ours, match)
	return !same
}
