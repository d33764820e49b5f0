package main

import (
	"slices"
	"strings"
	"testing"
)

func TestProfilesMerge(t *testing.T) {
	var c coverage
	for _, profile := range []string{
		"mode: set\nm/a/x.go:1.1,2.2 3 1\nm/a/x.go:3.1,4.2 2 0\nm/a/x.go:1.1,2.2 3 0\n",
		"mode: set\nm/a/x.go:1.1,2.2 3 0\nm/a/x.go:3.1,4.2 2 1\nm/a/b/y.go:1.1,2.2 4 0\n",
	} {
		if err := c.add(profile); err != nil {
			t.Fatal(err)
		}
	}
	for _, bad := range []string{"", "mode: count\n", "mode: set\nm/a/b/y.go:1.1,2.2 4 1\nm/a/x.go:1.1,2"} {
		if c.add(bad) == nil {
			t.Errorf("took the profile %q", bad)
		}
	}
	if got, want := c.text(), "mode: set\nm/a/b/y.go:1.1,2.2 4 0\nm/a/x.go:1.1,2.2 3 1\nm/a/x.go:3.1,4.2 2 1\n"; got != want {
		t.Errorf("merged into\n%swant\n%s", got, want)
	}
}

func TestFloorHoldsEachLibraryPackage(t *testing.T) {
	c := coverage{library: []string{"m/at", "m/below", "m/untested"}}
	err := c.add(profileHeader +
		"m/at/x.go:1.1,2.2 85 1\nm/at/x.go:3.1,4.2 15 0\n" +
		"m/below/x.go:1.1,2.2 8499 1\nm/below/x.go:3.1,4.2 1501 0\n" +
		"m/tool/x.go:1.1,2.2 10 0\n")
	if err != nil {
		t.Fatal(err)
	}
	l := newLedger(nil, nil)
	c.enforce(l)
	want := []failure{
		{testID{"m/below", "[coverage]"}, "failed on the host", "the tests ran 84.9% of its statements, but must run 85%\n"},
		{testID{"m/untested", "[coverage]"}, "failed on the host", "the tests ran 0.0% of its statements, but must run 85%\n"},
	}
	if got := l.judge().failures; !slices.Equal(got, want) {
		t.Errorf("failures = %v, want %v", got, want)
	}
}

func TestReportSaysWhetherTheFloorHeld(t *testing.T) {
	var d driver
	var before, after strings.Builder
	d.printCoverage(&before)
	d.coverage.enforce(newLedger(nil, nil))
	d.printCoverage(&after)
	if !strings.Contains(before.String(), "not enforced") || !strings.Contains(after.String(), "(the floor is 85%;") {
		t.Errorf("without the floor:\n%swith it:\n%s", &before, &after)
	}
}

func TestLibraryIsWhatThePublicPackagesImport(t *testing.T) {
	d := &driver{module: "github.com/goverbs/goverbs", root: "../../.."}
	library, err := d.findLibrary(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{
		"uverbs": true, "rdmacm/rsocket": true, "internal/provider/mlx5": true, "mad/internal/wire": true,
		"internal/fakedev": false, "cmd/internal/cli": false, "integration/guest": false,
	} {
		if slices.Contains(library, d.module+"/"+name) != want {
			t.Errorf("%s in the library: want %t", name, want)
		}
	}
}

func TestCountsAreTabled(t *testing.T) {
	d := &driver{ledger: newLedger(nil, nil)}
	a, b := testID{"m/walk", "TestA"}, testID{"m/link", "TestB/x"}
	d.ledger.at(a, place{newKernel, raced}).output = "    a.go:1: count: 2 rounds\n    a.go:2: count: 7 bytes checked\n    a.go:1: count: 3 rounds\n"
	d.ledger.at(a, place{oldKernel, raced}).output = "    a.go:1: count: 4 rounds\n    a.go:3: no count: 9 here\n"
	d.ledger.at(b, place{}).output = "        b.go:1: count: 0 errors\n"
	var got strings.Builder
	d.printCounts(&got)
	const want = `counts:                        6.1.0  6.12.1  the host
  link TestB/x  errors         -      -       0
  walk TestA    bytes checked  -      7       -
                rounds         4      5       -
`
	if got.String() != want {
		t.Errorf("got\n%swant\n%s", &got, want)
	}
}
