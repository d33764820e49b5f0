package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var onHost = place{machine: host}

func skip(why rdmatest.Skip) result { return result{skipped, string(why), 0} }

func TestVerdicts(t *testing.T) {
	pass, fail, guest := result{status: passed}, result{status: failed}, skip("needs a guest")
	for name, c := range map[string]struct {
		results           []result // on the host, and then in guests 1 and 2
		complete, partial string
	}{
		"passes on the host":  {[]result{pass}, "passed", "passed"},
		"fails on the host":   {[]result{fail}, "failed on host", "failed on host"},
		"passes in one guest": {[]result{guest, guest, pass}, "passed", "passed"},
		"fails in one guest":  {[]result{guest, pass, fail}, "failed on 2", "failed on 2"},
		"hangs in one guest":  {[]result{guest, {}, pass}, "did not finish on 1", "did not finish on 1"},
		"skips everywhere":    {[]result{guest, guest, guest}, "skipped", "left out"},
		"lacks a program":     {[]result{guest, pass, skip(rdmatest.SkipProgram)}, "skipped", "skipped"},
	} {
		var l ledger
		for i, r := range c.results {
			l.enter(testID{"p", "TestX"}, place{machine: []string{host, "1", "2"}[i]}, r)
		}
		for complete, want := range map[bool]string{true: c.complete, false: c.partial} {
			v := l.judge(complete)
			got := strings.Repeat("passed", v.passed) + strings.Repeat("left out", v.leftOut)
			for _, f := range v.failures {
				got += f.why
			}
			if got != want || v.passed+v.failed+v.leftOut != 1 {
				t.Errorf("%s, complete %t: got %+v, want %q", name, complete, v, want)
			}
		}
	}
}

func TestGuestsGetWhatTheHostSkipped(t *testing.T) {
	var l ledger
	for name, r := range map[string]result{
		"Host": {status: passed}, "Parent": {status: passed}, "Parent/child": skip("needs a guest"), "Guest": skip("any reason"),
		"Slow": skip(rdmatest.SkipSlow), "Race": skip(rdmatest.SkipRace), "HostCost": skip(rdmatest.SkipCover), "GuestCost": skip(rdmatest.SkipCover),
	} {
		l.enter(testID{"p", name}, onHost, r)
	}
	l.enter(testID{"p", "HostCost"}, place{host, plain}, result{status: passed})
	l.enter(testID{"p", "GuestCost"}, place{host, plain}, skip("needs a guest"))
	l.enter(testID{"other", "Other"}, onHost, skip("needs a guest"))
	for race, want := range map[bool]string{
		true:  "[Guest Parent];[Race] with -race;[GuestCost] without -cover;",
		false: "[Guest Parent];[GuestCost] without -cover;",
	} {
		got := ""
		for _, j := range l.forGuests(pkg{name: "p"}, race) {
			all := []string{"Guest", "GuestCost", "Host", "HostCost", "Parent", "Race", "Slow"}
			got += fmt.Sprintf("%v%s;", slices.DeleteFunc(all, func(name string) bool { return slices.Contains(j.skip, name) }), j.build)
		}
		if got != want {
			t.Errorf("race %t: the guests run %q, want %q", race, got, want)
		}
	}
}

func TestNothingUndoesAFailure(t *testing.T) {
	const events = `{"Test":"TestB","Action":"pass"}
		{"Test":"TestC","Action":"run"}
		{"Action":"output","Output":"leaked a file\n"}
		{"Action":"fail"}
		{"Action":"pass"}`
	var l ledger
	if err := l.record("p", onHost, []byte(events), false); err != nil {
		t.Fatal(err)
	}
	want := []failure{{testID{pkg: "p"}, "failed on host", "leaked a file\n"}, {testID{"p", "TestC"}, "did not finish on host", ""}}
	if v := l.judge(false); v.passed != 1 || v.failed != 2 || !slices.Equal(v.failures, want) {
		t.Errorf("verdict = %+v", v)
	}
}
