package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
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
	dirErr := os.MkdirAll(filepath.Dir(*profile), 0o755)
	_, mergeErr := goOutput(ctx, "", "tool", "covdata", "textfmt", "-i", strings.Join(dirs, ","), "-o", *profile)
	text, readErr := os.ReadFile(*profile)
	library, err := findLibrary(ctx, d.root)
	if err := cmp.Or(dirErr, mergeErr, readErr, err); err != nil {
		return err
	}
	coverage, failures := measure(string(text), library)
	fmt.Print(coverage.format("the library's coverage"))
	if enforce {
		d.add(failures...)
	}
	return nil
}

var notLibrary = regexp.MustCompile(`^(cmd|integration|internal/testutil)/|test$`)

// findLibrary returns the public packages and the internal ones, but for the tests' support.
func findLibrary(ctx context.Context, root string) ([]string, error) {
	all, err := goOutput(ctx, root, "list", "./...")
	return slices.DeleteFunc(strings.Fields(strings.ReplaceAll(all, module+"/", "")), notLibrary.MatchString), err
}

var profileLine = regexp.MustCompile(`(?m)^` + module + `/(.+)/[^/]+:\S+ ([1-9]\d*) ([01])$`)

// measure counts each package's statements, and fails those below the floor. The percentage is rounded down.
func measure(profile string, packages []string) (t table, failures []result) {
	t = table{}
	for _, m := range profileLine.FindAllStringSubmatch(profile, -1) {
		if n, _ := strconv.ParseFloat(m[2], 64); slices.Contains(packages, m[1]) { // The pattern admits only digits.
			if t[cell{m[1], "statements"}] += n; m[3] == "1" {
				t[cell{m[1], "ran"}] += n
			}
		}
	}
	for _, pkg := range packages {
		// No profile names a package that no test links. An internal one is linked with the public one
		// that imports it, so it is missing only if it has no statements.
		statements := t[cell{pkg, "statements"}]
		if statements == 0 && strings.Contains(pkg, "internal/") {
			continue
		}
		percent := int(100 * t[cell{pkg, "ran"}] / max(1, statements))
		if t[cell{pkg, "%"}] = float64(percent); percent < floor {
			why := fmt.Sprintf("the tests ran %d%% of its statements, but must run %d%%\n", percent, floor)
			failures = append(failures, result{pkg: pkg, test: "[coverage]", machine: host, status: failed, output: why})
		}
	}
	return t, failures
}
