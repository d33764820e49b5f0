package main

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// floor is the percentage of each library package's statements that the tests must run.
const floor = 85

// finishCoverage writes the merged profile, and holds the library to the floor if asked to.
func (d *driver) finishCoverage(ctx context.Context, enforce bool) error {
	dirs, _ := filepath.Glob(filepath.Join(d.work, "out-*", "cover")) // Without any, covdata fails.
	if err := os.MkdirAll(filepath.Dir(d.profile), 0o755); err != nil {
		return err
	}
	if _, err := goOutput(ctx, "", "tool", "covdata", "textfmt", "-i", strings.Join(dirs, ","), "-o", d.profile); err != nil {
		return err
	}
	profile, err := os.ReadFile(d.profile)
	if err != nil {
		return err
	}
	library, err := d.findLibrary(ctx)
	if err != nil {
		return err
	}
	shares := sharesOf(string(profile), library)
	shares.print(os.Stdout, "the library's coverage", false)
	if enforce {
		d.ledger.enforceFloor(shares)
	}
	return nil
}

var profileLine = regexp.MustCompile(`(?m)^(.+):\S+ (\d+) ([01])$`)

// sharesOf counts each package's statements. The percentage is rounded down.
func sharesOf(profile string, packages []string) table {
	t := table{}
	// No profile names a package that no test links. An internal one is linked with the public one
	// that imports it, so it is missing only if it has no statements.
	for _, pkg := range packages {
		if !notPublic.MatchString(pkg) {
			t.add(strings.TrimPrefix(pkg, module+"/"), "%", 0)
		}
	}
	for _, m := range profileLine.FindAllStringSubmatch(profile, -1) {
		if pkg := path.Dir(m[1]); slices.Contains(packages, pkg) && m[2] != "0" {
			n, _ := strconv.ParseFloat(m[2], 64) // The pattern admits only digits.
			name := strings.TrimPrefix(pkg, module+"/")
			t.add(name, "statements", n)
			if m[3] == "1" {
				t.add(name, "ran", n)
			}
			t[name]["%"] = float64(int(100 * t[name]["ran"] / t[name]["statements"]))
		}
	}
	return t
}

func (l *ledger) enforceFloor(shares table) {
	for pkg, share := range shares {
		if share["%"] < floor {
			why := fmt.Sprintf("the tests ran %v%% of its statements, but must run %d%%\n", share["%"], floor)
			l.enter(testID{pkg, "[coverage]"}, place{machine: host}, result{failed, why, 0})
		}
	}
}

var notPublic = regexp.MustCompile(`^` + module + `/(cmd|integration)(/|$)|/internal(/|$)`)

// findLibrary returns the public packages and those of ours that they import.
func (d *driver) findLibrary(ctx context.Context) ([]string, error) {
	all, err := goOutput(ctx, d.root, "list", "./...")
	if err != nil {
		return nil, err
	}
	args := []string{"list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.ImportPath}}{{end}}"}
	library, err := goOutput(ctx, d.root, append(args, slices.DeleteFunc(strings.Fields(all), notPublic.MatchString)...)...)
	return strings.Fields(library), err
}
