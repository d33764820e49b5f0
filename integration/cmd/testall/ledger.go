package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// A build is a way to compile tests.
type build int

const (
	usual    build = iota // with coverage counters, if the run measures coverage
	raced                 // with the race detector, and no counters
	ordinary              // with neither, as users build
)

// A place is where and how a test runs.
type place struct {
	kernel string // the guest's release; empty on the host
	build  build
}

func (p place) String() string {
	return cmp.Or(p.kernel, "the host") + map[build]string{raced: " with -race", ordinary: " without -cover"}[p.build]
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
	covered bool     // whether the usual build has coverage counters
	kernels []string // the releases that this run boots
	absent  []string // the series that the user chose to leave out
	results map[testID]map[place]*result
	asked   map[testID][]place // where each test has been sent
}

func newLedger(kernels, absent []string) *ledger {
	return &ledger{kernels: kernels, absent: absent, results: map[testID]map[place]*result{}, asked: map[testID][]place{}}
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

// merge adds another ledger's results. No later run undoes a failure, or a run that did not finish.
func (l *ledger) merge(other *ledger) {
	for id, results := range other.results {
		for where, later := range results {
			_, again := l.results[id][where]
			r := l.at(id, where)
			if !again || r.status == passed || r.status == skipped || later.status == failed {
				r.status = later.status
			}
			r.output += later.output
			r.elapsed += later.elapsed
		}
	}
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

// guests returns the guests that meet a test's need.
func (l *ledger) guests(id testID, need rdmatest.Need) []place {
	var places []place
	how := usual
	if top, _, _ := strings.Cut(id.name, "/"); need.Race {
		how = raced
	} else if l.covered && measuresCost.MatchString(top) {
		how = ordinary
	}
	for _, release := range l.kernels {
		if need.Kernel == "" || rdmatest.InSeries(release, need.Kernel) {
			places = append(places, place{release, how})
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

// measuresCost matches the names of tests that count allocations or system calls.
var measuresCost = regexp.MustCompile(`(?i)allocat|system_?calls`)

// wanted returns the places where a test must run, going by the results so far.
func (l *ledger) wanted(id testID) []place {
	var places []place
	// The guest has the host's programs, so a missing one is missing there too.
	if need := l.need(id); l.has(id, skipped) && need.Program == "" && (need.Guest || !l.has(id, passed)) {
		places = l.guests(id, need)
	}
	return append(places, l.repeats(id)...)
}

// repeats returns the places where a test of cost must pass again, because
// what it showed there was the cost of code with counters in it. In a guest
// that happens only to subtests, which were unknown until they ran.
func (l *ledger) repeats(id testID) []place {
	parent, _ := id.parent()
	if !l.covered || !measuresCost.MatchString(id.name) || measuresCost.MatchString(parent.name) {
		return nil
	}
	var places []place
	for _, kernel := range append([]string{""}, l.kernels...) {
		if r := l.results[id][place{kernel, usual}]; r != nil && r.status == passed {
			places = append(places, place{kernel, ordinary})
		}
	}
	return places
}

// plan returns the tests to run next on a kernel, or with none on the host, and
// notes them as sent. A run can reveal a further need, so call it until it
// returns nothing.
func (l *ledger) plan(kernel string) map[place][]testID {
	todo := map[place][]testID{}
	for _, id := range l.ids() {
		if id.name == "" {
			continue
		}
		for _, where := range l.wanted(id) {
			if where.kernel == kernel && l.results[id][where] == nil && !slices.Contains(l.asked[id], where) {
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
	if len(found) == 0 {
		found = l.unmet(id, l.repeats(id))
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
	case len(l.guests(id, need)) == 0:
		return []failure{{id, "needs kernel " + need.Kernel + ", which no guest has", ""}}
	}
	return l.unmet(id, l.guests(id, need))
}

// unmet returns a failure for each of the places where the test did not run, or skipped.
func (l *ledger) unmet(id testID, places []place) []failure {
	var found []failure
	for _, where := range places {
		if r := l.results[id][where]; r == nil {
			found = append(found, failure{id, fmt.Sprint("did not run on ", where), ""})
		} else if r.status != passed {
			found = append(found, failure{id, fmt.Sprint("skipped on ", where), r.output})
		}
	}
	return found
}
