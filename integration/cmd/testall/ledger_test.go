package main

import (
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

const newKernel, oldKernel = "6.12.1", "6.1.0"

var (
	pass = result{status: passed}
	fail = result{status: failed}
)

func skip(need rdmatest.Need) result { return result{status: skipped, output: need.String()} }

// needing behaves as a test that calls the Need functions in turn.
func needing(needs ...rdmatest.Need) func(place) *result {
	return func(p place) *result {
		for _, n := range needs {
			if p.kernel == "" || n.Program != "" || n.Race && p.build != raced || n.Kernel != "" && !rdmatest.InSeries(p.kernel, n.Kernel) {
				return new(skip(n))
			}
		}
		return &pass
	}
}

// exceptOn is a guest test that does something else on one kernel.
func exceptOn(kernel string, r *result) func(place) *result {
	return func(p place) *result {
		if p.kernel == kernel {
			return r
		}
		return needing(rdmatest.Need{Guest: true})(p)
	}
}

func planGuests(l *ledger) map[place][]testID {
	todo := map[place][]testID{}
	for _, kernel := range l.kernels {
		maps.Copy(todo, l.plan(kernel))
	}
	return todo
}

func TestVerdicts(t *testing.T) {
	type need = rdmatest.Need
	guest, race, old := need{Guest: true}, need{Guest: true, Race: true}, need{Guest: true, Kernel: "6.1"}
	const both = "6.1.0; 6.12.1"
	for name, c := range map[string]struct {
		behave  func(place) *result // nil for a test that never starts
		onlyNew bool
		ran     string // the guests it is sent to
		want    string
	}{
		"passes on the host":    {behave: func(place) *result { return &pass }, want: "passed"},
		"fails on the host":     {behave: func(place) *result { return &fail }, want: "failed on the host"},
		"guest":                 {behave: needing(guest), ran: both, want: "passed"},
		"one kernel":            {behave: needing(old), ran: "6.1.0", want: "passed"},
		"guest then one kernel": {behave: needing(guest, old), ran: both, want: "passed"},
		"race":                  {behave: needing(race), ran: "6.1.0 with -race; 6.12.1 with -race", want: "passed"},
		"one kernel then race":  {behave: needing(old, race), ran: "6.1.0; 6.1.0 with -race", want: "passed"},
		"kernel left out":       {behave: needing(old), onlyNew: true, want: "left out"},
		"unknown kernel":        {behave: needing(need{Guest: true, Kernel: "5.4"}), want: "needs kernel 5.4, which no guest has"},
		"missing program":       {behave: needing(need{Program: "x"}), want: "the program x is not installed"},
		"guest lacks a program": {behave: needing(guest, need{Program: "x"}), ran: both, want: "the program x is not installed"},
		"plain skip made good":  {behave: needing(need{}), ran: both, want: "passed"},
		"skips everywhere":      {behave: func(place) *result { return new(skip(need{})) }, ran: both, want: "passed nowhere"},
		"fails on one kernel":   {behave: exceptOn(oldKernel, &fail), ran: both, want: "failed on 6.1.0"},
		"skips on one kernel":   {behave: exceptOn(oldKernel, new(skip(need{}))), ran: both, want: "skipped on 6.1.0"},
		"hangs on one kernel":   {behave: exceptOn(newKernel, &result{}), ran: both, want: "did not finish on 6.12.1"},
		"is never reached":      {behave: exceptOn(newKernel, nil), ran: both, want: "did not run on 6.12.1"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLedger([]string{newKernel, oldKernel}, nil)
			if c.onlyNew {
				l = newLedger([]string{newKernel}, []string{"6.1"})
			}
			id := testID{"p", "TestX"}
			*l.at(id, place{}) = *c.behave(place{})
			var ran []string
			for todo := planGuests(l); len(todo) > 0; todo = planGuests(l) {
				for where := range todo {
					ran = append(ran, where.String())
					if r := c.behave(where); r != nil {
						*l.at(id, where) = *r
					}
				}
			}
			slices.Sort(ran)
			v := l.judge()
			got := strings.Repeat("passed", v.passed) + strings.Repeat("left out", v.leftOut)
			for _, f := range v.failures {
				got += f.why
			}
			if got != c.want || strings.Join(ran, "; ") != c.ran || v.passed+v.failed+v.leftOut != 1 {
				t.Errorf("got %q (%+v) after runs on %q; want %q after %q", got, v, ran, c.want, c.ran)
			}
		})
	}
}

