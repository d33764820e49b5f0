package main

import (
	"slices"
	"strings"
	"testing"
)

func TestFloorHoldsEachLibraryPackage(t *testing.T) {
	_, below := measure(strings.ReplaceAll("mode: set\n"+
		"M/at/x.go:1.1,2.2 85 1\nM/at/x.go:3.1,4.2 15 0\n"+
		"M/below/x.go:1.1,2.2 8499 1\nM/below/x.go:3.1,4.2 1501 0\n"+
		"M/internal/unrun/x.go:1.1,2.2 1 0\nM/internal/empty/x.go:1.1,2.2 0 0\n"+
		"M/tool/x.go:1.1,2.2 10 0\n", "M", module), []string{"at", "below", "internal/empty", "internal/unrun", "untested"})
	want := []failure{
		{"below [coverage]", "failed on host", "the tests ran 84% of its statements, but must run 85%\n"},
		{"internal/unrun [coverage]", "failed on host", "the tests ran 0% of its statements, but must run 85%\n"},
		{"untested [coverage]", "failed on host", "the tests ran 0% of its statements, but must run 85%\n"},
	}
	if got := judge(below, true).failures; !slices.Equal(got, want) {
		t.Errorf("failures = %v, want %v", got, want)
	}
}

func TestLibraryIsWhatThePublicPackagesImport(t *testing.T) {
	library, err := findLibrary(t.Context(), "../../..")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{
		"uverbs": true, "rdmacm/rsocket": true, "internal/provider/mlx5": true, "mad/internal/wire": true,
		"internal/testutil/fakedev": false, "mad/internal/wiretest": false, "cmd/internal/cli": false, "integration/guest": false,
	} {
		if slices.Contains(library, name) != want {
			t.Errorf("%s in the library: want %t", name, want)
		}
	}
}

func TestCountsAreTabled(t *testing.T) {
	got := sumCounts([]result{
		{pkg: "walk", test: "TestA", machine: "efa", output: "    a.go:1: count: 2 rounds\n    a.go:2: count: 7 bytes\n    a.go:1: count: 3 rounds\n"},
		{pkg: "walk", test: "TestA", machine: "rxe", output: "    a.go:1: count: 4 rounds\n    a.go:3: no count: 9 here\n"},
		{pkg: "link", test: "TestB/x", machine: host, output: "        b.go:1: count: 0 errors\n"},
	}).format("counts")
	const want = `
counts:                      efa     host      rxe
  link TestB/x: errors         -        0        -
  walk TestA: bytes            7        -        -
  walk TestA: rounds           5        -        4
`
	if got != want {
		t.Errorf("got%swant%s", got, want)
	}
}
