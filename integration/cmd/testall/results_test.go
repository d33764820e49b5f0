package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func skip(why rdmatest.Skip) result { return result{status: skipped, output: string(why)} }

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
		for i := range c.results {
			c.results[i].test, c.results[i].machine = "TestX", []string{host, "1", "2"}[i]
		}
		for complete, want := range map[bool]string{true: c.complete, false: c.partial} {
			v := judge(c.results, complete)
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
	onHost := map[build]map[string]result{
		usual: {
			"Host": {status: passed}, "Parent": {status: passed}, "Parent/child": skip("needs a guest"), "Guest": skip("any reason"),
			"Slow": skip(rdmatest.SkipSlow), "Race": skip(rdmatest.SkipRace), "HostCost": skip(rdmatest.SkipCover), "GuestCost": skip(rdmatest.SkipCover),
		},
		plain: {"HostCost": {status: passed}, "GuestCost": skip("needs a guest")},
	}
	runOnHost := func(j job) (results []result, _ error) {
		for name := range onHost[usual] {
			if r, ok := onHost[j.build][name]; ok == slices.Contains(j.skip, strings.Split(name, "/")[0]) {
				t.Errorf("the host's job%s skips %v", j.build, j.skip)
			} else if r.test = name; ok {
				results = append(results, r)
			}
		}
		return results, nil
	}
	for race, want := range map[bool]string{
		true:  "[Guest Parent];[Race] with -race;[GuestCost] without -cover;",
		false: "[Guest Parent];[GuestCost] without -cover;",
	} {
		got := ""
		jobs, _ := hostThenGuests("p", race, runOnHost)
		for _, j := range jobs {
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
	results, err := parse([]byte(events), result{pkg: "p", machine: host, status: passed})
	if err != nil {
		t.Fatal(err)
	}
	want := []failure{{"p", "failed on host", "leaked a file\n"}, {"p TestC", "did not finish on host", ""}}
	if v := judge(results, false); v.passed != 1 || v.failed != 2 || !slices.Equal(v.failures, want) {
		t.Errorf("verdict = %+v", v)
	}
}
