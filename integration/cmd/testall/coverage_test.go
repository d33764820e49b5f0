package main

import (
	"slices"
	"strings"
	"testing"
)

func TestFloorHoldsEachLibraryPackage(t *testing.T) {
	var l ledger
	l.enforceFloor(sharesOf("mode: set\n"+
		"at/x.go:1.1,2.2 85 1\nat/x.go:3.1,4.2 15 0\n"+
		"below/x.go:1.1,2.2 8499 1\nbelow/x.go:3.1,4.2 1501 0\n"+
		"tool/x.go:1.1,2.2 10 0\n", []string{"at", "below", "untested"}))
	want := []failure{
		{testID{"below", "[coverage]"}, "failed on host", "the tests ran 84% of its statements, but must run 85%\n"},
		{testID{"untested", "[coverage]"}, "failed on host", "the tests ran 0% of its statements, but must run 85%\n"},
	}
	if got := l.judge(true).failures; !slices.Equal(got, want) {
		t.Errorf("failures = %v, want %v", got, want)
	}
}

func TestLibraryIsWhatThePublicPackagesImport(t *testing.T) {
	library, err := (&driver{root: "../../.."}).findLibrary(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{
		"uverbs": true, "rdmacm/rsocket": true, "internal/provider/mlx5": true, "mad/internal/wire": true,
		"internal/testutil/fakedev": false, "cmd/internal/cli": false, "integration/guest": false,
	} {
		if slices.Contains(library, module+"/"+name) != want {
			t.Errorf("%s in the library: want %t", name, want)
		}
	}
}

func TestCountsAreTabled(t *testing.T) {
	var l ledger
	a, b := testID{"walk", "TestA"}, testID{"link", "TestB/x"}
	l.enter(a, place{"efa", raced}, result{output: "    a.go:1: count: 2 rounds\n    a.go:2: count: 7 bytes\n    a.go:1: count: 3 rounds\n"})
	l.enter(a, place{"rxe", raced}, result{output: "    a.go:1: count: 4 rounds\n    a.go:3: no count: 9 here\n"})
	l.enter(b, onHost, result{output: "        b.go:1: count: 0 errors\n"})
	var got strings.Builder
	l.counts().print(&got, "counts", false)
	const want = `
counts:                 efa  host  rxe
  link TestB/x: errors  -    0     -
  walk TestA: bytes     7    -     -
  walk TestA: rounds    5    -     4
`
	if got.String() != want {
		t.Errorf("got%swant%s", &got, want)
	}
}
