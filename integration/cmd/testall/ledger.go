package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const host = "host"

// A place is where and how a test runs.
type place struct {
	machine string
	build   build
}

func (p place) String() string { return p.machine + string(p.build) }

// A testID names a test or a subtest. With no name, it stands for the package.
type testID struct{ pkg, name string }

func (id testID) String() string { return strings.TrimSpace(id.pkg + " " + id.name) }

func (id testID) topLevel() bool { return id.name != "" && !strings.Contains(id.name, "/") }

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
	seconds float64
}

// A ledger collects results, and says what is left to run and what failed.
type ledger struct {
	mu      sync.Mutex
	results map[testID]map[place]result
}

// enter adds to a result. Nothing undoes a failure.
func (l *ledger) enter(id testID, where place, r result) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.results == nil {
		l.results = map[testID]map[place]result{}
	}
	if l.results[id] == nil {
		l.results[id] = map[place]result{}
	}
	old := l.results[id][where]
	if old.status == failed || r.status == unfinished {
		r.status = old.status
	}
	l.results[id][where] = result{r.status, old.output + r.output, old.seconds + r.seconds}
}

// record enters what test2json made of a package's output.
func (l *ledger) record(pkg string, where place, events []byte, echo bool) error {
	for line := range bytes.Lines(events) {
		var e struct {
			Action       status
			Test, Output string
			Elapsed      float64
		}
		if err := json.Unmarshal(line, &e); err != nil {
			return err
		}
		if echo {
			fmt.Print(e.Output)
		}
		if e.Action != passed && e.Action != failed && e.Action != skipped {
			e.Action = unfinished
		}
		if strings.HasPrefix(e.Output, "=== ") {
			e.Output = ""
		}
		l.enter(testID{pkg, e.Test}, where, result{e.Action, e.Output, e.Elapsed})
	}
	return nil
}

func says(output string, reason rdmatest.Skip) bool { return strings.Contains(output, string(reason)) }

// choose returns a job for the package's top-level tests that want accepts, or none if there are
// none. In each build, want sees what the test and its subtests said as they skipped on the host.
func (l *ledger) choose(p pkg, how build, want func(skips map[build]string) bool) []job {
	l.mu.Lock()
	defer l.mu.Unlock()
	tests := map[string]map[build]string{}
	for id, results := range l.results {
		top, _, _ := strings.Cut(id.name, "/")
		if id.pkg != p.name || top == "" {
			continue
		}
		if tests[top] == nil {
			tests[top] = map[build]string{}
		}
		for where, r := range results {
			if where.machine == host && r.status == skipped && !says(r.output, rdmatest.SkipSlow) && !says(r.output, rdmatest.SkipProgram) {
				tests[top][where.build] += r.output
			}
		}
	}
	j := job{p, how, slices.DeleteFunc(slices.Sorted(maps.Keys(tests)), func(name string) bool { return want(tests[name]) })}
	if len(j.skip) == len(tests) {
		return nil
	}
	return []job{j}
}

// forGuests returns the jobs that run what a package skipped on the host.
func (l *ledger) forGuests(p pkg, race bool) []job {
	return slices.Concat(
		l.choose(p, usual, func(skips map[build]string) bool {
			return skips[usual] != "" && !says(skips[usual], rdmatest.SkipRace) && !says(skips[usual], rdmatest.SkipCover)
		}),
		l.choose(p, raced, func(skips map[build]string) bool { return race && says(skips[usual], rdmatest.SkipRace) }),
		l.choose(p, plain, func(skips map[build]string) bool { return skips[plain] != "" }))
}

func (l *ledger) ids() []testID {
	return slices.SortedFunc(maps.Keys(l.results), func(a, b testID) int {
		return cmp.Or(cmp.Compare(a.pkg, b.pkg), cmp.Compare(a.name, b.name))
	})
}

// A failure is one reason why a test does not count as passed.
type failure struct {
	id          testID
	why, output string
}

// A verdict counts each test and subtest once, wherever it ran.
type verdict struct {
	passed, failed, leftOut int
	failures                []failure
}

// judge fails a test that passed nowhere only if the run was complete, or a program is missing.
func (l *ledger) judge(complete bool) (v verdict) {
	for _, id := range l.ids() {
		before, passes, reasons := len(v.failures), false, ""
		for _, where := range slices.SortedFunc(maps.Keys(l.results[id]), func(a, b place) int { return cmp.Compare(a.String(), b.String()) }) {
			switch r := l.results[id][where]; r.status {
			case failed:
				v.failures = append(v.failures, failure{id, fmt.Sprint("failed on ", where), r.output})
			case unfinished:
				v.failures = append(v.failures, failure{id, fmt.Sprint("did not finish on ", where), r.output})
			case skipped:
				reasons += fmt.Sprintf("%v: %s", where, r.output)
			case passed:
				passes = true
			}
		}
		if len(v.failures) == before && (complete && !passes || says(reasons, rdmatest.SkipProgram)) {
			v.failures = append(v.failures, failure{id, "skipped", reasons})
		}
		switch {
		case len(v.failures) > before:
			v.failed++
		case id.name == "":
		case passes:
			v.passed++
		default:
			v.leftOut++
		}
	}
	return v
}
