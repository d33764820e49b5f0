package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// A place is where and how a test runs.
type place struct {
	kernel string // the guest's release; empty on the host
	race   bool
}

func (p place) String() string {
	name := cmp.Or(p.kernel, "the host")
	if p.race {
		name += " with -race"
	}
	return name
}

// A testID names a test or a subtest. With no name, it stands for the package.
type testID struct{ pkg, name string }

func (id testID) String() string { return strings.TrimSpace(id.pkg + " " + id.name) }

func (id testID) parent() (testID, bool) {
	i := strings.LastIndex(id.name, "/")
	return testID{id.pkg, id.name[:max(i, 0)]}, i >= 0
}

type status string

const (
	passed     status = "pass"
	failed     status = "fail"
	skipped    status = "skip"
	unfinished status = "" // it started, and its process ended first
)

type result struct {
	status  status
	output  string
	elapsed time.Duration
}

// A ledger collects results, and says what is left to run and what failed.
type ledger struct {
	kernels []string // the releases that this run boots
	absent  []string // the series that the user chose to leave out
	results map[testID]map[place]*result
	asked   map[testID][]place // where each test has been sent
}

func newLedger(kernels, absent []string) *ledger {
	return &ledger{kernels, absent, map[testID]map[place]*result{}, map[testID][]place{}}
}

// at returns the result of a test in a place, starting one if there is none.
func (l *ledger) at(id testID, where place) *result {
	if l.results[id] == nil {
		l.results[id] = map[place]*result{}
	}
	if l.results[id][where] == nil {
		l.results[id][where] = &result{}
	}
	return l.results[id][where]
}

func (l *ledger) fail(id testID, where place, output string) {
	r := l.at(id, where)
	r.status = failed
	r.output += output
}

func (l *ledger) ids() []testID {
	return slices.SortedFunc(maps.Keys(l.results), func(a, b testID) int {
		return cmp.Or(cmp.Compare(a.pkg, b.pkg), cmp.Compare(a.name, b.name))
	})
}

// need combines the reasons for all of a test's skips. A subtest that needs
// the guest also needs the kernel and the build that its parent needs.
func (l *ledger) need(id testID) rdmatest.Need {
	var all rdmatest.Need
	if parent, ok := id.parent(); ok {
		all = l.need(parent)
		all.Guest, all.Program = false, ""
	}
	for _, r := range l.results[id] {
		if r.status == skipped {
			n := rdmatest.ParseNeed(r.output)
			all = rdmatest.Need{
				Guest: all.Guest || n.Guest, Race: all.Race || n.Race,
				Kernel: cmp.Or(n.Kernel, all.Kernel), Program: cmp.Or(n.Program, all.Program),
			}
		}
	}
	return all
}

// guests returns the guests that meet a need.
func (l *ledger) guests(need rdmatest.Need) []place {
	var places []place
	for _, release := range l.kernels {
		if need.Kernel == "" || rdmatest.InSeries(release, need.Kernel) {
			places = append(places, place{release, need.Race})
		}
	}
	return places
}

func (l *ledger) has(id testID, want status) bool {
	for _, r := range l.results[id] {
		if r.status == want {
			return true
		}
	}
	return false
}

// plan returns the tests to run next in each guest, and notes them as sent.
// A run can reveal a further need, so call it until it returns nothing.
func (l *ledger) plan() map[place][]testID {
	todo := map[place][]testID{}
	for _, id := range l.ids() {
		need := l.need(id)
		// The guest has the host's programs, so a missing one is missing there too.
		if id.name == "" || !l.has(id, skipped) || need.Program != "" || !need.Guest && l.has(id, passed) {
			continue
		}
		for _, where := range l.guests(need) {
			if l.results[id][where] == nil && !slices.Contains(l.asked[id], where) {
				l.asked[id] = append(l.asked[id], where)
				todo[where] = append(todo[where], id)
			}
		}
	}
	return todo
}

// A failure is one reason why a test does not count as passed.
type failure struct {
	id          testID
	why, output string
}

// A verdict counts each test and subtest once, wherever it ran.
type verdict struct {
	passed, failed int
	leftOut        int // tests for a kernel that the user left out
	failures       []failure
}

func (l *ledger) judge() verdict {
	var v verdict
	for _, id := range l.ids() {
		failures := l.failures(id)
		switch {
		case len(failures) > 0:
			v.failed++
			v.failures = append(v.failures, failures...)
		case id.name == "":
		case l.has(id, passed):
			v.passed++
		default:
			v.leftOut++
		}
	}
	return v
}

func (l *ledger) failures(id testID) []failure {
	var found []failure
	var reason string
	places := slices.SortedFunc(maps.Keys(l.results[id]), func(a, b place) int { return cmp.Compare(a.String(), b.String()) })
	for _, where := range places {
		switch r := l.results[id][where]; r.status {
		case failed:
			found = append(found, failure{id, fmt.Sprint("failed on ", where), r.output})
		case unfinished:
			found = append(found, failure{id, fmt.Sprint("did not finish on ", where), r.output})
		case skipped:
			reason = r.output
		}
	}
	if len(found) > 0 || id.name == "" || !l.has(id, skipped) {
		return found
	}

	need := l.need(id)
	switch {
	case need.Program != "":
		return []failure{{id, "the program " + need.Program + " is not installed", ""}}
	case !need.Guest && l.has(id, passed), slices.Contains(l.absent, need.Kernel):
		return nil
	case !need.Guest:
		return []failure{{id, "passed nowhere", reason}}
	case len(l.guests(need)) == 0:
		return []failure{{id, "needs kernel " + need.Kernel + ", which no guest has", ""}}
	}
	for _, where := range l.guests(need) {
		if r := l.results[id][where]; r == nil {
			found = append(found, failure{id, fmt.Sprint("did not run on ", where), ""})
		} else if r.status != passed {
			found = append(found, failure{id, fmt.Sprint("skipped on ", where), r.output})
		}
	}
	return found
}