func TestSubtestKeepsToItsParentsKernel(t *testing.T) {
	l := newLedger([]string{newKernel, oldKernel}, nil)
	parent, child := testID{"p", "TestX"}, testID{"p", "TestX/y"}
	*l.at(parent, place{}) = skip(rdmatest.Need{Guest: true, Kernel: "6.1"})
	*l.at(parent, place{kernel: oldKernel}) = pass
	*l.at(child, place{kernel: oldKernel}) = skip(rdmatest.Need{Guest: true, Race: true})
	if todo := planGuests(l); len(todo) != 1 || !slices.Equal(todo[place{oldKernel, raced}], []testID{child}) {
		t.Errorf("plan = %v", todo)
	}
}

func TestCostsAreMeasuredAgainWithoutCounters(t *testing.T) {
	l := newLedger([]string{newKernel, oldKernel}, nil)
	onHost, below := testID{"p", "TestAllocatesNothing"}, testID{"p", "TestAllocatesNothing/post"}
	parent, inGuest := testID{"p", "TestX"}, testID{"p", "TestX/system_calls"}
	*l.at(onHost, place{}), *l.at(below, place{}) = pass, pass
	*l.at(parent, place{kernel: newKernel}), *l.at(inGuest, place{kernel: newKernel}) = pass, pass
	if len(l.plan("")) > 0 || len(planGuests(l)) > 0 || l.judge().failed > 0 {
		t.Fatal("a run with no counters has something to repeat")
	}

	l.covered = true
	known := testID{"p", "TestSystemCalls"}
	*l.at(known, place{}) = skip(rdmatest.Need{Guest: true, Kernel: "6.1"})
	todo := planGuests(l)
	maps.Copy(todo, l.plan(""))
	if want := (map[place][]testID{{"", ordinary}: {onHost}, {newKernel, ordinary}: {inGuest}, {oldKernel, ordinary}: {known}}); !maps.EqualFunc(todo, want, slices.Equal) {
		t.Errorf("plan = %v, want %v", todo, want)
	}
	*l.at(onHost, place{"", ordinary}), *l.at(known, place{oldKernel, ordinary}) = fail, pass
	want := []failure{{onHost, "failed on the host without -cover", ""}, {inGuest, "did not run on 6.12.1 without -cover", ""}}
	if v := l.judge(); !slices.Equal(v.failures, want) {
		t.Errorf("failures = %v, want %v", v.failures, want)
	}
}

func TestPackageFailuresCount(t *testing.T) {
	const events = `
		{"ImportPath":"a [a.test]","Action":"build-output","Output":"a.go:1: syntax error\n"}
		{"Package":"a","Action":"fail","FailedBuild":"a [a.test]"}
		{"Package":"b","Test":"TestB","Action":"pass"}
		{"Package":"b","Action":"output","Output":"leaked a file\n"}
		{"Package":"b","Action":"fail"}
		{"Package":"b","Action":"pass"}
		{"Package":"c","Action":"skip"}`
	l := newLedger(nil, nil)
	if err := l.record(strings.NewReader(events), place{}, io.Discard); err != nil {
		t.Fatal(err)
	}
	want := []failure{
		{testID{pkg: "a"}, "failed on the host", "a.go:1: syntax error\n"},
		{testID{pkg: "b"}, "failed on the host", "leaked a file\n"},
	}
	if v := l.judge(); v.passed != 1 || v.failed != 2 || !slices.Equal(v.failures, want) {
		t.Errorf("verdict = %+v", v)
	}
}

func TestRunPattern(t *testing.T) {
	ids := []testID{{"p", "TestA"}, {"p", "TestB/6.1"}}
	for user, want := range map[string]string{
		"":             `^TestA$|^TestB$/^6\.1$`,
		"Test/6/x y":   `^TestA$/6/x_y|^TestB$/^6\.1$/x_y`,
		"A/(x|y)|B":    `^TestA$/(x|y)|^TestB$/^6\.1$`,
		`Test[A/|B]/6`: `^TestA$/6|^TestB$/^6\.1$`,
	} {
		if got := runPattern(ids, user); got != want {
			t.Errorf("with -run %q: got %s, want %s", user, got, want)
		}
	}
}
