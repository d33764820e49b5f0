package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// floor is the percentage of each library package's statements that the tests must run.
const floor = 85

const profileHeader = "mode: set\n"

// A block is a run of statements that has one counter.
type block struct {
	file, span string
	statements int
}

// A coverage merges profiles: a block has run if it has in any of them.
type coverage struct {
	blocks   map[block]bool
	library  []string // the public packages and what they import of ours, where they have code
	enforced bool
}

var profileLine = regexp.MustCompile(`^(.+):(\d+\.\d+,\d+\.\d+) (\d{1,9}) ([01])\n$`)

// add merges a profile, or nothing of one that is malformed.
func (c *coverage) add(profile string) error {
	lines, ok := strings.CutPrefix(profile, profileHeader)
	if !ok {
		return fmt.Errorf("the profile does not begin with %q", profileHeader)
	}
	merged := map[block]bool{}
	maps.Copy(merged, c.blocks)
	for line := range strings.Lines(lines) {
		m := profileLine.FindStringSubmatch(line)
		if m == nil {
			return fmt.Errorf("the profile has the line %q", line)
		}
		statements, _ := strconv.Atoi(m[3]) // The pattern admits only what fits.
		b := block{m[1], m[2], statements}
		merged[b] = merged[b] || m[4] == "1"
	}
	c.blocks = merged
	return nil
}

// text returns the merged profile, in the form that go tool cover reads.
func (c *coverage) text() string {
	var lines []string
	for b, ran := range c.blocks {
		count := 0
		if ran {
			count = 1
		}
		lines = append(lines, fmt.Sprintf("%s:%s %d %d\n", b.file, b.span, b.statements, count))
	}
	slices.Sort(lines)
	return profileHeader + strings.Join(lines, "")
}

// A share counts a package's statements.
type share struct{ ran, all int }

// String rounds down, so that a share below the floor never reads as on it.
func (s share) String() string {
	tenths := 1000 * s.ran / max(s.all, 1)
	return fmt.Sprintf("%d.%d%%", tenths/10, tenths%10)
}

func (c *coverage) shares() map[string]share {
	shares := map[string]share{}
	for _, pkg := range c.library { // No profile names a package that no test links.
		shares[pkg] = share{}
	}
	for b, ran := range c.blocks {
		s := shares[path.Dir(b.file)]
		if s.all += b.statements; ran {
			s.ran += b.statements
		}
		shares[path.Dir(b.file)] = s
	}
	return shares
}

// enforce enters a failure for each library package below the floor.
func (c *coverage) enforce(l *ledger) {
	c.enforced = true
	shares := c.shares()
	for _, pkg := range c.library {
		if s := shares[pkg]; s.all == 0 || 100*s.ran < floor*s.all {
			l.fail(testID{pkg, "[coverage]"}, place{}, fmt.Sprintf("the tests ran %v of its statements, but must run %d%%\n", s, floor))
		}
	}
}

// mergeProfile merges a file, if there is one: a binary with no counters, or that crashed, leaves none.
func (d *driver) mergeProfile(file string) error {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.coverage.add(string(text)); err != nil {
		d.ledger.fail(testID{"integration/cmd/testall", "[coverage]"}, place{}, fmt.Sprintf("%s: %v\n", file, err))
	}
	return nil
}

// finishCoverage writes the merged profile, and holds the library to the floor if asked to.
func (d *driver) finishCoverage(ctx context.Context, enforce bool) (err error) {
	if d.coverage.library, err = d.findLibrary(ctx); err != nil {
		return err
	}
	if enforce {
		d.coverage.enforce(d.ledger)
	}
	if err := os.MkdirAll(filepath.Dir(d.profile), 0o755); err != nil {
		return err
	}
	return os.WriteFile(d.profile, []byte(d.coverage.text()), 0o644)
}

var notPublic = regexp.MustCompile(`^(cmd|integration)(/|$)|(^|/)internal(/|$)`)

// findLibrary returns the public packages and those of ours that they import, less any with no functions.
func (d *driver) findLibrary(ctx context.Context) ([]string, error) {
	all, err := output(goCommand(ctx, d.root, "list", "-e", "./..."))
	if err != nil {
		return nil, err
	}
	public := slices.DeleteFunc(strings.Fields(all), func(pkg string) bool { return notPublic.MatchString(d.short(pkg)) })
	const format = `{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.ImportPath}} {{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`
	files, err := output(goCommand(ctx, d.root, append([]string{"list", "-e", "-deps", "-f", format}, public...)...))
	if err != nil {
		return nil, err
	}
	library := map[string]bool{}
	for line := range strings.Lines(files) {
		pkg, file, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		source, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		if bytes.Contains(source, []byte("\nfunc ")) {
			library[pkg] = true
		}
	}
	return slices.Sorted(maps.Keys(library)), nil
}

func (d *driver) printCoverage(w io.Writer) {
	shares := d.coverage.shares()
	var total share
	var library, others []string
	row := func(name string, s share) string { return fmt.Sprintf("  %s\t%6v\t%5d of %5d", name, s, s.ran, s.all) }
	for _, pkg := range slices.Sorted(maps.Keys(shares)) {
		s := shares[pkg]
		switch {
		case s.all == 0 && !d.whole:
		case slices.Contains(d.coverage.library, pkg):
			library = append(library, row(d.short(pkg), s))
			total = share{total.ran + s.ran, total.all + s.all}
		default:
			others = append(others, row(d.short(pkg), s))
		}
	}
	rule := fmt.Sprintf("the floor is %d%%", floor)
	if !d.coverage.enforced {
		rule = fmt.Sprintf("the floor of %d%% is not enforced, since this is not a whole run with %s", floor, rdmatest.SIWKernel)
	}
	printTable(w, slices.Concat(
		[]string{fmt.Sprintf("coverage of the library's statements (%s; the profile is %s):", rule, d.profile)},
		library, []string{row("in all", total)},
		[]string{"coverage of the commands and test tools (no floor; what runs as a program of its own is not counted):"},
		others))
}
